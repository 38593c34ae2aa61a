"""The deformable encoder of DINO and Mask2Former, with symbolic map sizes.

Upstream keeps the sizes in a tensor and splits by its values, which cannot be traced.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv import ops
from torch import Tensor, nn

from ..heads.detectors.deformable_attention import MultiScaleDeformableAttention


class _ExportableAttention(MultiScaleDeformableAttention):
    """Takes each level's (height, width) from the keyword `level_sizes`."""

    def forward(
        self, query: Tensor, key: Any = None, value: Any = None, identity: Any = None, **kwargs: Any
    ) -> Tensor:
        return self.compute_output(query, value, identity, kwargs["level_sizes"], kwargs)

    @staticmethod
    def sample_values(value: Tensor, sizes: Any, locations: Tensor, weights: Tensor) -> Tensor:
        # (levels, B x heads, points, queries, ...), so that each sum runs over contiguous rows.
        grids = (2 * locations - 1).permute(3, 0, 2, 4, 1, 5).flatten(1, 2)
        weights = weights.permute(3, 0, 2, 4, 1).flatten(1, 2)
        terms = [
            (F.grid_sample(x, grids[level], align_corners=False) * weights[level][:, None]).sum(2)
            for level, x in enumerate(split_levels(value.permute(0, 2, 3, 1).flatten(0, 1), sizes))
        ]
        return sum(terms[1:], terms[0]).reshape(value.shape[0], -1, locations.shape[1]).mT


def replace_deformable_attention(model: nn.Module) -> None:
    """Make every deformable attention layer of `model` traceable, in place."""
    for module in model.modules():
        if isinstance(module, ops.MultiScaleDeformableAttention):
            module.__class__ = _ExportableAttention


def describe_levels(maps: Sequence[Tensor]) -> dict[str, Any]:
    """Return the keywords that give a layer the sizes of `maps`, each (B, C, H, W)."""
    sizes = [tuple(x.shape[2:]) for x in maps]
    return {"level_sizes": sizes, "spatial_shapes": torch.tensor(sizes), "level_start_index": None}


def join_levels(maps: Sequence[Tensor]) -> Tensor:
    """Concatenate `maps`, each (B, C, H, W), to tokens (B, positions, C)."""
    return torch.cat([x.flatten(2).mT for x in maps], dim=1)


def split_levels(values: Tensor, sizes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Split `values` (B, C, positions) into one map (B, C, H, W) for each of `sizes`."""
    maps, start = [], 0
    for height, width in sizes:
        maps.append(values.narrow(2, start, height * width).unflatten(2, (height, width)))
        start = start + height * width
    return maps


def compute_cell_centers(x: Tensor, extent: Tensor) -> Tensor:
    """Return (H x W, 2): the centers of the cells of `x` (B, C, H, W), over `extent` (x, y)."""
    rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
    return (torch.stack([columns, rows], dim=2).flatten(0, 1) + 0.5) / extent

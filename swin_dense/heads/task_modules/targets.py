"""A detection batch's sizes and ground truth, padded to fixed shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from ...ops.head_operators import HeadOperators, Pool
from ...structures.batches import Field
from ...structures.cropped_masks import add_margin, crop_masks

# Capacities grow in large steps, since each one needs its own CUDA graph.
_MIN_OBJECT_CAPACITY, _MIN_IGNORED_CAPACITY, _GROWTH = 128, 8, 4

Size = Sequence[int]


class HeadInputs(NamedTuple):
    """What the heads share within a step.

    Attributes:
        maps: the neck's levels, (B, C, H, W) each.
        fields: the tensors of `collect_limits`, and in training those of `collect_targets`.
    """

    maps: Sequence[Tensor]
    fields: dict[str, Tensor]
    operators: HeadOperators
    pool: Pool

    @classmethod
    def from_maps(
        cls, maps: Sequence[Tensor], fields: dict[str, Tensor], operators: HeadOperators
    ) -> "HeadInputs":
        return cls(maps, fields, operators, operators.create_pool(maps))


def collect_limits(samples: Sequence[Any]) -> dict[str, Field]:
    """Return "limits" (B, 1, 4): each image's width, height, width and height."""
    rows = [np.array([[*sample.img_shape[1::-1]] * 2]) for sample in samples]
    return {"limits": Field(rows, (1, 4), torch.float32)}


def collect_targets(
    samples: Sequence[Any], padded_sizes: Sequence[Size], with_ignored: bool
) -> dict[str, Field]:
    """Return the limits, and the following, where G and I are capacities.

    "padded_sizes" (B, 2), height first; "boxes" (B, G, 4); "labels" (B, G); "counts" (B,); and
    if `with_ignored`, the ignored regions "ignored" (B, I, 4).
    """
    objects = [sample.gt_instances for sample in samples]
    counts = list(map(len, objects))
    capacity = _get_capacity(counts, _MIN_OBJECT_CAPACITY)
    fields = collect_limits(samples) | {
        "padded_sizes": Field([size[:2] for size in padded_sizes], (2,), torch.float32),
        "boxes": Field([get_box_tensor(x.bboxes) for x in objects], (capacity, 4), torch.float32),
        "labels": Field([x.labels for x in objects], (capacity,), torch.long),
        "counts": Field(counts, (), torch.long),
    }
    if with_ignored:
        regions = [
            get_box_tensor(ignored.bboxes) if ignored else objects[0].labels.new_zeros(0, 4)
            for ignored in (sample.get("ignored_instances") for sample in samples)
        ]
        capacity = _get_capacity(list(map(len, regions)), _MIN_IGNORED_CAPACITY)
        fields["ignored"] = Field(regions, (capacity, 4), torch.float32)
    return fields


def collect_masks(samples: Sequence[Any], padded_size: Size | None) -> dict[str, Field]:
    """Return "mask_limits" (B, 1, 4), "crops" (B, G, 6) and "pixels".

    A row of "crops" has the five values of `pool_masks`, and then `Crop.is_box`.

    Args:
        padded_size: the size to which the masks are padded with zeros, if they are.
    """
    limits, tables, pixels, offset = [], [], [], 0
    for sample in samples:
        masks = sample.gt_instances.masks
        height, width = padded_size or (masks.height, masks.width)
        limits.append(np.array([[width, height] * 2]))
        rows = []
        for crop in crop_masks(masks):
            framed, left, top, is_box = add_margin(crop, height, width)
            rows.append((offset, left, top, *framed.shape[::-1], is_box))
            pixels.append(framed)
            offset += framed.size
        tables.append(np.array(rows, np.int64).reshape(-1, 6))
    capacity = _get_capacity(list(map(len, tables)), _MIN_OBJECT_CAPACITY)
    return {
        "mask_limits": Field(limits, (1, 4), torch.float32),
        "crops": Field(tables, (capacity, 6), torch.long),
        "pixels": Field(pixels, None, torch.uint8),
    }


def _get_capacity(counts: Sequence[int], capacity: int) -> int:
    while capacity < max(counts):
        capacity *= _GROWTH
    return capacity

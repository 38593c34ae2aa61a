"""Multi-scale deformable attention, as weighted sums of whole pixels.

`value` is (B, pixels, heads, D), `locations` (B, Q, heads, levels, points, 2) from 0 to 1, and
`weights` (B, Q, heads, levels, points). Only these are kept for the backward pass, which does not
sample again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .modes import copy_to_device, disable_autocast

SpatialShapes = Sequence[Sequence[int]]
# Zeros around each map, so that a location outside needs no mask.
_PAD_START, _PAD_END = 1, 2
_PADDING, _INTERIOR = _PAD_START + _PAD_END, slice(_PAD_START, -_PAD_END)
_CPU_POINTS, _GPU_POINTS = 2**16, 2**23


class _SamplingPoints(NamedTuple):
    """The sampling points of a slice of queries, each (B, q, heads, levels x points)."""

    queries: slice
    rows: Tensor  # with a first axis for the four corners
    x_fraction: Tensor  # the fractional position within the cell
    y_fraction: Tensor
    weights: Tensor

    def compute_corner_weights(self) -> Tensor:
        lower = self.weights * self.y_fraction
        upper = self.weights - lower
        right = upper * self.x_fraction, lower * self.x_fraction
        return torch.stack([upper - right[0], right[0], lower - right[1], right[1]])


def compute_deformable_attention(
    value: Tensor, shapes: SpatialShapes, locations: Tensor, weights: Tensor
) -> Tensor:
    """Return (B, Q, heads x D). `shapes` has the (height, width) of each level."""
    table, outputs = _pad_levels(value, shapes), []
    for points in _iter_sampling_points(table, shapes, locations, weights):
        rows, factors = (points.rows.flatten(0, 3), points.compute_corner_weights().flatten(0, 3))
        sums = F.embedding_bag(rows, table.flatten(0, 2), per_sample_weights=factors, mode="sum")
        outputs.append(sums.view(*points.rows.shape[:3], -1).sum(0))
    return torch.cat(outputs, dim=1)


def compute_gradients(
    value: Tensor, shapes: SpatialShapes, locations: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `value`, `locations` and `weights` for `grad` (B, Q, heads x D)."""
    table, aten = _pad_levels(value, shapes), torch.ops.aten
    grad = grad.reshape(*locations.shape[:3], -1)
    grad_locations, grad_weights = (x.new_empty(x.shape) for x in (locations, weights))
    rows, factors, query_indices = [], [], []
    indices = torch.arange(grad.shape[:3].numel(), dtype=torch.int32, device=grad.device)
    grad_rows = grad.flatten(0, 2).contiguous()
    for points in _iter_sampling_points(table, shapes, locations, weights):
        query_index = indices.view(*grad.shape[:3], 1)[:, points.queries].expand(points.rows.shape)
        rows.append(points.rows.flatten())
        query_indices.append(query_index.flatten())
        factors.append(points.compute_corner_weights().flatten())
        # The product of each corner's pixel with its query's gradient.
        a, b, c, d = aten._embedding_bag_per_sample_weights_backward(
            grad_rows, table.flatten(0, 2), rows[-1], indices, query_indices[-1], 0
        ).view(points.rows.shape)
        upper, lower = a.lerp(b, points.x_fraction), c.lerp(d, points.x_fraction)
        grad_xy = torch.stack([(b - a).lerp(d - c, points.y_fraction), lower - upper], dim=-1)
        grad_locations.flatten(3, 4)[:, points.queries] = grad_xy * points.weights[..., None]
        grad_weights.flatten(3)[:, points.queries] = upper.lerp(lower, points.y_fraction)
    (sizes,) = copy_to_device(
        [torch.tensor(shapes).flip(1)[:, None].to(locations.dtype)], locations.device
    )
    is_inside = (locations * sizes + 0.5 >= 0) & (locations * sizes - 0.5 < sizes)
    grad_table = _scatter_gradients(
        grad_rows, torch.cat(rows), torch.cat(query_indices), torch.cat(factors), table
    )
    maps = [level.flatten(2, 3) for level in _iter_levels(grad_table.view(table.shape), shapes)]
    return torch.cat(maps, dim=2).transpose(1, 2), grad_locations * sizes * is_inside, grad_weights


class DeformableAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, shapes: SpatialShapes, locations: Tensor, weights: Tensor
    ) -> Tensor:
        ctx.shapes = shapes
        ctx.save_for_backward(value, locations, weights)
        return compute_deformable_attention(value, shapes, locations, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        value, locations, weights = ctx.saved_tensors
        with disable_autocast(grad):
            grad_value, *others = compute_gradients(value, ctx.shapes, locations, weights, grad)
        return grad_value, None, *others


def _scatter_gradients(
    grad_rows: Tensor, rows: Tensor, query_indices: Tensor, factors: Tensor, table: Tensor
) -> Tensor:
    """Add each query's gradient, times a corner's weight, to that corner's row."""
    count = table.shape[:3].numel()
    if grad_rows.is_cpu:
        from scipy import sparse

        # PyTorch would sort the rows first.
        matrix = sparse.coo_array(
            (factors.numpy(), (rows.numpy(), query_indices.numpy())), (count, len(grad_rows))
        )
        return torch.from_numpy(matrix @ grad_rows.numpy())
    unused = query_indices.new_zeros(len(grad_rows))
    return torch.ops.aten._embedding_bag_dense_backward(
        grad_rows, rows, query_indices, unused, unused[:0], count, False, 0, factors
    )


def _pad_levels(value: Tensor, shapes: SpatialShapes) -> Tensor:
    """(B, heads, padded pixels, D)."""
    batch, _, heads, width = value.shape
    table = value.new_zeros(batch, heads, sum(_get_padded_areas(shapes)), width)
    maps = value.transpose(1, 2).split([h * w for h, w in shapes], dim=2)
    for level, pixels in zip(_iter_levels(table, shapes), maps, strict=True):
        level.copy_(pixels.unflatten(2, level.shape[2:4]))
    return table


def _get_padded_areas(shapes: SpatialShapes) -> list[int]:
    return [(height + _PADDING) * (width + _PADDING) for height, width in shapes]


def _iter_levels(table: Tensor, shapes: SpatialShapes) -> Iterator[Tensor]:
    """Views (B, heads, H, W, D), without the padding."""
    for level, (height, _) in zip(
        table.split(_get_padded_areas(shapes), dim=2), shapes, strict=True
    ):
        yield level.unflatten(2, (height + _PADDING, -1))[:, :, _INTERIOR, _INTERIOR]


def _iter_sampling_points(
    table: Tensor, shapes: SpatialShapes, locations: Tensor, weights: Tensor
) -> Iterator[_SamplingPoints]:
    batch, queries, heads, _, count, _ = locations.shape
    areas = torch.tensor(_get_padded_areas(shapes))
    levels = torch.cat([torch.tensor(shapes).T, (areas.cumsum(0) - areas)[None]])
    levels = levels.repeat_interleave(count, dim=1)[:, None].expand(-1, heads, -1)
    maps = torch.arange(batch * heads).view(batch, 1, heads, 1) * table.shape[2]
    (height, width, _), start = copy_to_device(
        [levels.int(), (maps + levels[2]).int()], locations.device
    )
    stride, limits = (width + _PADDING, (width.to(locations.dtype), height.to(locations.dtype)))
    step = max(1, (_CPU_POINTS if locations.is_cpu else _GPU_POINTS) // weights[:, 0].numel())
    for chunk in (slice(first, first + step) for first in range(0, queries, step)):
        x, y = (
            (locations[:, chunk, ..., axis].flatten(3) * limit + (_PAD_START - 0.5))
            .clamp_(min=0)
            .minimum(limit + _PAD_START)
            for axis, limit in enumerate(limits)
        )
        first = start + y.nan_to_num().int() * stride + x.nan_to_num().int()
        rows = torch.stack([first, first + 1, first + stride, first + (stride + 1)])
        yield _SamplingPoints(chunk, rows, x.frac_(), y.frac_(), weights[:, chunk].flatten(3))

"""Launchers of the heads' kernels. `ops.head_operators` documents their arguments and results."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..constants import cache_constants, get_constant
from ..modes import copy_to_device
from ..sizes import ceil_div
from . import launcher
from .launcher import load_kernels, next_power_of_two, register_operator

# The suppression matrix takes one bit for each pair of boxes.
MAX_NMS_BOXES = 2**14
_ASSIGN_BLOCK = 512


@register_operator
def pool_rois(
    maps: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    size: list[int],
    ratio: int,
) -> Tensor:
    pooled = maps[0].new_empty(len(rois), *size, maps[0].shape[3])
    _launch_roi_align(pooled, maps, rois, levels, scales, ratio, backward=False)
    return pooled


@functools.partial(register_operator, mutates=("gradients",))
def add_roi_gradients(
    gradients: list[Tensor],
    grad_pooled: Tensor,
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    ratio: int,
) -> None:
    """Add the backward pass of `pool_rois` to float32 `gradients`, one for each level."""
    _launch_roi_align(grad_pooled, gradients, rois, levels, scales, ratio, backward=True)


def _launch_roi_align(
    pooled: Tensor,
    maps: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    ratio: int,
    backward: bool,
) -> None:
    count, height, width, channels = pooled.shape
    rows = tuple((*x.shape[1:3], scale) for x, scale in zip(maps, scales, strict=True))
    block = min(max(16, next_power_of_two(channels)), 128)
    launcher.launch_kernel(
        load_kernels("roi_align").roi_align_kernel,
        count * height * ceil_div(channels, block),
        *(pooled, tuple(maps), rois, levels, get_constant(rows, rois.device)),
        HEIGHT=height,
        WIDTH=width,
        BINS=max(16, next_power_of_two(width)),
        RATIO=ratio,
        C=channels,
        BLOCK_C=block,
        BACKWARD=backward,
        PRECISION="ieee" if pooled.dtype == torch.float32 else "tf32",
        num_warps=2,
    )


@register_operator
def pool_masks(pixels: Tensor, crops: Tensor, boxes: Tensor, size: list[int]) -> Tensor:
    pooled = boxes.new_empty(len(boxes), *size)
    constants = {"HEIGHT": size[0], "WIDTH": size[1], "BINS": next_power_of_two(size[1])}
    programs = len(boxes) * size[0]
    launcher.launch_kernel(
        load_kernels("roi_align").mask_align_kernel,
        programs,
        pooled,
        pixels,
        crops,
        boxes,
        **constants,
    )
    return pooled


@register_operator
def suppress_boxes(
    boxes: Tensor, is_valid: Tensor, labels: Tensor | None, threshold: float
) -> Tensor:
    list_count, count = is_valid.shape
    words = max(2, next_power_of_two(ceil_div(count, 32)))
    bits = boxes.new_empty(list_count, 32 * words, words, dtype=torch.int32)
    keep = torch.empty_like(is_valid)
    launcher.launch_kernel(
        load_kernels("boxes").nms_overlap_kernel,
        list_count * words * words // 2,
        *(boxes, labels, bits, threshold, count),
        WORDS=words,
        enable_fp_fusion=False,
    )
    options = {"WORDS": words, "num_warps": max(1, words // 64)}
    launcher.launch_kernel(
        load_kernels("boxes").nms_scan_kernel, list_count, bits, is_valid, keep, count, **options
    )
    return keep


@register_operator
def assign_boxes(
    boxes: Tensor,
    is_valid: Tensor,
    objects: Tensor,
    counts: Tensor,
    positive_iou: float,
    negative_iou: float,
    min_iou: float | None,
) -> Tensor:
    batch, count = is_valid.shape
    assigned = torch.empty_like(is_valid, dtype=torch.long)
    peaks = None if min_iou is None else objects.new_zeros(objects.shape[:2])
    sizes = count, count * (len(boxes) > 1), objects.shape[1]
    arguments: Any = is_valid, objects, counts, peaks, assigned, *sizes
    for find_peaks in (False,) if peaks is None else (True, False):
        launcher.launch_kernel(
            load_kernels("boxes").assign_kernel,
            batch * ceil_div(count, _ASSIGN_BLOCK),
            *(boxes, *arguments, positive_iou, negative_iou, min_iou or 0.0),
            BLOCK=_ASSIGN_BLOCK,
            FIND_PEAKS=find_peaks,
            enable_fp_fusion=False,
        )
    return assigned


@register_operator
def compute_cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, align_corners: bool, gain: float
) -> tuple[Tensor, Tensor]:
    """Return each cell's loss, wrong count and ignored count (3, cells), and the gradient."""
    batch, height, width, classes = logits.shape
    gradient = torch.zeros_like(logits, dtype=torch.float32)
    sums = gradient.new_empty(3, batch * height * width)
    axes = [
        _build_axis_table(logits.shape[axis], labels.shape[axis], align_corners, logits.device)
        for axis in (1, 2)
    ]
    block = max(32, next_power_of_two(classes))
    launcher.launch_kernel(
        load_kernels("cross_entropy").upsampled_cross_entropy_kernel,
        sums.shape[1],
        *(logits, labels, *axes, gradient, sums, height, width, *labels.shape[1:]),
        *(ignore_index, gain),
        K=classes,
        BLOCK=block,
        num_warps=min(max(1, block // 256), 16),
    )
    return sums, gradient


@cache_constants
def _build_axis_table(
    source: int, target: int, align_corners: bool, device: torch.device
) -> Tensor:
    """Return the first target index of each source cell, and then each target's fraction."""
    index = torch.arange(target, dtype=torch.float64)
    if align_corners:
        positions = index * (source - 1) / max(target - 1, 1)
    else:
        positions = ((index + 0.5) * source / target - 0.5).clamp(min=0)
    starts = torch.searchsorted(positions, torch.arange(source + 1, dtype=torch.float64))
    return copy_to_device([torch.cat([starts, positions.frac()]).float()], device)[0]

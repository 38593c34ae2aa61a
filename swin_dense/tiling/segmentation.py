"""Segmenting in tiles: overlapping logits are blended linearly, which avoids seams."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from torch import Tensor

from ..heads.decode_heads.segmentation import has_plain_logits
from ..heads.fixed_shape import FixedShapeModel
from ..ops.modes import copy_to_device
from ..ops.sizes import ceil_div
from ..ops.upsampling import compute_argmax
from .grid import TILE_ALIGNMENT, TileGrid

# The columns that fit in a CPU's cache, and the logits that saturate a GPU.
_CPU_COLUMNS, _GPU_LOGITS = 32, 2**27
_SAMPLING_STEP = 8


def segment_in_tiles(model: Any, image: Tensor, sample: Any, tiling: TileGrid) -> Any:
    """Set `sample.pred_sem_seg` and `sample.coarse_logits` for `image` (C, H, W).

    Only the logits of one row of tiles are in memory, at a quarter of the image's resolution.
    """
    height, width = image.shape[1:]
    rows, columns = tiling.compute_spans(height), tiling.compute_spans(width)
    # An exported file has its preprocessing and its network behind this method.
    is_exported = hasattr(model, "compute_tile_logits")
    classes = max(model.out_channels, 2)
    device = torch.device("cpu") if is_exported else model.data_preprocessor.device
    dtype = torch.uint8 if classes <= 255 else torch.int32
    labels = torch.empty(
        ceil_div(height, TILE_ALIGNMENT) * TILE_ALIGNMENT,
        ceil_div(width, TILE_ALIGNMENT) * TILE_ALIGNMENT,
        dtype=dtype,
    )
    # Two rows are carried above each tile, for the interpolation across its edge.
    strip = torch.zeros(
        tiling.size // TILE_ALIGNMENT + 2, ceil_div(width, TILE_ALIGNMENT), classes, device=device
    )
    row_weights, column_weights = (
        copy_to_device(_compute_blend_weights(spans, tiling), device) for spans in (rows, columns)
    )
    strip_start, labeled_end, progress = 0, 0, tiling.create_progress_bar(height, width)
    sampled_logits = []
    for index, ((top, bottom), row_weight) in enumerate(zip(rows, row_weights, strict=True)):
        for (left, right), column_weight in zip(columns, column_weights, strict=True):
            tile = image[:, top:bottom, left:right]
            if is_exported:
                logits = model.compute_tile_logits(tile)
            else:
                logits = _compute_tile_logits(model, tile, type(sample))
            target = strip[top // TILE_ALIGNMENT - strip_start :, left // TILE_ALIGNMENT :][
                : len(row_weight), : len(column_weight)
            ]
            target.addcmul_(logits, (row_weight[:, None] * column_weight)[..., None])
            progress.update()
        is_last = index + 1 == len(rows)
        blended_end = (
            ceil_div(height, TILE_ALIGNMENT) if is_last else rows[index + 1][0] // TILE_ALIGNMENT
        )
        end = blended_end if is_last else blended_end - 1
        finished = _upsample_to_labels(strip[: blended_end - strip_start], dtype)
        labels[TILE_ALIGNMENT * labeled_end : TILE_ALIGNMENT * end] = finished[
            TILE_ALIGNMENT * (labeled_end - strip_start) : TILE_ALIGNMENT * (end - strip_start)
        ]
        new_rows = strip[labeled_end - strip_start : end - strip_start]
        sampled_logits.append(new_rows[::_SAMPLING_STEP, ::_SAMPLING_STEP].clone())
        carried = strip[max(blended_end - 2, 0) - strip_start :].clone()
        strip.zero_()[: len(carried)] = carried
        strip_start, labeled_end = max(blended_end - 2, 0), end
    progress.close()
    sample.pred_sem_seg = PixelData(data=labels[None, :height, :width])
    sample.coarse_logits = torch.cat(sampled_logits).permute(2, 0, 1)
    return sample


def add_background_logit(logits: Tensor, head: Any) -> Tensor:
    """Give one-channel `logits` (B, 1, h, w) a channel 0, so that argmax applies the threshold."""
    if logits.shape[1] > 1:
        return logits
    return F.pad(logits, (0, 0, 0, 0, 1, 0), value=math.log(head.threshold / (1 - head.threshold)))


def _compute_blend_weights(spans: list[tuple[int, int]], tiling: TileGrid) -> list[Tensor]:
    """Return each tile's weights along one axis. At every position they sum to one."""
    cells = [slice(start // TILE_ALIGNMENT, ceil_div(end, TILE_ALIGNMENT)) for start, end in spans]
    total, ramps = torch.zeros(cells[-1].stop), []
    for cell in cells:
        distances = torch.arange(cell.stop - cell.start) + 0.5
        ramps.append(
            torch.minimum(distances, distances.flip(0)).clamp(max=tiling.overlap / TILE_ALIGNMENT)
        )
        total[cell] += ramps[-1]
    return [ramp / total[cell] for ramp, cell in zip(ramps, cells, strict=True)]


def _compute_tile_logits(model: Any, tile: Tensor, sample_type: type) -> Tensor:
    """Return the logits (⌈h/4⌉, ⌈w/4⌉, classes) of `tile` (C, h, w)."""
    data = model.data_preprocessor({"inputs": [tile], "data_samples": [sample_type()]}, False)
    inputs = data["inputs"]
    if has_plain_logits(model):
        is_fixed_shape = isinstance(model, FixedShapeModel)
        logits = (
            model.compute_logits(inputs)
            if is_fixed_shape
            else model.decode_head(model.extract_feat(inputs))
        )
    else:
        logits = model.encode_decode(
            inputs, [dict.fromkeys(("img_shape", "ori_shape"), inputs.shape[2:])]
        )
    size = [ceil_div(side, TILE_ALIGNMENT) for side in inputs.shape[2:]]
    logits = F.interpolate(logits.float(), size, mode="bilinear", align_corners=model.align_corners)
    logits = add_background_logit(logits, model.decode_head)
    height, width = (ceil_div(side, TILE_ALIGNMENT) for side in tile.shape[1:])
    return logits[0, :, :height, :width].permute(1, 2, 0)


def _upsample_to_labels(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the labels (4h, 4w) of `logits` (h, w, classes), on the CPU."""
    step = (
        _CPU_COLUMNS
        if logits.is_cpu
        else ceil_div(_GPU_LOGITS, TILE_ALIGNMENT**2 * logits[:, 0].numel())
    )
    chunks = []
    for start in range(0, logits.shape[1], step):
        margin = min(start, 1)
        chunk = logits[None, :, start - margin : start + step + 1].contiguous()
        fine = F.interpolate(
            chunk.permute(0, 3, 1, 2), scale_factor=TILE_ALIGNMENT, mode="bilinear"
        )
        labels = compute_argmax(fine[0].permute(1, 2, 0)).to(dtype)
        chunks.append(labels[:, TILE_ALIGNMENT * margin : TILE_ALIGNMENT * (margin + step)])
    return torch.cat(chunks, dim=1).cpu()

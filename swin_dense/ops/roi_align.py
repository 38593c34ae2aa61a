"""RoIAlign as weighted sums of whole pixels, which a CPU does far faster than by channel."""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from .modes import disable_autocast


def roi_align(
    features: Tensor, rois: Tensor, size: tuple[int, int], scale: float, samples: int
) -> Tensor:
    """Aligned average pooling: (B, C, H, W) and (R, 5) to (R, *size, C), in float32 or wider.

    Args:
        samples: for each bin and axis; 0 takes one for each pixel.
    """
    _, channels, height, width = features.shape
    dtype = torch.promote_types(features.dtype, torch.float32)
    if not features.is_cpu:
        planar = features.to(dtype, memory_format=torch.contiguous_format)
        with disable_autocast(planar):
            pooled = torchvision.ops.roi_align(planar, rois.to(dtype), size, scale, samples, True)
        return pooled.permute(0, 2, 3, 1)
    # A diverged model's boxes must not become indices.
    rois = rois.nan_to_num(0, 0, 0)
    image, left, top, right, bottom = rois.detach().to(dtype).unbind(1)
    y, y_weights = _compute_axis_weights(top * scale, bottom * scale, size[0], samples, height)
    x, x_weights = _compute_axis_weights(left * scale, right * scale, size[1], samples, width)

    # Each bin sums a rectangle of pixels. List the rectangles' rows, and then each row's pixels.
    bin_heights = y_weights.count_nonzero(2)[:, :, None].expand(-1, *size).flatten()
    bin_widths = x_weights.count_nonzero(2)[:, None, :].expand(-1, *size).flatten()
    cell, y_offset = _enumerate_runs(bin_heights)
    roi = cell // (size[0] * size[1])
    y_bin, x_bin = cell // size[1], roi * size[1] + cell % size[1]
    row_index = image.long()[roi] * height + y.flatten()[y_bin] + y_offset
    row_start = row_index * width + x.flatten()[x_bin]
    row_weight = y_weights.flatten(0, 1)[y_bin, y_offset]
    row, x_offset = _enumerate_runs(bin_widths[cell])
    x_weight = x_weights.take((x_bin * x_weights.shape[2]).take(row) + x_offset)
    pooled = F.embedding_bag(
        row_start.take(row) + x_offset,
        features.permute(0, 2, 3, 1).reshape(-1, channels).to(dtype),
        offsets=(bin_heights * bin_widths).cumsum(0) - bin_heights * bin_widths,
        per_sample_weights=row_weight.take(row) * x_weight,
        mode="sum",
    )
    return pooled.view(len(rois), *size, channels)


def _compute_axis_weights(
    start: Tensor, end: Tensor, bins: int, samples: int, length: int
) -> tuple[Tensor, Tensor]:
    """Each bin's first pixel (R, bins), and weights (R, bins, K), zero only past its last."""
    step = ((end - start) / bins)[:, None, None]
    count = torch.full_like(step, samples) if samples > 0 else step.ceil()
    index = torch.arange(int(count.max().clamp(min=1)), dtype=start.dtype)
    coordinates = (start - 0.5)[:, None, None] + torch.arange(bins)[:, None] * step
    coordinates = coordinates + (index + 0.5) * step / count.clamp(min=1)
    sample_weights = (
        (index < count) & (coordinates >= -1) & (coordinates <= length)
    ) / count.clamp(min=1)
    coordinates = coordinates.clamp(0, length - 1)
    first = torch.where(sample_weights > 0, coordinates, length - 1).amin(2, keepdim=True).long()
    offset = torch.where(sample_weights > 0, coordinates - first, 0)
    low, fraction = offset.long(), offset.frac()
    weights = coordinates.new_zeros(len(start), bins, int(low.max()) + 2)
    weights.scatter_add_(2, low, sample_weights * (1 - fraction)).scatter_add_(
        2, low + 1, sample_weights * fraction
    )
    # Sparse samples skip pixels, which must still be counted.
    is_before_last = weights.flip(2).cumsum(2).flip(2) > 0
    return first[..., 0], torch.where(is_before_last, weights.clamp(min=1e-20), 0)


def _enumerate_runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return each item's run index and offset, for consecutive runs of these lengths."""
    run = torch.repeat_interleave(lengths)
    return run, torch.arange(len(run)) - (lengths.cumsum(0) - lengths).take(run)

"""The cross-entropy of upsampled logits, with its gradient computed in the forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .modes import disable_autocast
from .upsampling import (
    AxisResize,
    build_axis_resizes,
    get_matrix_blocks,
    iter_upsampled_bands,
    resample,
)

# An ignored pixel gets this logit for class 0, which makes its loss and its gradient zero.
_IGNORED_LOGIT = 1e30


class UpsampledCrossEntropy(torch.autograd.Function):
    """From logits (B, K, h, w) and labels (B, H, W): `weight` times the summed loss.

    Also returns the number of wrong pixels and the number of ignored ones, as one tensor.
    `compute` is `compute_cross_entropy`, or a kernel with its signature.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        ignore_index: int,
        align_corners: bool,
        weight: float,
        compute: Callable[..., tuple[Tensor, Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        with disable_autocast(logits):
            total, counts, gradient = compute(
                logits.permute(0, 2, 3, 1), labels, ignore_index, align_corners, weight
            )
        ctx.save_for_backward(gradient.permute(0, 3, 1, 2))
        ctx.dtype = logits.dtype
        ctx.mark_non_differentiable(counts)
        ctx.set_materialize_grads(False)
        return weight * total, counts

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (gradient,) = ctx.saved_tensors
        out = torch.empty_like(gradient, dtype=ctx.dtype)
        return torch.mul(gradient, scale, out=out), None, None, None, None, None


def compute_cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, align_corners: bool, gain: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss, the wrong and ignored counts, and `gain` times the gradient.

    Args:
        logits: (B, h, w, K), which are upsampled bilinearly to the size of `labels`.
        labels: (B, H, W), of any integer dtype.
    """
    y_resize, x_resize = build_axis_resizes(
        logits.shape[1:3], labels.shape[1:], align_corners=align_corners
    )
    dtype = torch.promote_types(logits.dtype, torch.float32)
    images = logits.to(dtype, memory_format=torch.contiguous_format).contiguous()
    flags = labels.new_empty(2, *labels.shape, dtype=torch.bool)
    targets = labels.masked_fill(torch.eq(labels, ignore_index, out=flags[1]), 0).long()
    compute = _compute_in_bands if logits.is_cpu else _compute_whole_batch
    total, gradient = compute(images, targets, flags, y_resize, x_resize._replace(gain=gain))
    return -total, flags.sum((1, 2, 3)), gradient


def _compute_in_bands(
    images: Tensor, targets: Tensor, flags: Tensor, y_resize: AxisResize, x_resize: AxisResize
) -> tuple[Tensor, Tensor]:
    """For a CPU: a few rows at a time, so that the (B, H, W, K) logits never exist."""
    batch, height, _, classes = images.shape
    total, resized = images.new_zeros(()), images.new_empty(height, targets.shape[2] * classes)
    (x_adjoint,), gradients = (get_matrix_blocks(images, x_resize.get_transposed_matrix), [])
    for index in range(batch):
        resized.zero_()
        for rows, band, (block, span) in iter_upsampled_bands(images[index], y_resize, x_resize):
            value, gradient = _compute_log_likelihood(
                band, targets[index, rows], *flags[:, index, rows]
            )
            total += value
            resized[span].addmm_(block.T, gradient.flatten(1))
        gradients.append(resample(x_adjoint, resized.view(height, -1, classes)))
    return total, torch.stack(gradients)


def _compute_whole_batch(
    images: Tensor, targets: Tensor, flags: Tensor, y_resize: AxisResize, x_resize: AxisResize
) -> tuple[Tensor, Tensor]:
    """For a GPU, where a launch costs more than the memory."""
    batch, height, _, classes = images.shape
    y_blocks, x_blocks, y_adjoint, x_adjoint = get_matrix_blocks(
        images,
        y_resize.get_matrix,
        x_resize.get_matrix,
        y_resize.get_transposed_matrix,
        x_resize.get_transposed_matrix,
    )
    resized = resample(x_blocks, images.flatten(0, 1)).view(batch, height, -1)
    total, gradient = _compute_log_likelihood(
        resample(y_blocks, resized).view(*targets.shape, classes), targets, *flags
    )
    resized = resample(y_adjoint, gradient.flatten(2)).view(batch * height, -1, classes)
    return total, resample(x_adjoint, resized).view(images.shape)


def _compute_log_likelihood(
    logits: Tensor, targets: Tensor, is_wrong: Tensor, is_ignored: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed log-likelihood of logits (..., K), and the loss's gradient. Fills `is_wrong`."""
    logits[..., 0].masked_fill_(is_ignored, _IGNORED_LOGIT)
    log_probabilities, targets = logits.log_softmax(-1), targets[..., None]
    target_values = log_probabilities.gather(-1, targets)
    torch.ne(target_values[..., 0], log_probabilities.amax(-1), out=is_wrong)
    return target_values.sum(), log_probabilities.exp_().scatter_(-1, targets, -1, reduce="add")

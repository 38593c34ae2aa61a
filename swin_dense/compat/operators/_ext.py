"""`mmcv._ext` from torchvision and plain torch, for where mmcv was not compiled.

The signatures are those that mmcv 2.1's autograd functions call: most results are written into
tensors that the caller allocated. Importing it imports nothing of swin_dense, because mmdet may be
half imported when it runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

_AVERAGE_POOLING = 1
_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def __getattr__(name: str) -> Callable[..., Any]:
    """mmcv looks up every operator on import, so one that is absent fails when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_raise_unavailable, name)


def _raise_unavailable(name: str, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"The operator {name} needs compiled mmcv. Without it, swin_dense supplies NMS, soft-NMS, "
        "average RoIAlign, sigmoid focal loss, deformable convolution and multi-scale deformable "
        "attention. Choose a model that uses only these, or install compiled mmcv."
    )


def get_compiler_version() -> str:
    return "none (operators from swin_dense)"


get_compiling_cuda_version = get_compiler_version


def _upcast(tensor: Tensor) -> Tensor:
    """torchvision's CPU kernels lack the half types."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    gradients: Sequence[Tensor],
) -> None:
    """Differentiate `function(*inputs)`, into the buffers that mmcv allocated."""
    leaves = [_upcast(tensor.detach()).requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*leaves)
    values = torch.autograd.grad(output, leaves, grad_output.to(output), materialize_grads=True)
    for gradient, value in zip(gradients, values, strict=True):
        gradient.copy_(value)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = _upcast(boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Select the top-scoring box, decay the scores of those that it overlaps, and repeat."""
    corners = _upcast(boxes.detach()).numpy()
    low, high = corners[:, :2], corners[:, 2:] + offset
    areas = (high - low).prod(axis=1)
    remaining, current = np.arange(len(corners)), _upcast(scores.detach()).numpy()
    kept, kept_scores = [], []
    while len(remaining):
        position = current.argmax()
        best = remaining[position]
        kept.append(best)
        kept_scores.append(current[position])
        extents = np.minimum(high[remaining], high[best]) - np.maximum(low[remaining], low[best])
        intersection = extents.clip(min=0).prod(axis=1)
        iou = intersection / np.maximum(areas[remaining] + areas[best] - intersection, 1e-30)
        if method == _GAUSSIAN:
            current = current * np.exp(-(iou**2) / sigma)
        else:
            remainder = 1 - iou if method == _LINEAR else 0
            current = np.where(iou >= iou_threshold, current * remainder, current)
        is_remaining = current >= min_score
        is_remaining[position] = False
        remaining, current = remaining[is_remaining], current[is_remaining]
    indices = torch.tensor(np.array(kept), dtype=torch.long)
    dets[: len(kept), :4] = boxes[indices]
    dets[: len(kept), 4] = torch.tensor(np.array(kept_scores))
    return indices


def roi_align_forward(
    features: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **options: Any
) -> None:
    if options["pool_mode"] != _AVERAGE_POOLING:
        _raise_unavailable("roi_align with pool_mode='max'")
    features = _upcast(features)
    pooled = torch.ops.torchvision.roi_align(
        features,
        rois.to(features.dtype),
        options["spatial_scale"],
        *output.shape[2:],
        options["sampling_ratio"],
        options["aligned"],
    )
    output.copy_(pooled)


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    grad_output = _upcast(grad_output)
    gradient = torch.ops.torchvision._roi_align_backward(
        grad_output,
        rois.to(grad_output.dtype),
        options["spatial_scale"],
        *grad_output.shape[2:],
        *grad_input.shape,
        options["sampling_ratio"],
        options["aligned"],
    )
    grad_input.copy_(gradient)


def _compute_focal_loss(logits: Tensor, gamma: float) -> Tensor:
    """Return the loss of negative targets. For positive targets, negate the logits."""
    return logits.sigmoid().pow_(gamma).mul_(F.softplus(logits))


def _compute_focal_gradient(logits: Tensor, gamma: float) -> Tensor:
    probability, loss = logits.sigmoid(), F.softplus(logits)
    gradient = probability.add(loss.addcmul_(loss, probability, value=-1), alpha=gamma)
    return gradient.mul_(probability.pow_(gamma))


def _write_focal(
    function: Callable[[Tensor, float], Tensor],
    sign: int,
    logits: Tensor,
    labels: Tensor,
    weight: Tensor,
    output: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    """Treat all classes as negative, then overwrite each foreground row's target class."""
    logits, class_count = _upcast(logits), logits.shape[1]
    torch.mul(function(logits, gamma), 1 - alpha, out=output)
    targets = labels.clamp(0, class_count - 1)[:, None]
    present = function(-logits.gather(1, targets), gamma).mul_(sign * alpha).to(output.dtype)
    output.scatter_(
        1, targets, present.where(targets == labels[:, None], output.gather(1, targets))
    )
    if weight.numel():
        output.mul_(F.pad(weight, (0, 1), value=1)[labels, None])


sigmoid_focal_loss_forward = functools.partial(_write_focal, _compute_focal_loss, 1)
sigmoid_focal_loss_backward = functools.partial(_write_focal, _compute_focal_gradient, -1)


def _bind_deform_conv(options: dict[str, int]) -> Callable[..., Tensor]:
    """Return a function of (features, offset, weight)."""
    return functools.partial(
        torchvision.ops.deform_conv2d,
        stride=(options["dH"], options["dW"]),
        padding=(options["padH"], options["padW"]),
        dilation=(options["dilationH"], options["dilationW"]),
    )


def deform_conv_forward(
    features: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **options: int
) -> None:
    output.copy_(_bind_deform_conv(options)(*map(_upcast, (features, offset, weight))))


def deform_conv_backward_input(
    features: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_features: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *_: Tensor,
    **options: int,
) -> None:
    convolve = functools.partial(_bind_deform_conv(options), weight=_upcast(weight.detach()))
    _write_gradients(convolve, [features, offset], grad_output, [grad_features, grad_offset])


def deform_conv_backward_parameters(
    features: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *_: Tensor,
    **options: int,
) -> None:
    fixed = (_upcast(features.detach()), _upcast(offset.detach()))
    convolve = functools.partial(_bind_deform_conv(options), *fixed)
    # The result is linear in the weight, so its gradient is the same at any weight.
    _write_gradients(convolve, [torch.zeros_like(grad_weight)], grad_output, [grad_weight])


def _run_modulated_conv(
    options: dict[str, int],
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
) -> Tensor:
    return torchvision.ops.deform_conv2d(
        features,
        offset,
        weight,
        bias if options["with_bias"] else None,
        stride=(options["stride_h"], options["stride_w"]),
        padding=(options["pad_h"], options["pad_w"]),
        dilation=(options["dilation_h"], options["dilation_w"]),
        mask=mask,
    )


def modulated_deform_conv_forward(*tensors: Tensor, **options: int) -> None:
    features, weight, bias, _, offset, mask, output, _ = tensors
    output.copy_(
        _run_modulated_conv(options, *map(_upcast, (features, weight, bias, offset, mask)))
    )


def modulated_deform_conv_backward(*tensors: Tensor, **options: int) -> None:
    features, weight, bias, _, offset, mask, _, *gradients, grad_output = tensors
    convolve = functools.partial(_run_modulated_conv, options)
    _write_gradients(convolve, [features, weight, bias, offset, mask], grad_output, gradients)


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, _: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    from swin_dense.ops.deformable_attention import compute_deformable_attention

    return compute_deformable_attention(
        _upcast(value), shapes.tolist(), _upcast(locations), _upcast(weights)
    ).to(value.dtype)


def ms_deform_attn_backward(*tensors: Tensor, im2col_step: int) -> None:
    from swin_dense.ops.deformable_attention import compute_gradients

    value, shapes, _, locations, weights, grad_output, *buffers = tensors
    inputs = (_upcast(tensor.detach()) for tensor in (locations, weights, grad_output))
    gradients = compute_gradients(_upcast(value.detach()), shapes.tolist(), *inputs)
    for buffer, gradient in zip(buffers, gradients, strict=True):
        buffer.copy_(gradient)

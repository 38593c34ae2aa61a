"""Attention within windows on a CPU, with few passes over the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modes import disable_autocast, promote_to_float32
from ..reference import AttentionTerms, build_shift_mask, compute_safe_norm


def attend_with_bias_gradient(qkv: Tensor, terms: AttentionTerms, regions: Tensor) -> Tensor:
    """Map (windows, M², 3C) to (windows * M², C), where `regions` masks the last windows.

    SDPA has no fused CPU kernel that gives the gradient of the bias, and its fallback is slow.
    """
    # Unbinding first lets the backward pass stack the gradients directly in the layout of `qkv`.
    q, k, v = (
        x.transpose(1, 2).contiguous() for x in qkv.unflatten(2, (3, terms.heads, -1)).unbind(2)
    )
    if isinstance(terms.scale, Tensor):
        # The scale reaches 100, which would magnify half-precision rounding of the cosines.
        q, k = promote_to_float32(q), promote_to_float32(k)
        q, k = _Rescale.apply(q, terms.scale[:, None, None]), _Rescale.apply(k, k.new_ones(()))
    else:
        q = q * terms.scale
    logits = (q @ k.mT).add_(terms.bias.to(q.dtype))
    if len(regions):
        # A constant changes no gradient, and autograd would copy all logits for this slice.
        logits.detach()[-len(regions) :].add_(build_shift_mask(regions).to(logits.dtype))
    weights = F.dropout(logits.softmax(-1), terms.dropout)
    return (weights.to(v.dtype) @ v).transpose(1, 2).flatten(2).flatten(0, 1)


def rescale_queries_and_keys(qkv: Tensor, scale: Tensor) -> None:
    """In place, give the queries of `qkv` (..., 3C) the length `scale` (heads,) and the keys 1."""
    vectors = qkv.unflatten(-1, (3 * len(scale), -1))[..., : 2 * len(scale), :]
    upcast, lengths = promote_to_float32(vectors), F.pad(scale, (0, len(scale)), value=1.0)[:, None]
    upcast.mul_(lengths / compute_safe_norm(upcast))
    if upcast is not vectors:
        vectors.copy_(upcast)


class _Rescale(torch.autograd.Function):
    """`length * normalize_vectors(x)`. Autograd's backward pass would take twice the passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, length: Tensor) -> Tensor:
        norm = compute_safe_norm(x)
        ctx.save_for_backward(x, length, norm)
        return x * (length / norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        x, length, norm = ctx.saved_tensors
        with disable_autocast(x):
            # A second-order gradient needs the norm as a function of `x`.
            norm = compute_safe_norm(x) if torch.is_grad_enabled() else norm
            radial = (grad * x).sum(-1, keepdim=True) / norm
            grad_x = torch.addcmul(grad, x, -radial / norm).mul_(length / norm)
        return grad_x, radial.sum_to_size(length.shape) if ctx.needs_input_grad[1] else None

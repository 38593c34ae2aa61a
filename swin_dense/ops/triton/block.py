"""A whole Swin block as one autograd node, which spares the host most of a call's overhead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import attention, gelu, norm


class BlockTensors(NamedTuple):
    """A block's differentiable inputs. The four matrices have the dtype of `y`.

    In Swin the first norm follows the attention's residual sum, and the second is the next block's.
    In SwinV2 they are the norms of the two branches.
    """

    x: Tensor  # (B, H, W, C): the residual stream
    y: Tensor  # (B, H, W, C): the attention's input
    qkv_weight: Tensor
    proj_weight: Tensor
    expand_weight: Tensor
    shrink_weight: Tensor
    qkv_bias: Tensor
    proj_bias: Tensor
    expand_bias: Tensor
    shrink_bias: Tensor
    position_bias: Tensor  # (heads, M², M²), float32
    scales: Tensor | None  # (heads,), float32, for cosine attention
    first_norm_weight: Tensor
    first_norm_bias: Tensor
    second_norm_weight: Tensor
    second_norm_bias: Tensor


class BlockOptions(NamedTuple):
    window: tuple[float, int, int]  # the scale of the logits, the window's size and its shift
    norms: tuple[norm.NormOptions, norm.NormOptions]
    draws: tuple[Tensor | None, Tensor | None]  # for each branch's drop path


def run_block(tensors: BlockTensors, options: BlockOptions) -> tuple[Tensor, Tensor]:
    """Return the new residual stream, and the output of the second norm."""
    if torch.is_grad_enabled():
        x, y = _Block.apply(options, *tensors)
    else:
        x, y = _run_forward(tensors, options, None)
    return x, x if y is None else y


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Cast `tensors` to `dtype` in one launch, and their gradients back in another."""
    if all(tensor.dtype == dtype for tensor in tensors):
        return tensors
    if not torch.is_grad_enabled():
        return _copy_all(tensors, dtype)
    return _Cast.apply(dtype, *tensors)  # type: ignore[no-any-return]


def _run_forward(t: BlockTensors, options: BlockOptions, saved: list[Any] | None) -> Any:
    """Each intermediate is freed as soon as it has been read, unless `saved` takes it."""
    keep = saved.extend if saved is not None else lambda _: None
    qkv = F.linear(t.y, t.qkv_weight, t.qkv_bias)
    mixed, logsum = attention.window_attention(
        qkv, t.qkv_bias, t.position_bias, t.scales, *options.window
    )
    keep((qkv, mixed, logsum))
    del qkv
    branch = F.linear(mixed, t.proj_weight)
    parameters = t.proj_bias, options.draws[0], t.first_norm_weight, t.first_norm_bias
    x, y = norm.run_norm(t.x, branch, *parameters, options.norms[0])
    y = x if y is None else y
    hidden = F.linear(y, t.expand_weight)
    keep((branch if options.norms[0].post_norm else x, y, hidden))
    del mixed, branch, y
    branch = F.linear(gelu.gelu_forward(hidden, t.expand_bias), t.shrink_weight)
    del hidden
    parameters = t.shrink_bias, options.draws[1], t.second_norm_weight, t.second_norm_bias
    x, y = norm.run_norm(x, branch, *parameters, options.norms[1])
    keep((branch if options.norms[1].post_norm else x,))
    return x, y


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: BlockOptions, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        saved: list[Tensor] = []
        outputs = _run_forward(BlockTensors(*inputs), options, saved)
        # The backward pass does not read the incoming residual stream.
        ctx.save_for_backward(None, *inputs[1:], *saved)
        ctx.options, ctx.stream_dtype = options, inputs[0].dtype
        ctx.set_materialize_grads(False)
        return outputs  # type: ignore[no-any-return]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Any, grad_y: Any) -> tuple[Tensor | None, ...]:
        *inputs, qkv, mixed, logsum, first_input, y, hidden, second_input = ctx.saved_tensors
        t, options = BlockTensors(*inputs), ctx.options
        needs: Any = BlockTensors(*ctx.needs_input_grad[1:])
        dtypes = options.norms[0].total_dtype, qkv.dtype
        operands: Any = second_input, t.shrink_bias, options.draws[1], t.second_norm_weight
        grad_x, grad, second = norm.run_norm_backward(
            operands, grad_x, grad_y, options.norms[1], dtypes
        )
        # The activation is computed again, since keeping it would add a quarter to the memory.
        grad_hidden, activation, sums = gelu.gelu_backward(
            hidden, t.expand_bias, grad @ t.shrink_weight
        )
        grad_shrink = _compute_weight_gradient(grad, activation, needs.shrink_weight)
        del activation
        grad_expand = _compute_weight_gradient(grad_hidden, y, needs.expand_weight)
        grad_y = grad_hidden @ t.expand_weight
        del grad_hidden
        operands = first_input, t.proj_bias, options.draws[0], t.first_norm_weight
        grad_x, grad, first = norm.run_norm_backward(
            operands, grad_x, grad_y, options.norms[0], (ctx.stream_dtype, qkv.dtype)
        )
        grad_proj = _compute_weight_gradient(grad, mixed, needs.proj_weight)
        operands = qkv, t.qkv_bias, t.position_bias, t.scales, mixed, logsum, grad @ t.proj_weight
        rows, bias_sums, scale_sums = attention.window_attention_backward(
            *operands, *options.window
        )
        # The rows of padded tokens come last, and reach only the bias.
        grad_qkv = rows[: qkv.numel() // qkv.shape[3]]
        gradients = BlockTensors(
            grad_x,
            (grad_qkv @ t.qkv_weight).view(t.y.shape),
            _compute_weight_gradient(grad_qkv, t.y, needs.qkv_weight),
            *(grad_proj, grad_expand, grad_shrink),
            *(rows.sum(0), first[2], sums.sum(0), second[2]),
            *(bias_sums.sum(0), None if t.scales is None else scale_sums.sum(0)),
            *(*first[:2], *second[:2]),
        )
        return None, *gradients


def _compute_weight_gradient(grad: Tensor, inputs: Tensor, is_needed: bool) -> Any:
    return grad.flatten(0, -2).T @ inputs.flatten(0, -2) if is_needed else None


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype, copies = tensors[0].dtype, _copy_all(tensors, dtype)
        ctx.set_materialize_grads(False)
        pairs = zip(copies, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(copy for copy, is_needed in pairs if not is_needed))
        return tuple(copies)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        copies = iter(_copy_all([grad for grad in gradients if grad is not None], ctx.dtype))
        return None, *(None if grad is None else next(copies) for grad in gradients)


def _copy_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies

"""LayerNorm over (B, H, W, C), alone or with the residual addition beside it, in one pass."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..sizes import ceil_div
from . import launcher
from .launcher import load_kernels, next_power_of_two, register_operator

# Elements of a tile for each warp. The backward pass holds three sums of that size besides.
_FORWARD_ELEMENTS, _BACKWARD_ELEMENTS = 512, 256
_MIN_ROWS_SUMMED = 16


class NormOptions(NamedTuple):
    """Without `out_dtype` there is only the sum. With `planar`, the output is (B, C, H, W)."""

    eps: float
    drop_rate: float
    post_norm: bool
    planar: bool
    total_dtype: torch.dtype
    out_dtype: torch.dtype | None


def layer_norm(x: Tensor, norm: nn.LayerNorm, dtype: torch.dtype, planar: bool = False) -> Tensor:
    """`norm(x)` in `dtype`. With `planar`, its memory is laid out (B, C, H, W)."""
    options = NormOptions(norm.eps, 0.0, False, planar, x.dtype, dtype)
    if not torch.is_grad_enabled():
        return norm_forward(x.contiguous(), None, None, None, norm.weight, norm.bias, *options)[0]
    return _Norm.apply(x.contiguous(), norm.weight, norm.bias, options)  # type: ignore[no-any-return]


def run_norm(
    x: Tensor,
    branch: Tensor,
    branch_bias: Tensor,
    draws: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    options: NormOptions,
) -> tuple[Tensor, Tensor | None]:
    """Return the residual sum, and what the next layer reads.

    That is `x + branch` and its norm, or with `post_norm`, `x + norm(branch)` twice. Drop path
    keeps the branch of a sample whose entry in `draws` (B,) is at least `drop_rate`.
    """
    total, *out = norm_forward(x, branch, branch_bias, draws, weight, bias, *options)
    return total, out[0] if out else None


def run_norm_backward(
    operands: Any, grad_total: Any, grad_out: Any, options: NormOptions, dtypes: Any
) -> tuple[Tensor, Any, Any]:
    """Return the gradients of x, of the branch, and of the weight, bias and branch bias.

    Args:
        operands: the tensor that was normalized, the branch's bias, the draws and the weight.
        dtypes: of x and of the branch.
    """
    # A channels-last neck returns the gradient of a planar output in token order.
    is_planar = options.planar and grad_out is not None and not grad_out.is_contiguous()
    if grad_out is not None:
        grad_out = (grad_out.permute(0, 3, 1, 2) if is_planar else grad_out).contiguous()
    grad_total = grad_total if grad_total is None else grad_total.contiguous()
    sums, grad_x, *grad_branch = norm_backward(
        *operands, grad_total, grad_out, *options[:3], is_planar, *dtypes
    )
    return grad_x, grad_branch[0] if grad_branch else None, sums.sum(0).unbind()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, options: NormOptions) -> Tensor:
        ctx.save_for_backward(x, None, None, weight)
        ctx.options = options
        return norm_forward(x, None, None, None, weight, bias, *options)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dtypes = ctx.options.total_dtype, None
        grad_x, _, sums = run_norm_backward(ctx.saved_tensors, None, grad, ctx.options, dtypes)
        return grad_x, *sums[:2], None


@register_operator
def norm_forward(
    x: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    draws: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    drop_rate: float,
    post_norm: bool,
    planar: bool,
    total_dtype: torch.dtype,
    out_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The sum, if there is a branch, and the output, if it has a dtype."""
    batch, height, width, channels = x.shape
    total = None if branch is None else torch.empty_like(x, dtype=total_dtype)
    if planar and out_dtype:
        out: Any = torch.empty_permuted(x.shape, (0, 3, 1, 2), dtype=out_dtype, device=x.device)
    else:
        out = out_dtype and torch.empty_like(x, dtype=out_dtype)
    constants = _get_launch_constants(channels, _FORWARD_ELEMENTS, post_norm, planar)
    programs = batch * ceil_div(height * width, constants["ROWS"])
    tensors = x, branch, branch_bias, draws, weight, bias, total, out
    launcher.launch_kernel(
        load_kernels("norm").residual_norm_forward_kernel,
        programs,
        *tensors,
        height * width,
        eps,
        drop_rate,
        **constants,
    )
    return [result for result in (total, out) if result is not None]


@register_operator
def norm_backward(
    normalized: Tensor,
    branch_bias: Tensor | None,
    draws: Tensor | None,
    weight: Tensor,
    grad_total: Tensor | None,
    grad_out: Tensor | None,
    eps: float,
    drop_rate: float,
    post_norm: bool,
    planar: bool,
    x_dtype: torch.dtype,
    branch_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Each program's sums for the parameters, and the gradients of x and of any branch."""
    batch, height, width, channels = normalized.shape
    constants = _get_launch_constants(channels, _BACKWARD_ELEMENTS, post_norm, planar)
    tiles = ceil_div(height * width, max(constants["ROWS"], _MIN_ROWS_SUMMED))
    groups = min(tiles, ceil_div(launcher.TARGET_PROGRAM_COUNT, batch))
    sums = weight.new_empty(batch * groups, 3, channels, dtype=torch.float32)
    grads: list[Any] = [
        t and torch.empty_like(normalized, dtype=t) for t in (x_dtype, branch_dtype)
    ]
    tensors: Any = normalized, branch_bias, draws, weight, grad_total, grad_out, *grads, sums
    launcher.launch_kernel(
        load_kernels("norm").residual_norm_backward_kernel,
        batch * groups,
        *tensors,
        height * width,
        groups,
        eps,
        drop_rate,
        **constants,
    )
    return [sums, *(grad for grad in grads if grad is not None)]


@functools.cache
def _get_launch_constants(
    channels: int, elements: int, post_norm: bool, planar: bool
) -> dict[str, Any]:
    width = next_power_of_two(channels)
    warps = min(max(8, width // elements), 16)
    return {
        "C": channels,
        "WIDTH": width,
        "ROWS": max(1, warps * elements // width),
        "POST_NORM": post_norm,
        "PLANAR": planar,
        "num_warps": warps,
        "maxnreg": 128,
    }

"""Shifted-window attention in one kernel, forward and backward."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.flop_counter import register_flop_formula

from ..reference import AttentionTerms
from ..sizes import ceil_div
from . import launcher
from .launcher import load_kernels, next_power_of_two, register_operator


def compute_attention(qkv: Tensor, terms: AttentionTerms) -> Tensor:
    """As `reference.compute_attention`, without dropout."""
    tensors = [t.contiguous() for t in (qkv, terms.padding.to(qkv.dtype), terms.bias.float())]
    if isinstance(terms.scale, Tensor):
        scales = terms.scale.float().contiguous()
        return _Attention.apply(*tensors, scales, 1.0, terms.window, terms.shift)
    return _Attention.apply(*tensors, None, float(terms.scale), terms.window, terms.shift)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        padding: Tensor,
        bias: Tensor,
        scales: Tensor | None,
        scale: float,
        window: int,
        shift: int,
    ) -> Tensor:
        out, logsum = window_attention(qkv, padding, bias, scales, scale, window, shift)
        ctx.save_for_backward(qkv, padding, bias, scales, out, logsum)
        ctx.options = scale, window, shift
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, _, _, scales, *_ = saved = ctx.saved_tensors
        rows, *sums = window_attention_backward(*saved, grad_out.contiguous(), *ctx.options)
        real = qkv.numel() // qkv.shape[-1]
        grad_qkv, grad_padding = rows[:real].view(qkv.shape), rows[real:].sum(0)
        grad_scales = None if scales is None else sums[1].sum(0)
        return grad_qkv, grad_padding, sums[0].sum(0), grad_scales, None, None, None


class _LaunchPlan(NamedTuple):
    """How the windows of one kind of layer are divided among programs."""

    heads: int
    window: int
    tiles: int
    constants: dict[str, Any]

    def count_groups(self, windows: Any, positions: int) -> Any:
        """The programs for each head and tile position. Each takes every `groups`-th window."""
        max_count = ceil_div(launcher.TARGET_PROGRAM_COUNT, self.heads * positions)
        return (min if type(windows) is int else torch.sym_min)(windows, max_count)

    def launch(self, kernel: Any, positions: int, *arguments: Any, **constants: Any) -> None:
        windows = _count_windows(shape := arguments[0].shape, self.window)
        groups = self.count_groups(windows, positions)
        sizes = shape[1], shape[2], self.heads, windows, groups
        programs = groups * positions * self.heads
        launcher.launch_kernel(kernel, programs, *arguments, *sizes, **self.constants, **constants)


@functools.cache
def _plan_launch(
    dtype: torch.dtype, channels: int, heads: int, window: int, is_backward: bool
) -> _LaunchPlan:
    head_width, padded_size = channels // (3 * heads), next_power_of_two(window**2)
    is_half, is_narrow = dtype.itemsize == 2, head_width <= 32
    # The largest tile size with which no register is spilled.
    if is_half and is_narrow and (padded_size <= 64 or not is_backward):
        tile = min(padded_size, 64)
    else:
        tile = min(padded_size, 32 if is_half or (is_narrow and not is_backward) else 16)
    constants = {
        "M": window,
        "D": head_width,
        "DIM": max(16, next_power_of_two(head_width)),
        "TILE": tile,
        # Triton's default, plain TF32, would lose three digits of a float32 result.
        "PRECISION": "tf32x3" if dtype == torch.float32 else "ieee",
        "maxnreg": 255,
        "num_stages": 1 if is_backward else 2,
    }
    return _LaunchPlan(heads, window, ceil_div(window**2, tile), constants)


@register_operator
def window_attention(
    qkv: Tensor,
    padding: Tensor,
    bias: Tensor,
    scales: Tensor | None,
    scale: float,
    window: int,
    shift: int,
) -> tuple[Tensor, Tensor]:
    """`scales` (heads,) selects cosine attention. Without it, all heads use `scale`."""
    outputs = _allocate_outputs(qkv, padding, bias)
    plan = _plan_launch(qkv.dtype, qkv.shape[3], bias.shape[0], window, False)
    arguments = qkv, padding, bias, scales, *outputs, scale
    plan.launch(
        load_kernels("attention").window_attention_forward_kernel,
        plan.tiles,
        *arguments,
        SHIFT=shift,
        num_warps=4,
    )
    return outputs


@torch.library.register_fake("swin_dense::window_attention")
def _allocate_outputs(qkv: Tensor, _: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each query's softmax sum."""
    *positions, channels = qkv.shape
    logsum = qkv.new_empty(*positions, bias.shape[0], dtype=torch.float32)
    return qkv.new_empty(*positions, channels // 3), logsum


@register_operator
def window_attention_backward(
    qkv: Tensor,
    padding: Tensor,
    bias: Tensor,
    scales: Tensor | None,
    out: Tensor,
    logsum: Tensor,
    grad_out: Tensor,
    scale: float,
    window: int,
    shift: int,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = qkv, padding, bias, scales, out, logsum, grad_out
    grads = _allocate_gradients(*inputs, scale, window, shift)
    plan = _plan_launch(qkv.dtype, qkv.shape[3], bias.shape[0], window, True)
    # Before Hopper, matrix operands take registers too, so a tile is spread over more warps.
    is_hopper = launcher.get_major_version(qkv.device) == 9
    warps = 2 if plan.constants["TILE"] < 64 else 4 if is_hopper else 8
    names = ("QUERIES", "KEYS", "BIAS")
    for requested in [names] if plan.tiles == 1 else [[name] for name in names]:
        positions = plan.tiles**2 if "BIAS" in requested else plan.tiles
        flags = {name: name in requested for name in names}
        arguments = *inputs, *grads, scale
        plan.launch(
            load_kernels("attention").window_attention_backward_kernel,
            positions,
            *arguments,
            SHIFT=shift,
            num_warps=warps,
            **flags,
        )
    return grads


@torch.library.register_fake("swin_dense::window_attention_backward")
def _allocate_gradients(qkv: Tensor, _: Tensor, bias: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The gradient of each real and then each padded token, and each program's sums."""
    plan = _plan_launch(qkv.dtype, int(qkv.shape[3]), int(bias.shape[0]), int(rest[-2]), True)
    windows = _count_windows(qkv.shape, plan.window)
    return (
        qkv.new_empty(windows * plan.window**2, qkv.shape[3]),
        bias.new_empty(plan.count_groups(windows, plan.tiles**2), *bias.shape),
        bias.new_empty(plan.count_groups(windows, plan.tiles) * plan.tiles, plan.heads),
    )


@register_flop_formula(torch.ops.swin_dense.window_attention)
def _count_forward_flops(qkv_shape: Any, *rest: Any, **_: Any) -> int:
    """The two products of the plain path, padded tokens included."""
    window = rest[-2]
    return 4 * _count_windows(qkv_shape, window) * window**4 * (qkv_shape[-1] // 3)


@register_flop_formula(torch.ops.swin_dense.window_attention_backward)
def _count_backward_flops(*shapes: Any, **_: Any) -> int:
    return 2 * _count_forward_flops(*shapes)


def _count_windows(shape: Any, window: int) -> int:
    return shape[0] * ceil_div(shape[1], window) * ceil_div(shape[2], window)

"""`F.gelu(x + bias)` in one pass. The backward pass sums the bias's gradient on the way."""

from typing import Any

import torch
from torch import Tensor

from ..sizes import ceil_div
from . import launcher
from .launcher import load_kernels, register_operator

_ROWS, _WIDTH = 16, 128
# Without a limit of its own, the assembler aims lower and spills.
_CONSTANTS: dict[str, Any] = {"ROWS": _ROWS, "WIDTH": _WIDTH, "maxnreg": 128}


@register_operator
def gelu_forward(x: Tensor, bias: Tensor) -> Tensor:
    out, sizes = torch.empty_like(x), (x.numel() // bias.numel(), bias.numel())
    programs = ceil_div(sizes[0], _ROWS) * ceil_div(sizes[1], _WIDTH)
    launcher.launch_kernel(
        load_kernels("gelu").bias_gelu_forward_kernel, programs, x, bias, out, *sizes, **_CONSTANTS
    )
    return out


@register_operator
def gelu_backward(x: Tensor, bias: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of `x`, the forward result, and each program's sum for the bias."""
    rows, channels = x.numel() // bias.numel(), bias.numel()
    column_blocks = ceil_div(channels, _WIDTH)
    groups = min(ceil_div(rows, _ROWS), ceil_div(launcher.TARGET_PROGRAM_COUNT, column_blocks))
    grad_x, sums = torch.empty_like(x), x.new_empty(groups, channels, dtype=torch.float32)
    out = torch.empty_like(x)
    arguments = x, bias, grad_out, grad_x, out, sums, rows, channels, groups
    launcher.launch_kernel(
        load_kernels("gelu").bias_gelu_backward_kernel,
        groups * column_blocks,
        *arguments,
        **_CONSTANTS,
    )
    return grad_x, out, sums

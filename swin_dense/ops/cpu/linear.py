"""Linear layers on a CPU, through the matrix library that is measured faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modes import disable_autocast, get_compute_dtype, is_eager_mode
from .autotune import CpuAlgorithms, get_cpu_algorithms
from .matmul import matmul_nt, matmul_tn

# Below this, a call of oneDNN costs more than it saves.
_MIN_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu_first: bool = False) -> Tensor:
    """Return `F.linear` of `x`, or with `gelu_first` of `F.gelu(x)`, which backward recomputes."""
    if not (x.is_cpu and is_eager_mode()):
        return F.linear(F.gelu(x) if gelu_first else x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).to(get_compute_dtype(x))
    weight, bias = weight.to(rows.dtype), bias if bias is None else bias.to(rows.dtype)
    return _Linear.apply(rows, weight, bias, gelu_first).view(*x.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
        is_optimized = x.dtype == torch.float32 and len(x) >= _MIN_ROWS
        ctx.algorithms = get_cpu_algorithms() if is_optimized else CpuAlgorithms()
        ctx.gelu = gelu
        ctx.save_for_backward(x, weight)
        with disable_autocast(x):
            return matmul_nt(ctx.algorithms.output, F.gelu(x) if gelu else x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        # Second-order gradients need standard operators.
        algorithms = CpuAlgorithms() if torch.is_grad_enabled() else ctx.algorithms
        grad_x = grad_weight = None
        with disable_autocast(x):
            if ctx.needs_input_grad[0]:
                grad_x = matmul_nt(algorithms.input_gradient, grad, weight.T)
                grad_x = torch.ops.aten.gelu_backward(grad_x, x) if ctx.gelu else grad_x
            if ctx.needs_input_grad[1]:
                x = F.gelu(x) if ctx.gelu else x
                grad_weight = matmul_tn(algorithms.weight_gradient, grad, x)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None

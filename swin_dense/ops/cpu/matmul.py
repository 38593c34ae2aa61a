"""Matrix products on a CPU, through oneDNN or BLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor


def matmul_nt(onednn: bool, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    if not onednn:
        return F.linear(x, weight, bias)
    # oneDNN accepts a transposed weight without a copy, but no other strides.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = bias if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def matmul_tn(onednn: bool, a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. For oneDNN the narrower one is copied."""
    if not onednn:
        return a.T @ b
    return matmul_nt(True, a.T, b.T) if a.shape[1] <= b.shape[1] else matmul_nt(True, b.T, a.T).T

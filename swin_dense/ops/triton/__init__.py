"""The Triton kernels as differentiable functions, and where they can run."""

import importlib.util
import os
import shutil

import torch

from .attention import compute_attention
from .block import BlockOptions, BlockTensors, cast_together, run_block
from .norm import NormOptions, layer_norm

__all__ = [
    "BlockOptions",
    "BlockTensors",
    "NormOptions",
    "cast_together",
    "compute_attention",
    "get_unsupported_reason",
    "layer_norm",
    "run_block",
]

SUPPORTED_WINDOW_SIZES = range(4, 33)
MAX_HEAD_DIM = 64
_MIN_CAPABILITY = (8, 0)
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def get_unsupported_reason(
    device: torch.device, dtype: torch.dtype, window: int = 7, head_width: int = 32
) -> str | None:
    """Why the kernels cannot run this case, or None if they can."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not (is_nvidia or (is_interpreted and device.type == "cpu")):
        return "the kernels need an NVIDIA GPU"
    if is_nvidia and torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return "Triton needs compute capability 8.0 or later"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if not (is_interpreted or os.environ.get("CC") or any(map(shutil.which, ("gcc", "clang")))):
        return "Triton needs gcc or clang, and neither is installed"
    if window not in SUPPORTED_WINDOW_SIZES or head_width > MAX_HEAD_DIM:
        return f"the kernels take windows of 4 to 32 and heads up to {MAX_HEAD_DIM} wide"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels do not take {dtype}"
    if is_interpreted and dtype == torch.bfloat16:
        return "Triton's interpreter gets bfloat16 wrong"
    return None

"""Queries of PyTorch's execution mode (eager, traced, exported) and precision."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_eager_mode() -> bool:
    """Return False under compilers, tracers and transforms, which need standard operators."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed())


def is_transformed() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the import of dynamo, which is slow."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Up to torch 2.11, dynamo replaces a traced call of `is_exporting` with True, even in
# `torch.compile`. This decorator makes it call the real function.
@assume_constant_result
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def apply_in_backward(function: Any, *args: Any) -> Any:
    """Apply an autograd `function` in a backward pass, which `vmap` may have batched.

    torch.func rejects `function.apply`, but supports the standard operators of its `forward`.
    """
    return function.forward(SimpleNamespace(), *args) if is_transformed() else function.apply(*args)


def is_capturing() -> bool:
    """Return whether the current CUDA stream is recording a graph."""
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast casts `x` in a matrix product, or None."""
    device = x.device.type
    is_cast = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else None


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product or convolution of `x`."""
    return get_autocast_dtype(x) or x.dtype


def promote_to_float32(x: Tensor) -> Tensor:
    """Return `x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def disable_autocast(x: Tensor) -> torch.autocast:
    """Return a context that disables autocast on the device of `x`."""
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def prefers_channels_last(x: Tensor) -> bool:
    """Return True on a CPU, and on a GPU if autocast copies `x` anyway."""
    return x.is_cpu or get_compute_dtype(x) != x.dtype


def to_channels_last(x: Tensor) -> Tensor:
    """Cast a convolution input (B, C, H, W) and convert it to channels-last in one pass."""
    if is_transformed():
        return x  # vmap supports only the default memory format.
    layout = torch.channels_last
    return x.to(get_compute_dtype(x), memory_format=layout).contiguous(memory_format=layout)


def copy_to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy tensors of one dtype to a device at once, without waiting for a GPU's earlier work."""
    if device.type == "cpu":
        return [tensor.cpu() for tensor in tensors]
    if is_capturing():
        raise RuntimeError("A CUDA graph cannot record an upload from temporary host memory.")
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    chunks = flat.to(device, non_blocking=device.type == "cuda").split([t.numel() for t in tensors])
    return [chunk.view(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]


def is_synchronized_batch_norm(module: torch.nn.Module) -> bool:
    """Return whether `module` is a batch norm that shares its statistics with other processes."""
    distributed = torch.distributed
    if not (isinstance(module, torch.nn.SyncBatchNorm) and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether a call of `module` runs a hook of its own."""
    return any(getattr(module, name) for name in HOOK_ATTRIBUTES)

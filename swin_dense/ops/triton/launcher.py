"""What the kernels' launchers share."""

import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...utils.cache import get_cache_dir, is_writable

# Enough programs to fill a large GPU several times; more would only lengthen the final sums.
TARGET_PROGRAM_COUNT = 1024
_compiled_kernels: dict[Any, tuple[Any, list[Any]]] = {}


def register_operator[T](
    function: Callable[..., T], mutates: tuple[str, ...] = ()
) -> Callable[..., T]:
    """Register a launcher as `torch.ops.swin_dense.NAME`, for compilers and dispatch modes.

    Plain eager calls bypass the dispatcher, which costs about as much host time as the launch.
    """
    name = f"swin_dense::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
    torch.library.impl(name, "default", function)
    registered = getattr(torch.ops.swin_dense, function.__name__).default

    def call(*args: Any) -> T:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return registered(*args)  # type: ignore[no-any-return]
        return function(*args)

    return call


def launch_kernel(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Launch `kernel` on the device of the first argument.

    Triton spends most of a launch on finding the compiled kernel, so that result is kept here.
    """
    device = arguments[0].get_device()
    key = kernel.fn, device, *constants.items(), *_describe_arguments(arguments)
    if (cached := _compiled_kernels.get(key)) and device == torch._C._cuda_getDevice():
        compiled, values = cached
        stream = torch._C._cuda_getCurrentRawStream(device)
        compiled[programs, 1, 1](*arguments, *values, stream=stream)
        return
    use_writable_compiler_cache()
    with torch.cuda.device_of(arguments[0]):
        compiled = kernel[(programs,)](*arguments, **{"enable_fp_fusion": True} | constants)
    # The interpreter compiles nothing.
    if compiled is not None:
        names = kernel.arg_names[len(arguments) :]
        _compiled_kernels[key] = compiled, [constants[name] for name in names]


def _describe_arguments(arguments: tuple[Any, ...]) -> list[Any]:
    """Return every property of `arguments` on which Triton may specialize a kernel."""
    return [
        (x == 1, x % 16 == 0, x.bit_length() > 31)
        if (kind := type(x)) is int
        else kind
        if x is None or kind is float
        else tuple(_describe_arguments(x))
        if kind is tuple
        else (x.dtype, x.data_ptr() % 16)
        for x in arguments
    ]


@functools.cache
def load_kernels(name: str) -> Any:
    """Return the module `kernels.NAME`, which imports Triton."""
    return importlib.import_module(f".kernels.{name}", __package__)


@functools.cache
def get_major_version(device: torch.device) -> int:
    """Return the major compute capability of `device`, or 0 in Triton's interpreter."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


@functools.cache
def use_writable_compiler_cache() -> None:
    """Triton cannot compile without one, and a home directory may be read-only."""
    usual = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton/cache")
    if "TRITON_CACHE_DIR" not in os.environ and not is_writable(usual):
        os.environ["TRITON_CACHE_DIR"] = str(get_cache_dir() / "triton")


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()

"""Selection of the fastest algorithm for each layer type on this CPU, measured once.

Depending on the processor, BLAS or oneDNN can take half the other's time, and the faster one
differs between forward and backward.
"""

import functools
import os
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ...utils.cache import get_cached_result
from ...utils.timing import time_interleaved
from . import winograd
from .matmul import matmul_nt, matmul_tn

# Rows, inputs and outputs of layers from Swin-T's first and third stages.
_TIMED_SHAPES = ((2048, 96, 384), (512, 1536, 384))
# The minimum channels of a wide and of a narrow convolution, and the minimum pixels of a large map.
WIDE_CHANNELS, NARROW_CHANNELS, LARGE_MAP_PIXELS = 256, 128, 128 * 128
_ROUNDS = 4
# PyTorch's default is kept for a smaller gain, so that noise seldom changes the result.
_MIN_SPEEDUP = 1.06
_ISA_LIMIT_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


class CpuAlgorithms(NamedTuple):
    # Which of a linear layer's three products go through oneDNN.
    output: bool = False
    input_gradient: bool = False
    weight_gradient: bool = False
    # Which 3x3 convolutions take Winograd's method.
    wide: bool = False
    narrow: bool = False
    # Whether a wide one's weight gradient does: on any map, and on a large one.
    small_map_gradient: bool = False
    large_map_gradient: bool = False


_chosen: CpuAlgorithms | None = None


def get_cpu_algorithms() -> CpuAlgorithms:
    """Return the selection. It is fixed on first use, because algorithms round differently."""
    global _chosen
    if is_in_torch_dispatch_mode():
        return CpuAlgorithms()  # A FLOP counter supports only standard operators.
    _chosen = _chosen or autotune_cpu_algorithms()
    return _chosen


def set_cpu_algorithms(algorithms: CpuAlgorithms) -> None:
    """Fix the selection for this process, for example to that of a resumed run."""
    global _chosen
    _chosen = algorithms


def autotune_cpu_algorithms() -> CpuAlgorithms:
    """Measure the fastest algorithms, or return the cached result for this processor."""
    conditions = get_processor_info() | {"algorithms": CpuAlgorithms._fields}
    return CpuAlgorithms(
        **get_cached_result("cpu", conditions, lambda: _measure_algorithms()._asdict(), seconds=30)
    )


def get_processor_info() -> dict[str, Any]:
    """Return everything that the measurement depends on."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return {
        "name": capabilities.get("cpu_name") or platform.node(),
        "features": sorted(name for name, value in capabilities.items() if value is True),
        "limits": [os.environ.get(name) for name in _ISA_LIMIT_VARIABLES],
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _measure_algorithms() -> CpuAlgorithms:
    if not torch.backends.mkldnn.is_available():
        return CpuAlgorithms()
    # Until it has freed a large block, malloc unmaps small ones, and page faults are timed.
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")
    layers = [
        (_make_input(rows, outputs), _make_input(rows, inputs), _make_input(outputs, inputs))
        for rows, inputs, outputs in _TIMED_SHAPES
    ]
    use_onednn = (
        _is_faster(matmul_nt, [(x, weight) for _, x, weight in layers]),
        _is_faster(matmul_nt, [(grad, weight.T) for grad, _, weight in layers]),
        _is_faster(matmul_tn, [(grad, x) for grad, x, _ in layers]),
    )
    wide, narrow = (_make_input(n, n, 3, 3) for n in (WIDE_CHANNELS, NARROW_CHANNELS))
    regions = _make_input(40, 14, 14, WIDE_CHANNELS)
    large = _make_input(1, 128, LARGE_MAP_PIXELS // 128, WIDE_CHANNELS)
    kernel = functools.cache(winograd.transform_kernel)
    on_small_maps = _is_faster(_run_kernel_gradient, [(regions, wide, use_onednn[2])])
    return CpuAlgorithms(
        *use_onednn,
        _is_faster(_run_convolution, [(regions, wide, kernel)]),
        _is_faster(_run_convolution, [(_make_input(1, 64, 128, NARROW_CHANNELS), narrow, kernel)]),
        on_small_maps,
        on_small_maps or _is_faster(_run_kernel_gradient, [(large, wide, use_onednn[2])]),
    )


def _make_input(*shape: int) -> Tensor:
    """Not random, which would advance the caller's generator."""
    return torch.full(shape, 0.5, dtype=torch.float32, device="cpu")


def _run_convolution(use_winograd: bool, x: Tensor, weight: Tensor, kernel: Any) -> Tensor:
    if use_winograd:
        return winograd.convolve(x, kernel(weight, winograd.count_band_tiles(x.shape)))
    return torch.conv2d(x.permute(0, 3, 1, 2), weight, padding=1)


def _run_kernel_gradient(use_winograd: bool, x: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    if use_winograd:
        return winograd.compute_kernel_gradient(x, x, onednn)
    x = x.permute(0, 3, 1, 2)
    return conv2d_weight(x, weight.shape, x, padding=1)


def _is_faster(compute: Callable[..., Tensor], cases: list[Any]) -> bool:
    """Return whether `compute(True, *case)` is faster than `compute(False, *case)`."""
    default_seconds = candidate_seconds = 0.0
    for case in cases:
        calls = {str(flag): functools.partial(compute, flag, *case) for flag in (False, True)}
        try:
            # The best round is the one that other processes disturbed least.
            first, second = time_interleaved(calls, _ROUNDS).values()
        except (RuntimeError, AttributeError):
            return False  # This build of PyTorch lacks the operator.
        default_seconds += first.best
        candidate_seconds += second.best
    return default_seconds > _MIN_SPEEDUP * candidate_seconds

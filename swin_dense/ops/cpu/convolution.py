"""Convolutions of channels-last maps on a CPU, by the algorithm that is measured fastest."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from ..modes import disable_autocast, get_compute_dtype, is_eager_mode
from . import winograd
from .autotune import LARGE_MAP_PIXELS, NARROW_CHANNELS, WIDE_CHANNELS, get_cpu_algorithms
from .linear import linear

# The minimum fraction of the computed pixels that are not padding.
_MIN_UTILIZATION = 0.7
# Below this, transforming the kernel costs more than it saves.
_MIN_PIXELS = 4096
_MIN_POINTWISE_PIXELS = 256
# The transformed kernel is four times the weight's size.
_MAX_CHANNEL_PAIRS = 2**20
# For each layer that last ran without gradients: its weight, and the kernel for each band size.
_kernel_cache: WeakKeyDictionary[nn.Module, tuple[Tensor, dict[int, Tensor]]] = WeakKeyDictionary()


def is_cpu_optimized(x: Tensor, weight: Tensor) -> bool:
    """Return whether the CPU operators apply: eager mode, float32 and a non-empty input."""
    is_float = get_compute_dtype(x) == weight.dtype == x.dtype == torch.float32
    return is_eager_mode() and x.is_cpu and is_float and x.numel() > 0


def has_optimized_layout(x: Tensor, weight: Tensor) -> bool:
    """Return whether `is_cpu_optimized` and `x` is a channels-last (B, C, H, W) map."""
    is_map = is_cpu_optimized(x, weight) and x.dim() == 4
    return is_map and x.is_contiguous(memory_format=torch.channels_last)


def conv1x1(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve `x` (B, C, H, W) with `weight` (K, C, 1, 1), as a linear layer if that is faster."""
    if not has_optimized_layout(x, weight) or x[:, 0].numel() < _MIN_POINTWISE_PIXELS:
        return F.conv2d(x, weight, bias)
    return linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None, owner: nn.Module) -> Tensor:
    """Convolve `x` (B, C, H, W) with `weight` (K, C, 3, 3) and a padding of 1.

    Without gradients, the transformed Winograd kernel is cached for the module `owner`.
    """
    if has_optimized_layout(x, weight) and x.shape[1] == weight.shape[1]:
        pixels, is_training = _to_nhwc(x), torch.is_grad_enabled()
        if is_training:
            _kernel_cache.pop(owner, None)
        if _should_use_winograd(pixels, weight, is_cached=not is_training):
            if is_training:
                return _Winograd.apply(x, weight, bias)
            kernel = _get_cached_kernel(owner, weight, winograd.count_band_tiles(pixels.shape))
            return winograd.convolve(pixels, kernel, bias).permute(0, 3, 1, 2)
        if weight.numel() > x.numel() + x[:, 0].numel() * len(weight):
            # PyTorch would copy the weight to the map's layout, and the map is the smaller.
            planar = F.conv2d(x.contiguous(), weight, bias, padding=1)
            return planar.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, padding=1)


def _should_use_winograd(x: Tensor, weight: Tensor, is_cached: bool) -> bool:
    pixel_count, channels = x.shape[:3].numel(), min(weight.shape[:2])
    return (
        channels >= NARROW_CHANNELS
        and weight.shape[:2].numel() <= _MAX_CHANNEL_PAIRS
        and pixel_count >= _MIN_UTILIZATION * winograd.count_padded_pixels(x.shape)
        and (pixel_count >= _MIN_PIXELS or (is_cached and channels >= WIDE_CHANNELS))
        and (
            get_cpu_algorithms().wide if channels >= WIDE_CHANNELS else get_cpu_algorithms().narrow
        )
    )


def _should_use_winograd_gradient(x: Tensor, weight: Tensor) -> bool:
    is_large = x.shape[1] * x.shape[2] >= LARGE_MAP_PIXELS
    if min(weight.shape[:2]) < WIDE_CHANNELS or x.shape[:3].numel() < 2 * _MIN_PIXELS:
        return False
    algorithms = get_cpu_algorithms()
    return algorithms.large_map_gradient if is_large else algorithms.small_map_gradient


def _get_cached_kernel(owner: nn.Module, weight: Tensor, tiles: int) -> Tensor:
    # Compare values, because a write through `.data`, as in an EMA, does not change the version.
    entry = _kernel_cache.get(owner)
    if entry is None or not torch.equal(entry[0], weight):
        entry = _kernel_cache[owner] = weight.detach().clone(), {}
    if tiles not in entry[1]:
        entry[1][tiles] = winograd.transform_kernel(entry[0], tiles)
    return entry[1][tiles]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pixels = _to_nhwc(x)
    kernel = winograd.transform_kernel(weight, winograd.count_band_tiles(pixels.shape))
    return winograd.convolve(pixels, kernel, bias).permute(0, 3, 1, 2)


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Not a view, whose gradient would be copied after an activation in place.
        return _convolve(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_x = grad_weight = None
        # Second-order gradients need standard operators.
        is_first_order = not torch.is_grad_enabled()
        with disable_autocast(x):
            if ctx.needs_input_grad[0] and is_first_order:
                grad_x = _convolve(grad, weight.flip(2, 3).transpose(0, 1))
            elif ctx.needs_input_grad[0]:
                grad_x = F.conv_transpose2d(grad, weight, padding=1)
            if (
                ctx.needs_input_grad[1]
                and is_first_order
                and _should_use_winograd_gradient(_to_nhwc(x), weight)
            ):
                onednn = get_cpu_algorithms().weight_gradient
                grad_weight = winograd.compute_kernel_gradient(_to_nhwc(x), _to_nhwc(grad), onednn)
            elif ctx.needs_input_grad[1]:
                grad_weight = conv2d_weight(x, weight.shape, grad, padding=1)
        grad_bias = _to_nhwc(grad).flatten(0, 2).sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias

"""Replacement of an upstream module's layers with CPU-optimized subclasses."""

from typing import Any, ClassVar

import torch
from mmcv import cnn
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..ops.cpu.convolution import is_cpu_optimized
from ..ops.cpu.layers import Conv2d, Linear


class ConvModule(cnn.ConvModule):
    """Runs in place after the convolution, since allocation costs more than the arithmetic."""

    def forward(self, x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        is_default_order = activate and norm and self.order == ("conv", "norm", "act")
        if not is_default_order or self.efficient_conv_bn_eval_forward:
            return super().forward(x, activate, norm)
        return apply_norm_and_activation(self, super().forward(x, activate=False, norm=False))


def apply_norm_and_activation(module: Any, x: Tensor) -> Tensor:
    """Apply the norm and activation of a `ConvModule` to `x`, which may be overwritten."""
    norm = module.norm
    in_place = is_cpu_optimized(x, module.conv.weight) and not module.conv._forward_hooks
    is_frozen = isinstance(norm, _BatchNorm) and norm.track_running_stats and not norm.training
    is_foldable = is_frozen and norm.affine and not norm._forward_hooks
    if in_place and is_foldable and not torch.is_grad_enabled():
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        torch.addcmul(shift[:, None, None], x, scale[:, None, None], out=x)
    elif norm is not None:
        x = norm(x)
    if not module.with_activation:
        return x
    is_relu = type(module.activate) is nn.ReLU and not module.activate._forward_hooks
    return nn.functional.relu(x, inplace=True) if in_place and is_relu else module.activate(x)


class CpuOptimizedMixin:
    """Precedes an upstream module in a class's bases. Replaces all but a backbone's layers."""

    layer_replacements: ClassVar[dict[type, type]] = {
        nn.Conv2d: Conv2d,
        nn.Linear: Linear,
        cnn.Linear: Linear,
        cnn.ConvModule: ConvModule,
    }

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name, layer in self.named_modules():
            if not name.startswith("backbone."):
                layer.__class__ = self.layer_replacements.get(type(layer), type(layer))

"""The layers around attention: patch embedding and merging, norms, activations, drop path."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import gather_attention
from ..ops.modes import is_eager_mode, is_exporting, to_channels_last
from ..ops.sizes import ceil_div
from .spec import SwinSpec


def build_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """Return a plain `nn.Linear`, the type that quantizers match, with Swin's initialization."""
    # Not `nn.utils.skip_init`, which imports sympy.
    layer = nn.Linear(in_features, out_features, bias, device="meta")
    layer.weight = nn.Parameter(torch.empty(out_features, in_features))
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        layer.bias = nn.Parameter(torch.zeros(out_features))
    return layer


def build_layer_norm(spec: SwinSpec, width: int) -> nn.LayerNorm:
    """Return the LayerNorm of `spec.norm_cfg` over `width` channels."""
    norm = nn.LayerNorm(width, eps=spec.norm_cfg.get("eps", 1e-5))
    return norm.requires_grad_(spec.norm_cfg.get("requires_grad", True))


def build_activation(spec: SwinSpec) -> nn.Module:
    """Return the activation of `spec.act_cfg`."""
    if spec.act_cfg["type"] == "GELU":
        return nn.GELU(spec.act_cfg.get("approximate", "none"))
    from mmcv.cnn import build_activation_layer

    return build_activation_layer(dict(spec.act_cfg))


class DropPath(nn.Module):
    """Stochastic depth: training drops a branch for a random fraction of the samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        factors = self.sample_keep_factors(branch)
        return branch if factors is None else branch * factors[:, None, None, None]

    def sample_uniform(self, x: Tensor) -> Tensor | None:
        """Return (B,) uniform values, or None if inactive. Values below `rate` drop a sample."""
        is_active = self.training and self.rate
        return torch.rand(x.shape[0], dtype=torch.float32, device=x.device) if is_active else None

    def sample_keep_factors(self, x: Tensor) -> Tensor | None:
        """Return (B,) factors, each 0 or 1 / (1 - rate), or None if inactive."""
        samples = self.sample_uniform(x)
        return None if samples is None else (samples >= self.rate).to(x.dtype) / (1 - self.rate)


class PatchEmbedding(nn.Module):
    """Images (B, in_channels, H, W) to tokens (B, ⌈H/4⌉, ⌈W/4⌉, C)."""

    def __init__(self, spec: SwinSpec) -> None:
        super().__init__()
        self.patch = spec.patch_size
        self.projection = nn.Conv2d(spec.in_channels, spec.embed_dims, self.patch, self.patch)
        self.norm = build_layer_norm(spec, spec.embed_dims) if spec.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.project(images))

    def project(self, images: Tensor) -> Tensor:
        """Return the tokens (B, ⌈H/4⌉, ⌈W/4⌉, C) before the norm."""
        if not is_eager_mode() or any(length % self.patch for length in images.shape[2:]):
            # The strided convolution ignores the surplus padding.
            images = F.pad(images, (0, self.patch - 1, 0, self.patch - 1))
        # Channels-last input makes the convolution write tokens in the order that blocks read.
        return self.projection(to_channels_last(images)).permute(0, 2, 3, 1)


class PatchMerging(nn.Module):
    """(B, H, W, C) to (B, ⌈H/stride⌉, ⌈W/stride⌉, 2C). SwinV2 normalizes after the reduction."""

    def __init__(self, spec: SwinSpec, stage: int, post_norm: bool) -> None:
        super().__init__()
        self.stride, self.post_norm = spec.stage_strides[stage + 1], post_norm
        width = spec.widths[stage]
        norm_width = 2 * width if post_norm else 4 * width
        self.norm = build_layer_norm(spec, norm_width) if spec.patch_norm else nn.Identity()
        self.reduction = build_linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = unfold_2x2(x, self.stride)
        return self.norm(self.reduction(x)) if self.post_norm else self.reduction(self.norm(x))


def unfold_2x2(x: Tensor, stride: int) -> Tensor:
    """Map (B, H, W, C) to its 2x2 cells (B, ⌈H/stride⌉, ⌈W/stride⌉, 4C), zero-padded at the end.

    The last axis has mmdet's order: channel, row, column.
    """
    if is_exporting():
        return gather_attention.gather_2x2(x, stride).transpose(3, 4).flatten(3)
    batch, height, width, channels = x.shape
    if stride != 2:
        x = F.pad(x, (0, 0, 0, 1, 0, 1))
        corners = [
            x[:, row : row + height : stride, column : column + width : stride]
            for row in range(2)
            for column in range(2)
        ]
        return torch.stack(corners, dim=4).flatten(3)
    if not is_eager_mode() or height % 2 or width % 2:
        x = F.pad(x, (0, 0, 0, width % 2, 0, height % 2))
    x = x.reshape(batch, ceil_div(height, 2), 2, ceil_div(width, 2), 2, channels)
    if x.is_cpu and is_eager_mode():
        # A CPU's copy is five times slower with an innermost axis of length 2.
        corners = [corner for row in x.unbind(2) for corner in row.unbind(3)]
        return torch.stack(corners, dim=4).flatten(3)
    return x.permute(0, 1, 3, 5, 2, 4).flatten(3)

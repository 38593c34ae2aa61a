"""The parameters of window attention, for Swin and SwinV2."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.modes import disable_autocast
from ..ops.reference import AttentionTerms, compute_relative_position_index, gather_position_bias
from .layers import build_linear
from .spec import SwinSpec

# From a map's qkv (B, H, W, 3C) to (B, H, W, C), as `ops.reference.compute_attention`.
AttentionFunction = Callable[[Tensor, AttentionTerms], Tensor]


class WindowAttention(nn.Module):
    """Multi-head attention within shifted windows: (B, H, W, C) to (B, H, W, C)."""

    def __init__(
        self, spec: SwinSpec, stage: int, shift: int, attn_fn: AttentionFunction, qkv_bias: bool
    ) -> None:
        super().__init__()
        self.width = width = spec.widths[stage]
        self.window, self.shift, self.attn_fn = spec.window_size, shift, attn_fn
        self.attn_drop_rate = spec.attn_drop_rate
        self.qkv = build_linear(width, 3 * width, bias=qkv_bias)
        self.proj = build_linear(width, width)
        self.proj_drop = nn.Dropout(spec.drop_rate)
        # Unused, but saved so that mmdet's Swin loads our checkpoints strictly.
        self.register_buffer(
            "relative_position_index", compute_relative_position_index(self.window)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_drop(self.proj(self.attn_fn(*self.project_tokens(x))))

    def project_tokens(self, x: Tensor) -> tuple[Tensor, AttentionTerms]:
        """Return the qkv (..., 3C) of the tokens `x` (..., C), and this layer's other terms."""
        qkv = self.add_bias(self.qkv(x))
        # A padded token is zero. Calling `forward` keeps it out of the layer's hooks.
        padding = self.add_bias(self.qkv.forward(x.new_zeros(1, 1, 1, x.shape[-1]))).flatten()
        table, scale = self.get_table_and_scale()
        return qkv, self._build_terms(gather_position_bias(table, self.window), scale, padding)

    @classmethod
    def compute_terms(cls, layers: Sequence[Any], dtype: torch.dtype) -> list[AttentionTerms]:
        """Return the terms of a stage's `layers`, computed in one batch.

        Each `padding`, in `dtype`, is also the complete bias of its layer's qkv projection.
        """
        tables, scales, paddings = cls.stack_parameters(layers)
        biases = gather_position_bias(tables, layers[0].window)
        columns = zip(layers, biases.unbind(), scales, paddings.to(dtype).unbind(), strict=True)
        return [layer._build_terms(*values) for layer, *values in columns]

    def add_bias(self, qkv: Tensor) -> Tensor:
        """Add to `qkv` (..., 3C) the bias that the projection itself does not have."""
        return qkv

    def get_table_and_scale(self) -> tuple[Tensor, float | Tensor]:
        """Return the position bias table ((2M - 1)², heads), and the scale of the logits."""
        raise NotImplementedError

    @staticmethod
    def stack_parameters(layers: Sequence[Any]) -> tuple[Tensor, Any, Tensor]:
        """Return the tables, scales and qkv biases of `layers`, stacked on a new first axis."""
        raise NotImplementedError

    def _build_terms(self, bias: Tensor, scale: float | Tensor, padding: Tensor) -> AttentionTerms:
        dropout = self.attn_drop_rate if self.training else 0.0
        return AttentionTerms(self.window, self.shift, bias, scale, padding, dropout)


class DotProductAttention(WindowAttention):
    """Swin: scaled dot products, and a learned bias for each offset."""

    def __init__(self, spec: SwinSpec, stage: int, shift: int, attn_fn: AttentionFunction) -> None:
        super().__init__(spec, stage, shift, attn_fn, spec.qkv_bias)
        heads = spec.num_heads[stage]
        self.scale = spec.qk_scale or (spec.widths[stage] // heads) ** -0.5
        offsets = (2 * self.window - 1) ** 2
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(offsets, heads))

    def get_table_and_scale(self) -> tuple[Tensor, float]:
        return self.relative_position_bias_table, self.scale

    @staticmethod
    def stack_parameters(layers: Sequence[Any]) -> tuple[Tensor, Any, Tensor]:
        # `torch.stack` would give each table a transposed gradient, which DDP warns about.
        (tables,) = _stack_attributes(layers, "relative_position_bias_table")
        biases = [layer.qkv.bias for layer in layers]
        biases = [tables.new_zeros(3 * layers[0].width) if x is None else x for x in biases]
        return tables, [layer.scale for layer in layers], torch.stack(biases)


class CosineAttention(WindowAttention):
    """SwinV2: scaled cosines, and a position bias that a small network computes."""

    relative_coords_table: Tensor

    def __init__(
        self,
        spec: SwinSpec,
        stage: int,
        shift: int,
        attn_fn: AttentionFunction,
        pretrained_window: int,
    ) -> None:
        super().__init__(spec, stage, shift, attn_fn, qkv_bias=False)
        width, heads = spec.widths[stage], spec.num_heads[stage]
        self.q_bias = nn.Parameter(torch.zeros(width)) if spec.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(width)) if spec.qkv_bias else None
        self.logit_scale = nn.Parameter(torch.full((heads, 1, 1), math.log(10)))
        self.cpb_mlp = nn.Sequential(
            build_linear(2, 512), nn.ReLU(), build_linear(512, heads, bias=False)
        )
        # Saved, so that a checkpoint records the pretrained window that its weights assume.
        coordinates = compute_log_spaced_coordinates(self.window, pretrained_window)
        self.register_buffer("relative_coords_table", coordinates)

    def add_bias(self, qkv: Tensor) -> Tensor:
        return qkv + self._stack_qkv_biases([self])[0].to(qkv.dtype)

    def get_table_and_scale(self) -> tuple[Tensor, Tensor]:
        with disable_autocast(self.logit_scale):
            outputs = self.cpb_mlp(self.relative_coords_table.flatten(0, 2))
            return _bound_bias_and_scale(outputs, self.logit_scale)

    @staticmethod
    def stack_parameters(layers: Sequence[Any]) -> tuple[Tensor, Any, Tensor]:
        weights = (f"cpb_mlp.{name}" for name in ("0.weight", "0.bias", "2.weight"))
        inputs, logit_scales, weight1, bias, weight2 = _stack_attributes(
            layers, "relative_coords_table", "logit_scale", *weights
        )
        with disable_autocast(inputs):
            hidden = torch.baddbmm(bias[:, None], inputs.detach().flatten(1, 3), weight1.mT).relu_()
            tables, scales = _bound_bias_and_scale(hidden @ weight2.mT, logit_scales)
        return tables, scales, CosineAttention._stack_qkv_biases(layers)

    @staticmethod
    def _stack_qkv_biases(layers: Sequence[Any]) -> Tensor:
        """Return (layers, 3C). The key projection has no bias."""
        zeros = layers[0].logit_scale.new_zeros(layers[0].width)
        biases = [bias for layer in layers for bias in (layer.q_bias, None, layer.v_bias)]
        return torch.cat([zeros if bias is None else bias for bias in biases]).view(len(layers), -1)


def compute_log_spaced_coordinates(window: int, pretrained_window: int) -> Tensor:
    """Return the input of SwinV2's position MLP for each offset: (1, 2M - 1, 2M - 1, 2)."""
    # On the meta device, where configs are checked, this arithmetic would import the compiler.
    offsets = 8 * torch.arange(1 - window, window, device="cpu") / (pretrained_window - 1)
    spaced = offsets.sign() * torch.log2(1 + offsets.abs()) / 3
    coordinates = torch.stack(torch.meshgrid(spaced, spaced, indexing="ij"), dim=-1)[None]
    return coordinates.to(torch.get_default_device())


def _bound_bias_and_scale(outputs: Tensor, logit_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return SwinV2's position bias from the MLP's `outputs`, and its scale (..., heads)."""
    return 16 * outputs.sigmoid(), logit_scale.flatten(-3).clamp(max=math.log(100)).exp()


def _stack_attributes(layers: Sequence[nn.Module], *names: str) -> list[Tensor]:
    """Return, for each name, that tensor of all `layers` stacked, using a single copy."""
    groups = [list(map(attrgetter(name), layers)) for name in names]
    flat = torch._C._nn.flatten_dense_tensors([tensor for group in groups for tensor in group])
    chunks = flat.split_with_sizes([len(layers) * group[0].numel() for group in groups])
    return [chunk.view(-1, *group[0].shape) for chunk, group in zip(chunks, groups, strict=True)]

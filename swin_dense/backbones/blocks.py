"""Transformer blocks and stages. Each takes and returns (B, H, W, C)."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops.modes import is_transformed
from .attention import AttentionFunction, CosineAttention, DotProductAttention, WindowAttention
from .layers import DropPath, build_activation, build_layer_norm, build_linear
from .spec import SwinSpec, SwinV2Spec


class SwinBlock(nn.Module):
    """Window attention and an MLP, each a pre-norm residual branch. Odd blocks shift."""

    post_norm: ClassVar[bool] = False

    def __init__(
        self, spec: SwinSpec, stage: int, index: int, drop_path: float, attn_fn: AttentionFunction
    ) -> None:
        super().__init__()
        width = spec.widths[stage]
        mlp_width = int(spec.mlp_ratio * width)
        shift = spec.window_size // 2 if index % 2 else 0
        # The nesting gives the parameters mmdet's names.
        self.norm1 = build_layer_norm(spec, width)
        self.attn = nn.Sequential(
            OrderedDict(w_msa=self.build_attention(spec, stage, shift, attn_fn))
        )
        self.norm2 = build_layer_norm(spec, width)
        expand = nn.Sequential(
            build_linear(width, mlp_width), build_activation(spec), nn.Dropout(spec.drop_rate)
        )
        layers = nn.Sequential(expand, build_linear(mlp_width, width), nn.Dropout(spec.drop_rate))
        self.ffn = nn.Sequential(OrderedDict(layers=layers))
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.ffn(self.norm2(x)))

    def build_attention(
        self, spec: SwinSpec, stage: int, shift: int, attn_fn: AttentionFunction
    ) -> WindowAttention:
        return DotProductAttention(spec, stage, shift, attn_fn)

    @property
    def attention(self) -> WindowAttention:
        # Every forward pass reads these, and `Module.__getattr__` is slow.
        return self._modules["attn"]._modules["w_msa"]  # type: ignore[union-attr,return-value]

    @property
    def mlp_layers(self) -> tuple[nn.Linear, nn.Linear]:
        layers: Any = self._modules["ffn"]._modules["layers"]._modules  # type: ignore[union-attr]
        return layers["0"]._modules["0"], layers["1"]


class SwinV2Block(SwinBlock):
    """Cosine attention, and norms on the branches' outputs instead of their inputs."""

    post_norm = True

    def __init__(
        self, spec: SwinV2Spec, stage: int, index: int, drop_path: float, attn_fn: AttentionFunction
    ) -> None:
        super().__init__(spec, stage, index, drop_path, attn_fn)
        nn.init.zeros_(self.norm1.weight)
        nn.init.zeros_(self.norm2.weight)
        has_extra_norm = spec.extra_norm_every and (index + 1) % spec.extra_norm_every == 0
        self.norm3 = build_layer_norm(spec, spec.widths[stage]) if has_extra_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.norm1(self.attn(x)))
        return self.norm3(x + self.drop_path(self.norm2(self.ffn(x))))

    def build_attention(
        self, spec: SwinSpec, stage: int, shift: int, attn_fn: AttentionFunction
    ) -> WindowAttention:
        assert isinstance(spec, SwinV2Spec)
        windows = spec.pretrained_window_sizes
        pretrained_window = (windows and windows[stage]) or spec.window_size
        return CosineAttention(spec, stage, shift, attn_fn, pretrained_window)


class Stage(nn.Module):
    """Blocks of one width, and the merging that leads to the next stage."""

    def __init__(self, blocks: list[SwinBlock], downsample: nn.Module | None, with_cp: bool):
        super().__init__()
        self.blocks: Any = nn.ModuleList(blocks)
        self.downsample = downsample
        self.with_cp = with_cp

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = self.run_block(block, x)
        return x

    def run_block(self, block: Callable[..., Any], *arguments: Any, is_random: bool = True) -> Any:
        """Return `block(*arguments)`, checkpointed if `with_cp`. `is_random` saves RNG state."""
        # torch.func does not support the saved-tensor hooks that checkpointing uses.
        if self.with_cp and torch.is_grad_enabled() and not is_transformed():
            # Reentrant checkpointing fails with DDP's `find_unused_parameters`.
            return checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=is_random)
        return block(*arguments)

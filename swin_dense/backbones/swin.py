"""Swin (arXiv 2103.14030) and SwinV2 (arXiv 2111.09883) as feature pyramids."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..ops.modes import is_transformed
from .attention_maps import compute_attention_maps
from .backends.selector import BackendChoice, BackendSelector
from .blocks import Stage, SwinBlock, SwinV2Block
from .layers import PatchEmbedding, PatchMerging, build_layer_norm
from .spec import SwinSpec, SwinV2Spec


class Swin(nn.Module):
    """Maps images (B, C, H, W) of any size to one NCHW map for each stage in `out_indices`.

    Args:
        arch: a row of the architecture table.
        backend: "auto" for the fastest verified one, or "reference", "sdpa" or "triton".
        **options: fields of `SwinSpec`, which override `arch`.
    """

    spec_type: ClassVar[type[SwinSpec]] = SwinSpec
    block_type: ClassVar[type[SwinBlock]] = SwinBlock

    def __init__(self, arch: str = "tiny", *, backend: str = "auto", **options: Any) -> None:
        super().__init__()
        self.spec = spec = self.spec_type.from_arch(arch, options)
        self.out_indices = tuple(sorted(set(spec.out_indices)))
        self.out_channels = tuple(spec.widths[stage] for stage in self.out_indices)
        self.out_strides = tuple(spec.total_strides[stage] for stage in self.out_indices)
        self.selector = BackendSelector(spec, backend)

        self.patch_embed = PatchEmbedding(spec)
        if spec.use_abs_pos_embed:
            size = spec.pretrain_img_size
            size = (size, size) if isinstance(size, int) else (size[0], size[-1])
            self.pos_grid = rows, columns = tuple(length // spec.patch_size for length in size)
            embedding = 0.02 * torch.randn(1, rows * columns, spec.embed_dims)
            self.absolute_pos_embed = nn.Parameter(embedding)
        self.drop_after_pos = nn.Dropout(spec.drop_rate)
        self.stages: Any = nn.ModuleList(self._build_stage(i) for i in range(len(spec.depths)))
        for stage in self.out_indices:
            self.add_module(f"norm{stage}", build_layer_norm(spec, spec.widths[stage]))

        self.selector.record_layer_types(self)
        for module in (*self._get_frozen_modules(), *self._get_unused_modules()):
            module.requires_grad_(False)
        if spec.use_abs_pos_embed and spec.frozen_stages >= 0:
            self.absolute_pos_embed.requires_grad_(False)
        self.train()

    @property
    def backend(self) -> str:
        return self.selector.backend

    @backend.setter
    def backend(self, name: str) -> None:
        self.selector.backend = name

    def describe_backend(self, images: Tensor) -> str:
        """Return a description of the backend that runs `images`, and the reason for it."""
        return str(self.selector.select(self, images))

    def get_attention_maps(self, images: Tensor, point: tuple[float, float]) -> list[Tensor]:
        """Return, for each block that runs, the attention probabilities of the token at `point`.

        They are computed as in evaluation mode, without gradients.

        Args:
            images: as for `forward`.
            point: (x, y), in pixels of `images`.

        Returns:
            (B, heads, H, W) on the grid of the block's stage, with the shift undone. A map sums to
            1, less the probability of any padded tokens in the window.
        """
        self._check_images(images)
        return compute_attention_maps(self, images, point)

    def train(self, mode: bool = True) -> "Swin":
        super().train(mode)
        for module in self._get_frozen_modules():
            module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        self._check_images(images)
        choice = self.selector.select(self, images)
        self.report_backend(choice)
        backend = choice.backend
        x = backend.embed(self.patch_embed, images)
        if self.spec.use_abs_pos_embed:
            x = x + self._resize_position_embedding(x.shape[1], x.shape[2])
        x = self.drop_after_pos(x)
        outputs = []
        for index in range(self.out_indices[-1] + 1):
            if index:
                x = backend.merge(self.stages[index - 1].downsample, x)
            x, output = backend.run_stage(
                self.stages[index], x, getattr(self, f"norm{index}", None)
            )
            if output is not None:
                outputs.append(output)
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self.training and is_distributed and not is_transformed():
            return _ConnectOutputs.apply(*outputs)
        return tuple(outputs)

    def report_backend(self, choice: BackendChoice) -> None:
        """Called in each forward pass, for a subclass to log."""

    def _build_stage(self, stage: int) -> Stage:
        spec = self.spec
        step = spec.drop_path_rate / max(sum(spec.depths) - 1, 1)
        offset = sum(spec.depths[:stage])
        blocks = [
            self.block_type(
                spec, stage, index, step * (offset + index), self.selector.compute_attention
            )
            for index in range(spec.depths[stage])
        ]
        merging = None
        if stage + 1 < len(spec.depths):
            merging = PatchMerging(spec, stage, isinstance(spec, SwinV2Spec))
        return Stage(blocks, merging, spec.with_cp)

    def _get_frozen_modules(self) -> list[nn.Module]:
        count = self.spec.frozen_stages
        if count < 0:
            return []
        norms = [self.get_submodule(f"norm{stage}") for stage in self.out_indices if stage < count]
        return [self.patch_embed, self.drop_after_pos, *self.stages[:count], *norms]

    def _get_unused_modules(self) -> list[nn.Module]:
        """Return the modules after the last output. DDP would wait for their gradients."""
        last = self.out_indices[-1]
        if last + 1 == len(self.stages):
            return []
        return [self.get_submodule(f"stages.{last}.downsample"), *self.stages[last + 1 :]]

    def _resize_position_embedding(self, height: int, width: int) -> Tensor:
        grid = self.absolute_pos_embed.unflatten(1, self.pos_grid).permute(0, 3, 1, 2)
        return F.interpolate(grid, (height, width), mode="bicubic").permute(0, 2, 3, 1)

    def _check_images(self, images: Tensor) -> None:
        if torch.jit.is_tracing():
            return
        channels = self.spec.in_channels
        if images.dim() != 4 or images.shape[1] != channels or not images.is_floating_point():
            raise InputError(
                f"The backbone expects normalized floating-point images of shape (batch, "
                f"{channels}, height, width), and got {images.dtype} of shape "
                f"{tuple(images.shape)}. For another number of channels, set in_channels."
            )


class SwinV2(Swin):
    """`Swin` with SwinV2's blocks. `options` are fields of `SwinV2Spec`."""

    spec_type = SwinV2Spec
    block_type = SwinV2Block


class _ConnectOutputs(torch.autograd.Function):
    """Gives unused outputs a zero gradient, so that DDP needs no `find_unused_parameters`."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients

"""The ways to run a backbone's layers. All compute the same function.

`Backend` calls each layer, so hooks and replaced layers work. Its subclasses read the parameters
instead, which lets them work on parts of a map or on several layers at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import triton as triton_ops
from ...ops.cpu import bands
from ...ops.cpu.attention import rescale_queries_and_keys
from ...ops.cpu.linear import linear
from ...ops.modes import get_autocast_dtype, get_compute_dtype
from ...ops.reference import AttentionTerms
from ...ops.sizes import ceil_div
from ..blocks import Stage, SwinBlock
from ..layers import PatchEmbedding, PatchMerging, unfold_2x2

# Enough rows for efficient matrix products, and few enough that a band stays in the cache.
_BAND_TOKENS = 3072


class Backend:
    def embed(self, layer: PatchEmbedding, images: Tensor) -> Tensor:
        return layer(images)

    def merge(self, layer: PatchMerging, x: Tensor) -> Tensor:
        return layer(x)

    def run_stage(self, stage: Stage, x: Tensor, norm: Any) -> tuple[Tensor, Tensor | None]:
        """The stage's map (B, H, W, C), and if there is a `norm`, its output (B, C, H, W)."""
        x = stage(x)
        return x, None if norm is None else norm(x).permute(0, 3, 1, 2).contiguous()


class CpuBackend(Backend):
    """For a CPU: a band of windows goes through a whole block while it is in the cache."""

    def embed(self, layer: PatchEmbedding, images: Tensor) -> Tensor:
        return _map_strips(layer, images, axis=2, stride=layer.patch)

    def merge(self, layer: PatchMerging, x: Tensor) -> Tensor:
        def merge_strip(strip: Tensor) -> Tensor:
            cells = unfold_2x2(strip, layer.stride)
            if layer.post_norm:
                return layer.norm(_apply_linear(layer.reduction, cells))
            return _apply_linear(layer.reduction, layer.norm(cells))

        # At stride 1 the cells overlap, so strips are not independent.
        if layer.stride == 1:
            return merge_strip(x)
        return _map_strips(merge_strip, x, axis=1, stride=layer.stride)

    def run_stage(self, stage: Stage, x: Tensor, norm: Any) -> tuple[Tensor, Tensor | None]:
        # The bands' gradients of a bias are added up in its own dtype.
        for block, terms in _pair_with_terms(stage, stage.blocks[0].norm1.weight.dtype):
            x = stage.run_block(functools.partial(self._run_block, block, terms), x)
        if norm is None:
            return x, None
        return x, _map_strips(norm, x, axis=1, stride=1, planar=True).permute(0, 3, 1, 2)

    def _run_block(self, block: Any, terms: AttentionTerms, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        plan = bands.plan_bands(batch, height, width, terms.window, terms.shift, _BAND_TOKENS)
        norms, factors = (
            (block.norm1, block.norm2),
            [block.drop_path.sample_keep_factors(x) for _ in range(2)],
        )

        def run(band: bands.Band, tokens: Tensor) -> Tensor:
            attention = functools.partial(self._run_attention, block, terms, band)
            branches = attention, functools.partial(self._run_mlp, block)
            for branch, norm, keep_factors in zip(branches, norms, factors, strict=True):
                added = norm(branch(tokens)) if block.post_norm else branch(norm(tokens))
                if keep_factors is None:
                    tokens = tokens + added
                else:
                    tokens = tokens.addcmul(
                        added, keep_factors[band.indices // (height * width), None]
                    )
            return block.norm3(tokens) if block.post_norm else tokens

        # `x` is this backend's own tensor, so it may be overwritten unless autograd needs it.
        return bands.map_bands(run, x, plan, in_place=not torch.is_grad_enabled())

    @staticmethod
    def _run_attention(
        block: SwinBlock, terms: AttentionTerms, band: bands.Band, x: Tensor
    ) -> Tensor:
        qkv = linear(x, block.attention.qkv.weight, terms.padding)
        if isinstance(terms.scale, Tensor) and not torch.is_grad_enabled():
            padding = terms.padding.to(qkv.dtype, copy=True)
            for tokens in (qkv, padding):
                rescale_queries_and_keys(tokens, terms.scale)
            terms = terms._replace(scale=1.0, padding=padding)
        return _apply_linear(block.attention.proj, band.windows.compute_attention(qkv, terms))

    @staticmethod
    def _run_mlp(block: SwinBlock, x: Tensor) -> Tensor:
        expand, shrink = block.mlp_layers
        hidden = _apply_linear(expand, x)
        if torch.is_grad_enabled():
            return linear(hidden, shrink.weight, shrink.bias, gelu_first=True)
        return _apply_linear(shrink, torch.ops.aten.gelu_(hidden))


class TritonBackend(Backend):
    """For a GPU: one Triton kernel does all that lies between two matrix products."""

    def embed(self, layer: PatchEmbedding, images: Tensor) -> Tensor:
        return _apply_fused_norm(layer.norm, layer.project(images))

    def merge(self, layer: PatchMerging, x: Tensor) -> Tensor:
        cells = unfold_2x2(x, layer.stride)
        if layer.post_norm:
            return _apply_fused_norm(layer.norm, layer.reduction(cells))
        return layer.reduction(_apply_fused_norm(layer.norm, cells, get_compute_dtype(x)))

    def run_stage(self, stage: Stage, x: Tensor, norm: Any) -> tuple[Tensor, Tensor | None]:
        blocks, dtype = list(stage.blocks), get_compute_dtype(x)
        is_post_norm = blocks[0].post_norm
        x = x.contiguous()
        y = x.to(dtype) if is_post_norm else triton_ops.layer_norm(x, blocks[0].norm1, dtype)
        linears = [(b.attention.qkv, b.attention.proj, *b.mlp_layers) for b in blocks]
        weights = triton_ops.cast_together(
            [layer.weight for layers in linears for layer in layers], dtype
        )
        for index, (block, terms) in enumerate(_pair_with_terms(stage, dtype)):
            next_norm = blocks[index + 1].norm1 if index + 1 < len(blocks) else None
            biases = [layer.bias for layer in linears[index][1:]]
            parameters = *weights[4 * index : 4 * index + 4], terms.padding, *biases
            draws = (sample := block.drop_path.sample_uniform)(x), sample(x)
            run = functools.partial(self._run_block, block, terms, parameters, next_norm, norm)
            x, y = stage.run_block(run, x, y, draws, is_random=False)
        return x, None if norm is None else y.permute(0, 3, 1, 2)

    @staticmethod
    def _run_block(
        block: Any,
        terms: AttentionTerms,
        parameters: Any,
        next_norm: Any,
        out_norm: Any,
        x: Tensor,
        y: Tensor,
        draws: Any,
    ) -> tuple[Tensor, Tensor]:
        """`y` is the first branch's input. Returns `x`, and the next `y` or the stage's output."""
        is_last, drop_path, dtype = next_norm is None, block.drop_path, y.dtype
        if block.post_norm:
            first, second = block.norm1, block.norm2
            # Autocast runs a norm in float32, which a post-norm sum inherits.
            total = torch.promote_types(x.dtype, first.weight.dtype)
            inner = None if dtype == total else dtype
            outer = None if is_last else inner
        else:
            # Where the stage has no output, any norm will do: only the sum is used.
            first, second = block.norm2, (out_norm or block.norm2) if is_last else next_norm
            total, inner = torch.promote_types(x.dtype, dtype), dtype
            outer = _get_norm_dtype(x) if is_last else dtype
        shared, planar = (drop_path.rate, block.post_norm), is_last and not block.post_norm
        norms = (
            triton_ops.NormOptions(first.eps, *shared, False, total, inner),
            triton_ops.NormOptions(second.eps, *shared, planar, total, outer),
        )
        scales = terms.scale.float().contiguous() if isinstance(terms.scale, Tensor) else None
        window = float(terms.scale) if scales is None else 1.0, terms.window, terms.shift
        options = triton_ops.BlockOptions(window, norms, draws)
        rest: Any = terms.bias.float().contiguous(), scales, first.weight, first.bias
        tensors = triton_ops.BlockTensors._make(
            (x, y, *parameters, *rest, second.weight, second.bias)
        )
        x, y = triton_ops.run_block(tensors, options)
        if not block.post_norm:
            return x, y
        if isinstance(block.norm3, nn.LayerNorm):
            x = _apply_fused_norm(block.norm3, x)
            y = x.to(dtype)
        is_output = is_last and out_norm is not None
        return x, _apply_fused_norm(out_norm, x, planar=True) if is_output else y


def _pair_with_terms(stage: Stage, dtype: torch.dtype) -> list[tuple[SwinBlock, AttentionTerms]]:
    layers = [block.attention for block in stage.blocks]
    return list(zip(stage.blocks, layers[0].compute_terms(layers, dtype), strict=True))


def _map_strips(
    function: Callable[[Tensor], Tensor], x: Tensor, axis: int, stride: int, planar: bool = False
) -> Tensor:
    """A map (B, H, W, C) that `function` makes from each `stride` rows of `x` independently.

    Without gradients it is made a few rows at a time, since temporaries of a whole map's size cost
    more in page faults than in arithmetic. With `planar`, its memory is laid out (B, C, H, W).
    """
    layout = (0, 3, 1, 2) if planar else (0, 1, 2, 3)
    height, width = (ceil_div(side, stride) for side in x.shape[axis : axis + 2])
    rows = height if torch.is_grad_enabled() else ceil_div(_BAND_TOKENS, len(x) * width)
    if rows >= height:
        out = function(x)
        return out.permute(layout).contiguous().permute(0, 2, 3, 1) if planar else out
    for index, strip in enumerate(map(function, x.split(rows * stride, axis))):
        if not index:
            shape = len(x), height, width, strip.shape[3]
            out = torch.empty_permuted(shape, layout, dtype=strip.dtype, device=x.device)
        out[:, index * rows : (index + 1) * rows] = strip
    return out


def _apply_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _apply_fused_norm(
    norm: nn.Module, x: Tensor, dtype: torch.dtype | None = None, planar: bool = False
) -> Tensor:
    if not isinstance(norm, nn.LayerNorm):
        return norm(x)
    return triton_ops.layer_norm(x, norm, dtype or _get_norm_dtype(x), planar)


def _get_norm_dtype(x: Tensor) -> torch.dtype:
    """A GPU's autocast runs LayerNorm in float32."""
    return torch.float32 if get_autocast_dtype(x) else x.dtype

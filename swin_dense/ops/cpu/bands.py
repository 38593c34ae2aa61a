"""Dividing a map into bands of whole windows, each small enough to stay in a CPU's cache."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..modes import apply_in_backward
from ..sdpa import PADDING_INDEX, WindowLayout, compute_window_indices, scatter_rows


class Band(NamedTuple):
    indices: Tensor  # of its tokens in the flattened (B, H, W) map, without padding
    windows: WindowLayout


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def plan_bands(
    batch: int, height: int, width: int, window: int, shift: int, band_tokens: int
) -> tuple[Band, ...]:
    """Split the windows of a (batch, height, width) map into bands of about `band_tokens`."""
    indices, regions = compute_window_indices(
        batch, height, width, window, shift, torch.device("cpu")
    )
    bands, start = [], len(regions) - len(indices)  # from the first window that has a mask
    for windows in indices.chunk(max(1, round(indices.numel() / band_tokens))):
        masked = regions[max(start, 0) : max(start + len(windows), 0)]
        start += len(windows)
        is_real = windows.flatten() != PADDING_INDEX
        tokens = windows.flatten()[is_real]
        if is_real.all():
            bands.append(Band(tokens, WindowLayout(masked)))
        else:
            rows = torch.where(is_real, is_real.cumsum(0) - 1, PADDING_INDEX)
            bands.append(Band(tokens, WindowLayout.from_slots(rows, len(tokens), masked)))
    return tuple(bands)


def map_bands(
    function: Callable[[Band, Tensor], Tensor], x: Tensor, bands: Sequence[Band], in_place: bool
) -> Tensor:
    """Replace each band's tokens (n, C) of `x` (B, H, W, C) with `function(band, tokens)`."""
    tokens = x.flatten(0, 2).contiguous()
    if not in_place:
        band_tokens = map(function, bands, _Split.apply(bands, tokens))
        return _Join.apply(bands, *band_tokens).view(x.shape)
    for band in bands:
        scatter_rows(tokens, band.indices, function(band, tokens.index_select(0, band.indices)))
    return tokens.view(x.shape)


# Each of these is the other's backward pass. Autograd's own would fill a whole map for each band.
class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bands: Sequence[Band], tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.bands = bands
        return tuple(tokens.index_select(0, band.indices) for band in bands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, apply_in_backward(_Join, ctx.bands, *grads)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bands: Sequence[Band], *band_tokens: Tensor) -> Tensor:
        ctx.bands = bands
        tokens = band_tokens[0].new_empty(sum(map(len, band_tokens)), band_tokens[0].shape[1])
        for band, values in zip(bands, band_tokens, strict=True):
            scatter_rows(tokens, band.indices, values)
        return tokens

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *apply_in_backward(_Split, ctx.bands, grad)

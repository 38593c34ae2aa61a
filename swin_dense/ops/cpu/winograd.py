"""A padded 3x3 convolution with a quarter of the products: Winograd's F(4x4, 3x3), for a CPU.

Maps are (B, H, W, C). A tile of 4x4 outputs is computed at 6x6 positions, and each position is one
matrix product over a band of tiles. The transforms on either side are sums of whole pixels.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..sdpa import scatter_rows
from ..sizes import ceil_div, round_up
from .matmul import matmul_tn

_TILE_SIZE, _PATCH_SIZE, _POSITIONS = 4, 6, 36
# With infinity. These round better than the usual 0, ±1 and ±2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_PADDING_INDEX = -1
_MOSAIC_SIDES = (1, 4)
# Padding, stride, dilation and groups of the products, as a grouped 1x1 convolution.
_CONV_OPTIONS = [0, 0], [1, 1], [1, 1], _POSITIONS


def _build_vandermonde(terms: int) -> np.ndarray:
    """(36, terms²): evaluates a polynomial in two variables at the points."""
    axis = np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])
    return np.kron(axis, axis)


_KERNEL = torch.from_numpy(_build_vandermonde(3)).float()
_TRANSFORMS = {
    "input": np.linalg.inv(_build_vandermonde(_PATCH_SIZE)).T,
    "output": _build_vandermonde(_TILE_SIZE).T,
    "gradient": _build_vandermonde(_TILE_SIZE),
}


def get_transforms() -> dict[str, np.ndarray]:
    """Return the matrices for a flat "kernel" (36, 9), "input" (36, 36) and "output" (16, 36)."""
    return {"kernel": _KERNEL.numpy(), **{name: _TRANSFORMS[name] for name in ("input", "output")}}


def count_band_tiles(shape: Sequence[int]) -> int:
    """Return the number of tiles that are processed together, for a map of `shape`."""
    min_tiles = 64 * min(ceil_div(torch.get_num_threads(), 8), 4)
    return min_tiles * (2 if _count_tiles(shape) >= 8 * min_tiles else 1)


def count_padded_pixels(shape: Sequence[int]) -> int:
    """Return the pixel count after padding to whole bands, which determines the cost."""
    return _TILE_SIZE**2 * round_up(_count_tiles(shape), count_band_tiles(shape))


def transform_kernel(weight: Tensor, tiles: int) -> Tensor:
    """Convert `weight` (K, C, 3, 3) to oneDNN's layout for bands of exactly `tiles` tiles."""
    kernel = (_KERNEL @ weight.reshape(-1, 9).T).view(-1, weight.shape[1], 1, 1)
    band = [1, _POSITIONS * weight.shape[1], 1, tiles]
    return torch.ops.mkldnn._reorder_convolution_weight(kernel, *_CONV_OPTIONS, band)


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve `x` (B, H, W, C) with a `transform_kernel` result, to (B, H, W, K)."""
    # The last band is padded too. For another size, oneDNN would reorder the kernel, slowly.
    channels, tiles = len(kernel) // _POSITIONS, count_band_tiles(x.shape)
    result = x.new_empty(*x.shape[:3], channels)
    for patches, indices in zip(
        _iter_patches(x, _PATCH_SIZE, tiles),
        _compute_pixel_indices(x, _TILE_SIZE, tiles),
        strict=True,
    ):
        inputs = _transform("input", patches, tiles).view(1, 1, tiles, -1).permute(0, 3, 1, 2)
        products = torch.ops.mkldnn._convolution_pointwise(
            inputs, kernel, None, *_CONV_OPTIONS, "none", [], ""
        )
        products = products.permute(0, 2, 3, 1).reshape(-1, channels)
        pixels = _transform("output", products, tiles)
        pixels = pixels if bias is None else pixels.add_(bias)
        if len(inside := np.flatnonzero(indices != _PADDING_INDEX)) < len(indices):
            pixels, indices = pixels.index_select(0, torch.from_numpy(inside)), indices[inside]
        scatter_rows(result.view(-1, channels), torch.from_numpy(indices), pixels)
    return result


def compute_kernel_gradient(x: Tensor, grad: Tensor, onednn: bool) -> Tensor:
    """Return the weight gradient (K, C, 3, 3) for `x` (B, H, W, C) and `grad` (B, H, W, K)."""
    count = _count_tiles(x.shape)
    tiles = round_up(ceil_div(count, ceil_div(count, 3 * count_band_tiles(x.shape))), 32)
    totals = x.new_zeros(_POSITIONS, grad.shape[3], x.shape[3])
    for grad_tiles, patches in zip(
        _iter_patches(grad, _TILE_SIZE, tiles), _iter_patches(x, _PATCH_SIZE, tiles), strict=True
    ):
        factors = (
            _transform(name, rows, tiles, by_tile=False).view(_POSITIONS, tiles, -1)
            for name, rows in (("gradient", grad_tiles), ("input", patches))
        )
        for total, *pair in zip(totals, *factors, strict=True):
            total += matmul_tn(onednn, *pair)
    return (totals.flatten(1).T @ _KERNEL).view(*totals.shape[1:], 3, 3)


def _count_tiles(shape: Sequence[int]) -> int:
    return _plan_mosaics(shape)[1]


def _plan_mosaics(shape: Sequence[int]) -> tuple[int, int]:
    """Return the number of maps along each side of a mosaic, and the tile count of all mosaics.

    A single row or column of zeros separates the maps of a mosaic, which then share tiles.
    """
    counts = {
        side: ceil_div(shape[0], side**2)
        * math.prod(ceil_div(side * (length + 1) - 1, _TILE_SIZE) for length in shape[1:3])
        for side in _MOSAIC_SIDES
    }
    return min(counts.items(), key=lambda item: item[1])


def _compute_pixel_indices(x: Tensor, size: int, tiles: int) -> np.ndarray:
    """(bands, tiles x size²): the pixel indices of the square around each tile."""
    margin = (size - _TILE_SIZE) // 2
    indices = np.arange(x.shape[:3].numel()).reshape(x.shape[:3])
    side, (count, height, width) = _plan_mosaics(x.shape)[0], indices.shape
    indices = np.pad(
        indices, [(0, -count % side**2), (0, 1), (0, 1)], constant_values=_PADDING_INDEX
    )
    indices = indices.reshape(-1, side, side, height + 1, width + 1).swapaxes(2, 3)
    indices = indices.reshape(len(indices), side * (height + 1), -1)[:, :-1, :-1]
    padding = [(0, 0), *((margin, margin + -length % _TILE_SIZE) for length in indices.shape[1:])]
    indices = np.pad(indices, padding, constant_values=_PADDING_INDEX)
    squares = np.lib.stride_tricks.sliding_window_view(indices, (size, size), (1, 2))
    flat = squares[:, ::_TILE_SIZE, ::_TILE_SIZE].ravel()
    flat = np.pad(flat, (0, -len(flat) % (tiles * size**2)), constant_values=_PADDING_INDEX)
    return flat.reshape(-1, tiles * size**2)


def _iter_patches(x: Tensor, size: int, tiles: int) -> Iterator[Tensor]:
    """Each band's pixels (tiles x size², C), with zeros outside the map."""
    table = x.reshape(-1, x.shape[3])
    for indices in _compute_pixel_indices(x, size, tiles):
        pixels = table.index_select(0, torch.from_numpy(indices.clip(0)))
        pixels.numpy()[indices == _PADDING_INDEX] = 0
        yield pixels


def _transform(name: str, rows: Tensor, tiles: int, by_tile: bool = True) -> Tensor:
    """Multiply each tile's rows by a transform. Unless `by_tile`, sort the result by position."""
    terms, starts, weights = _build_sparse_transform(name, tiles, by_tile)
    return F.embedding_bag(terms, rows, starts, per_sample_weights=weights, mode="sum")


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _build_sparse_transform(name: str, tiles: int, by_tile: bool) -> list[Tensor]:
    """Return the columns, row starts and values of a block-diagonal matrix in CSR format."""
    matrix = _TRANSFORMS[name].round(12).astype(np.float32)
    tile, row = (grid.ravel("C" if by_tile else "F") for grid in np.indices((tiles, len(matrix))))
    rows, columns = matrix[row].nonzero()
    indices = tile[rows] * matrix.shape[1] + columns, rows.searchsorted(np.arange(len(row)))
    values = torch.from_numpy(matrix[row[rows], columns])
    return [*(torch.from_numpy(array).int() for array in indices), values]

"""Bilinear upsampling as one matrix per axis, so that the next operator can be fused with it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .constants import cache_constants
from .cpu.convolution import conv3x3
from .cpu.linear import linear
from .modes import copy_to_device, disable_autocast, get_compute_dtype

# The matrices are banded, and blocks of this many rows keep the work linear in their size.
_CPU_ROWS, _GPU_ROWS = 128, 2048
# Logits per chunk: the cache size on a CPU, and enough to saturate a GPU.
_CPU_LOGITS, _GPU_LOGITS = 2**19, 2**27
_CPU_COARSE_PIXELS, _CPU_COLUMNS = 512, 16

MatrixBlock = tuple[Tensor, slice]


class AxisResize(NamedTuple):
    """A linear resize along one axis, through each of `lengths` in turn."""

    lengths: tuple[int, ...]
    align_corners: bool
    gain: float = 1.0  # scales the transposed matrix, which backpropagates a gradient

    def get_matrix(self) -> Tensor:
        """Return the weights of `F.interpolate`: (target, source)."""
        weights = torch.eye(self.lengths[0], dtype=torch.float64, device="cpu")[None]
        for length in self.lengths[1:]:
            weights = F.interpolate(
                weights, length, mode="linear", align_corners=self.align_corners
            )
        return weights[0].T

    def get_transposed_matrix(self) -> Tensor:
        return self.gain * self.get_matrix().T

    def get_taps(self) -> Tensor:
        """Return (target, source, 3): the matrix shifted for each tap of a padded convolution."""
        return F.pad(self.get_matrix(), (0, 0, 1, 1)).unfold(0, 3, 1)

    def get_transposed_taps(self) -> Tensor:
        """(source x 3, target)."""
        return self.get_taps().flatten(1).T


def build_axis_resizes(*sizes: Sequence[int], align_corners: bool) -> list[AxisResize]:
    """Return the vertical and horizontal resize from the first (height, width) to the last."""
    return [AxisResize(lengths, align_corners) for lengths in zip(*sizes, strict=True)]


def get_matrix_blocks(
    like: Tensor, *matrices: Callable[[], Tensor], rows: int = 0
) -> list[list[MatrixBlock]]:
    """Return each matrix as blocks of `rows` rows, trimmed to their nonzero columns.

    Args:
        like: gives the dtype and device.
        matrices: bound methods of `AxisResize`.
    """
    rows = rows or (_CPU_ROWS if like.is_cpu else _GPU_ROWS)
    builders = tuple((method.__func__, method.__self__) for method in matrices)  # type: ignore[attr-defined]
    return _build_matrix_blocks(builders, rows, like.dtype, like.device)


@cache_constants
def _build_matrix_blocks(
    builders: tuple[tuple[Callable[[AxisResize], Tensor], AxisResize], ...],
    rows: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[list[MatrixBlock]]:
    trimmed = [
        [_trim_columns(block) for block in method(axis).split(rows)] for method, axis in builders
    ]
    moved = iter(
        copy_to_device(
            [block.to(dtype).contiguous() for blocks in trimmed for block, _ in blocks], device
        )
    )
    return [[(next(moved).flatten(1), span) for _, span in blocks] for blocks in trimmed]


def _trim_columns(rows: Tensor) -> MatrixBlock:
    used = np.flatnonzero((rows.numpy() != 0).any(axis=(0, *range(2, rows.dim()))))
    span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 1)
    return rows[:, span], span


def resample(matrix: list[MatrixBlock], x: Tensor) -> Tensor:
    """`matrix @ x`, from (N, source, C) or, for a matrix of taps, (N, source, 3, C)."""
    chunks = [_bmm(block, _slice_rows(x, span).flatten(1, -2)) for block, span in matrix]
    return _concatenate(chunks)


def merge_top_down(maps: Sequence[Tensor], align_corners: bool) -> list[Tensor]:
    """Add to each channels-last map (B, C, H, W) the next one's result, upsampled."""
    *finer, coarsest = maps
    sums = [coarsest]
    if coarsest.is_cpu:
        for x in reversed(finer):
            y = F.interpolate(sums[0], x.shape[2:], mode="bilinear", align_corners=align_corners)
            sums.insert(0, y.add_(x) if y.dtype == x.dtype else x + y)
        return sums
    # A GPU's autocast would interpolate in float32, and products need no casts.
    axes = _build_map_resizes(list(zip(maps[1:], finer, strict=True)), align_corners)
    matrices = get_matrix_blocks(coarsest, *(axis.get_matrix for axis in axes))
    for x, y_blocks, x_blocks in reversed(
        list(zip(finer, matrices[::2], matrices[1::2], strict=True))
    ):
        rows = resample(x_blocks, sums[0].permute(0, 2, 3, 1).flatten(0, 1))
        sums.insert(0, _add_rows(x, [y_blocks], [rows.unflatten(0, (len(x), -1))]))
    return sums


def convolve_upsampled(maps: Sequence[Tensor], layer: nn.Conv2d, align_corners: bool) -> Tensor:
    """A padded 3x3 convolution of `maps`, upsampled to the first one's size and concatenated.

    Both steps are linear, so each tap mixes a coarse map's channels before it is upsampled.
    """
    weight = layer.weight
    channels, widths = len(weight), [x.shape[1] for x in maps]
    fine, coarse = weight.split([widths[0], sum(widths[1:])], dim=1)
    total = conv3x3(maps[0], fine, None, layer).contiguous(memory_format=torch.channels_last)
    if total.is_cpu:
        for x, kernel in zip(maps[1:], coarse.split(widths[1:], dim=1), strict=True):
            total = _add_in_bands(total, x, kernel, align_corners)
        return total
    # (column tap, row tap, output) by input, cast and laid out in one pass.
    coarse = coarse.permute(3, 2, 0, 1).to(
        get_compute_dtype(total), memory_format=torch.contiguous_format
    )
    axes = _build_map_resizes([(x, total) for x in maps[1:]], align_corners)
    matrices, rows = get_matrix_blocks(total, *(axis.get_taps for axis in axes)), []
    kernels = coarse.flatten(0, 2).split(widths[1:], dim=1)
    for x, kernel, x_blocks in zip(maps[1:], kernels, matrices[1::2], strict=True):
        batch, _, height, width = x.shape
        projected = F.conv2d(x, kernel[..., None, None]).permute(0, 2, 3, 1)
        resized = resample(x_blocks, projected.reshape(batch * height, width, 3, -1))
        rows.append(resized.view(batch, height, -1, 3, channels).transpose(2, 3))
    return _add_rows(total, matrices[::2], rows)


def _add_in_bands(total: Tensor, x: Tensor, weight: Tensor, align_corners: bool) -> Tensor:
    """Add one coarse map's term to `total` in place, a few rows at a time (CPU)."""
    batch, channels, _, width = total.shape
    kernel = weight.permute(3, 2, 0, 1).flatten(0, 2)
    rows = max(1, _CPU_COARSE_PIXELS // (batch * x.shape[3]))
    y_resize, x_resize = _build_map_resizes([(x, total)], align_corners)
    (x_blocks,) = get_matrix_blocks(total, x_resize.get_taps, rows=_CPU_COLUMNS)
    (blocks,) = get_matrix_blocks(total, y_resize.get_transposed_taps, rows=3 * rows)
    for band, (block, span) in zip(x.permute(0, 2, 3, 1).split(rows, dim=1), blocks, strict=True):
        projected = linear(band, kernel, None).view(-1, x.shape[3], 3, 3 * channels)
        resized = _ResampleByTap.apply(projected, x_blocks).view(
            batch, len(block), width * channels
        )
        total = _AddProduct.apply(total, span, block.T, resized)
    return total


class _ResampleByTap(torch.autograd.Function):
    """`resample` from (N, source, 3, 3C) to (N, 3, target, C), without a copy for each block."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: list[MatrixBlock]) -> Tensor:
        ctx.matrix, ctx.shape = matrix, x.shape
        lengths = [len(block) for block, _ in matrix]
        result = x.new_empty(len(x), 3, sum(lengths), x.shape[3] // 3)
        for chunk, (block, span) in zip(result.split(lengths, dim=2), matrix, strict=True):
            chunk.copy_(_bmm(block, x[:, span].flatten(1, 2)).unflatten(2, (3, -1)).transpose(1, 2))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        result = grad.new_zeros(ctx.shape)
        chunks = grad.split([len(block) for block, _ in ctx.matrix], dim=2)
        for chunk, (block, span) in zip(chunks, ctx.matrix, strict=True):
            result[:, span] += _bmm(block.T, chunk.transpose(1, 2).flatten(2)).unflatten(1, (-1, 3))
        return result, None


class _AddProduct(torch.autograd.Function):
    """Adds `matrix @ rows` to some rows of a map. Autograd's own would copy the whole map."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, span: slice, matrix: Tensor, rows: Tensor) -> Tensor:
        ctx.span, ctx.matrix = span, matrix
        ctx.mark_dirty(total)
        for image, chunk in zip(total.permute(0, 2, 3, 1)[:, span], rows, strict=True):
            image.view(len(matrix), -1).addmm_(matrix, chunk)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows = grad.permute(0, 2, 3, 1)[:, ctx.span].flatten(2)
        return grad, None, None, _bmm(ctx.matrix.T, rows)


def _bmm(matrix: Tensor, x: Tensor) -> Tensor:
    return matrix.expand(len(x), -1, -1).bmm(x)


def iter_upsampled_bands(
    logits: Tensor, y_resize: AxisResize, x_resize: AxisResize
) -> Iterator[tuple[slice, Tensor, MatrixBlock]]:
    """Resize one image's logits (h, w, K) a few rows at a time.

    Yields:
        The row slice, its logits (rows, W, K), and the block of `y_resize` that produced them.
    """
    width = x_resize.lengths[-1]
    rows = max(1, (_CPU_LOGITS if logits.is_cpu else _GPU_LOGITS) // (width * logits.shape[2]))
    (x_blocks,), (blocks,) = (
        get_matrix_blocks(logits, x_resize.get_matrix),
        get_matrix_blocks(logits, y_resize.get_matrix, rows=rows),
    )
    cached, resized = range(0), logits
    for index, (block, span) in enumerate(blocks):
        if span.stop - 1 not in cached or span.start not in cached:
            cached = range(span.start, span.stop + 16)
            resized = resample(x_blocks, logits[cached.start : cached.stop])
        band = block @ resized[span.start - cached.start : span.stop - cached.start].flatten(1)
        row_slice = slice(index * rows, index * rows + len(block))
        yield row_slice, band.view(len(block), width, -1), (block, span)


def compute_upsampled_labels(logits: Tensor, y_resize: AxisResize, x_resize: AxisResize) -> Tensor:
    """Return the argmax (H, W) of one image's resized logits (h, w, K), a few rows at a time."""
    labels = logits.new_empty(y_resize.lengths[-1], x_resize.lengths[-1], dtype=torch.long)
    with disable_autocast(logits):
        for rows, band, _ in iter_upsampled_bands(logits, y_resize, x_resize):
            labels[rows] = compute_argmax(band)
    return labels


def compute_argmax(logits: Tensor) -> Tensor:
    """The argmax of the last axis. NumPy's is vectorized, and PyTorch's on a CPU is not."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _build_map_resizes(pairs: list[tuple[Tensor, Tensor]], align_corners: bool) -> list[AxisResize]:
    """Return the vertical and horizontal resize for each (source, target) pair of maps."""
    sizes = [(source.shape[2:], target.shape[2:]) for source, target in pairs]
    return [
        axis for pair in sizes for axis in build_axis_resizes(*pair, align_corners=align_corners)
    ]


def _add_rows(
    fine: Tensor, y_matrices: Sequence[list[MatrixBlock]], sources: Sequence[Tensor]
) -> Tensor:
    """Add to a map (B, C, H, W) each of `y_matrices` times its source (B, h, ..., W, C)."""
    batch, channels, height, width = fine.shape
    total = fine.permute(0, 2, 3, 1).reshape(batch, height, -1)
    lengths, chunks = [len(block) for block, _ in y_matrices[0]], []
    pieces = total.split(lengths, dim=1) if len(lengths) > 1 else [total]
    for piece, *terms in zip(pieces, *y_matrices, strict=True):
        matrix = _concatenate([block for block, _ in terms]).expand(batch, -1, -1)
        rows = _concatenate(
            [_slice_rows(x, span) for x, (_, span) in zip(sources, terms, strict=True)]
        )
        chunks.append(piece.baddbmm(matrix, rows.reshape(batch, -1, width * channels)))
    return _concatenate(chunks).view(batch, height, width, channels).permute(0, 3, 1, 2)


def _slice_rows(x: Tensor, span: slice) -> Tensor:
    """Skip a full slice, whose backward pass would copy."""
    return x if span == slice(0, x.shape[1]) else x[:, span]


def _concatenate(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=1)

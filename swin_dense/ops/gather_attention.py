"""Window partitioning and patch merging as gathers, for exported graphs.

Padding to a multiple and reshaping make `torch.export` add guards on the size, such as that it
needs padding. Here sizes appear only in index arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import AttentionTerms, compute_head_outputs
from .sizes import ceil_div


def compute_attention(qkv: Tensor, terms: AttentionTerms) -> Tensor:
    """As `reference.compute_attention`. The gathers also separate and join the heads."""
    (_, height, width, _), heads = qkv.shape, terms.heads
    grid, head = (terms.window, terms.shift), torch.arange(heads, device=qkv.device)
    pixels, regions = _index_windows(qkv, *grid)
    vectors = _prepend_fill(qkv, terms.padding.to(qkv.dtype))
    vectors = vectors.unflatten(2, (3 * heads, -1)).flatten(1, 2)
    query_index = pixels[:, None] * (3 * heads) + head[:, None]
    q, k, v = (_gather_rows(vectors, query_index + part * heads) for part in range(3))
    outputs = compute_head_outputs(q, k, v, terms, regions if terms.shift else None)
    window_index, token = _locate_pixels(height, width, *grid, qkv.device)
    index = (window_index[..., None] * heads + head) * terms.window**2 + token[..., None]
    return _gather_rows(outputs.flatten(1, 3), index).flatten(3)


def _index_windows(x: Tensor, window: int, shift: int) -> tuple[Tensor, Tensor]:
    """Return each token's `_index_pixels` and region id (windows, M²), plus one unused window."""
    rows, columns = (ceil_div(length, window) for length in x.shape[1:3])
    # The extra window keeps the count above 1, a size on which export would specialize.
    window_index = torch.arange(rows * columns + 1, device=x.device)[:, None]
    token = torch.arange(window * window, device=x.device)
    ys = _wrap_index(window_index // columns * window + token // window + shift, rows * window)
    xs = _wrap_index(window_index * window + token % window + shift, columns * window)
    return _index_pixels(x, ys, xs), 2 * (ys < shift).int() + (xs < shift).int()


def _locate_pixels(
    height: int, width: int, window: int, shift: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the window of each pixel, and its token in that window, each (H, W)."""
    rows, columns = ceil_div(height, window), ceil_div(width, window)
    ys, xs = (
        _wrap_index(torch.arange(length, device=device) + (count * window - shift), count * window)
        for length, count in ((height, rows), (width, columns))
    )
    window_index = ys[:, None] // window * columns + xs // window
    return window_index, ys[:, None] % window * window + xs % window


def gather_2x2(x: Tensor, stride: int) -> Tensor:
    """(B, H, W, C) to (B, ⌈H/stride⌉, ⌈W/stride⌉, 4, C): each 2x2 cell, row by row."""
    corner = torch.arange(4, device=x.device)
    ys, xs = (
        stride * torch.arange(ceil_div(length, stride), device=x.device) for length in x.shape[1:3]
    )
    index = _index_pixels(x, ys[:, None, None] + corner // 2, xs[:, None] + corner % 2)
    return _gather_rows(_prepend_fill(x, x.new_zeros(x.shape[3])), index)


def _index_pixels(x: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Return the rows of `_prepend_fill(x, fill)` at `ys` and `xs`: the fill beyond the map."""
    height, width = x.shape[1:3]
    return torch.where((ys < height) & (xs < width), ys * width + xs + 1, 0)


def _prepend_fill(x: Tensor, fill: Tensor) -> Tensor:
    return torch.cat([fill.expand(x.shape[0], 1, -1), x.flatten(1, 2)], dim=1)


def _gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[:, index]`, which the ONNX exporter would surround with two transposes."""
    starts = torch.arange(rows.shape[0], device=rows.device) * rows.shape[1]
    return F.embedding(starts.view(-1, *[1] * index.dim()) + index, rows.flatten(0, 1))


def _wrap_index(values: Tensor, length: int) -> Tensor:
    # The ONNX exporter cannot translate `%` by a symbolic size.
    return values - values // length * length

"""Shifted-window attention as in the papers. Every other backend is tested against this."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .modes import disable_autocast, is_eager_mode, promote_to_float32
from .sizes import ceil_div

# Not minus infinity: SwinV2's logits span more than 100, so published weights depend on the value.
MASKED_LOGIT = -100.0


class AttentionTerms(NamedTuple):
    """The inputs of one attention layer other than its tokens. M is the window size."""

    window: int
    shift: int
    bias: Tensor  # (heads, M², M²): the position bias of each query and key
    scale: float | Tensor  # a tensor, (heads,), selects SwinV2's cosine attention
    padding: Tensor  # (3C,): the qkv of a padded token, which takes part in attention
    dropout: float = 0.0

    @property
    def heads(self) -> int:
        return self.bias.shape[0]


def partition_windows(x: Tensor, window: int, shift: int, fill: int = 0) -> Tensor:
    """Pad with `fill`, shift and partition a map: (B, H, W, C) to (B, windows, M², C)."""
    batch, height, width, channels = x.shape
    rows, columns = ceil_div(height, window), ceil_div(width, window)
    x = F.pad(x, (0, 0, 0, columns * window - width, 0, rows * window - height), value=fill)
    if shift:
        x = x.roll((-shift, -shift), dims=(1, 2))
    x = x.reshape(batch, rows, window, columns, window, channels).transpose(2, 3)
    return x.reshape(batch, rows * columns, window * window, channels)


def merge_windows(windows: Tensor, height: int, width: int, window: int, shift: int) -> Tensor:
    """Undo `partition_windows`: (B, windows, M², C) to (B, H, W, C)."""
    batch, channels = windows.shape[0], windows.shape[-1]
    rows, columns = ceil_div(height, window), ceil_div(width, window)
    x = windows.reshape(batch, rows, columns, window, window, channels).transpose(2, 3)
    x = x.reshape(batch, rows * window, columns * window, channels)
    if shift:
        x = x.roll((shift, shift), dims=(1, 2))
    return x.narrow(1, 0, height).narrow(2, 0, width)


def compute_region_ids(
    height: int, width: int, window: int, shift: int, device: torch.device
) -> Tensor:
    """Return (windows, M²): for each token, a code for the edges that the shift wrapped it over."""
    top = torch.arange(ceil_div(height, window) * window, device=device) < shift
    left = torch.arange(ceil_div(width, window) * window, device=device) < shift
    regions = 2 * top.int()[:, None] + left.int()
    return partition_windows(regions[None, :, :, None], window, shift)[0, :, :, 0]


def build_shift_mask(regions: Tensor) -> Tensor:
    """Return the additive mask between regions: (windows, M²) to (windows, 1, M², M²)."""
    return MASKED_LOGIT * (regions[:, None, :, None] != regions[:, None, None, :])


def compute_relative_position_index(window: int, device: torch.device | None = None) -> Tensor:
    """Return the bias table's row for each query and key of a window: (M², M²)."""
    steps = torch.arange(window, device=device)
    position = (steps[:, None] * (2 * window - 1) + steps).flatten()
    return position[:, None] - position + 2 * window * (window - 1)


def gather_position_bias(table: Tensor, window: int) -> Tensor:
    """Expand each offset's bias (..., (2M - 1)², heads) to each pair's (..., heads, M², M²)."""
    if not is_eager_mode():
        rows = compute_relative_position_index(window, table.device)
        return table.mT.index_select(-1, rows.flatten()).unflatten(-1, rows.shape)
    # A query's row is a window of the table, reversed. Unlike indexing, this has a backward pass
    # that adds in a fixed order on every device.
    grid = table.mT.unflatten(-1, (2 * window - 1, 2 * window - 1))
    pairs = grid.unfold(-2, window, 1).unfold(-2, window, 1)
    return pairs.reshape(*grid.shape[:-2], window**2, window**2).flip(-1)


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split (..., tokens, 3C) into q, k and v, each (..., heads, tokens, C / heads)."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).transpose(-4, -2).unbind(-3)
    return q, k, v


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Normalize the last axis, in at least float32. A zero vector stays zero, with no gradient."""
    vectors = promote_to_float32(vectors)
    return vectors / compute_safe_norm(vectors)


def compute_safe_norm(vectors: Tensor) -> Tensor:
    """Return the L2 norm of the last axis (..., 1), with infinity for a zero vector."""
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    # Clamping instead would give padded keys a gradient of 1e12, which overflows float16.
    return length.masked_fill(length < 1e-12, torch.inf)


def compute_attention(qkv: Tensor, terms: AttentionTerms) -> Tensor:
    """Shifted-window attention over a whole map: (B, H, W, 3C) to (B, H, W, C)."""
    _, height, width, _ = qkv.shape
    grid = terms.window, terms.shift
    is_real = partition_windows(qkv.new_ones(1, height, width, 1), *grid) > 0
    windows = torch.where(is_real, partition_windows(qkv, *grid), terms.padding.to(qkv.dtype))
    regions = compute_region_ids(height, width, *grid, qkv.device) if terms.shift else None
    return merge_windows(compute_window_attention(windows, terms, regions), height, width, *grid)


def compute_window_attention(qkv: Tensor, terms: AttentionTerms, regions: Tensor | None) -> Tensor:
    """(B, windows, M², 3C) to (B, windows, M², C), given the windows' `compute_region_ids`."""
    outputs = compute_head_outputs(*split_heads(qkv, terms.heads), terms, regions)
    return outputs.transpose(-3, -2).flatten(-2)


def compute_head_outputs(
    q: Tensor, k: Tensor, v: Tensor, terms: AttentionTerms, regions: Tensor | None
) -> Tensor:
    """Return the attention of `q`, `k` and `v`, each and the result (B, windows, heads, M², D)."""
    weights = F.dropout(compute_probabilities(q, k, terms, regions), terms.dropout)
    return weights.to(v.dtype) @ v


def compute_probabilities(
    q: Tensor, k: Tensor, terms: AttentionTerms, regions: Tensor | None
) -> Tensor:
    """Map `q` and `k` (B, windows, heads, M², D) to attention probabilities (..., M², M²)."""
    if isinstance(terms.scale, Tensor):
        # The scale reaches 100, which would magnify half-precision rounding of the cosines.
        with disable_autocast(q):
            logits = (normalize_vectors(q) * terms.scale[:, None, None]) @ normalize_vectors(k).mT
    else:
        logits = (q * terms.scale) @ k.mT
    logits = logits + terms.bias
    if regions is not None:
        logits = logits + build_shift_mask(regions).to(logits.dtype)
    return logits.softmax(-1)

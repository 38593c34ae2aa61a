"""Window attention from standard operators: one gather, PyTorch's SDPA, and one gather back.

Shift, padding and partition become one cached index, and only edge windows get a mask.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import reference
from .constants import cache_constants
from .cpu.attention import attend_with_bias_gradient
from .modes import apply_in_backward, disable_autocast, is_transformed, promote_to_float32
from .reference import AttentionTerms
from .sizes import round_up

PADDING_INDEX = -1
# CUDA's kernel copies a bias whose rows are not aligned to this many elements.
_ALIGNMENT = 8
# The limit of a CUDA grid's axis.
_MAX_WINDOWS = 65535


def compute_attention(qkv: Tensor, terms: AttentionTerms) -> Tensor:
    """As `reference.compute_attention`."""
    batch, height, width, _ = qkv.shape
    windows = _get_window_layout(batch, height, width, terms.window, terms.shift, qkv.device)
    return windows.compute_attention(qkv.flatten(0, 2), terms).unflatten(0, qkv.shape[:3])


@dataclass(frozen=True)
class WindowLayout:
    """How the rows of a (tokens, channels) tensor fill the slots of some windows."""

    regions: Tensor  # (masked windows, M²) region ids; masked windows come last
    # These are None where the rows are already the slots.
    row_of_slot: Tensor | None = None
    slot_of_row: Tensor | None = None
    padded_slots: Tensor | None = None

    @classmethod
    def from_slots(cls, row_of_slot: Tensor, rows: int, regions: Tensor) -> "WindowLayout":
        """Build a layout. `row_of_slot` has each row index once, and `PADDING_INDEX` elsewhere."""
        padded, slots = row_of_slot.argsort(stable=True).split([len(row_of_slot) - rows, rows])
        return cls(regions, row_of_slot.clamp(min=0), slots, padded)

    def compute_attention(self, qkv: Tensor, terms: AttentionTerms) -> Tensor:
        """(tokens, 3C) to (tokens, C)."""
        if self.row_of_slot is not None:
            qkv = _ToSlots.apply(qkv, terms.padding.to(qkv.dtype), self)
        with disable_autocast(qkv), _select_kernel(qkv, terms):
            output = _attend_windows(qkv.unflatten(0, (-1, terms.window**2)), terms, self.regions)
        return output if self.row_of_slot is None else _ToRows.apply(output, self)


def compute_window_indices(
    batch: int, height: int, width: int, window: int, shift: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return indices into the flattened map (windows, M²), and the masked windows' region ids.

    A shift masks only an image's last row and column of windows, so those come last.
    """
    columns = round_up(width, window) // window

    def split_inner_and_edge(windows: Tensor) -> list[Tensor]:
        grid = windows.unflatten(1, (-1, columns))
        groups = grid[:, :-1, :-1], grid[:, :-1, -1], grid[:, -1]
        return [tensor.flatten(0, -2) for tensor in groups]

    indices = torch.arange(batch * height * width, device=device).view(batch, height, width, 1)
    indices = reference.partition_windows(indices, window, shift, PADDING_INDEX)[..., 0]
    indices = torch.cat(split_inner_and_edge(indices))
    if not shift:
        return indices, indices[:0]
    regions = reference.compute_region_ids(height, width, window, shift, device)
    return indices, torch.cat(split_inner_and_edge(regions.expand(batch, -1, -1))[1:])


@cache_constants
def _get_window_layout(
    batch: int, height: int, width: int, window: int, shift: int, device: torch.device
) -> WindowLayout:
    indices, regions = compute_window_indices(batch, height, width, window, shift, device)
    return WindowLayout.from_slots(indices.flatten(), batch * height * width, regions)


def _attend_windows(qkv: Tensor, terms: AttentionTerms, regions: Tensor) -> Tensor:
    """(windows, M², 3C) to (windows * M², C)."""
    if qkv.is_cpu and terms.bias.requires_grad:
        return attend_with_bias_gradient(qkv, terms, regions)
    tokens = qkv.shape[1]
    padding = -tokens % _ALIGNMENT if qkv.is_cuda else 0
    bias = terms.bias.to(qkv.dtype)[None]
    if padding:
        bias, key_regions = (F.pad(bias, (0, padding)), F.pad(regions, (0, padding)))
    else:
        key_regions = regions
    unmasked = len(qkv) - len(regions)
    counts = [min(_MAX_WINDOWS, unmasked - start) for start in range(0, unmasked, _MAX_WINDOWS)]
    masks = [bias] * len(counts)
    if len(regions):
        is_masked = regions[:, None, :, None] != key_regions[:, None, None, :]
        counts.append(len(regions))
        masks.append(torch.add(bias, is_masked, alpha=reference.MASKED_LOGIT))
    groups = qkv.split(counts) if len(counts) > 1 else [qkv]
    outputs = [
        _run_sdpa(group, mask[..., :tokens] if padding else mask, terms)
        for group, mask in zip(groups, masks, strict=True)
    ]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(2).flatten(0, 1)


def _run_sdpa(qkv: Tensor, mask: Tensor, terms: AttentionTerms) -> Tensor:
    """Returns (windows, M², heads, C / heads)."""
    q, k, v = qkv.unflatten(2, (3, terms.heads, -1)).unbind(2)
    scale = terms.scale
    if isinstance(scale, Tensor):
        q, k, scale = _rescale_vectors(q, scale[:, None]), _rescale_vectors(k, 1.0), 1.0
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask, terms.dropout, scale=scale)
    return output.transpose(1, 2)


def _rescale_vectors(vectors: Tensor, length: Tensor | float) -> Tensor:
    """Return `length * reference.normalize_vectors(vectors)` with one scaling pass."""
    upcast = promote_to_float32(vectors)
    return (upcast * (length / reference.compute_safe_norm(upcast))).to(vectors.dtype)


def _select_kernel(qkv: Tensor, terms: AttentionTerms) -> contextlib.AbstractContextManager[Any]:
    """cuDNN, the first choice on some GPUs, builds a plan for each new size."""
    if not qkv.is_cuda:
        return contextlib.nullcontext()
    # The fused kernel saves what its backward pass needs only if q, k or v requires a gradient.
    is_supported = qkv.requires_grad or not terms.bias.requires_grad
    return sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION][: 1 + is_supported])


# Each of these is the other's backward pass. Autograd's own would add rows with atomics.
class _ToSlots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, padding: Tensor, windows: Any) -> Tensor:
        ctx.windows, padded = windows, windows.padded_slots
        slots = rows.index_select(0, windows.row_of_slot)
        return scatter_rows(slots, padded, padding.expand(len(padded), -1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_padding = None
        if ctx.needs_input_grad[1] and len(ctx.windows.padded_slots):
            grad_padding = grad.index_select(0, ctx.windows.padded_slots).sum(0)
        return apply_in_backward(_ToRows, grad, ctx.windows), grad_padding, None


class _ToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slots: Tensor, windows: Any) -> Tensor:
        ctx.windows = windows
        return slots.index_select(0, windows.slot_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return apply_in_backward(_ToSlots, grad, grad.new_zeros(grad.shape[1]), ctx.windows), None


def scatter_rows(target: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Assign `target[rows] = values`. A CPU copies by element, so a 16-byte view is faster."""
    dtype = torch.complex128
    # Batched gradients (`vmap`, `is_grads_batched=True`) cannot be viewed as another dtype.
    is_batched = is_transformed() or torch._C._functorch.is_legacy_batchedtensor(target)
    if is_batched or not target.is_cpu or target.shape[1] * target.element_size() % dtype.itemsize:
        return target.index_copy_(0, rows, values)
    if len(rows):
        target.view(dtype).index_copy_(0, rows, values.to(target.dtype).contiguous().view(dtype))
    return target

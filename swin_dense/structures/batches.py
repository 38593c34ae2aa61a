"""A batch's arrays in one buffer, so that one copy uploads them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.sizes import BUFFER_ALIGNMENT, round_up


class Field(NamedTuple):
    """One array for each image, which are padded to `shape` and stacked.

    With `shape=None` they are flattened and concatenated. Such a field must be the last.
    """

    arrays: Sequence[Any]
    shape: tuple[int, ...] | None
    dtype: torch.dtype
    fill: int = 0


class Slot(NamedTuple):
    name: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...] | None


class PackedBatch(NamedTuple):
    """`layout` is hashable, and does not depend on the length of a concatenated field."""

    buffer: Tensor
    layout: tuple[Slot, ...]

    @classmethod
    def from_fields(cls, fields: Mapping[str, Field], device: torch.device) -> "PackedBatch":
        """Pack `fields`, and start their upload to `device` on the current stream."""
        layout, size = [], 0
        for name, (arrays, shape, dtype, _) in fields.items():
            stacked = None if shape is None else (len(arrays), *shape)
            count = math.prod(stacked) if stacked else sum(array.size for array in arrays)
            layout.append(Slot(name, dtype, size, stacked))
            size += round_up(max(count, 1) * dtype.itemsize, BUFFER_ALIGNMENT)
        host = cls(allocate_host_buffer(size, torch.uint8, device), tuple(layout))
        # A data preprocessor may have moved some arrays already.
        uploaded = {name for name, field in fields.items() if any(map(_is_uploaded, field.arrays))}
        for name, view in host.unpack().items():
            if name not in uploaded:
                _write_field(view.numpy(), fields[name], list(map(np.asarray, fields[name].arrays)))
        batch = cls(host.buffer.to(device, non_blocking=device.type == "cuda"), host.layout)
        for name in uploaded:
            _write_field(batch.unpack()[name], fields[name], fields[name].arrays)
        return batch

    def unpack(self) -> dict[str, Tensor]:
        """Return a view of the buffer for each field. A concatenated one runs to the end."""
        views = {}
        for name, dtype, offset, shape in self.layout:
            view = self.buffer[offset:].view(dtype)
            views[name] = view if shape is None else view[: math.prod(shape)].view(shape)
        return views


def allocate_host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized host tensor, pinned if it is to be copied to or from a GPU."""
    if device.type == "cuda":
        # Pinned memory is limited, and pageable memory is only slower.
        with contextlib.suppress(RuntimeError):
            return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
    return torch.empty(size, dtype=dtype, device="cpu")


def _is_uploaded(array: Any) -> bool:
    return isinstance(array, Tensor) and not array.is_cpu


def _write_field(target: Any, field: Field, arrays: Sequence[Any]) -> None:
    if field.shape is None:
        flat = [np.zeros(0, target.dtype), *(array.ravel() for array in arrays)]
        np.concatenate(flat, out=target[: sum(map(len, flat))])
        return
    for index, array in enumerate(arrays):
        if tuple(array.shape) != field.shape:
            target[index] = field.fill
        target[(index, *map(slice, array.shape))] = array

"""Safe loading of the non-zip format that `torch.save` wrote before PyTorch 1.6.

mmdet publishes its models in this format, and torch 2.16 refuses it under `weights_only=True`.
A file has five pickles: a magic number, a format version, system information, the content, and the
storage keys. For each key, a little-endian int64 element count and the raw elements follow.
"""

import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import _weights_only_unpickler, serialization

_HEADER = b"".join(
    pickle.dumps(value, protocol=2)
    for value in (serialization.MAGIC_NUMBER, serialization.PROTOCOL_VERSION)
)
_COUNT_BYTES = 8


class _StorageBuffer(NamedTuple):
    data: np.ndarray
    element_count: int


def is_legacy_checkpoint(path: Path) -> bool:
    """Return whether `path` starts with the legacy format's magic number and version."""
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER


def load_legacy_checkpoint(path: Path, map_location: Any = None) -> Any:
    """Return what `torch.load(weights_only=True)` returns for the same content in a zip file.

    The same restricted unpickler runs, so the same `torch.serialization.safe_globals` apply.
    """
    with path.open("rb") as file:
        file.seek(len(_HEADER))
        _unpickle(file)  # System information, which does not affect the layout.
        content_offset = file.tell()
        # Only the content has each storage's dtype, which is needed to parse the data after it.
        table = _StorageTable(os.fstat(file.fileno()).st_size)
        _unpickle(file, table.allocate_storage)
        table.read_data(file, keys=_unpickle(file))
        file.seek(content_offset)
        content = _unpickle(
            file, lambda storage_id: table.restore_storage(storage_id, map_location)
        )
    torch._utils._validate_loaded_sparse_tensors()
    return content


def _unpickle(file: io.BufferedReader, load_storage: Callable[[Any], Any] | None = None) -> Any:
    unpickler: Any = _weights_only_unpickler.Unpickler(file, encoding="utf-8")
    if load_storage:
        unpickler.persistent_load = load_storage
    return unpickler.load()


class _StorageTable:
    """The storages of one file, by key."""

    def __init__(self, file_size: int) -> None:
        self.unallocated_bytes = file_size
        self.buffers: dict[str, _StorageBuffer] = {}
        self.restored: dict[str, torch.UntypedStorage] = {}

    def allocate_storage(self, storage_id: Any) -> torch.TypedStorage:
        """Return a zero-filled CPU storage for a persistent id."""
        _, storage_type, key, _, element_count, view_metadata = storage_id
        if view_metadata is not None:
            raise pickle.UnpicklingError(f"Storage {key} is a view, which is not supported.")
        if key not in self.buffers:
            byte_count = element_count * storage_type.dtype.itemsize
            if byte_count > self.unallocated_bytes:
                raise EOFError(
                    f"Storage {key} declares {byte_count} bytes, more than the file has."
                )
            self.unallocated_bytes -= byte_count
            self.buffers[key] = _StorageBuffer(np.zeros(byte_count, np.uint8), element_count)
        return _add_dtype(self._wrap_buffer(key), storage_type.dtype)

    def read_data(self, file: io.BufferedReader, keys: list[str]) -> None:
        """Fill every allocated storage from `file`, in the order of `keys`."""
        if sorted(keys) != sorted(self.buffers):
            raise pickle.UnpicklingError("The stored keys differ from those that the tensors use.")
        for key in keys:
            data, expected_count = self.buffers[key]
            element_count = int.from_bytes(file.read(_COUNT_BYTES), "little")
            if element_count != expected_count or file.readinto(data.data) != data.nbytes:
                raise EOFError(f"Storage {key} does not have its {expected_count} elements.")

    def restore_storage(self, storage_id: Any, map_location: Any) -> torch.TypedStorage:
        """Return the filled storage for a persistent id, on the device from `map_location`."""
        _, storage_type, key, location, *_ = storage_id
        if key not in self.restored:
            restore_location = serialization._get_restore_location(map_location)
            self.restored[key] = restore_location(self._wrap_buffer(key), location)
        return _add_dtype(self.restored[key], storage_type.dtype)

    def _wrap_buffer(self, key: str) -> torch.UntypedStorage:
        # NumPy's memory is not resizable, so a tensor cannot extend into uninitialized memory.
        return torch.from_numpy(self.buffers[key].data).untyped_storage()


def _add_dtype(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

"""Sending a batch from a loader's worker through one shared buffer, which is then reused.

PyTorch creates a shared file for each tensor. Its descriptor and its page faults cost both
processes more than decoding the image does.
"""

import io
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A buffer's first byte is 1 from the worker's write until the training process has copied it.
_HEADER_BYTES = 64
_GROWTH_FACTOR = 1.25
_NUMPY_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)
# Those of this worker. Their count is at most the loader's `prefetch_factor`.
_shared_buffers: list[Tensor] = []


class SharedBatch:
    """Unpickles once, as a copy of `batch`."""

    def __init__(self, batch: Any) -> None:
        stream = io.BytesIO()
        arrays: list[pickle.PickleBuffer] = []
        _TensorPickler(stream, 5, True, arrays.append).dump(batch)
        views = [array.raw() for array in arrays]
        offsets = list(itertools.accumulate(map(len, views), initial=_HEADER_BYTES))
        buffer = _acquire_buffer(offsets[-1])
        target = buffer.numpy().data
        for view, (start, end) in zip(views, itertools.pairwise(offsets), strict=True):
            target[start:end] = view
        self.arguments = stream.getvalue(), buffer, offsets

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_batch, self.arguments


class _TensorPickler(ForkingPickler):
    """Pickles plain tensors as arrays, whose bytes stay out of band. Labels travel as bytes."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.requires_grad or value.dtype not in _NUMPY_DTYPES:
            return NotImplemented
        array = value.numpy()
        if array.dtype == np.int64 and array.size and array.view(np.uint64).max() < 256:
            array = array.astype(np.uint8)
        return _restore_tensor, (array, value.numpy().dtype)


def _acquire_buffer(size: int) -> Tensor:
    buffer = next((buffer for buffer in _shared_buffers if not buffer.numpy()[0]), None)
    if buffer is None or len(buffer) < size:
        _shared_buffers[:] = [other for other in _shared_buffers if other is not buffer]
        buffer = torch.empty(int(_GROWTH_FACTOR * size), dtype=torch.uint8).share_memory_()
        _shared_buffers.append(buffer)
    buffer.numpy()[0] = 1
    return buffer


def _receive_batch(pickled: bytes, buffer: Tensor, offsets: list[int]) -> Any:
    source = buffer.numpy()
    copies = [source[start:end].copy() for start, end in itertools.pairwise(offsets)]
    batch = pickle.loads(pickled, buffers=copies)
    source[0] = 0
    return batch


def _restore_tensor(array: np.ndarray, dtype: np.dtype) -> Tensor:
    return torch.from_numpy(array.astype(dtype, copy=False))

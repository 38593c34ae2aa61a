"""Cached device tensors that a CUDA graph may read after the cache has evicted them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .modes import copy_to_device, is_capturing

# The last entry belongs to the current capture. The first serves graphs that the user captures.
_retained: list[dict[int, Any]] = [{}]


@contextlib.contextmanager
def retain_constants() -> Iterator[dict[int, Any]]:
    """Collect the cached values that a capture reads. The graph must keep the yielded dict."""
    _retained.append({})
    try:
        yield _retained[-1]
    finally:
        _retained.pop()


def cache_constants[T](function: Callable[..., T]) -> Callable[..., T]:
    """Like `functools.lru_cache`, for a function that returns device tensors."""

    @functools.lru_cache(maxsize=64)
    @torch.inference_mode(False)
    def compute(*args: Any) -> T:
        if is_capturing():
            raise RuntimeError("Run the model once on this input shape before capturing a graph.")
        return function(*args)

    @functools.wraps(function)
    def look_up(*args: Any) -> T:
        value = compute(*args)
        if is_capturing():
            _retained[-1][id(value)] = value
        return value

    return look_up


@cache_constants
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return nested tuples of numbers as a float32 tensor on `device`."""
    return copy_to_device([torch.tensor(values, dtype=torch.float32)], device)[0]

"""Traversal and conversion of configs and other nested containers."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor


def iter_dicts(value: Any) -> Iterator[Any]:
    """Yield every dict in nested dicts and lists, outermost first. Each may be modified."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from iter_dicts(item)


def flatten_config(value: Any, key: str = "") -> dict[str, Any]:
    """Return each value under its dotted key. A list is one value, unless it contains dicts."""
    if isinstance(value, list | tuple) and list(iter_dicts(value)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        is_sequence = isinstance(value, list | tuple)
        return {key: [flatten_config(item)[""] for item in value] if is_sequence else value}
    children = (flatten_config(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
    return {name: item for child in children for name, item in child.items()}


def to_builtin_types(value: Any) -> Any:
    """Return a copy with only types that safe loading accepts, omitting functions from dicts."""
    if isinstance(value, Counter):
        return value
    if isinstance(value, Mapping):
        return {
            key: to_builtin_types(item) for key, item in value.items() if not _is_function(item)
        }
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | set | range):
        return (tuple if isinstance(value, tuple) else list)(map(to_builtin_types, value))
    if value is None or isinstance(value, bool | int | float | str | bytes | Tensor):
        return value
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return os.fspath(value) if isinstance(value, os.PathLike) else repr(value)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)

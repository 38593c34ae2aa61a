"""The cache directory, for results that are slow to compute and safe to delete."""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from .files import atomic_write


def get_cache_dir() -> Path:
    """Return the user's cache directory, or a per-process temporary one if that is read-only."""
    directory = platformdirs.user_cache_path("swin_dense", appauthor=False)
    return directory if is_writable(directory) else Path(_create_temp_dir().name)


def is_writable(directory: Path) -> bool:
    """Create `directory` if necessary, and return whether a file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def compute_digest(conditions: Any) -> str:
    """Return a 24-character digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(conditions, sort_keys=True).encode()).hexdigest()[:24]


def get_cached_result(
    name: str,
    conditions: dict[str, Any],
    measure: Callable[[], dict[str, Any]],
    seconds: float,
) -> dict[str, Any]:
    """Return the cached result of `measure` for `name` and `conditions`, or compute and cache it.

    A file lock lets one process measure while the others wait, for at most `seconds`. A result
    whose "transient" entry is true is not cached.
    """
    path = get_cache_dir() / f"{name}-{compute_digest(conditions)}.json"
    with contextlib.ExitStack() as stack:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=seconds))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(path.read_bytes())["result"]
        result = measure()
        if not result.get("transient"):
            with contextlib.suppress(OSError), atomic_write(path) as temp_path:
                temp_path.write_text(
                    json.dumps({"conditions": conditions, "result": result}, indent=2)
                )
    return result


@functools.cache
def _create_temp_dir() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="swin_dense-")

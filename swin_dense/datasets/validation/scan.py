"""Inspects every file once, in parallel and with progress, and caches the results."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import joblib

from ...errors import InputError
from ...utils.cache import compute_digest, get_cache_dir
from ...utils.files import atomic_write
from ...utils.progress_bar import ProgressBar

# Increment when an inspection's result changes meaning.
_CACHE_VERSION = 5
_CHUNK_SIZE = 512


def scan_files(
    root: Path, paths: Sequence[str], inspect: Callable[[str], Any], description: str
) -> dict[str, Any]:
    """Return `inspect(path)` by path. The result for an unchanged file comes from the cache.

    Args:
        root: the dataset directory, which with `description` identifies the cache file.
        paths: absolute paths.
        inspect: returns JSON-serializable data.
        description: the plural noun for the progress bar.
    """
    cache_file = (
        get_cache_dir() / f"{compute_digest([_CACHE_VERSION, description, str(root)])}.json"
    )
    cache: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError):
        cache = json.loads(cache_file.read_bytes())

    stamps = {path: _get_file_stamp(path) for path in paths}
    stale = [path for path, stamp in stamps.items() if cache.get(path, [None])[0] != stamp]
    progress = ProgressBar(total=len(stale), desc=f"Checking {description}", unit=" files", delay=2)
    try:
        with progress, ThreadPoolExecutor(min(joblib.cpu_count(), 16)) as pool:
            # In chunks, so that a bad file is reported without waiting for all the rest.
            for start in range(0, len(stale), _CHUNK_SIZE):
                chunk = stale[start : start + _CHUNK_SIZE]
                for path, result in zip(chunk, pool.map(inspect, chunk), strict=True):
                    cache[path] = [stamps[path], result]
                    progress.update()
    finally:
        if stale:
            with contextlib.suppress(OSError), atomic_write(cache_file) as temp_path:
                temp_path.write_text(json.dumps(cache))
    return {path: cache[path][1] for path in paths}


def _get_file_stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

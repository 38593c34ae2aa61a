"""Atomic file writes, tags for generated files, and CSV output."""

import contextlib
import csv
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError

TEMP_SUFFIX = ".partial"
# Stored in generated visualizations and label files, so that they are not read as a dataset.
VISUALIZATION_TAG, LABELS_TAG = "swin_dense picture", "swin_dense labels"
PREDICTIONS_DESCRIPTION = "swin_dense predictions"  # in a COCO file's info
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True, ending: str = "") -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    Args:
        durable: call fsync before the replacement.
        ending: a suffix for the temporary name, for writers that infer the format from it.
    """
    temp_path = path.with_name(f".{path.name}.{os.getpid()}{TEMP_SUFFIX}{ending}")
    try:
        yield temp_path
        if durable:
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
        temp_path.replace(path)
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temp_path.unlink(missing_ok=True)


def has_tag(path: Path, tag: str) -> bool:
    """Return whether the first 512 bytes of `path` contain `tag`."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return tag.encode() in file.read(512)
    return False


def prepare_report_path(path: Path) -> None:
    """Create the parent directory of `path`. Raise `InputError` if `path` is a COCO file."""
    if path.suffix.lower() == ".json" and path.is_file() and b'"images"' in path.read_bytes():
        raise InputError(f"--out {path} would replace an annotation file. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def open_csv_writer(path: Path) -> Iterator[Callable[[Iterable[Any]], object]]:
    """Yield a function that writes one row, encoded and escaped for spreadsheets."""
    options: Any = {"encoding": "utf-8-sig", "errors": "backslashreplace", "newline": ""}
    with atomic_write(path) as temp_path, temp_path.open("w", **options) as file:
        write_row = csv.writer(file).writerow
        yield lambda row: write_row([escape_csv_cell(c) if isinstance(c, str) else c for c in row])


def escape_csv_cell(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text

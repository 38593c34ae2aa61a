"""Logging a message once, and suppressing other libraries' log output."""

import contextlib
import functools
import logging
from collections.abc import Iterator

from mmengine.logging import print_log


@contextlib.contextmanager
def suppress_logging() -> Iterator[None]:
    """Disable log messages of level WARNING and below."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)


@functools.cache
def log_once(message: str) -> None:
    """Log `message`, unless this process has already done so."""
    print_log(message, logger="current")

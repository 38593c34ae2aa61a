"""Pausing the garbage collector during start-up."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Imports create millions of long-lived objects, which each collection would traverse."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This moves all objects to the oldest generation without traversing them.
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()

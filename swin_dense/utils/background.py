"""Overlapping input and output with the model, in a background thread."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def submit_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], count: int
) -> Generator[tuple[Item, Future[Result]]]:
    """Yield each item with the future of `function(item)`, once `count` more are submitted.

    The calls run in order in one thread. Closing the generator waits for those submitted.
    """
    pending: collections.deque[tuple[Item, Future[Result]]] = collections.deque()
    with ThreadPoolExecutor(1) as executor:
        for item in items:
            pending.append((item, executor.submit(function, item)))
            if len(pending) > count:
                yield pending.popleft()
        while pending:
            yield pending.popleft()


def prefetch_items[Item](items: Iterator[Item], count: int) -> Generator[Item]:
    """Yield `items`, none of which is None, while a thread computes the next `count`."""
    futures = submit_ahead(lambda _: next(items, None), itertools.count(), count)
    with contextlib.closing(futures):
        for _, future in futures:
            if (item := future.result()) is None:
                return
            yield item

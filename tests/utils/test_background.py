"""The background thread of prediction."""

import threading

import pytest

from swin_dense.utils.background import prefetch_items


def test_prefetch_items_reads_a_bounded_count_ahead_in_a_thread():
    threads = []

    def iter_items():
        for index in range(100):
            threads.append(threading.current_thread())
            yield index

    items = prefetch_items(iter_items(), 3)
    assert [next(items), next(items)] == [0, 1]
    items.close()
    assert len(threads) == 5 and not any(thread.is_alive() for thread in threads)


def test_prefetch_items_raises_after_the_preceding_items():
    items = prefetch_items((1 / n for n in (1, 2, 0, 4)), 3)
    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)

"""Subprocesses under Python 3.14's default start method, `forkserver`."""

import multiprocessing
import signal
import time
from unittest.mock import Mock

from tqdm import std

from swin_dense import check_data
from swin_dense.engine.hooks.signals import init_worker_signals


def test_check_data_creates_no_semaphore(shapes, monkeypatch):
    create_lock = Mock()
    monkeypatch.setattr(std.TqdmDefaultWriteLock, "create_mp_lock", create_lock)
    # An earlier test may have created tqdm's default lock.
    monkeypatch.delattr(std.tqdm, "_lock", raising=False)
    assert check_data(shapes)["classes"]
    create_lock.assert_not_called()


def run_worker(connection):
    init_worker_signals(None, 0)
    signal.raise_signal(signal.SIGINT)
    connection.send("started")
    time.sleep(60)


def test_forkserver_worker_ignores_sigint_and_obeys_parent_sigterm():
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=run_worker, args=(sender,))
    worker.start()
    try:
        assert receiver.poll(60)
        worker.terminate()
        worker.join(10)
        assert worker.exitcode == 0
    finally:
        worker.kill()

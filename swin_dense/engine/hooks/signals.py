"""Stopping a run between two steps on a signal."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook

if TYPE_CHECKING:
    from ..runner.train_runner import TrainRunner

_TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class SignalHook(Hook):
    """Lets the step finish and be saved. A second Ctrl-C does not wait for the step."""

    priority = "HIGHEST"

    def __init__(self) -> None:
        self.requested = False
        self.stopping = False  # true once any rank has received a signal
        self.pid = os.getpid()
        self.previous_handlers: dict[int, Any] = {}

    def before_train(self, runner: "TrainRunner") -> None:
        # Only the main thread gets signals.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *_TERMINATION_SIGNALS):
                # A signal that nohup ignores stays ignored.
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                    self.previous_handlers[number] = signal.signal(number, self._handle_signal)

    def after_val_iter(self, runner: "TrainRunner", **_: Any) -> None:
        # Resuming repeats the validation. Several processes finish it, to stay synchronized.
        if self.requested and not runner.distributed:
            raise KeyboardInterrupt

    def after_train_iter(self, runner: "TrainRunner", **_: Any) -> None:
        requests = torch.tensor(int(self.requested))
        all_reduce(requests)
        self.stopping = bool(requests)

    def restore_handlers(self) -> None:
        while self.previous_handlers:
            signal.signal(*self.previous_handlers.popitem())

    def _handle_signal(self, number: int, _: Any) -> None:
        # Loader workers inherit this handler, and must outlive the signal to finish the step.
        if os.getpid() != self.pid:
            return
        if self.requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.requested = True


def init_worker_signals(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make a loader worker ignore signals except its parent's, then call `worker_init_fn`.

    A job scheduler signals every process, and the workers must finish the step.
    """
    # Only a forked worker inherits the handler of `SignalHook`.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINATION_SIGNALS)
        threading.Thread(target=_exit_on_parent_signal, daemon=True).start()
    if worker_init_fn:
        worker_init_fn(worker_id)


def _exit_on_parent_signal() -> None:
    # Under forkserver, os.getppid() is the server and not the training process.
    parent = multiprocessing.parent_process()
    assert parent is not None
    while signal.sigwaitinfo(_TERMINATION_SIGNALS).si_pid != parent.pid:
        pass
    os._exit(0)

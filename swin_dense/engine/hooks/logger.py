"""Console logging during a run."""

import inspect
import logging
import time
from typing import TYPE_CHECKING, Any

from mmengine.hooks import LoggerHook

from ...utils.download import redact_url

if TYPE_CHECKING:
    from ..runner.train_runner import TrainRunner

_MAX_LOG_INTERVAL_SECONDS = 10
# The `extra` argument of a logging call whose record is written to the log file only.
FILE_ONLY = {"is_file_only": True}


def redact_record(record: logging.LogRecord) -> bool:
    """Remove the credentials from the URLs in `record`. A logging filter that passes everything."""
    record.msg, record.args = redact_url(record.getMessage()), None
    return True


def is_console_record(record: logging.LogRecord) -> bool:
    """Return False for `FILE_ONLY` records, and OpenMMLab's informational ones outside hooks."""
    if getattr(record, "is_file_only", False):
        return False
    frame = inspect.currentframe()
    # The record's own origin is `print_log` for most of them.
    while frame and (frame := frame.f_back):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("logging", "mmengine.logging")):
            break
    if module.startswith("mmengine.fileio"):
        return False  # deprecations of its own classes
    if frame and module == LoggerHook.__module__ and frame.f_code.co_name.endswith("_epoch"):
        return False  # all metrics in one line; the console has them as a table
    is_upstream = module.startswith(("mmengine.", "mmdet.", "mmseg.")) and ".hooks." not in module
    return record.levelno >= logging.WARNING or not is_upstream


class ProgressHook(LoggerHook):
    """mmengine's logger hook, which also logs when its interval takes too long."""

    last_log_time = float("-inf")

    def every_n_inner_iters(self, batch_idx: int, n: int) -> bool:
        is_due = super().every_n_inner_iters(batch_idx, n)
        if is_due or time.monotonic() - self.last_log_time > _MAX_LOG_INTERVAL_SECONDS:
            self.last_log_time = time.monotonic()
            return True
        return False

    def after_train_iter(self, runner: "TrainRunner", batch_idx: int, **keywords: Any) -> None:
        if runner.iter + 1 == runner.max_iters:
            self.last_log_time = float("-inf")
        super().after_train_iter(runner, batch_idx, **keywords)

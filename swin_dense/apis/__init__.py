"""The commands as functions. Each flag is a keyword, and invalid input raises `InputError`."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..compat.opencv import require_opencv
from ..config.options import CheckDataOptions, EvaluateOptions, ExportOptions, TrainOptions
from ..errors import InputError, format_error, format_suggestion
from ..utils.files import DISK_FULL_ERRNOS
from ..utils.garbage_collection import pause_garbage_collection
from .isolation import isolate_global_state, suppress_library_warnings

if TYPE_CHECKING:
    from .training import TrainResult


def with_options[**Arguments, Options, Result](
    options_type: Callable[Arguments, Options], uses_torch: bool = True
) -> Callable[[Callable[[Options], Result]], Callable[Arguments, Result]]:
    """Return a decorator that gives `run(options)` the signature of `options_type`.

    The file errors of each call become `InputError`.

    Args:
        uses_torch: run each call in `isolate_global_state`, which imports PyTorch and mmengine.
    """
    isolate = isolate_global_state if uses_torch else contextlib.nullcontext
    signature = inspect.signature(options_type)

    def decorate(run: Callable[[Options], Result]) -> Callable[Arguments, Result]:
        @functools.wraps(run)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            for name in keywords.keys() - signature.parameters.keys():
                raise InputError(
                    f"There is no option {name}. {format_suggestion(name, signature.parameters)}"
                )
            try:
                require_opencv()
                with suppress_library_warnings(), isolate():
                    return run(options_type(*arguments, **keywords))
            except InputError as error:
                from ..utils.download import redact_url

                error.args = (redact_url(str(error)),)
                raise
            except OSError as error:
                if error.errno in DISK_FULL_ERRNOS:
                    raise InputError(f"The disk is full ({format_error(error)}).") from error
                if error.filename:
                    raise InputError(f"{format_error(error)}.") from error
                raise

        result = run.__annotations__["return"]
        vars(call).update(
            __signature__=signature.replace(return_annotation=result), options_type=options_type
        )
        return call

    return decorate


@with_options(TrainOptions)
def train(options: TrainOptions) -> "TrainResult":
    """Train and validate a config. The result has `best`, `last`, `work_dir` and `metrics`."""
    # Startup creates millions of long-lived objects. The runner enables collection again.
    gc.disable()
    from . import training

    return training.train_model(options)


@with_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> dict[str, float]:
    """Evaluate a checkpoint. Return the metrics under OpenMMLab's keys."""
    with pause_garbage_collection():
        from . import testing

    return testing.evaluate_checkpoint(options)


@with_options(CheckDataOptions, uses_torch=False)
def check_data(options: CheckDataOptions) -> dict[str, Any]:
    """Read and check a dataset directory. Return its task, classes, splits and warnings."""
    from .data_check import check_dataset

    return check_dataset(options).build_report()


@with_options(ExportOptions)
def export(options: ExportOptions) -> Path:
    """Write a checkpoint as ONNX, and check it in ONNX Runtime. Return the file's path."""
    with pause_garbage_collection():
        from . import exporting

    return exporting.export_model(options)

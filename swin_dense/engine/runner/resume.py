"""Selecting the checkpoint that a run starts from, and protecting its work dir."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine import Config
from mmengine.dist import barrier, is_main_process
from mmengine.logging import print_log

from ...checkpoint.metadata import CheckpointMetadata
from ...config.options import TrainOptions, format_option_name
from ...config.tiling import CROP_CACHE_DIRNAME
from ...errors import InputError, format_truncated_list
from ...utils.files import TEMP_SUFFIX
from ...weights.load import Checkpoint
from ..hooks.checkpoint import find_latest_checkpoint, list_numbered_checkpoints

# Config keys that may differ between a run and its resumption.
PER_LAUNCH_KEYS = ("load_from", "resume", "cuda_graphs")


def resolve_initial_checkpoint(config: Config, options: TrainOptions) -> Checkpoint | None:
    """Set `config.resume` and `config.load_from`, and open the checkpoint that they select.

    Raise `InputError` if the run could overwrite an earlier run's files.
    """
    work_dir = Path(config.work_dir)
    if options.load_from:
        if "load_from" in options.cfg_options or options.resume not in (None, "auto"):
            raise InputError("--load-from and load_from or --resume both name weights. Keep one.")
        config.update(load_from=options.load_from, resume=False)
    requested = options.resume or (config.get("resume") and (config.get("load_from") or "auto"))
    latest, latest_checkpoint = _open_latest_readable(work_dir) if requested else (None, None)
    existing = sorted(path.name for path in work_dir.glob("*.pth"))
    # With nothing saved yet, a bare --resume starts from the beginning.
    resumed = latest if requested == "auto" else requested
    config.resume = bool(resumed)
    source = resumed or config.get("load_from")
    source = source and os.path.expanduser(source)
    # In a saved config, `resume` with `load_from` would mean resuming from the latter.
    config.load_from = None if resumed else source
    if Path(config.filename).resolve().parent == work_dir.resolve() and not resumed:
        raise InputError(
            f"{config.filename} is in the work dir, where the run would save its own config over "
            "it. Choose another --work-dir."
        )
    continues_here = config.resume and latest and Path(source).resolve() == latest.resolve()
    if existing and not continues_here:
        raise InputError(
            f"{work_dir} has an earlier run's checkpoints ({format_truncated_list(existing)}). "
            "Continue from the latest with a bare --resume, or choose another --work-dir."
        )
    if source is None:
        return None
    if options.pretrained and not resumed:
        raise InputError(f"Both --pretrained and --load-from {source} name weights. Keep one.")
    checkpoint = (
        latest_checkpoint if latest_checkpoint and continues_here else Checkpoint.open(source)
    )
    if config.resume and not {"optimizer", "meta"} <= set(checkpoint.content):
        raise InputError(
            f"{source} has no optimizer state, so it cannot be resumed. Start a new run from "
            f"it with --load-from {source}."
        )
    return checkpoint


def _open_latest_readable(work_dir: Path) -> tuple[Path | None, Checkpoint | None]:
    """Damaged checkpoints are skipped, and stay until the run saves under their names."""
    paths = [find_latest_checkpoint(work_dir), *reversed(list_numbered_checkpoints(work_dir))]
    errors = []
    for path in filter(None, dict.fromkeys(paths)):
        try:
            checkpoint = Checkpoint.open(path)
        except InputError as error:
            errors.append(error)
            continue
        for failure in errors:
            print_log(f"{failure} {path.name} is used instead.", "current", logging.WARNING)
        return path, checkpoint
    if errors:
        raise InputError(f"{errors[0]} {work_dir} has no other checkpoint to resume from.")
    return None, None


def restore_saved_options(
    options: TrainOptions, metadata: CheckpointMetadata, checkpoint: Checkpoint, work_dir: Path
) -> TrainOptions:
    """Return `options` with the flags that it omits taken from `metadata`."""
    name, is_in_work_dir = (
        checkpoint.name,
        (checkpoint.file or Path()).resolve().parent == work_dir.resolve(),
    )
    for key in ("data", "val_data"):
        if metadata.flags[key] and not (getattr(options, key) or is_in_work_dir):
            raise InputError(
                f"{name} names the dataset {metadata.flags[key]}. A checkpoint from outside the "
                f"work dir does not choose what is read. Give it with {format_option_name(key)}."
            )
    # These can name code to run, so they are never taken from a file.
    if missing_keys := [key for key in metadata.cfg_options if key not in options.cfg_options]:
        raise InputError(
            f"{name} was trained with --cfg-options for {', '.join(missing_keys)}. Give them again "
            "to resume it."
        )
    restored: Any = {
        key: value for key, value in metadata.flags.items() if getattr(options, key) is None
    }
    return dataclasses.replace(options, **restored)


def check_same_run(previous: CheckpointMetadata, current: CheckpointMetadata, name: str) -> None:
    """Raise `InputError` if a setting that fixes the order of the data has changed."""
    settings = {
        "effective batch": (previous.effective_batch_size, current.effective_batch_size),
        # There may be fewer, as when a damaged one was removed.
        "number of training images": (
            previous.train_sample_count,
            max(current.train_sample_count or 0, previous.train_sample_count or 0),
        ),
        "--tile": (previous.flags["tile"] or "not given", current.flags["tile"] or "not given"),
        "seed": (previous.flags["seed"], current.flags["seed"]),
        "list of classes": (
            format_truncated_list(previous.classes, 99) or None,
            format_truncated_list(current.classes, 99),
        ),
    }
    for setting, (old, new) in settings.items():
        if old not in (None, new):
            raise InputError(
                f"Cannot resume {name}: the {setting} was {old} and is now {new}. Repeat the first "
                f"command, or start a new run from its weights with --load-from {name}."
            )


def get_checkpoint_mtimes(work_dir: Path) -> dict[str, int]:
    """Return the modification time of each checkpoint in `work_dir`, by file name."""
    return {path.name: path.stat().st_mtime_ns for path in work_dir.glob("*.pth")}


@contextlib.contextmanager
def lock_work_dir(work_dir: Path, mtimes: Mapping[str, int]) -> Iterator[None]:
    """Lock `work_dir` against a second run, and remove a killed run's temporary files.

    Args:
        mtimes: the result of `get_checkpoint_mtimes` before this run selected its checkpoint.
    """
    barrier()
    with contextlib.ExitStack() as stack:
        if is_main_process():
            work_dir.mkdir(parents=True, exist_ok=True)
            in_use_error = InputError(
                f"Another run is using {work_dir}. Choose another --work-dir."
            )
            try:
                stack.enter_context(FileLock(work_dir / ".lock", timeout=10))
            except Timeout:
                raise in_use_error from None
            if get_checkpoint_mtimes(work_dir) != mtimes:
                raise in_use_error
            for temp_path in work_dir.glob(f".*{TEMP_SUFFIX}"):
                temp_path.unlink()
            # A killed run's decoded images may be of older files.
            clear_crop_cache = functools.partial(
                shutil.rmtree, work_dir / CROP_CACHE_DIRNAME, ignore_errors=True
            )
            clear_crop_cache()
            stack.callback(clear_crop_cache)
        yield

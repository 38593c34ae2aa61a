"""The `benchmark` command: from its options to result rows."""

import copy
import functools
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from mmcv.image import rescale_size
from mmengine import Config

from ..config.image_size import get_resize_scale
from ..config.loading import load_config
from ..config.options import BenchmarkOptions
from ..datasets.index import DatasetIndex
from ..errors import InputError
from ..tasks import ImageTask, get_task
from ..utils.devices import use_device
from .accuracy import AccuracyComparison, read_splits
from .backbones import BackboneSwap
from .measurement import MeasurementOptions, ResultRow, measure_configs
from .record import describe_environment, format_command
from .runs import Candidate

_MAX_SEED = 2**32 - 1


class Comparison(NamedTuple):
    rows: list[ResultRow]  # one for each model and size
    record: dict[str, Any]  # what is needed to repeat it


def compare_configs(options: BenchmarkOptions) -> Comparison:
    """Measure each model, and train it if `options.data` is set."""
    _check_options(options)
    with use_device(options.device):
        return _run_comparison(options)


def get_results_dir(options: BenchmarkOptions) -> Path:
    """Return the directory that has one subdirectory for each model."""
    return Path(options.work_dir, _get_config_name(options.configs[0]) if options.backbones else "")


def _check_options(options: BenchmarkOptions) -> None:
    has_run_options = options.max_iters or options.seeds > 1 or options.val_data or options.format
    if has_run_options and not options.data:
        raise InputError("--max-iters, --seeds, --val-data and --format need --data.")
    if options.data and not options.max_iters and len(options.configs) > 1:
        raise InputError("Several configs need --max-iters, so that each gets as many steps.")
    if options.backbones and len(options.configs) > 1:
        raise InputError(f"--backbones takes one CONFIG, but got {len(options.configs)}.")
    if options.data and (options.sweep or options.backbone_only):
        raise InputError(
            "--data compares whole models at one size: drop --sweep and --backbone-only."
        )
    if options.sweep and options.image_size:
        raise InputError("Give either --sweep or --image-size.")
    if options.seed + options.seeds - 1 > _MAX_SEED:
        raise InputError(f"--seed {options.seed} and --seeds {options.seeds} exceed {_MAX_SEED}.")


def _run_comparison(options: BenchmarkOptions) -> Comparison:
    get_index = functools.cache(functools.partial(read_splits, options))
    candidates = _list_candidates(options, get_index)
    configs = {name: candidate.load_config() for name, candidate in candidates.items()}
    tasks = [get_task(config).require_image_task("The benchmark") for config in configs.values()]
    record = {
        "command": format_command(options),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        **describe_environment(),
    }
    summaries = {}
    if options.data:
        accuracy = AccuracyComparison(options, candidates, configs, get_index)
        accuracy.configure_models()
        accuracy.train_runs()
        summaries = accuracy.summarize_runs()
        record |= {"data": accuracy.datasets, "runs": accuracy.describe_runs()}
    size = options.image_size or tasks[0].benchmark_size
    sizes = [(side, side) for side in options.sweep] if options.sweep else [(size[0], size[1])]
    measurement = MeasurementOptions(
        options.batch_size,
        options.amp,
        options.backbone_only,
        not options.no_training,
        options.rounds,
    )
    rows = [row for size in sizes for row in measure_configs(configs, size, measurement)]
    for row in rows:
        row |= summaries.get(row["config"], {})
        if options.backbones:
            row |= {"backbone": row["config"], "config": _get_config_name(options.configs[0])}
    return Comparison(rows, record)


def _list_candidates(
    options: BenchmarkOptions, get_index: Callable[[str], DatasetIndex]
) -> dict[str, Candidate]:
    directory = get_results_dir(options)
    if not options.backbones:
        names = _make_unique(map(_get_config_name, options.configs))
        return {
            name: Candidate(source, options.cfg_options, directory / name)
            for name, source in zip(names, options.configs, strict=True)
        }
    source = options.configs[0]
    config = load_config(source, options.cfg_options)
    task = get_task(config).require_image_task("The benchmark")
    size = _get_max_input_size(
        config, task, options, get_index(task.name) if options.data else None
    )
    swap = BackboneSwap(config, options.cfg_options, None if options.sweep else size)
    names = _make_unique(argument.partition("=")[0] for argument in options.backbones)
    return {
        name: Candidate(source, swap.create_overrides(argument), directory / name)
        for name, argument in zip(names, options.backbones, strict=True)
    }


def _get_max_input_size(
    config: Config, task: ImageTask, options: BenchmarkOptions, index: DatasetIndex | None
) -> tuple[int, int]:
    """Return a height and width that contain the timed images and the resized ones of `index`."""
    height, width = options.image_size or task.benchmark_size
    if index is None:
        return height, width
    config = copy.deepcopy(config)
    if options.image_size:
        task.set_image_size(config, *options.image_size)
    scale = get_resize_scale(config.get("val_dataloader"))
    sizes = {(sample.width, sample.height) for sample in index.samples}
    side = max(height, width, *(max(rescale_size(s, tuple(scale)) if scale else s) for s in sizes))
    return side, side


def _get_config_name(source: str) -> str:
    return Path(source).name.removesuffix(".py")


def _make_unique(names: Iterable[str]) -> list[str]:
    """Add its position to each name that repeats an earlier one."""
    unique: list[str] = []
    for name in names:
        while name in unique:
            name = f"{name}_{len(unique) + 1}"
        unique.append(name)
    return unique

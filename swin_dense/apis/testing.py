"""Evaluating a checkpoint."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import EarlyStoppingHook, EMAHook
from mmengine.registry import HOOKS

from ..checkpoint.loading import LoadedCheckpoint
from ..config.checks import check_class_counts
from ..config.initial_weights import check_backbone
from ..config.loading import require_keys, translate_build_errors
from ..config.options import EvaluateOptions
from ..config.registry import is_subtype
from ..config.tiling import configure_native_resolution
from ..datasets.file_index import prepare_show_dir
from ..datasets.image_io import ImageFormat
from ..engine.hooks.report import filter_finite_metrics
from ..engine.hooks.visualization import VisualizationHook
from ..engine.runner.base import TestRunner
from ..engine.runner.distributed import wait_for_all_ranks
from ..errors import InputError
from ..evaluation import tables
from ..evaluation.error_analysis import explain_undefined_metrics
from ..tiling import TileGrid
from ..utils.devices import get_half_dtype, use_device
from ..utils.files import VISUALIZATION_TAG, atomic_write, has_tag, prepare_report_path
from ..utils.garbage_collection import pause_garbage_collection
from .data_selection import EvaluationData, select_test_data
from .run_options import apply_input_options, apply_run_options


def evaluate_checkpoint(options: EvaluateOptions) -> dict[str, float]:
    """Return the metrics of `options.checkpoint`, and write the report."""
    if options.out:
        if Path(options.out).suffix != ".json":
            raise InputError(f"--out {options.out} must end in .json.")
        prepare_report_path(Path(options.out))
    with use_device(options.device) as device:
        torch.set_autocast_dtype(device.type, get_half_dtype(device))
        with pause_garbage_collection():
            runner, image_format = build_test_runner(options)
        try:
            metrics = filter_finite_metrics(runner.test())
        finally:
            runner.stop_workers()
        _write_report(runner, image_format, options, metrics)
    if options.out and is_main_process():
        with atomic_write(Path(options.out)) as temp_path:
            temp_path.write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def build_test_runner(options: EvaluateOptions) -> tuple[TestRunner, ImageFormat]:
    """Return a runner with the checkpoint loaded, and the format of the model's images."""
    loaded = LoadedCheckpoint.open(
        options.checkpoint, options.config, options.cfg_options, loads_files=True, tta=options.tta
    )
    config, task, messages = loaded.config, loaded.task, list(loaded.log_messages)
    if not (options.tile or options.image_size) and (tile := loaded.metadata.flags["tile"]):
        options = replace(options, tile=tile)
        messages.append(f"Images keep their scale, in tiles of {tile}, as in training.")
    if not (options.config or loaded.checkpoint.packaged_config):
        _add_test_loop(loaded, options)
    require_keys(config, "test_cfg", "test_evaluator")
    apply_run_options(config, options, loaded.user_overrides)
    check_backbone(config)
    with wait_for_all_ranks():
        data = select_test_data(options, loaded)
    if data and not loaded.metadata.config:
        metadata = replace(loaded.metadata, image_format=data.index.image_format)
        loaded = replace(loaded, metadata=metadata)
    messages += _configure_data(loaded, data, options.tile) if data else []
    # --tta wraps `config.model`.
    model_config = Config({"model": config.model}, config.text, config.filename)
    _apply_options(loaded, options)

    with translate_build_errors(config):
        runner = TestRunner.from_task(config, task, data.index if data else None)
        runner.load_model(loaded.checkpoint, fine_tune=False)
        classes = list(runner.test_dataloader.dataset.metainfo.get("classes") or ())
    check_class_counts(model_config, classes)
    trained_classes = loaded.metadata.classes
    if not options.data and set(trained_classes) == set(classes) and trained_classes != classes:
        raise InputError(
            f"{loaded.checkpoint.name} numbers its classes in another order than the config. Pass "
            "the dataset with --data, which matches them by name."
        )
    model, image_format = runner.unwrapped_model, loaded.metadata.image_format
    if options.tile:
        image_task = task.require_image_task("--tile")
        model.test_step = image_task.make_tiled_step(model, TileGrid(options.tile))
    if options.show_dir:
        prepare_show_dir(Path(options.show_dir), data.directories if data else [])
        runner.register_hook(VisualizationHook(Path(options.show_dir), task, image_format))
    for message in messages:
        runner.logger.info(message)
    return runner, image_format


@master_only
def _write_report(
    runner: TestRunner,
    image_format: ImageFormat,
    options: EvaluateOptions,
    metrics: dict[str, float],
) -> None:
    out = Path(options.out) if options.out else None
    directory = out.with_name(f"{out.stem}_report") if out else Path(runner.log_dir)
    directory.mkdir(parents=True, exist_ok=True)
    for stale_image in [*directory.glob("worst/*.jpg"), *directory.glob("masks/worst/*.jpg")]:
        if has_tag(stale_image, VISUALIZATION_TAG):
            stale_image.unlink()
    evaluator_metrics = runner.test_evaluator.metrics
    tables.save_class_table(tables.get_class_rows(evaluator_metrics), directory / "per_class.csv")
    if metrics:
        runner.logger.info(f"Overall metrics:\n{tables.format_overall_table(metrics)}")
    if class_table := tables.format_class_table(evaluator_metrics, metrics):
        runner.logger.info(class_table)
    messages = explain_undefined_metrics(metrics)
    for metric in evaluator_metrics:
        messages += runner.task.analyze_errors(metric, image_format, directory)
    for message in [*messages, f"The report is in {directory}."]:
        runner.logger.info(message)


def _add_test_loop(loaded: LoadedCheckpoint, options: EvaluateOptions) -> None:
    """Complete a checkpoint's stored config, which has only the model and the pipeline."""
    if not options.data:
        train_data = loaded.metadata.flags["data"]
        hint = f" It was trained on {train_data}." if train_data else ""
        raise InputError(f"Name the dataset with --data DIR, or give a config that does.{hint}")
    config, task = loaded.config, loaded.task
    loader: Any = config.test_dataloader
    loader.update({"batch_size": 1, "num_workers": 2, **loader})
    loader.update(sampler={"type": "DefaultSampler", "shuffle": False})
    loader.dataset.type = task.dataset_type
    config.update(test_cfg={"type": "TestLoop"}, test_evaluator={"type": task.metric_type})


def _configure_data(loaded: LoadedCheckpoint, data: EvaluationData, tile: int | None) -> list[str]:
    """Adapt the config to `data`, keeping the checkpoint's classes and image format."""
    config, task, index = loaded.config, loaded.task, data.index
    loaded.metadata.image_format.check_compatible(index.image_format, index.root)
    spec = task.get_testing_spec(index, loaded.metadata.spec, loaded.checkpoint.name)
    messages = index.get_log_messages() + task.configure_dataset(config, index, spec, data.split)
    return messages + task.adjust_detection_limits(config, index, loaded.user_overrides, tile)


def _apply_options(loaded: LoadedCheckpoint, options: EvaluateOptions) -> None:
    config, task = loaded.config, loaded.task
    apply_input_options(config, task, options, "test_dataloader")
    if options.amp:
        config.test_cfg.fp16 = True
    config.update(resume=False, load_from=None)
    config.default_hooks.checkpoint = None
    # These hooks are for training. A checkpoint's weights are already the averaged ones.
    config.custom_hooks = [
        hook
        for hook in config.get("custom_hooks") or ()
        if not is_subtype(config, hook, HOOKS, EMAHook, EarlyStoppingHook)
    ]
    if options.tile:
        task.require_image_task("--tile")
        if options.tta or options.image_size:
            raise InputError("--tile keeps each image's scale, so omit --tta and --image-size.")
        configure_native_resolution(config.test_dataloader)
    if options.tta:
        is_resized = options.image_size or loaded.metadata.flags["image_size"] or options.data
        task.configure_tta(config, bool(is_resized))

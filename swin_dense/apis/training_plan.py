"""Resolving the flags, config, checkpoint and dataset of a training run into one plan."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS, init_default_scope

from ..checkpoint.loading import check_same_model
from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.validation import ValidationSetup
from ..config import checks, tiling
from ..config.initial_weights import configure_initial_weights
from ..config.loading import get_leaf_dataset, load_config, require_keys, translate_build_errors
from ..config.options import TrainOptions
from ..config.overrides import UserOverrides, protect_user_overrides
from ..config.runtime import is_amp_requested, set_precision
from ..config.schedule import ScheduleParameters, scale_schedule, set_gradient_accumulation
from ..datasets.index import DatasetIndex, DataSpec
from ..engine.optim.optimizer import pin_cpu_algorithms
from ..engine.runner import resume
from ..engine.runner.distributed import wait_for_all_ranks
from ..errors import InputError
from ..tasks import Task, get_task
from ..tiling import TileGrid
from ..weights.load import Checkpoint
from .data_selection import TrainData, select_train_data
from .run_options import apply_input_options, apply_run_options

_DEFAULT_MAX_KEEP_CKPTS = 3


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that a run needs. Running it decides nothing further."""

    config: Config  # as it is saved in the work dir
    options: TrainOptions  # with the saved flags of a resumed run restored
    task: Task
    checkpoint: Checkpoint | None  # to resume or fine-tune
    checkpoint_mtimes: Mapping[str, int]  # in the work dir, before `checkpoint` was chosen
    data: TrainData | None  # None if the config's own dataset classes read the files
    dataset: Any
    loss_dataset: Any  # for the validation loss; None without validation
    metadata: CheckpointMetadata  # for the run's checkpoints
    validation: ValidationSetup
    log_messages: tuple[str, ...]


@dataclass(frozen=True)
class _Request:
    """The inputs of a plan, other than the config."""

    options: TrainOptions
    task: Task
    user_overrides: UserOverrides
    checkpoint: Checkpoint | None
    checkpoint_mtimes: Mapping[str, int]
    previous: CheckpointMetadata  # of `checkpoint`, and empty without one


def resolve_training_plan(options: TrainOptions, index: DatasetIndex | None = None) -> TrainingPlan:
    """Read and check a run's inputs, without writing. `index` is as in `select_train_data`."""
    config = load_config(str(options.config), options.cfg_options)
    require_keys(config, "train_cfg", "train_dataloader", "optim_wrapper")
    user_overrides = UserOverrides.from_config(config, options.cfg_options)
    apply_run_options(config, options, user_overrides)
    with wait_for_all_ranks():
        request = _resolve_request(config, options, user_overrides)
        plan = _create_plan(config, request, index)
    if get_device() != "cpu":
        return plan
    algorithms = pin_cpu_algorithms(request.previous.cpu_algorithms if config.resume else {})
    return replace(plan, metadata=replace(plan.metadata, cpu_algorithms=algorithms))


def _resolve_request(
    config: Config, options: TrainOptions, user_overrides: UserOverrides
) -> _Request:
    task, work_dir = get_task(config), Path(config.work_dir)
    mtimes = resume.get_checkpoint_mtimes(work_dir)
    checkpoint = resume.resolve_initial_checkpoint(config, options)
    previous = (
        CheckpointMetadata.from_checkpoint(checkpoint) if checkpoint else CheckpointMetadata()
    )
    if config.resume and checkpoint:
        options = resume.restore_saved_options(options, previous, checkpoint, work_dir)
        config.randomness = {**config.get("randomness", {}), "seed": options.seed}
    if options.pretrained:
        task.require_image_task("--pretrained")
    # A saved config states its crop size.
    crop_size = get_leaf_dataset(config.train_dataloader).get("crops", {}).get("crop_size")
    amp = is_amp_requested(config) if options.amp is None else options.amp
    options = replace(options, tile=options.tile or crop_size, amp=amp)
    return _Request(options, task, user_overrides, checkpoint, mtimes, previous)


def _create_plan(config: Config, request: _Request, index: DatasetIndex | None) -> TrainingPlan:
    options, task, checkpoint = request.options, request.task, request.checkpoint
    configure_initial_weights(config, options.pretrained, checkpoint)
    data = select_train_data(options, config, task, checkpoint, request.previous, index)
    index = data.index if data else None
    spec, messages = _configure_data(config, request, index) if index else (DataSpec([]), [])
    messages += _configure_inputs(config, request, index)
    if options.resume and not config.resume:
        messages.append(f"{config.work_dir} has no checkpoint to resume. Starting at step 0.")
    if config.resume and checkpoint and request.previous.config:
        check_same_model(config, request.previous, checkpoint.name)

    init_default_scope(config.default_scope)
    with translate_build_errors(config):
        dataset = _build_train_dataset(config, task, index)
        loss_dataset = _build_loss_dataset(config, task, index)
        classes = list(dataset.metainfo.get("classes", ()))
        checks.check_class_counts(config, classes)
        checks.check_class_weights(config)
        messages += _configure_schedule(config, request, len(dataset), len(loss_dataset or ()))

    validation = ValidationSetup.from_config(config, index)
    metadata = CheckpointMetadata(
        classes=classes,
        category_ids=_get_category_ids(index, spec.classes) if index else None,
        image_format=spec.image_format,
        masks=spec.masks,
        flags=options.get_saved_flags() | (data.flags if data else {}),
        cfg_options=[key for key in options.cfg_options if key not in resume.PER_LAUNCH_KEYS],
        train_sample_count=len(dataset),
        effective_batch_size=config.auto_scale_lr.base_batch_size,
        train_fingerprints=(data or request.previous).train_fingerprints,
        validation_digest=validation.compute_digest(),
    )
    if config.resume and checkpoint:
        resume.check_same_run(request.previous, metadata, checkpoint.name)
    return TrainingPlan(
        config=config,
        options=options,
        task=task,
        checkpoint=checkpoint,
        checkpoint_mtimes=request.checkpoint_mtimes,
        data=data,
        dataset=dataset,
        loss_dataset=loss_dataset,
        metadata=metadata,
        validation=validation,
        log_messages=tuple(messages),
    )


def _configure_data(
    config: Config, request: _Request, index: DatasetIndex
) -> tuple[DataSpec, list[str]]:
    """Adapt the loaders, metrics and model to `index`. Return the spec and the log messages."""
    options, task, user_overrides = request.options, request.task, request.user_overrides
    if "val" not in index.splits:
        config.update(val_dataloader=None, val_evaluator=None, val_cfg=None)
    spec = task.get_training_spec(config, index, user_overrides)
    messages = index.get_log_messages() + task.remove_unlabeled_branches(config, user_overrides)
    with protect_user_overrides(config, user_overrides, index.root):
        messages += task.configure_dataset(config, index, spec, "val")
    messages += task.adjust_detection_limits(config, index, user_overrides, options.tile)
    if not (options.tile or options.image_size or config.resume):
        messages += checks.check_resizing(config, index, user_overrides)
    return spec, messages


def _configure_inputs(config: Config, request: _Request, index: DatasetIndex | None) -> list[str]:
    """Apply the image size, batch size, precision and tile size. Return the log messages."""
    options = request.options
    checks.check_mask_transforms(config)
    apply_input_options(config, request.task, options, "train_dataloader")
    if options.match_recipe:
        set_gradient_accumulation(config, get_world_size())
    set_precision(config, bool(options.amp))
    if not options.tile:
        return []
    request.task.require_image_task("--tile")
    if index is None or options.image_size:
        raise InputError("--tile needs --data, and keeps each image's scale: omit --image-size.")
    if config.get("val_dataloader"):
        tiling.configure_native_resolution(config.val_dataloader)
    crop_size = TileGrid(options.tile).size
    messages = tiling.configure_crop_training(config, crop_size, index.image_format)
    return messages + tiling.scale_anchors(config, index, request.user_overrides)


def _configure_schedule(
    config: Config, request: _Request, sample_count: int, val_sample_count: int
) -> list[str]:
    """Set the learning rate, the length and the checkpoint interval. Return the log messages."""
    options, saved_config = request.options, request.previous.config
    max_keep_ckpts = _DEFAULT_MAX_KEEP_CKPTS
    if config.resume:
        if "head_lr_mult" in saved_config:
            config.setdefault("head_lr_mult", float(saved_config["head_lr_mult"]))
        # A run that kept every checkpoint, as mmengine does by default, continues to do so.
        saved_hook = saved_config.get("default_hooks", {}).get("checkpoint", {})
        max_keep_ckpts = int(saved_hook.get("max_keep_ckpts", -1))
    config.default_hooks.checkpoint = {
        "max_keep_ckpts": max_keep_ckpts,
        **(config.default_hooks.get("checkpoint") or {"interval": 1}),
        "type": "swin_dense.engine.hooks.checkpoint.CheckpointHook",
    }
    parameters = ScheduleParameters(
        sample_count=sample_count,
        world_size=get_world_size(),
        max_iters=options.max_iters,
        has_custom_data=bool(options.data),
        has_new_heads=not (request.checkpoint and request.checkpoint.has_heads),
        user_overrides=request.user_overrides,
        val_every=options.val_every,
        val_sample_count=val_sample_count,
    )
    messages = scale_schedule(config, parameters)
    if options.checkpoint_every:
        config.default_hooks.checkpoint.update(interval=options.checkpoint_every, by_epoch=False)
    return messages


def _get_category_ids(index: DatasetIndex, classes: list[str]) -> list[int] | None:
    category_ids = dict(zip(index.classes, index.category_ids or (), strict=False))
    return [category_ids[name] for name in classes] if set(category_ids) >= set(classes) else None


def _build_train_dataset(config: Config, task: Task, index: DatasetIndex | None) -> Any:
    try:
        dataset = DATASETS.build(task.bind_index(config.train_dataloader.dataset, index))
    except ValueError as error:
        # mmengine fails to serialize an empty dataset.
        if "need at least one array" not in str(error):
            raise
        dataset = ()
    if not len(dataset):
        raise InputError(
            f"{config.filename} finds no training images. Its paths or metainfo.classes do not "
            "match the data: correct them, or pass the dataset directory with --data."
        )
    return dataset


def _build_loss_dataset(config: Config, task: Task, index: DatasetIndex | None) -> Any:
    """Build the validation split with the training pipeline, whose labels the losses need."""
    if not config.get("val_dataloader"):
        return None
    loader = copy.deepcopy(config.train_dataloader)
    leaf = get_leaf_dataset(loader)
    transforms = {key: leaf[key] for key in ("pipeline", "crops") if key in leaf}
    leaf.clear()
    leaf.update(get_leaf_dataset(config.val_dataloader), **transforms, test_mode=False)
    return DATASETS.build(task.bind_index(loader.dataset, index))

"""Scaling a recipe's learning rate and schedule to the batch size, the dataset and `--max-iters`.

A schedule keeps its length in images seen. The learning rate scales with the square root of the
batch for Adam-like optimizers, and with the batch for SGD. Keys that the user set are not changed.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from mmengine import Config
from mmengine.optim import LinearLR
from mmengine.registry import LOOPS, OPTIMIZERS, PARAM_SCHEDULERS
from mmengine.runner import EpochBasedTrainLoop
from torch.optim import ASGD, SGD

from ..errors import InputError
from ..utils.containers import iter_dicts
from .overrides import UserOverrides
from .registry import is_subtype

# 160k steps of 16 make 127 epochs of ADE20K. A smaller dataset needs no more epochs than that.
_MAX_EPOCHS = 130
_MIN_STEPS = 500
_MIN_INTERVAL_STEPS = 100
# A short run validates this many times, for a curve, but at most every few steps.
_MIN_VALIDATION_COUNT, _MIN_VALIDATION_STEPS = 5, 5
_MAX_WARMUP_FRACTION = 0.1
# New layers cannot catch up with a pretrained backbone in a run this short, at the same lr.
_SHORT_RUN_IMAGES = 50_000
_SHORT_RUN_HEAD_LR = 5.0  # times the recipe's
_DURATION_KEYS = ("T_max", "step_size", "total_steps", "milestones", "periods")
_QUADRATIC_WARMUP = "mmdet.engine.schedulers.quadratic_warmup.QuadraticWarmupParamScheduler"


@dataclass(frozen=True)
class ScheduleParameters:
    """The inputs of `scale_schedule` other than the config."""

    sample_count: int
    world_size: int
    max_iters: int | None = None
    has_custom_data: bool = False
    has_new_heads: bool = True
    user_overrides: UserOverrides = field(default_factory=UserOverrides)
    val_every: int | None = None
    val_sample_count: int = 0


def get_schedule_length(config: Config) -> int:
    """Return `max_epochs` or `max_iters`, whichever the training loop counts."""
    length = config.train_cfg.get("max_epochs" if is_epoch_based(config) else "max_iters")
    if not isinstance(length, int) or length < 1:
        raise InputError(f"{config.filename}: train_cfg needs a positive max_epochs or max_iters.")
    return length


def is_epoch_based(config: Config) -> bool:
    """Return whether the training loop counts epochs."""
    loop = config.train_cfg
    return bool(loop.get("by_epoch", is_subtype(config, loop, LOOPS, EpochBasedTrainLoop)))


def set_gradient_accumulation(config: Config, world_size: int) -> None:
    """Set `accumulative_counts` so that the effective batch is the recipe's."""
    recipe_batch = (config.get("auto_scale_lr") or {}).get("base_batch_size")
    batch = world_size * config.train_dataloader.batch_size
    if not recipe_batch:
        raise InputError(
            f"--match-recipe needs auto_scale_lr.base_batch_size in {config.filename}."
        )
    if recipe_batch % batch:
        raise InputError(
            f"--match-recipe cannot make a batch of {recipe_batch} from steps of {batch} images. "
            f"Choose a --batch-size so that devices x batch divides {recipe_batch}."
        )
    config.optim_wrapper.accumulative_counts = recipe_batch // batch


def scale_schedule(config: Config, parameters: ScheduleParameters) -> list[str]:
    """Edit `config` in place. Return log messages that compare the run with the recipe."""
    accumulation = config.optim_wrapper.get("accumulative_counts", 1)
    per_device = config.train_dataloader.batch_size
    batch = parameters.world_size * per_device * accumulation
    recipe_batch = (config.get("auto_scale_lr") or {}).get("base_batch_size") or batch
    epoch_steps = math.ceil(
        math.ceil(parameters.sample_count / parameters.world_size) / (per_device * accumulation)
    )

    is_overridden, length, by_epoch = (
        parameters.user_overrides.is_overridden,
        get_schedule_length(config),
        is_epoch_based(config),
    )
    has_user_schedule = is_overridden("param_scheduler")
    # A user's schedule is written for the config's length, so it fixes that too.
    is_recipe = not (
        has_user_schedule or is_overridden("train_cfg.max_iters", "train_cfg.max_epochs")
    )
    hooks = config.get("custom_hooks") or ()
    epoch_hooks = [hook["type"] for hook in hooks if any("epoch" in k and hook[k] for k in hook)]
    if by_epoch and epoch_hooks and (parameters.max_iters or parameters.val_every):
        raise InputError(
            f"{config.filename}: {epoch_hooks[0]} acts at a given epoch, and --max-iters and "
            "--val-every count in steps. Use --cfg-options train_cfg.max_epochs=N or val_interval."
        )
    is_recipe = is_recipe and not (by_epoch and epoch_hooks)
    steps = parameters.max_iters or length * (epoch_steps if by_epoch else 1)
    if is_recipe and not parameters.max_iters:
        if not by_epoch:
            steps = math.ceil(length * recipe_batch / batch)
            steps = min(steps, _MAX_EPOCHS * epoch_steps) if parameters.has_custom_data else steps
        steps = max(steps, _MIN_STEPS) if parameters.has_custom_data else steps
    if by_epoch and parameters.val_every:
        parameters = replace(parameters, max_iters=steps)

    schedulers = [
        scheduler for scheduler in iter_dicts(config.get("param_scheduler")) if "type" in scheduler
    ]
    recipe = parameters.user_overrides.recipe
    recipe = recipe if recipe and recipe.get("train_cfg") and not has_user_schedule else config
    recipe_length, recipe_by_epoch = get_schedule_length(recipe), is_epoch_based(recipe)
    is_length_edited = recipe_length == length and not (is_recipe or has_user_schedule)
    if is_length_edited and schedulers and schedulers[-1].get("by_epoch", True) == recipe_by_epoch:
        # The edit may be in the recipe's own file, where only the schedule has the old length.
        recipe_length = schedulers[-1].get("end", recipe_length)
    description = "with the schedule as written"
    if parameters.max_iters or not has_user_schedule:
        timeline = _Timeline(
            steps=steps,
            steps_per_epoch=steps / recipe_length if recipe_by_epoch else epoch_steps,
            steps_per_iter=recipe_batch / batch if recipe_by_epoch else steps / recipe_length,
            warmup_scale=1 if has_user_schedule else recipe_batch / batch,
        )
        description = f"{timeline.rescale_schedulers(config, schedulers):,} of them warm-up"
        if schedulers:
            config.param_scheduler = [
                scheduler for scheduler in schedulers if scheduler["begin"] < scheduler["end"]
            ]
    if not by_epoch or parameters.max_iters or steps != length * epoch_steps:
        inherited_scale = steps / (recipe_length if by_epoch == recipe_by_epoch else length)
        # Validation must not process more images than training does.
        max_val_interval = max(
            math.ceil(steps / _MIN_VALIDATION_COUNT),
            math.ceil(parameters.val_sample_count / batch),
            _MIN_VALIDATION_STEPS,
        )
        _convert_loop_to_steps(
            config,
            steps,
            inherited_scale,
            epoch_steps if by_epoch else 1,
            parameters.user_overrides,
            max_val_interval,
        )
    if parameters.val_every:
        config.train_cfg = {
            "type": "IterBasedTrainLoop",
            "max_iters": steps,
            "val_interval": parameters.val_every,
        }

    recipe_lr, scaling = config.optim_wrapper.optimizer.lr, config.get("auto_scale_lr") or {}
    has_user_lr = is_overridden("optim_wrapper.optimizer.lr")
    is_sgd = is_subtype(config, config.optim_wrapper.optimizer, OPTIMIZERS, SGD, ASGD)
    # When enabled, mmengine's `auto_scale_lr` is linear for every optimizer.
    power = 1.0 if scaling.get("enable") else 0.0 if has_user_lr else 1.0 if is_sgd else 0.5
    factor = (batch / recipe_batch) ** power
    config.optim_wrapper.optimizer.lr = lr = recipe_lr * factor
    for scheduler in () if has_user_schedule else schedulers:
        for key in ("eta_min", "eta_max"):
            if isinstance(scheduler.get(key), float):
                scheduler[key] *= factor
    # The saved config then describes itself, and is not scaled again.
    config.auto_scale_lr = {"enable": False, "base_batch_size": batch}
    is_short = steps * batch < _SHORT_RUN_IMAGES and batch < recipe_batch
    if is_short and parameters.has_new_heads and not (is_sgd or has_user_lr):
        config.setdefault("head_lr_mult", _SHORT_RUN_HEAD_LR / factor)

    messages = [
        f"Effective batch {batch} ({parameters.world_size} devices x {per_device} images x "
        f"{accumulation} accumulated); the recipe's is {recipe_batch}. Learning rate {lr:.3g}"
        + (f"; the config's is {recipe_lr:.3g}." if power else ", as given."),
        f"{steps:,} steps ({steps / epoch_steps:.1f} epochs of {parameters.sample_count:,} "
        f"images), {description}; the config has {length:,} {'epochs' if by_epoch else 'steps'}.",
    ]
    if (mult := config.get("head_lr_mult", 1)) != 1:
        messages.append(
            f"The neck and heads use {mult:.3g} times that learning rate (head_lr_mult)."
        )
    return messages


@dataclass(frozen=True)
class _Timeline:
    """Converts schedulers from the config's epochs and iterations to optimizer steps."""

    steps: int
    steps_per_epoch: float
    steps_per_iter: float
    warmup_scale: float

    def rescale_schedulers(self, config: Config, schedulers: list[Any]) -> int:
        """Edit `schedulers` in place. Return the number of warmup steps."""
        warmups = [scheduler for scheduler in schedulers if _is_warmup(config, scheduler)]
        old_end = (warmups[0]["end"], warmups[0].get("by_epoch", True)) if warmups else (0, False)
        warmup_steps = round(
            old_end[0] * (self.steps_per_epoch if old_end[1] else self.warmup_scale)
        )
        warmup_steps = min(warmup_steps, round(self.steps * _MAX_WARMUP_FRACTION))
        # mmengine's linear ramp never reaches the full learning rate if it is one step long.
        warmup_steps = 0 if warmup_steps == 0 else max(warmup_steps, 2)
        for scheduler in schedulers:
            self._rescale_scheduler(scheduler, old_end, warmup_steps)
        return warmup_steps

    def _rescale_scheduler(
        self, scheduler: Any, old_warmup_end: tuple[int, bool], warmup_steps: int
    ) -> None:
        by_epoch = scheduler.get("by_epoch", True)
        step_scale = self.steps_per_epoch if by_epoch else self.steps_per_iter
        old_begin, old_end = scheduler.get("begin", 0), scheduler.get("end")

        def to_step(time: float) -> int:
            return warmup_steps if (time, by_epoch) == old_warmup_end else round(time * step_scale)

        begin = to_step(old_begin) if old_begin else 0
        end = self.steps if old_end is None else to_step(old_end)
        for key in filter(scheduler.get, _DURATION_KEYS):
            if isinstance(scheduler[key], list | tuple):
                scheduler[key] = [max(1, round(time * step_scale)) for time in scheduler[key]]
            elif old_end is not None and scheduler[key] == old_end - old_begin:
                scheduler[key] = end - begin
            else:
                scheduler[key] = max(1, round(scheduler[key] * step_scale))
        scheduler.pop("convert_to_iter_based", None)
        scheduler.update(by_epoch=False, begin=begin, end=end)


def _is_warmup(config: Config, scheduler: Any) -> bool:
    if scheduler.get("begin") or "end" not in scheduler:
        return False
    if is_subtype(config, scheduler, PARAM_SCHEDULERS, LinearLR):
        return bool(scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1))
    return is_subtype(config, scheduler, PARAM_SCHEDULERS, _QUADRATIC_WARMUP)


def _convert_loop_to_steps(
    config: Config,
    steps: int,
    inherited_scale: float,
    step_scale: int,
    user_overrides: UserOverrides,
    max_val_interval: int,
) -> None:
    """Make the training loop and its hooks count optimizer steps.

    Args:
        inherited_scale, step_scale: the steps per unit of an inherited interval, and of a user's.
        max_val_interval: in steps, for an inherited `val_interval`.
    """
    by_epoch, loop = is_epoch_based(config), config.train_cfg

    def to_steps(count: int, key: str) -> int:
        if user_overrides.is_overridden(key) or (inherited_scale == 1 and not by_epoch):
            return count * step_scale
        return min(steps, max(round(count * inherited_scale), _MIN_INTERVAL_STEPS))

    interval = to_steps(loop.get("val_interval", 1 if by_epoch else 1000), "train_cfg.val_interval")
    config.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": steps, "val_interval": interval}
    is_rescaled = by_epoch or inherited_scale != 1
    if is_rescaled and not user_overrides.is_overridden("train_cfg.val_interval"):
        config.train_cfg.val_interval = min(interval, max_val_interval)
    if loop.get("val_begin", 1) > 1:
        config.train_cfg.val_begin = min(steps, to_steps(loop.val_begin, "train_cfg.val_begin"))
    if intervals := loop.get("dynamic_intervals"):
        key = "train_cfg.dynamic_intervals"
        config.train_cfg.dynamic_intervals = [tuple(to_steps(n, key) for n in p) for p in intervals]
    checkpoint_hook = config.default_hooks.checkpoint
    if (
        checkpoint_hook.get("by_epoch", True) == by_epoch
        and checkpoint_hook.get("interval", -1) > 0
    ):
        checkpoint_hook.interval = to_steps(
            checkpoint_hook.interval, "default_hooks.checkpoint.interval"
        )
    elif not by_epoch:
        checkpoint_hook.interval = interval
    checkpoint_hook.by_epoch = False
    config.default_hooks.logger.log_metric_by_epoch = False
    config.log_processor = {**(config.get("log_processor") or {}), "by_epoch": False}
    if config.train_dataloader.sampler.type == "DefaultSampler":
        config.train_dataloader.sampler.type = "InfiniteSampler"
        config.train_dataloader.sampler.pop("round_up", None)

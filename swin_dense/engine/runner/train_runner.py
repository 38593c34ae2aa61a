"""The training runner, which resumes exactly and saves before any early stop."""

import contextlib
import copy
import functools
import gc
import traceback
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import broadcast, master_only
from torch import nn

from ...checkpoint.metadata import CheckpointMetadata
from ...checkpoint.validation import ValidationSetup
from ...config.checks import find_pooled_batch_norm
from ...config.schedule import is_epoch_based
from ...datasets.transforms.acceleration import accelerate_pipeline
from ...datasets.transforms.collation import collate_compactly
from ...errors import InputError, format_error
from ...utils.containers import to_builtin_types
from ...utils.download import redact_url
from ...utils.files import atomic_write
from ...weights.load import Checkpoint
from ..hooks.best_metric import get_metric_names, resolve_metric_key
from ..hooks.checkpoint import CheckpointHook, find_latest_checkpoint
from ..hooks.guards import NonFiniteGradientHook
from ..hooks.report import ReportHook
from ..hooks.signals import SignalHook, init_worker_signals
from ..optim.optimizer import enable_fused_optimizer, merge_equal_param_groups
from .base import Runner
from .fine_tuning import match_classes
from .graph_step import GraphStep, get_unsupported_reason
from .loops import EpochLoop, SeededBatchSampler, StepLoop

_UPSTREAM_LOOPS = (None, "EpochBasedTrainLoop", "IterBasedTrainLoop")


class TrainRunner(Runner):
    """Call `setup` before `train`."""

    optim_wrapper: Any
    param_schedulers: Any
    metadata: CheckpointMetadata
    validation: ValidationSetup
    checkpoint_hook: CheckpointHook
    report_hook: ReportHook
    guard: NonFiniteGradientHook
    signal_hook: SignalHook
    graph_step: GraphStep | None
    steps_taken: int  # counts a step as soon as its update is queued, unlike `iter`
    saved_step: int  # of the latest numbered checkpoint

    def setup(
        self,
        dataset: Any,
        metadata: CheckpointMetadata,
        validation: ValidationSetup,
        checkpoint: Checkpoint | None,
    ) -> None:
        """Build the loops, optimizer and schedulers now, so that config errors surface early.

        Args:
            dataset: the built training set.
            metadata, validation: for the checkpoints that the run writes.
            checkpoint: to resume or fine-tune when training starts.
        """
        self.metadata, self.validation, self.checkpoint = metadata, validation, checkpoint
        self.report_hook = ReportHook(Path(self.cfg.work_dir))
        self.saved_step = self.steps_taken = 0
        self.checkpoint_hook = next(hook for hook in self.hooks if isinstance(hook, CheckpointHook))
        self.guard, self.signal_hook = NonFiniteGradientHook(), SignalHook()
        for hook in (self.guard, self.signal_hook):
            self.register_hook(hook)
        # After the checkpoint hook, so that a validation counts as done once its best is saved.
        self.register_hook(self.report_hook, priority="LOWEST")
        self._train_loop = self._build_loop(dataset)
        self.optim_wrapper = self.build_optim_wrapper(enable_fused_optimizer(self.optim_wrapper))
        self.restore_param_groups = merge_equal_param_groups(self.optim_wrapper.optimizer)
        if self.cfg.get("compile"):
            # Dynamo cannot trace parameter groups that are ConfigDicts.
            self.optim_wrapper.update_params = torch.compiler.disable(
                self.optim_wrapper.update_params
            )
        self._scale_head_lr(self.cfg.get("head_lr_mult", 1))
        # Schedulers read and write every group in each step, and a ConfigDict is slow.
        groups = self.optim_wrapper.optimizer.param_groups
        groups[:] = [dict(group) for group in groups]
        self.graph_step = self._create_graph_step()
        if self.param_schedulers is not None:
            self.param_schedulers = self.build_param_scheduler(self.param_schedulers)
        if (loop := self.val_loop) is not None:
            loop.run = functools.partial(self._validate, loop.run)
            metric_names = get_metric_names(self.val_evaluator)
            for consumer in [*self.hooks, *(self.param_schedulers or ())] if metric_names else ():
                if isinstance(monitor := getattr(consumer, "monitor", None), str):
                    consumer.monitor = resolve_metric_key(monitor, metric_names or (), "monitor")
        for loader in (item.dataloader for item in (self.train_loop, loop) if item):
            loader.worker_init_fn = functools.partial(init_worker_signals, loader.worker_init_fn)

    @master_only
    def dump_config(self) -> None:
        with atomic_write(Path(self.work_dir, f"{Path(self.cfg.filename).stem}.py")) as temp_path:
            temp_path.write_text(self.cfg.pretty_text, encoding="utf-8")

    def train(self) -> nn.Module:
        # Otherwise the first collection would scan every object that startup created.
        gc.freeze()
        gc.enable()
        try:
            return super().train()
        except (Exception, KeyboardInterrupt) as error:
            if self.steps_taken or isinstance(error, torch.OutOfMemoryError):
                self._handle_early_stop(error)
            raise
        finally:
            self.signal_hook.restore_handlers()
            self.stop_workers()
            gc.unfreeze()

    def _handle_early_stop(self, error: BaseException) -> None:
        """Save the steps taken, and convert `error` to a one-paragraph `InputError`."""
        self.restore_param_groups()
        trace, work_dir = redact_url(traceback.format_exc()), Path(self.work_dir)
        # The disk may be the cause, and a dying worker may interrupt the first try.
        for _ in range(2):
            with contextlib.suppress(InputError, OSError, RuntimeError):
                self.checkpoint_hook.save_emergency_checkpoint(self)
        latest = find_latest_checkpoint(work_dir)
        saved = f" Add --resume to continue from {latest}." if latest else ""
        if isinstance(error, KeyboardInterrupt):
            self.logger.info(f"Stopped after step {self.steps_taken}.{saved}")
            return
        cause = format_error(error)
        if isinstance(error, torch.OutOfMemoryError):
            cause = (
                "The device is out of memory. Add --cfg-options model.backbone.with_cp=True, or "
                "start again with a smaller --batch-size"
            )
        elif not isinstance(error, InputError | OSError):
            with contextlib.suppress(OSError):
                (work_dir / "error.log").write_text(trace, "utf-8", "backslashreplace")
                cause += f". The traceback is in {work_dir / 'error.log'}"
        raise InputError(
            f"Training stopped after step {self.steps_taken}. {cause}.{saved}"
        ) from error

    def load_or_resume(self) -> None:
        if (checkpoint := self.checkpoint) is not None:
            class_mapping = None
            if checkpoint.has_heads and self.metadata.classes and not self._resume:
                classes = checkpoint.classes, self.metadata.classes
                class_mapping, message = match_classes(self.cfg, self.unwrapped_model, *classes)
                self.logger.info(message)
            self.load_model(checkpoint, not self._resume, class_mapping)
            if self._resume:
                self._restore_progress(checkpoint)

    def _build_loop(self, dataset: Any) -> Any:
        options = copy.deepcopy(self.cfg.train_cfg)
        if (loop_type := options.pop("type", None)) not in _UPSTREAM_LOOPS:
            raise InputError(
                f"The loop {loop_type} is not supported. Train it with OpenMMLab's own tool."
            )
        by_epoch = is_epoch_based(self.cfg)
        for key in ("by_epoch", "_scope_", "max_iters" if by_epoch else "max_epochs"):
            options.pop(key, None)
        loader = copy.deepcopy(self.cfg.train_dataloader)
        loader.batch_size *= self.cfg.optim_wrapper.get("accumulative_counts", 1)
        accelerate_pipeline(dataset)
        # As a function, which mmengine's deep copy of the config leaves alone.
        loader.dataset = {"type": lambda: dataset}
        loader.batch_sampler = {
            "type": SeededBatchSampler,
            "inner": loader.get("batch_sampler"),
            "drop_last": loader.pop("drop_last", False),
            "seed": self.seed,
        }
        loop = EpochLoop if by_epoch else StepLoop
        dataloader = self.build_dataloader(loader, seed=self.seed)
        dataloader.collate_fn = functools.partial(collate_compactly, dataloader.collate_fn)
        if find_pooled_batch_norm(self.model, self.world_size):
            dataloader.batch_sampler.paired_parts = self.cfg.train_dataloader.batch_size
        return loop(self, dataloader, **options)

    def _create_graph_step(self) -> GraphStep | None:
        if get_device() != "cuda":
            return None
        reason = get_unsupported_reason(self.unwrapped_model, self.optim_wrapper)
        for key in filter(self.cfg.get, ("compile", "model_wrapper_cfg")):
            reason = f"the config sets {key}"
        if reason:
            self.logger.info(f"Training runs without CUDA graphs, because {reason}.")
            return None
        # The step averages the gradients itself, outside its graphs.
        self.model = self.unwrapped_model
        gc.collect()
        use_graphs = self.cfg.get("cuda_graphs", True)
        return GraphStep(self.model, self.optim_wrapper, self.guard, use_graphs)

    def _scale_head_lr(self, multiplier: float) -> None:
        backbone = set(self.unwrapped_model.backbone.parameters())
        optimizer = self.optim_wrapper.optimizer
        for group in list(optimizer.param_groups) if multiplier != 1 else ():
            heads = [p for p in group["params"] if p not in backbone]
            if len(heads) == len(group["params"]):
                group["lr"] *= multiplier
            elif heads:
                group["params"] = [p for p in group["params"] if p in backbone]
                optimizer.add_param_group(
                    {**group, "params": heads, "lr": group["lr"] * multiplier}
                )

    def _validate(self, run: Any) -> None:
        if not self.report_hook.has_validated(self.iter):
            # Unsynchronized batch norms drift apart, and the first process's are the ones saved.
            for buffer in self.model.buffers():
                broadcast(buffer)
            run()

    def _restore_progress(self, checkpoint: Checkpoint) -> None:
        content = checkpoint.content
        step = self.saved_step = self.train_loop._iter = int(content["meta"]["iter"])
        if step > self.max_iters:
            raise InputError(
                f"{checkpoint.name} is at step {step}, past this run's {self.max_iters}. Raise "
                "--max-iters."
            )
        schedulers = self.param_schedulers or ()
        saved = CheckpointMetadata.from_checkpoint(checkpoint).config
        is_same_schedule = "param_schedulers" in content and all(
            to_builtin_types(self.cfg.get(key)) == saved.get(key)
            for key in ("optim_wrapper", "param_scheduler", "head_lr_mult")
        )
        if is_same_schedule:
            self.optim_wrapper.load_state_dict(content["optimizer"])
            for scheduler, state in zip(schedulers, content["param_schedulers"], strict=True):
                scheduler.load_state_dict(state)
        else:
            self.logger.warning("The schedule differs from the checkpoint's; the new one is used.")
            self.optim_wrapper._global_step = step
            for past_step in range(1, step + 1):
                # The loop itself ends the checkpoint's epoch.
                ends_epoch = past_step % len(self.train_dataloader) == 0 and past_step < step
                for scheduler in (item for item in schedulers if not hasattr(item, "monitor")):
                    if not scheduler.by_epoch or (ends_epoch and is_epoch_based(self.cfg)):
                        scheduler.step()
            settings = [dict(group) for group in self.optim_wrapper.param_groups]
            self.optim_wrapper.load_state_dict(content["optimizer"])
            for group, setting in zip(self.optim_wrapper.param_groups, settings, strict=True):
                group.update(setting)
        self.logger.info(f"Resumed {checkpoint.name} at step {step} of {self.max_iters}.")

"""Running a training plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmengine.dist import get_world_size, is_main_process
from mmengine.hooks import Hook

from ..config.checks import check_batch_norm
from ..config.loading import translate_build_errors
from ..config.options import TrainOptions
from ..datasets.file_index import prepare_show_dir
from ..datasets.index import DatasetIndex
from ..engine.hooks.best_metric import BEST_FILENAME
from ..engine.hooks.checkpoint import find_latest_checkpoint
from ..engine.hooks.guards import EmptyLabelCheckHook
from ..engine.hooks.validation_loss import ValidationLossHook
from ..engine.hooks.visualization import FirstBatchHook, VisualizationHook
from ..engine.runner import resume
from ..engine.runner.train_runner import TrainRunner
from ..tasks import ImageTask
from ..tiling import TileGrid
from ..utils.devices import use_device
from .training_plan import TrainingPlan, resolve_training_plan


@dataclass(frozen=True)
class TrainResult:
    """A finished run. Without validation, `best` is the last checkpoint and `metrics` is empty."""

    work_dir: Path
    best: Path
    last: Path
    metrics: dict[str, float]  # of `best`, as `evaluate` returns them


def train_model(
    options: TrainOptions, index: DatasetIndex | None = None, hooks: Sequence[Hook] = ()
) -> TrainResult:
    """Resolve `options` into a plan, and run it. `index` is as in `select_train_data`."""
    with use_device(options.device):
        plan = resolve_training_plan(options, index)
        work_dir = Path(plan.config.work_dir)
        with resume.lock_work_dir(work_dir, plan.checkpoint_mtimes):
            runner = _build_runner(plan)
            for hook in hooks:
                runner.register_hook(hook)
            if plan.data and is_main_process():
                plan.data.write_held_out_list(work_dir)
            # The runner can then free the checkpoint's tensors once it has loaded them.
            del plan
            runner.train()
            runner.report_hook.plot_curves()
            runner.report_hook.log_best_metrics(runner)
            runner.logger.info(f"Done. The checkpoints, curves.png and the log are in {work_dir}.")
    tracker = runner.checkpoint_hook.trackers[0]
    last = find_latest_checkpoint(work_dir) or work_dir / BEST_FILENAME
    best = last if tracker.value is None else work_dir / BEST_FILENAME
    return TrainResult(work_dir, best, last, runner.report_hook.get_metrics_at(tracker.step))


def _build_runner(plan: TrainingPlan) -> TrainRunner:
    config, options, task = plan.config, plan.options, plan.task
    index, image_format = plan.data.index if plan.data else None, plan.metadata.image_format
    with translate_build_errors(config):
        runner = TrainRunner.from_task(config, task, index)
        check_batch_norm(runner.model, config.train_dataloader.batch_size, get_world_size())
        runner.setup(plan.dataset, plan.metadata, plan.validation, plan.checkpoint)
    runner.register_hook(EmptyLabelCheckHook(task))
    if isinstance(task, ImageTask):
        runner.register_hook(FirstBatchHook(task, image_format))
        if options.tile:
            model = runner.unwrapped_model
            model.val_step = task.make_tiled_step(model, TileGrid(options.tile))
    if plan.loss_dataset is not None:
        runner.register_hook(ValidationLossHook(plan.loss_dataset))
    if options.show_dir:
        prepare_show_dir(Path(options.show_dir), plan.data.directories if plan.data else [])
        runner.register_hook(VisualizationHook(Path(options.show_dir), task, image_format))
    for message in plan.log_messages:
        runner.logger.info(message)
    return runner

"""Writing a run's checkpoints atomically, keeping the best, and finding the latest."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import all_reduce, barrier, is_main_process
from mmengine.hooks import Hook
from mmengine.utils import apply_to

from ...errors import InputError
from ...utils.containers import to_builtin_types
from ...utils.download import redact_url
from ...utils.files import atomic_write
from .best_metric import BEST_FILENAME, BestMetricTracker, get_metric_names, get_score_threshold

if TYPE_CHECKING:
    from ..runner.train_runner import TrainRunner

_LAST_CHECKPOINT_FILENAME = "last_checkpoint"


def list_numbered_checkpoints(work_dir: Path) -> list[Path]:
    """Return the `iter_N.pth` and `epoch_N.pth` files in `work_dir`, oldest first."""
    paths = [p for p in work_dir.glob("*.pth") if re.fullmatch(r"(iter|epoch)_\d+", p.stem)]
    return sorted(paths, key=lambda p: (p.stat().st_mtime_ns, int(p.stem.split("_")[1])))


def find_latest_checkpoint(work_dir: Path) -> Path | None:
    """Return the file that `last_checkpoint` names, or else the newest numbered one."""
    if (work_dir / _LAST_CHECKPOINT_FILENAME).is_file():
        # By name, so that a work dir can be moved.
        path = (
            work_dir
            / Path(os.fsdecode((work_dir / _LAST_CHECKPOINT_FILENAME).read_bytes()).strip()).name
        )
        if path.is_file():
            return path
    return next(reversed(list_numbered_checkpoints(work_dir)), None)


class CheckpointHook(Hook):
    """Saves at intervals, at the end and on an interrupt, and keeps the best as `best.pth`.

    The arguments are those of mmengine's hook.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int = -1,
        by_epoch: bool = True,
        max_keep_ckpts: int = -1,
        save_best: str | list[str] | None = None,
        rule: str | list[str] | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        save_last: bool = True,
        save_begin: int = 0,
        greater_keys: list[str] | None = None,
        less_keys: list[str] | None = None,
        **unsupported: Any,
    ) -> None:
        for name in (name for name, value in unsupported.items() if value):
            raise InputError(
                f"default_hooks.checkpoint.{name}={unsupported[name]!r} is not supported. "
                "Checkpoints are saved in work_dir as iter_N.pth or epoch_N.pth. Remove the key, "
                "and set the output directory with --work-dir."
            )
        self.interval, self.by_epoch, self.max_keep = interval, by_epoch, max_keep_ckpts
        self.save_optimizer, self.save_last = save_optimizer, save_last
        self.save_schedulers, self.save_begin = save_param_scheduler, save_begin
        metric_names = [save_best or "auto"] if isinstance(save_best, str | None) else save_best
        rules = [rule] * len(metric_names) if isinstance(rule, str | None) else rule
        files = [
            BEST_FILENAME,
            *(f"best_{re.sub(r'[^A-Za-z0-9]', '_', key)}.pth" for key in metric_names[1:]),
        ]
        keywords = {k: v for k, v in (("greater", greater_keys), ("less", less_keys)) if v}
        entries = zip(files, metric_names, rules, strict=True)
        self.trackers = [BestMetricTracker(*entry, **keywords) for entry in entries]  # type: ignore[arg-type]

    def before_train(self, runner: "TrainRunner") -> None:
        available = runner.val_loop and get_metric_names(runner.val_evaluator)
        for tracker in self.trackers:
            if available:
                tracker.resolve_key_and_sign(available)
            path = Path(runner.work_dir, tracker.file)
            reason = path.is_file() and tracker.restore_best(path, runner.validation)
            barrier()
            if reason and is_main_process():
                runner.logger.warning(
                    f"{path} {reason}. It is kept as {backup_checkpoint(path).name}."
                )

    def after_train_iter(self, runner: "TrainRunner", batch_idx: int, **_: Any) -> None:
        step = runner.iter + 1
        name, count = "iter", step
        if self.by_epoch and self.end_of_epoch(runner.train_dataloader, batch_idx):
            name, count = "epoch", runner.epoch + 1
        is_due = (
            self.by_epoch == (name == "epoch") and self.interval > 0 and count % self.interval == 0
        )
        # Weights that have just given a non-finite loss must not displace good ones.
        is_due = is_due and not runner.guard.skipped_steps and count >= self.save_begin
        if is_due or (self.save_last and step == runner.max_iters):
            self._save_numbered(runner, f"{name}_{count}.pth", step)

    def before_val(self, runner: "TrainRunner") -> None:
        # A work dir with a best checkpoint must also have one to resume from.
        if not runner.saved_step:
            self._save_numbered(runner, f"iter_{runner.iter}.pth", runner.iter)

    def after_val_epoch(self, runner: "TrainRunner", metrics: dict[str, float]) -> None:
        threshold = get_score_threshold(runner.val_evaluator)
        for tracker in self.trackers if _has_finite_weights_on_all_ranks(runner) else ():
            if key := tracker.update_best(metrics, runner.iter):
                _write_checkpoint(
                    runner,
                    tracker.file,
                    runner.iter,
                    best_metric=tracker.value,
                    threshold=threshold,
                )
                runner.logger.info(
                    f"The best {key} so far, {tracker.value:.4g}, is in {tracker.file}."
                )

    def after_train(self, runner: "TrainRunner") -> None:
        if self.save_last and runner.saved_step != runner.iter:
            self._save_numbered(runner, f"iter_{runner.iter}.pth", runner.iter)

    def save_emergency_checkpoint(self, runner: "TrainRunner") -> None:
        """Save a run that is ending early, without communicating: other ranks may have exited."""
        step = runner.steps_taken
        has_diverged = runner.guard.skipped_steps > 1 and not runner.signal_hook.requested
        if step > runner.saved_step and not has_diverged and _has_finite_weights(runner.model):
            self._write_numbered(runner, f"iter_{step}.pth", step)

    def _save_numbered(self, runner: "TrainRunner", name: str, step: int) -> None:
        if not _has_finite_weights_on_all_ranks(runner):
            raise runner.guard.make_divergence_error("The weights are no longer finite")
        self._write_numbered(runner, name, step)

    def _write_numbered(self, runner: "TrainRunner", name: str, step: int) -> None:
        state: dict[str, Any] = {}
        if self.save_optimizer:
            state["optimizer"] = runner.optim_wrapper.state_dict()
            state["message_hub"] = {"log_scalars": {}, "runtime_info": {}, "resumed_keys": {}}
        if self.save_schedulers:
            state["param_schedulers"] = [
                scheduler.state_dict() for scheduler in runner.param_schedulers or ()
            ]
        _write_checkpoint(runner, name, step, state)
        runner.saved_step = step
        if is_main_process():
            work_dir = Path(runner.work_dir)
            with atomic_write(work_dir / _LAST_CHECKPOINT_FILENAME) as temp_path:
                temp_path.write_bytes(os.fsencode(work_dir / name))
            runner.logger.info(f"Saved {work_dir / name}")
            for old in list_numbered_checkpoints(work_dir)[: -self.max_keep] * (self.max_keep > 0):
                old.unlink()


def backup_checkpoint(path: Path) -> Path:
    """Rename a checkpoint, so that it is neither used nor replaced."""
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def _has_finite_weights(model: torch.nn.Module) -> bool:
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def _has_finite_weights_on_all_ranks(runner: "TrainRunner") -> bool:
    non_finite_count = torch.tensor(float(not _has_finite_weights(runner.model)))
    all_reduce(non_finite_count)
    return not non_finite_count


def _write_checkpoint(
    runner: "TrainRunner",
    name: str,
    step: int,
    state: dict[str, Any] | None = None,
    **metadata_fields: Any,
) -> None:
    """Write mmengine's layout in built-in types, for upstream tools and safe loading."""
    if not is_main_process():
        return
    config = apply_to(runner.cfg.to_dict(), lambda value: isinstance(value, str), redact_url)
    meta = {
        "epoch": step // len(runner.train_dataloader) if runner.max_epochs > 1 else 0,
        "iter": step,
        "seed": runner.seed,
        "cfg": runner.cfg.pretty_text,
        "dataset_meta": getattr(runner.train_dataloader.dataset, "metainfo", {}),
        "swin_dense": replace(runner.metadata, config=config, **metadata_fields).to_dict(),
    }
    content = {"meta": to_builtin_types(meta), "state_dict": runner.unwrapped_model.state_dict()}
    content |= to_builtin_types(state or {})
    runner.call_hook("before_save_checkpoint", checkpoint=content)
    path = Path(runner.work_dir, name)
    try:
        with atomic_write(path) as temp_path:
            torch.save(_move_to_cpu(content), temp_path)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not write {path}; the disk is probably full ({str(error).splitlines()[0]}). "
            "Earlier checkpoints are intact. Free some space."
        ) from error


def _move_to_cpu(content: dict[str, Any]) -> dict[str, Any]:
    moved = apply_to(content, torch.is_tensor, torch.Tensor.cpu)
    moved["state_dict"]._metadata = getattr(content["state_dict"], "_metadata", {})
    return moved

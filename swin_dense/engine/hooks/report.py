"""A run's reports: its history, a plot of it, and a table of per-class metrics."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook

from ...evaluation import tables
from ...utils.files import atomic_write
from ...visualization.plots import save_figure
from .best_metric import VALIDATION_LOSS_KEY
from .logger import FILE_ONLY

if TYPE_CHECKING:
    from ..runner.train_runner import TrainRunner

_HISTORY_FILENAME = "history.jsonl"
_FIRST_PLOT_SECONDS, _PLOT_INTERVAL_SECONDS = 5, 45
_MAX_HISTORY_ROWS = 2000
_MAX_LOSS_CURVES = 9
_PLOTTED_METRICS = ("_mAP", "_mAP_50", "mIoU", "mAcc", "aAcc", "mse", "PQ", "PQ_th", "PQ_st")


class ReportHook(Hook):
    """Keeps `history.jsonl`, `curves.png` and `per_class.csv` in the work dir."""

    def __init__(self, work_dir: Path) -> None:
        self.work_dir = work_dir
        self.history_file = work_dir / _HISTORY_FILENAME
        self.rows: list[dict[str, Any]] = []
        self.pending: dict[str, list[float]] = defaultdict(list)
        self.class_tables: dict[int, str] = {}  # by step; only the best one is kept
        self.rows_plotted: list[dict[str, Any]] | None = None
        self.last_plot_time = time.monotonic() - _PLOT_INTERVAL_SECONDS + _FIRST_PLOT_SECONDS

    def before_train(self, runner: "TrainRunner") -> None:
        # A killed run may have left rows past its last checkpoint.
        self.rows = [row for row in read_history(self.work_dir) if row["step"] <= runner.iter]
        if is_main_process():
            with atomic_write(self.history_file) as temp_path:
                temp_path.write_text("".join(f"{json.dumps(row)}\n" for row in self.rows))

    def before_train_iter(self, runner: "TrainRunner", **_: Any) -> None:
        self.lr = max(group["lr"] for group in runner.optim_wrapper.optimizer.param_groups)

    def after_train_iter(self, runner: "TrainRunner", outputs: dict[str, Any], **_: Any) -> None:
        for name, value in outputs.items():
            if "loss" in name and math.isfinite(number := float(value)):
                self.pending[name].append(number)
        if (runner.iter + 1) % math.ceil(runner.max_iters / _MAX_HISTORY_ROWS) == 0:
            self._append_row(self._make_pending_row(runner))
            self.pending.clear()
        if time.monotonic() - self.last_plot_time > _PLOT_INTERVAL_SECONDS:
            self.plot_curves([self._make_pending_row(runner)] if self.pending else [])
            self.last_plot_time = time.monotonic()

    def after_val_epoch(self, runner: "TrainRunner", metrics: dict[str, float]) -> None:
        values = {
            "loss" if k == VALIDATION_LOSS_KEY else k: v
            for k, v in filter_finite_metrics(metrics).items()
        }
        self._append_row({"step": runner.iter, "val": values})
        if is_main_process():
            self._report_validation(runner, values)
        if time.monotonic() - self.last_plot_time > _FIRST_PLOT_SECONDS:
            self.plot_curves()
            self.last_plot_time = time.monotonic()

    @master_only
    def log_best_metrics(self, runner: "TrainRunner") -> None:
        """Log the overall and per-class metrics of `best.pth`, if the run has validated."""
        tracker = runner.checkpoint_hook.trackers[0]
        if metrics := self.get_metrics_at(tracker.step):
            table = tables.format_overall_table(metrics)
            runner.logger.info(f"Metrics of {tracker.file}, from step {tracker.step}:\n{table}")
            if class_table := self.class_tables.get(tracker.step):
                runner.logger.info(class_table)

    def get_metrics_at(self, step: int) -> dict[str, float]:
        """Return the validation metrics of `step`, without the loss."""
        rows = (row["val"] for row in self.rows if row["step"] == step and "val" in row)
        return {name: value for name, value in next(rows, {}).items() if name != "loss"}

    def has_validated(self, step: int) -> bool:
        """Return whether the history has a validation at `step`."""
        return any(row["step"] == step and "val" in row for row in self.rows)

    @master_only
    def plot_curves(self, unsaved_rows: Sequence[dict[str, Any]] = ()) -> None:
        """Write `curves.png` from the history and `unsaved_rows`, unless they are unchanged."""
        if (rows := [*self.rows, *unsaved_rows]) == self.rows_plotted:
            return
        self.rows_plotted = rows
        figure = Figure(figsize=(14, 4.2), layout="constrained")
        loss_axes, metric_axes, lr_axes = figure.subplots(1, 3, width_ratios=(3, 3, 2))
        logged = [row for row in rows if "lr" in row]
        lr_axes.plot(
            *([row[key] for row in logged] for key in ("step", "lr")),
            marker="." if len(logged) < 2 else None,
        )
        curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for row in rows:
            for phase in ("train", "val"):
                for name, value in row.get(phase, {}).items():
                    curves[phase, name][row["step"]] = value
        # Query-based heads have a loss for each decoder layer, too many to tell apart.
        shows_loss_terms = sum(phase == "train" for phase, _ in curves) <= _MAX_LOSS_CURVES
        for (phase, name), points in curves.items():
            axes = loss_axes if "loss" in name else metric_axes
            if (
                name == "loss"
                or name.endswith(_PLOTTED_METRICS)
                or (axes is loss_axes and shows_loss_terms)
            ):
                axes.plot(
                    list(points),
                    list(points.values()),
                    label=f"{phase} {name}" if name == "loss" else name,
                    marker="o" if phase == "val" else None,
                    linewidth=1.8 if name == "loss" or phase == "val" else 0.6,
                )
        for axes, title in (
            (loss_axes, "Losses"),
            (metric_axes, "Validation metrics"),
            (lr_axes, "Highest learning rate"),
        ):
            axes.set(title=title, xlabel="step")
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
            if axes.lines and axes is not lr_axes:
                axes.legend(fontsize=8)
        save_figure(figure, self.work_dir / "curves.png")

    def _report_validation(self, runner: "TrainRunner", values: dict[str, float]) -> None:
        metrics = {name: value for name, value in values.items() if name != "loss"}
        loss = f", with loss {values['loss']:.4g}" if "loss" in values else ""
        table = tables.format_overall_table(metrics)
        runner.logger.info(f"Validation at step {runner.iter}{loss}:\n{table}")
        evaluator_metrics = runner.val_evaluator.metrics
        rows = tables.get_class_rows(evaluator_metrics)
        tables.save_class_table(rows, self.work_dir / "per_class.csv")
        if class_table := tables.format_class_table(evaluator_metrics, metrics):
            runner.logger.info(class_table, extra=FILE_ONLY)
            if runner.checkpoint_hook.trackers[0].step == runner.iter:
                self.class_tables = {runner.iter: class_table}

    def _make_pending_row(self, runner: "TrainRunner") -> dict[str, Any]:
        means = {name: sum(values) / len(values) for name, values in self.pending.items()}
        return {"step": runner.iter + 1, "train": means, "lr": float(self.lr)}

    def _append_row(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if is_main_process():
            with self.history_file.open("a") as file:
                file.write(f"{json.dumps(row)}\n")


def read_history(work_dir: Path) -> list[dict[str, Any]]:
    """Return the rows of `history.jsonl` in `work_dir`."""
    text = (
        (work_dir / _HISTORY_FILENAME).read_text()
        if (work_dir / _HISTORY_FILENAME).is_file()
        else ""
    )
    # A killed run may have left half a line.
    return [json.loads(line) for line in text.split("\n")[:-1]]


def filter_finite_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    """Return the finite values of `metrics` as floats, since JSON has no NaN."""
    return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}

"""Training every candidate with every seed on one dataset, and summarizing the metrics."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmengine import Config

from ..config.initial_weights import check_backbone, get_backbone_source
from ..config.loading import require_keys
from ..config.options import BenchmarkOptions
from ..datasets.index import DatasetIndex
from ..datasets.reader import read_dataset
from ..errors import InputError
from ..tasks import get_task
from ..utils.download import redact_url
from .measurement import ResultRow
from .metrics import METRIC_KEYS
from .record import describe_dataset
from .runs import Candidate, Run, TrainingConditions
from .statistics import (
    MetricSamples,
    collect_samples,
    compute_interval,
    draw_resample_weights,
    resample_run,
)


class AccuracyComparison:
    """Checks every candidate before the first one trains. `get_index` takes a task's name."""

    def __init__(
        self,
        options: BenchmarkOptions,
        candidates: Mapping[str, Candidate],
        configs: Mapping[str, Config],
        get_index: Callable[[str], DatasetIndex],
    ) -> None:
        self.options, self.configs = options, configs
        self.task_names = {name: get_task(config).name for name, config in configs.items()}
        self.indices = {task: get_index(task) for task in set(self.task_names.values())}
        self.datasets = {task: describe_dataset(index) for task, index in self.indices.items()}
        self.seeds = range(options.seed, options.seed + options.seeds)
        conditions = [
            TrainingConditions(
                options.max_iters,
                options.batch_size or 2,
                seed,
                options.image_size,
                options.amp,
            )
            for seed in self.seeds
        ]
        self.runs = {
            name: [Run(candidate, item) for item in conditions]
            for name, candidate in candidates.items()
        }
        for name, config in configs.items():
            require_keys(config, "optim_wrapper", "val_cfg", "val_dataloader")
            if not all(run.has_started for run in self.runs[name]):
                check_backbone(config)
            for run in self.runs[name]:
                run.check_work_dir(config, self.datasets[self.task_names[name]]["sha256"])

    def configure_models(self) -> None:
        """Apply the dataset and image size to the configs, so that the trained models are timed."""
        for name, config in self.configs.items():
            task, index = (
                get_task(config).require_image_task("The benchmark"),
                self._get_index(name),
            )
            task.configure_dataset(config, index, index.spec, "val")
            if self.options.image_size:
                task.set_image_size(config, *self.options.image_size)

    def train_runs(self) -> None:
        """Train the unfinished runs seed by seed, so that an interruption leaves whole seeds."""
        runs = [(name, runs[n]) for n in range(len(self.seeds)) for name, runs in self.runs.items()]
        for number, (name, run) in enumerate(runs, start=1):
            state = "finished earlier" if run.is_finished else "training"
            print(
                f"Run {number} of {len(runs)}: {name}, seed {run.conditions.seed}: {state}",
                file=sys.stderr,
            )
            if not run.is_finished:
                run.train(self._get_index(name), self.options)

    def summarize_runs(self) -> dict[str, ResultRow]:
        """Return each candidate's metrics, and their differences from the first candidate's."""
        first = next(iter(self.runs))
        samples = {name: self._collect_samples(name) for name in self.runs}
        rows = {}
        for name, runs in self.runs.items():
            config = self.configs[name]
            source = get_backbone_source(config)
            rows[name] = row = {
                "steps": runs[0].read_result()["steps"],
                "seed": self.seeds[0],
                "seeds": len(self.seeds),
                "val_images": len(self._get_index(name).splits["val"]),
                "optimizer": str(config.optim_wrapper.optimizer.type),
                "weights": source and redact_url(str(source)),
            }
            is_comparable = name != first and self.task_names[name] == self.task_names[first]
            for key, item in samples[name].items():
                row |= _summarize_metric(
                    key, item, samples[first].get(key) if is_comparable else None
                )
        return rows

    def describe_runs(self) -> list[dict[str, Any]]:
        """Return each run's result, with the environment that it finished in."""
        return [
            {"name": name, "seed": run.conditions.seed, "work_dir": str(run.work_dir)}
            | run.read_result()
            for name, runs in self.runs.items()
            for run in runs
        ]

    def _get_index(self, name: str) -> DatasetIndex:
        return self.indices[self.task_names[name]]

    def _collect_samples(self, name: str) -> dict[str, MetricSamples]:
        runs = self.runs[name]
        metrics = [_select_metrics(run.read_result()["metrics"]) for run in runs]
        resampled: Sequence[Any] = [{}]
        if len(runs) > 1 and len(self.runs) > 1:
            weights = draw_resample_weights(len(self._get_index(name).splits["val"]))
            resampled = [resample_run(run.read_image_statistics(), weights) for run in runs]
        return collect_samples(metrics, resampled)


def read_splits(options: BenchmarkOptions, task_name: str) -> DatasetIndex:
    """Read `options.data`, which must give a train and a val split."""
    root = options.data
    index = read_dataset(root, task_name, format_name=options.format, val_root=options.val_data)
    if missing := [split for split in ("train", "val") if split not in index.splits]:
        raise InputError(
            f"{root} has no {missing[0]} split, only {', '.join(index.splits)}. The benchmark "
            "trains on train and scores val."
        )
    return index


def _select_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    # COCO's metrics are -1 for a size that no object has.
    return {key: metrics[key] for key in METRIC_KEYS if metrics.get(key, -1) >= 0}


def _summarize_metric(
    key: str, samples: MetricSamples, baseline: MetricSamples | None
) -> ResultRow:
    row: ResultRow = {key: float(samples.values.mean()), f"{key}_values": samples.values.tolist()}
    if len(samples.values) > 1:
        row[f"{key}_std"] = float(samples.values.std(ddof=1))
    if baseline:
        row[f"{key}_diff"] = row[key] - float(baseline.values.mean())
        if interval := compute_interval(baseline, samples):
            row[f"{key}_diff_low"], row[f"{key}_diff_high"] = low, high = interval
            row[f"{key}_within_noise"] = low <= 0 <= high
    return row

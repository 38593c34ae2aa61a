"""One training run of a comparison: its conditions, and the result that it leaves on disk."""

import copy
import dataclasses
import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.device import get_device
from mmengine.hooks import Hook

from ..apis.isolation import isolate_global_state
from ..apis.training import train_model
from ..config.loading import load_config
from ..config.options import BenchmarkOptions, TrainOptions
from ..datasets.index import DatasetIndex
from ..engine.hooks.report import filter_finite_metrics
from ..errors import InputError, format_error
from ..evaluation.image_statistics import (
    ImageStatistics,
    load_image_statistics,
    save_image_statistics,
)
from ..utils.containers import to_builtin_types
from ..utils.files import atomic_write
from .record import describe_environment

_CHECKPOINT_COUNT, _MIN_CHECKPOINT_INTERVAL = 4, 100
_CONDITIONS_FILENAME, _RESULT_FILENAME = "terms.json", "result.json"
_STATISTICS_FILENAME = "image_statistics.npz"


@dataclass(frozen=True)
class Candidate:
    """A model to compare: a config and its overrides."""

    source: str
    overrides: Mapping[str, Any]
    directory: Path  # has one work dir for each seed

    def load_config(self) -> Config:
        # mmengine removes `_delete_` from the overrides that it merges.
        return load_config(self.source, copy.deepcopy(self.overrides))


@dataclass(frozen=True)
class TrainingConditions:
    """The training options that all candidates share, for one seed."""

    max_iters: int | None
    batch_size: int
    seed: int
    image_size: list[int] | None
    amp: bool


@dataclass(frozen=True)
class Run:
    candidate: Candidate
    conditions: TrainingConditions

    @property
    def work_dir(self) -> Path:
        return self.candidate.directory / f"seed_{self.conditions.seed}"

    @property
    def is_finished(self) -> bool:
        return (self.work_dir / _RESULT_FILENAME).is_file()

    @property
    def has_started(self) -> bool:
        return self.is_finished or any(self.work_dir.glob("*.pth"))

    def check_work_dir(self, config: Config, data_digest: str) -> None:
        """Record the conditions, or raise `InputError` if the work dir has a run with others."""
        content = json.dumps(to_builtin_types(config.to_dict()), sort_keys=True, default=str)
        expected = dataclasses.asdict(self.conditions) | {
            "config": hashlib.sha256(content.encode()).hexdigest(),
            "data": data_digest,
        }
        path = self.work_dir / _CONDITIONS_FILENAME
        if not self.has_started:
            self.work_dir.mkdir(parents=True, exist_ok=True)
            return _write_json(expected, path)
        recorded = self._read_json(path)
        if changed := [key for key in expected if recorded.get(key) != expected[key]]:
            raise InputError(
                f"{self.work_dir} contains a run that differs in its {', '.join(changed)}. Repeat "
                "the first command to continue it, or choose another --work-dir."
            )

    def train(self, index: DatasetIndex, options: BenchmarkOptions) -> None:
        """Train to the last step from the latest checkpoint. `index` is the data of `options`."""
        overrides = {"default_hooks.checkpoint.max_keep_ckpts": 1, **self.candidate.overrides}
        interval = None
        if self.conditions.max_iters and "default_hooks.checkpoint.interval" not in overrides:
            interval = max(_MIN_CHECKPOINT_INTERVAL, self.conditions.max_iters // _CHECKPOINT_COUNT)
        train_options = TrainOptions(
            self.candidate.source,
            data=options.data,
            val_data=options.val_data,
            format=options.format,
            device=get_device(),
            work_dir=self.work_dir,
            resume="auto",
            checkpoint_every=interval,
            cfg_options=copy.deepcopy(overrides),
            **dataclasses.asdict(self.conditions),
        )
        with isolate_global_state():
            # A config's class list can rename the classes of the index.
            train_model(train_options, copy.copy(index), [_ResultHook()])
        if not self.is_finished:
            raise InputError(
                f"The run in {self.work_dir} ended without a validation at its last step. Remove "
                "the directory, and any early stopping from the config."
            )

    def read_result(self) -> dict[str, Any]:
        """Return the `steps`, `metrics` and `environment` of the finished run."""
        return self._read_json(self.work_dir / _RESULT_FILENAME)

    def read_image_statistics(self) -> ImageStatistics:
        path = self.work_dir / _STATISTICS_FILENAME
        try:
            return load_image_statistics(path)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise self._make_damage_error(path, error) from None

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._make_damage_error(path, error) from None

    def _make_damage_error(self, path: Path, error: Exception) -> InputError:
        return InputError(
            f"{path} cannot be read ({format_error(error)}). Remove {self.work_dir} to repeat "
            "that run, or choose another --work-dir."
        )


class _ResultHook(Hook):
    """Saves the last step's validation, before the history marks that validation as done."""

    def after_val_epoch(self, runner: Any, metrics: dict[str, float]) -> None:
        if runner.iter < runner.max_iters:
            return
        statistics: ImageStatistics = {}
        for metric in runner.val_evaluator.metrics:
            statistics |= getattr(metric, "compute_image_statistics", dict)()
        save_image_statistics(statistics, Path(runner.work_dir, _STATISTICS_FILENAME))
        result = {
            "steps": runner.iter,
            "metrics": filter_finite_metrics(metrics),
            "environment": describe_environment(),
        }
        _write_json(result, Path(runner.work_dir, _RESULT_FILENAME))


def _write_json(content: Any, path: Path) -> None:
    with atomic_write(path) as temp_path:
        temp_path.write_text(json.dumps(content, indent=2) + "\n")

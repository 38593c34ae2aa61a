"""Tracking the best value of a validation metric."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.evaluator import Evaluator

from ...checkpoint.metadata import CheckpointMetadata
from ...checkpoint.validation import ValidationSetup
from ...errors import InputError, format_suggestion
from ...weights.load import Checkpoint

BEST_FILENAME = "best.pth"
VALIDATION_LOSS_KEY = "val_loss"
PRIMARY_METRICS = ("coco_panoptic/PQ", "coco/bbox_mAP", "coco/segm_mAP", "mIoU")
_GREATER = ("acc", "top", "ar@", "auc", "precision", "recall", "map", "dice", "iou", "score", "pq")
_LESS = ("loss", "mse", "mae", "error")


def resolve_metric_key(name: str, available: Collection[str], setting: str) -> str:
    """Return the key in `available` that `name` means, with or without its prefix.

    Args:
        setting: the config key that gave `name`, for the error message.
    """
    name = VALIDATION_LOSS_KEY if name in ("loss", "val/loss") else name
    matches = [key for key in available if name in (key, key.rpartition("/")[2])]
    if len(matches) != 1:
        raise InputError(
            f"{setting}={name!r} names no single metric. {format_suggestion(name, available)}"
        )
    return matches[0]


def get_metric_names(evaluator: Evaluator) -> list[str] | None:
    """Return the keys that validation will report, or None if a metric does not declare its own."""
    names: list[Any] = [getattr(metric, "metric_names", None) for metric in evaluator.metrics]
    return None if None in names else [VALIDATION_LOSS_KEY, *itertools.chain(*names)]


def get_score_threshold(evaluator: Evaluator) -> float | None:
    """Return the detection score with the best F1 in the last evaluation, on the main process."""
    analyses = (getattr(metric, "errors", None) for metric in evaluator.metrics)
    return next((errors.threshold for errors in analyses if errors), None)


@dataclass
class BestMetricTracker:
    """One entry of `save_best`."""

    file: str
    metric_name: str
    rule: str | None
    greater: Sequence[str] = _GREATER
    less: Sequence[str] = _LESS
    value: float | None = None
    step: int = 0

    def resolve_key_and_sign(self, available: Collection[str]) -> tuple[str, int]:
        """Return the tracked key in `available`, and 1 if higher is better or else -1."""
        candidates = [
            key
            for key in (*PRIMARY_METRICS, *available)
            if key in available and key != VALIDATION_LOSS_KEY
        ]
        name = (
            next(iter(candidates), VALIDATION_LOSS_KEY)
            if self.metric_name == "auto"
            else self.metric_name
        )
        key, rule = resolve_metric_key(name, available, "save_best"), self.rule
        for direction, keywords in (("less", self.less), ("greater", self.greater)):
            rule = rule or (
                direction if any(keyword.lower() in key.lower() for keyword in keywords) else None
            )
        if rule not in ("greater", "less"):
            raise InputError(
                f"Whether a higher {key} is better is not known. Set default_hooks.checkpoint.rule "
                "to 'greater' or 'less'."
            )
        return key, 1 if rule == "greater" else -1

    def update_best(self, metrics: dict[str, float], step: int) -> str | None:
        """Return the tracked key if `metrics` is the best so far. A later step wins a tie."""
        key, sign = self.resolve_key_and_sign(metrics)
        value = float(metrics[key])
        if not math.isfinite(value) or (
            self.value is not None and sign * value < sign * self.value
        ):
            return None
        self.value, self.step = value, step
        return key

    def restore_best(self, path: Path, validation: ValidationSetup) -> str | None:
        """Continue from the metric in the checkpoint `path`, or return why it is not comparable."""
        try:
            checkpoint = Checkpoint.open(path)
            metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        except InputError:
            return "is damaged"
        if not validation.is_comparable(metadata):
            return "was validated on other labels or with other settings"
        self.value, self.step = metadata.best_metric, int(checkpoint.meta.get("iter", 0))
        return None

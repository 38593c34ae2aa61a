"""Per-image statistics, from which a metric is recomputed for any weighting of the images.

`weights` is (images, resamples): how often each resample contains each image.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ..utils.files import atomic_write
from .coco import iter_image_matches

FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_AREA_SUFFIXES = ("", "_s", "_m", "_l")


@dataclass(frozen=True)
class ClassRatios:
    """A metric that is the mean over classes of a ratio of sums, as mIoU and mAcc are."""

    numerators: np.ndarray  # (images, classes)
    denominators: np.ndarray

    def compute_metrics(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return the value of each resample, NaN where no class is defined."""
        totals = self.denominators.T @ weights
        ratios = self.numerators.T @ weights / np.where(totals, totals, 1)
        with np.errstate(invalid="ignore"):
            return {"": ratios.sum(0) / np.count_nonzero(totals, axis=0)}

    def count_labeled_images(self) -> dict[str, int]:
        return {"": int(self.denominators.any(1).sum())}


@dataclass(frozen=True)
class DetectionMatches:
    """COCO's matches. They do not depend on other images, so resampling only reweights them."""

    iou_thresholds: np.ndarray
    # The detections, by label and then by descending score.
    images: np.ndarray
    labels: np.ndarray
    outcomes: np.ndarray  # (areas, IoUs, detections)
    is_within_limit: np.ndarray  # the limit of "mAP", which may be below that of the other metrics
    # One row for each image and label: the image, the label and the object count of each area.
    objects: np.ndarray

    @classmethod
    def from_predictions(
        cls,
        truth: Any,
        predictions: Mapping[Any, Mapping[str, Any]],
        category_ids: Sequence[Any],
        iou_type: str,
        iou_thresholds: Sequence[float],
        max_detections: Sequence[int],
    ) -> "DetectionMatches":
        """The arguments are those of `compute_precisions`."""
        limit = 100 if 100 in max_detections else max_detections[-1]
        objects, rows = [], [np.zeros((4, 0))]
        outcomes = [np.zeros((len(_AREA_SUFFIXES), len(iou_thresholds), 0), np.int8)]
        for areas in iter_image_matches(
            truth, predictions, category_ids, iou_type, iou_thresholds, max_detections
        ):
            image, label, scores = (areas[0][k] for k in ("image_id", "category_id", "dtScores"))
            objects.append([image, label, *(area["gtIgnore"].count(False) for area in areas)])
            if count := len(scores):
                rows.append(np.array([[image] * count, [label] * count, scores, range(count)]))
                is_ignored, is_matched = (
                    np.array([area[key] for area in areas], bool)
                    for key in ("dtIgnore", "dtMatched")
                )
                outcomes.append(np.where(is_ignored, IGNORED, is_matched).astype(np.int8))
        images, labels, scores, ranks = np.concatenate(rows, axis=1)
        order = np.lexsort((ranks, images, -scores, labels))
        return cls(
            np.asarray(iou_thresholds),
            images[order].astype(np.int32),
            labels[order].astype(np.int32),
            np.concatenate(outcomes, axis=2)[..., order],
            ranks[order] < limit,
            np.array(objects, np.int32).reshape(-1, 2 + len(_AREA_SUFFIXES)),
        )

    def compute_metrics(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return each resample's six values by key suffix, NaN where there are no objects."""
        tables = {
            suffix: self._compute_map(self.outcomes[area], area, weights)
            for area, suffix in enumerate(_AREA_SUFFIXES)
        }
        for suffix, iou in (("_50", 0.5), ("_75", 0.75)):
            if iou in self.iou_thresholds:
                tables[suffix] = tables[""][self.iou_thresholds == iou]
        if not self.is_within_limit.all():
            outcomes = np.where(self.is_within_limit, self.outcomes[0], IGNORED)
            tables[""] = self._compute_map(outcomes, 0, weights)
        return {suffix: table.mean(0) for suffix, table in tables.items()}

    def count_labeled_images(self) -> dict[str, int]:
        """Return the number of images with objects that each metric scores, by key suffix."""
        counts = [len(np.unique(self.objects[c > 0, 0])) for c in self.objects[:, 2:].T]
        return dict(zip(_AREA_SUFFIXES, counts, strict=True), _50=counts[0], _75=counts[0])

    def _compute_map(self, outcomes: np.ndarray, area: int, weights: np.ndarray) -> np.ndarray:
        """Return the mean AP of the classes that have objects, as (IoUs, resamples)."""
        objects = self.objects[self.objects[:, 2 + area] > 0]
        totals = np.zeros((len(outcomes), weights.shape[1]))
        class_counts = np.zeros(weights.shape[1])
        for label in np.unique(objects[:, 1]):
            rows = objects[objects[:, 1] == label]
            object_counts = rows[:, 2 + area] @ weights[rows[:, 0]]
            class_counts += object_counts > 0
            span = slice(*np.searchsorted(self.labels, [label, label + 1]))
            for total, row in zip(totals, outcomes[:, span], strict=True):
                total += _compute_average_precision(self.images[span], row, object_counts, weights)
        with np.errstate(invalid="ignore"):
            return totals / class_counts


def _compute_average_precision(
    images: np.ndarray, outcomes: np.ndarray, object_counts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the 101-point AP of one class at one IoU, for each resample.

    Precision peaks only at true positives, so the false positives between two are summed at once.
    """
    if not len(hits := np.flatnonzero(outcomes == TRUE_POSITIVE)):
        return np.zeros(weights.shape[1])
    misses = np.flatnonzero(outcomes[: hits[-1]] == FALSE_POSITIVE)
    segments = sparse.csr_array(
        (np.ones(len(misses), weights.dtype), images[misses], np.r_[0, misses.searchsorted(hits)]),
        shape=(len(hits), len(weights)),
    )
    true_positives = weights[images[hits]].cumsum(0)
    precisions = true_positives / np.maximum(true_positives + (segments @ weights).cumsum(0), 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    recalls = true_positives / np.maximum(object_counts, 1, dtype=np.float64)
    # The number of thresholds that each recall reaches; `searchsorted` is several times slower.
    nearest = (100 * recalls + 0.5).astype(np.intp)
    reached = nearest + (recalls >= _RECALL_THRESHOLDS[nearest])
    return (envelope * np.diff(reached, axis=0, prepend=0)).sum(0) / len(_RECALL_THRESHOLDS)


# By the metric's key, to which each result's suffix is added.
type ImageStatistics = dict[str, ClassRatios | DetectionMatches]


def save_image_statistics(statistics: ImageStatistics, path: Path) -> None:
    arrays: dict[str, Any] = {
        f"{key}:{field}": array
        for key, item in statistics.items()
        for field, array in vars(item).items()
    }
    with atomic_write(path, ending=".npz") as temp_path:
        np.savez_compressed(temp_path, **arrays)


def load_image_statistics(path: Path) -> ImageStatistics:
    groups: dict[str, dict[str, np.ndarray]] = {}
    with np.load(path) as archive:
        for name in archive:
            key, _, field = name.rpartition(":")
            groups.setdefault(key, {})[field] = archive[name]
    return {
        key: ClassRatios(**arrays) if "numerators" in arrays else DetectionMatches(**arrays)
        for key, arrays in groups.items()
    }

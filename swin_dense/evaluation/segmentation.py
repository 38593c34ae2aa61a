"""mmseg's IoU metric, with exact counts and per-class results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmseg.evaluation import IoUMetric
from torch import Tensor

from ..datasets.index import WORST_IMAGE_COUNT
from ..ops.sizes import ceil_div
from .image_statistics import ClassRatios, ImageStatistics

_CHUNK_ROWS, _MAX_MAP_SIDE = 512, 680


@dataclass
class ImageErrors:
    path: str
    cells: np.ndarray  # of the flat confusion matrix, and their pixels: (2, N)
    error_rate: float  # the fraction of its labeled pixels
    maps: np.ndarray | None  # the truth and the prediction, reduced, while it is among the worst


class SegmentationMetric(IoUMetric):
    """After an evaluation, `per_class`, `confusion`, `image_errors` and `worst_images` are set."""

    default_prefix = ""
    per_class: Sequence[dict[str, Any]] = ()
    confusion: np.ndarray | None = None
    image_errors: Sequence[ImageErrors] = ()
    worst_images: Sequence[ImageErrors] = ()
    image_areas: Sequence[Sequence[Tensor]] = ()  # each image's `intersect_and_union`

    @property
    def metric_names(self) -> list[str] | None:
        return ["aAcc", "mIoU", "mAcc"] if self.metrics == ["mIoU"] and not self.prefix else None

    @staticmethod
    def intersect_and_union(
        pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> tuple[Tensor, ...]:
        """Count in integers. mmseg counts in float32, which saturates at 16.7 million pixels."""
        counted = label != ignore_index
        prediction, target = pred_label[counted], label[counted]
        intersection, predicted, true = (
            (values.long() if values.is_floating_point() else values)
            .bincount(minlength=num_classes)[:num_classes]
            .cpu()
            .double()
            for values in (prediction[prediction == target], prediction, target)
        )
        return intersection, predicted + true - intersection, predicted, true

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.worst_images = self.worst_images if self.results else ()
        for sample in data_samples:
            super().process(data_batch, [sample])
            if not self.format_only:
                errors = self._compute_image_errors(sample)
                self.results[-1] = (*self.results[-1], errors)
                self.worst_images = sorted(
                    [*self.worst_images, errors], key=lambda item: -item.error_rate
                )
                if len(self.worst_images) > WORST_IMAGE_COUNT:
                    self.worst_images.pop().maps = None

    def compute_image_statistics(self) -> ImageStatistics:
        """Return the pixel counts of the last evaluation, in the order of the image paths."""
        areas = np.array([[area.numpy() for area in image] for image in self.image_areas])
        intersection, union, _, true = areas.swapaxes(0, 1)
        return {
            "mIoU": ClassRatios(100 * intersection, union),
            "mAcc": ClassRatios(100 * intersection, true),
        }

    def _compute_image_errors(self, sample: dict[str, Any]) -> ImageErrors:
        classes = len(self.dataset_meta["classes"])
        truth, prediction = (sample[f"{prefix}_sem_seg"]["data"][0] for prefix in ("gt", "pred"))
        counts = torch.zeros(classes**2, dtype=torch.long, device=prediction.device)
        for target, predicted in zip(
            truth.to(prediction.device).split(_CHUNK_ROWS),
            prediction.split(_CHUNK_ROWS),
            strict=True,
        ):
            cells = (target.int() * classes + predicted.int())[
                (target != self.ignore_index) & (target < classes)
            ]
            counts += cells.bincount(minlength=classes**2)
        matrix, step = counts.cpu().numpy(), ceil_div(max(truth.shape), _MAX_MAP_SIDE)
        maps = np.stack([x[::step, ::step].int().numpy(force=True) for x in (truth, prediction)])
        error_rate = 1 - matrix[:: classes + 1].sum() / matrix.sum() if matrix.any() else 0
        used = matrix.nonzero()[0]
        return ImageErrors(
            sample.get("img_path", ""), np.stack([used, matrix[used]]), error_rate, maps
        )

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if not self.format_only:
            errors, results = [item[-1] for item in results], [item[:-1] for item in results]
            self.image_errors = errors
            order = sorted(range(len(errors)), key=lambda index: errors[index].path)
            self.image_areas = [results[index] for index in order]
            self.confusion = np.zeros([len(self.dataset_meta["classes"])] * 2, np.int64)
            for item in errors:
                self.confusion.ravel()[item.cells[0]] += item.cells[1]
            drawable = (item for item in errors if item.maps is not None and item.error_rate)
            self.worst_images = sorted(drawable, key=lambda item: -item.error_rate)[
                :WORST_IMAGE_COUNT
            ]
            areas = [sum(column) for column in zip(*results, strict=True)]
            scores = self.total_area_to_metrics(*areas, self.metrics, self.nan_to_num, self.beta)
            del scores["aAcc"]
            self.per_class = [
                {"class": name}
                | {key: round(100 * float(v[label]), 2) for key, v in scores.items()}
                for label, name in enumerate(self.dataset_meta["classes"])
            ]
        return {key: round(float(v), 2) for key, v in super().compute_metrics(results).items()}

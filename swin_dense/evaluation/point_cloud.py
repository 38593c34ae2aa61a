"""Regression and segmentation metrics for point clouds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric

from ..points.models import UNLABELED


class PointCloudMetric(BaseMetric):
    """`mse` over all points, or for labels `mIoU` and `aAcc` in percent, as mmsegmentation's."""

    default_prefix = ""
    per_class: Sequence[dict[str, Any]] = ()

    @property
    def metric_names(self) -> list[str]:
        return ["mIoU", "aAcc"] if self.dataset_meta.get("classes") else ["mse"]

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        size = len(self.dataset_meta.get("classes", ())) + 1
        for predicted, target in zip(data_samples, data_batch["data_samples"], strict=True):
            predicted = predicted.cpu()
            if size == 1:
                self.results.append(
                    np.array([(predicted - target).double().square().sum(), len(predicted)])
                )
            else:
                confusion = (target * size + predicted).bincount(minlength=size * size)
                self.results.append(confusion.view(size, size).numpy())

    def compute_metrics(self, results: list[np.ndarray]) -> dict[str, float]:
        total = np.sum(results, axis=0)
        if total.ndim == 1:
            return {"mse": float(total[0] / total[1])}
        confusion = total[UNLABELED + 1 :, UNLABELED + 1 :]
        correct = confusion.diagonal()
        with np.errstate(invalid="ignore"):
            ious = 100 * correct / (confusion.sum(0) + confusion.sum(1) - correct)
            accuracy = 100 * correct.sum() / confusion.sum()
        self.per_class = [
            {"class": name, "IoU": round(float(iou), 2)}
            for name, iou in zip(self.dataset_meta["classes"], ious, strict=True)
        ]
        return {"mIoU": round(float(np.nanmean(ious)), 2), "aAcc": round(float(accuracy), 2)}

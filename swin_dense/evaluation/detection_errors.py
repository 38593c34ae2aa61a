"""A detector's true positives, false positives and false negatives, at an IoU of 0.5."""

from collections.abc import Mapping, Sequence
from typing import Any

import hotcoco
import numpy as np

from .coco import (
    attach_masks,
    compute_mean_precision,
    compute_precision_recall,
    is_ignored_object,
    list_categories,
    to_detection_rows,
)

IOU_THRESHOLD = 0.5


class DetectionErrors:
    """The arguments are as for `compute_precisions`. Crowds and their detections are ignored."""

    def __init__(
        self,
        truth: Any,
        predictions: Mapping[Any, Mapping[str, Any]],
        category_ids: Sequence[Any],
        iou_type: str = "bbox",
    ) -> None:
        self.iou_type, has_masks = iou_type, iou_type == "segm"
        self.predictions = predictions
        self.results = [predictions[key] for key in sorted(predictions)]
        self.class_count = len(category_ids)
        labels = {category: label for label, category in enumerate(category_ids)}
        annotations: list[Any] = [
            {"image_id": index, "category_id": labels[item["category_id"]]}
            | {"bbox": item["bbox"], "area": item["area"]}
            | {"iscrowd": int(is_ignored_object(item, iou_type))}
            | ({"segmentation": item["segmentation"]} if has_masks else {})
            for index, detections in enumerate(self.results)
            for item in truth.imgToAnns[detections["img_id"]]
            if item["category_id"] in labels
        ]
        # Polygons are rasterized at the size of their image.
        images: list[Any] = [
            {"id": index}
            | {
                side: int(truth.imgs[detections["img_id"]][side]) if has_masks else 0
                for side in ("width", "height")
            }
            for index, detections in enumerate(self.results)
        ]
        ground_truth = hotcoco.COCO(
            {
                "images": images,
                "annotations": [item | {"id": n} for n, item in enumerate(annotations, start=1)],
                "categories": list_categories(category_ids),
            }
        )
        # Both tables have the columns image, left, top, width, height, score and label.
        rows = np.concatenate(
            [to_detection_rows(n, result, iou_type) for n, result in enumerate(self.results)]
        )
        objects: np.ndarray = np.array(
            [[a["image_id"], *a["bbox"], -1, a["category_id"]] for a in annotations], float
        ).reshape(-1, 7)
        masks = [mask for result in self.results for mask in result["masks"]] if has_masks else []
        detected = ground_truth.load_res(attach_masks(rows, masks) if has_masks else rows)
        self.evaluator = hotcoco.COCOeval(ground_truth, detected, iou_type)
        self.evaluator.params.iou_thrs, self.evaluator.params.max_dets = [IOU_THRESHOLD], [10**6]
        self.evaluator.evaluate()
        outcome = self.evaluator.image_diagnostics(IOU_THRESHOLD)
        # An object's score is that of the detection that found it.
        for index, detection in outcome["gt_match"].items():
            objects[index - 1, 5] = rows[detection - 1, 5]
        is_crowd = np.array([item["iscrowd"] for item in annotations], bool)
        self.objects, self.crowds = objects[~is_crowd], objects[is_crowd]
        status = np.array([outcome["dt_status"].get(n + 1, "") for n in range(len(rows))], str)
        order = np.argsort(-rows[:, 5], kind="stable")
        order = order[np.isin(status[order], ("tp", "fp"))]
        self.detections, self.is_true_positive = rows[order], status[order] == "tp"
        # The COCO segmentation of each row of the two tables, or None for boxes.
        self.detection_masks = np.fromiter(masks or [None] * len(rows), object)[order]
        self.object_masks = np.fromiter(
            (item.get("segmentation") for item in annotations if not item["iscrowd"]), object
        )
        self.threshold, self.f1 = self._find_best_threshold()

    def _find_best_threshold(self) -> tuple[float | None, float]:
        if not self.is_true_positive.any():
            return None, 0.0
        scores = self.detections[:, 5]
        f1 = (
            2 * self.is_true_positive.cumsum() / (np.arange(1, len(scores) + 1) + len(self.objects))
        )
        # A threshold cannot separate equal scores.
        last = int(np.where(np.diff(scores, append=-1) < 0, f1, 0).argmax())
        return float(scores[last : last + 2].mean()), float(f1[last])

    def group_by_outcome(self) -> dict[str, np.ndarray]:
        """Return the rows of each outcome at the best threshold."""
        return self._select_outcomes(self.detections, self.objects)

    def group_masks_by_outcome(self) -> dict[str, np.ndarray]:
        """Return the COCO segmentation of each row of `group_by_outcome`, or None for boxes."""
        return self._select_outcomes(self.detection_masks, self.object_masks)

    def _select_outcomes(
        self, detections: np.ndarray, objects: np.ndarray
    ) -> dict[str, np.ndarray]:
        min_score = self.threshold or 0
        is_kept = self.detections[:, 5] >= min_score
        return {
            "hit": detections[is_kept & self.is_true_positive],
            "false alarm": detections[is_kept & ~self.is_true_positive],
            "missed": objects[self.objects[:, 5] < min_score],
        }

    def count_outcomes(self, column: int, length: int) -> list[np.ndarray]:
        """Count each outcome per image (`column` 0) or per class (`column` 6)."""
        groups = self.group_by_outcome().values()
        return [np.bincount(rows[:, column].astype(int), minlength=length) for rows in groups]

    def compute_class_metrics(self) -> list[dict[str, float]]:
        """Return each class's precision, recall and F1 at the best threshold."""
        counts = self.count_outcomes(6, self.class_count)
        return list(map(compute_precision_recall, *counts))

    def compute_pooled_metrics(self) -> dict[str, float]:
        """Return the precision, recall and F1 of all classes together, at the best threshold."""
        return compute_precision_recall(*map(len, self.group_by_outcome().values()))

    def compute_average_precisions(self) -> list[float]:
        """Return each class's COCO AP at `IOU_THRESHOLD`, NaN for a class without objects."""
        self.evaluator.accumulate()
        assert self.evaluator.eval is not None
        table = np.asarray(self.evaluator.eval["precision"])[0, :, :, 0, -1]
        return [compute_mean_precision(precisions, np.nan) for precisions in table.T]

    def compute_pr_curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the recall and precision of class `label` as the threshold falls."""
        true_positives = self.is_true_positive[self.detections[:, 6] == label].cumsum()
        return true_positives / max(
            (self.objects[:, 6] == label).sum(), 1
        ), true_positives / np.arange(1, len(true_positives) + 1)

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return true classes by predicted ones. The last row and column are the background."""
        return self.evaluator.confusion_matrix(IOU_THRESHOLD, min_score=self.threshold)["matrix"]

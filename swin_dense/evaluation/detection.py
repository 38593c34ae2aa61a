"""mmdet's COCO metric, with the dataset index as its ground truth."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric

from ..datasets.index import COCO_MAX_DETECTIONS, DatasetIndex, Sample
from ..datasets.reader import read_dataset
from ..datasets.validation.instances import box_to_polygon, encode_rle
from ..errors import InputError
from ..structures.masks import Mask, PackedMasks, to_masks
from .coco import (
    compute_mean_precision,
    compute_precisions,
    summarize_precisions,
    to_detection_rows,
)
from .detection_errors import DetectionErrors
from .image_statistics import DetectionMatches, ImageStatistics


class DetectionMetric(CocoMetric):
    """mmdet's COCO metric, without rounding.

    After an evaluation, `per_class` has a row for each class, `errors` the box matches, and
    `pooled_metrics` their precision, recall and F1 over all classes.

    Args:
        root, split: the ground truth, for the dataset reader. Without them, `ann_file` is used.
        index: the dataset at `root`, if the caller has already read it.
    """

    def __init__(
        self,
        root: Any = None,
        split: str = "val",
        index: DatasetIndex | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.index = (index or read_dataset(root, "detection")) if root else None
        self.split = split
        self.has_user_limits = "proposal_nums" in options
        self.per_class: list[dict[str, Any]] = []
        self.pooled_metrics: dict[str, float] = {}
        self.errors: DetectionErrors | None = None

    @CocoMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any]) -> None:
        # A panoptic dataset's things come first, and only they have boxes.
        classes = list(meta.get("thing_classes") or meta["classes"])
        self._dataset_meta = {**meta, "classes": classes}
        if self.index is not None:
            samples = self.index.splits[self.split]
            self._coco_api = _build_ground_truth(samples, classes, "segm" in self.metrics)
            self.cat_ids = list(range(len(classes)))
        elif self._coco_api is not None:
            self.cat_ids = self._coco_api.get_cat_ids(cat_names=classes)
            categories = self._coco_api.loadCats(self.cat_ids)
            if (listed := [category["name"] for category in categories]) != classes:
                raise InputError(
                    f"The config's classes {classes[:10]} are not the annotation file's, in its "
                    f"order ({listed[:10]} match), so mmdet would mislabel them. Correct "
                    "metainfo.classes, or pass the dataset with --data."
                )
        counts = map(len, self._coco_api.imgToAnns.values()) if self._coco_api else ()
        if max(counts, default=0) > COCO_MAX_DETECTIONS and not self.has_user_limits:
            self.proposal_nums = [10**6]

    @property
    def metric_names(self) -> list[str] | None:
        if self.classwise or self.metric_items or not set(self.metrics) <= {"bbox", "segm"}:
            return None
        suffixes = "", "_50", "_75", "_s", "_m", "_l"
        return [
            f"{self.prefix}/{iou_type}_mAP{suffix}"
            for iou_type in self.metrics
            for suffix in suffixes
        ]

    @property
    def has_annotations(self) -> bool:
        return self._coco_api is not None

    def iter_scored_objects(self, image_id: Any) -> Iterator[tuple[int, Any, Mask | None]]:
        """Yield the label, xyxy box and mask of each ground-truth object that is scored."""
        for item in self._coco_api.imgToAnns[image_id]:
            if item["category_id"] in self.cat_ids and not item.get("iscrowd"):
                (x, y, width, height), mask = item["bbox"], None
                if (
                    "segm" in self.metrics
                    and item.get("segmentation")
                    and "mask_is_box" not in item
                ):
                    pixels = self._coco_api.annToMask(item)
                    mask = Mask.from_crop(pixels, pixels.shape)
                yield self.cat_ids.index(item["category_id"]), (x, y, x + width, y + height), mask

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        samples = [{**s, "pred_instances": dict(s["pred_instances"])} for s in data_samples]
        for detections in (sample["pred_instances"] for sample in samples):
            if isinstance(detections.get("masks"), PackedMasks):
                detections["masks"] = [mask.rle() for mask in to_masks(detections["masks"])]
        super().process(data_batch, samples)
        for sample, (_, detections) in zip(samples[::-1], reversed(self.results), strict=False):
            detections["img_path"] = sample.get("img_path")

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        is_supported = set(self.metrics) <= {"bbox", "segm"} and not self.metric_items
        if self.format_only or self._coco_api is None or not is_supported:
            return super().compute_metrics(results)
        predictions = {detections["img_id"]: detections for _, detections in results}
        if "segm" in self.metrics and any("masks" not in detections for _, detections in results):
            raise InputError("The metric scores masks, but the model predicts none. Use 'bbox'.")
        if self.outfile_prefix:
            self.results2json(list(predictions.values()), self.outfile_prefix)
        classes, metrics = self.dataset_meta["classes"], {}
        self.per_class = [{"class": name} for name in classes]
        for iou_type in self.metrics:
            limits = self.iou_thrs, self.proposal_nums
            table = compute_precisions(self._coco_api, predictions, self.cat_ids, iou_type, *limits)
            for label, row in enumerate(self.per_class):
                row[f"{iou_type}_mAP"] = round(
                    compute_mean_precision(table[:, :, label, 0, -1], np.nan), 3
                )
                if self.classwise:
                    metrics[f"{row['class']}_precision"] = row[f"{iou_type}_mAP"]
            metrics |= {
                f"{iou_type}_{name}": ap
                for name, ap in summarize_precisions(table, *limits).items()
            }
        self.errors = DetectionErrors(self._coco_api, predictions, self.cat_ids)
        self.pooled_metrics = self.errors.compute_pooled_metrics()
        for row, values in zip(self.per_class, self.errors.compute_class_metrics(), strict=True):
            row |= values
        return metrics

    def compute_image_statistics(self) -> ImageStatistics:
        """Return the matches of the last evaluation."""
        if not self.errors:
            return {}
        limits = self.iou_thrs, self.proposal_nums
        return {
            f"{self.prefix}/{iou_type}_mAP": DetectionMatches.from_predictions(
                self._coco_api, self.errors.predictions, self.cat_ids, iou_type, *limits
            )
            for iou_type in self.metrics
        }

    def compute_mask_errors(self) -> DetectionErrors | None:
        """Match the last evaluation's detections by mask IoU. Return None if it had no masks."""
        if self.errors is None or "segm" not in self.metrics:
            return None
        return DetectionErrors(self._coco_api, self.errors.predictions, self.cat_ids, "segm")

    def iter_coco_results(self) -> Iterator[dict[str, Any]]:
        """Yield the last evaluation's detections, with the dataset's ids or file names."""
        classes = self.dataset_meta["classes"]
        ids: list[Any] = self.cat_ids
        if data := self.index:
            numbers = data.category_ids or range(1, len(data.classes) + 1)
            category_ids = dict(zip(data.classes, numbers, strict=True))
            ids = [category_ids.get(name) for name in classes]
        for detections in self.errors.results if self.errors else ():
            image = {"image_id": detections["img_id"]}
            if data:
                sample = data.splits[self.split][detections["img_id"]]
                name = Path(sample.image).relative_to(data.root).as_posix()
                image = {"image_id": name if sample.id is None else sample.id, "file_name": name}
            for index, (_, *box, score, label) in enumerate(
                to_detection_rows(0, detections, "bbox").tolist()
            ):
                item = {"category_id": ids[int(label)], "bbox": box, "score": score}
                if "masks" in detections:
                    counts = detections["masks"][index]["counts"]
                    item["segmentation"] = detections["masks"][index] | {
                        "counts": os.fsdecode(counts)
                    }
                # The model may know classes that this dataset lacks.
                if item["category_id"] is not None:
                    yield image | item


def _build_ground_truth(samples: Sequence[Sample], classes: Sequence[str], masks: bool) -> COCO:
    labels = {name: label for label, name in enumerate(classes)}
    images, annotations = [], []
    for index, sample in enumerate(samples):
        images.append({"id": index, "width": sample.width, "height": sample.height})
        for instance in sample.instances:
            segmentation = instance.mask or box_to_polygon(instance.box)
            annotations.append(
                {
                    "image_id": index,
                    "category_id": labels[instance.name],
                    "bbox": list(instance.box),
                    "area": instance.area,
                    "iscrowd": int(instance.crowd),
                    "segmentation": masks and encode_rle(segmentation, sample.height, sample.width),
                    **({"mask_is_box": True} if instance.mask_is_box or not instance.mask else {}),
                }
            )
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": images,
        # From 1: pycocotools takes a match to annotation 0 for a miss.
        "annotations": [item | {"id": number} for number, item in enumerate(annotations, start=1)],
        "categories": [{"id": label, "name": name} for name, label in labels.items()],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth

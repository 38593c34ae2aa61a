"""Panoptic quality (arXiv 1801.00868), by the rules of COCO's panopticapi."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine.evaluator import BaseMetric

from ..datasets.declarations import clean_class_name
from ..datasets.formats.coco import normalize_id
from ..datasets.formats.coco_panoptic import parse_panoptic_file
from ..datasets.index import DatasetIndex
from ..datasets.reader import read_dataset
from ..datasets.validation.segments import read_segment_ids
from ..errors import InputError
from ..structures.segments import VOID_ID, SegmentMap
from .image_statistics import ClassRatios, ImageStatistics

_QUALITY_NAMES = "PQ", "SQ", "RQ"
_GROUP_SUFFIXES = "", "_th", "_st"
_IOU_SUM, _TRUE_POSITIVES, _FALSE_POSITIVES, _FALSE_NEGATIVES = range(4)


def count_matches(truth: SegmentMap, prediction: SegmentMap, class_count: int) -> np.ndarray:
    """Return (4, class_count): the matches' summed IoU, and the counts of TP, FP and FN."""
    pairs, sizes = np.unique(truth.ids.astype(np.int64) << 32 | prediction.ids, return_counts=True)
    overlaps = Counter(
        {divmod(pair, 2**32): n for pair, n in zip(pairs.tolist(), sizes.tolist(), strict=True)}
    )
    true_areas, predicted_areas = Counter[int](), Counter[int]()
    for (true_id, predicted_id), size in overlaps.items():
        true_areas[true_id] += size
        predicted_areas[predicted_id] += size
    counts = np.zeros((4, class_count))
    missed = {key: label for key, label in truth.labels.items() if key not in truth.crowd_ids}
    unmatched = dict(prediction.labels)
    for (true_id, predicted_id), size in overlaps.items():
        if true_id in missed and (label := missed[true_id]) == unmatched.get(predicted_id):
            labeled_area = predicted_areas[predicted_id] - overlaps[VOID_ID, predicted_id]
            # Above one half, a segment has at most one match.
            if (iou := size / (labeled_area + true_areas[true_id] - size)) > 0.5:
                counts[[_IOU_SUM, _TRUE_POSITIVES], label] += iou, 1
                del missed[true_id], unmatched[predicted_id]
    # As in panopticapi, only the last crowd of each class counts.
    crowds = {label: key for key, label in truth.labels.items() if key in truth.crowd_ids}
    for key, label in unmatched.items():
        ignored_area = overlaps[VOID_ID, key] + overlaps[crowds.get(label, -1), key]
        counts[_FALSE_POSITIVES, label] += 2 * ignored_area <= predicted_areas[key]
    for label in missed.values():
        counts[_FALSE_NEGATIVES, label] += 1
    return counts


def compute_qualities(counts: np.ndarray) -> np.ndarray:
    """From `count_matches`, return (3, classes): PQ, SQ and RQ in percent, NaN without segments."""
    iou_sums, matches, totals = counts[_IOU_SUM], counts[_TRUE_POSITIVES], _count_segments(counts)
    with np.errstate(invalid="ignore"):
        ratios = [iou_sums / totals, iou_sums / np.maximum(matches, 1), matches / totals]
    return np.where(totals, 100 * np.array(ratios), np.nan)


def _count_segments(counts: np.ndarray) -> np.ndarray:
    """Return PQ's denominator, from `counts` (4, ...)."""
    return counts[_TRUE_POSITIVES] + (counts[_FALSE_POSITIVES] + counts[_FALSE_NEGATIVES]) / 2


class _ImageLabels(NamedTuple):
    path: str  # of the PNG file
    segments: list[tuple[int, str, bool]]  # id, class name, and whether it is a crowd


class PanopticMetric(BaseMetric):
    """Reports what mmdet's `CocoPanopticMetric` does, without panopticapi or temporary files.

    After an evaluation, `per_class` has a row for each class.

    Args:
        root, split: the ground truth, for the dataset reader.
        index: the dataset at `root`, if the caller has already read it.
        ann_file, seg_prefix: without `root`, the JSON file and the directory of its PNG files.
        classwise, nproc: mmdet's, without effect: there is always a table, and one process.
    """

    default_prefix = "coco_panoptic"

    def __init__(
        self,
        root: Any = None,
        split: str = "val",
        index: DatasetIndex | None = None,
        ann_file: str | None = None,
        seg_prefix: str | None = None,
        classwise: bool = False,
        nproc: int = 1,
        collect_device: str = "cpu",
        prefix: str | None = None,
        **unsupported: Any,
    ) -> None:
        super().__init__(collect_device, prefix)
        for name in filter(unsupported.get, unsupported):
            raise InputError(
                f"The panoptic metric does not support {name}={unsupported[name]!r}. Remove it. "
                "`predict` writes predictions as COCO panoptic files."
            )
        self.ann_file, self.per_class = ann_file, list[dict[str, Any]]()
        self.images: dict[str, _ImageLabels] = {}
        self.categories: list[str] | None = None  # those of `ann_file`
        if root:
            index = index or read_dataset(root, "panoptic")
            self.stuff_classes = index.stuff_classes
            for image_id, sample in enumerate(index.splits[split]):
                segments = [(item.id, item.name, item.crowd) for item in sample.instances]
                self.images[str(image_id)] = _ImageLabels(sample.labels, segments)
        elif ann_file and seg_prefix:
            self._read_annotation_file(ann_file, seg_prefix)
        else:
            raise InputError("The panoptic metric needs ann_file and seg_prefix, or --data.")

    @BaseMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict[str, Any]) -> None:
        self._dataset_meta, self.classes = meta, list(map(clean_class_name, meta["classes"]))
        self.labels = {name: label for label, name in enumerate(self.classes)}
        if self.categories is None:
            return
        things_first = sorted(self.classes, key=self.stuff_classes.__contains__)
        if not self.categories == self.classes == things_first:
            raise InputError(
                f"The config's classes {self.classes[:10]} are not those of {self.ann_file} "
                f"({self.categories[:10]}) in its order, or stuff precedes a thing, so mmdet would "
                "mislabel them. Correct metainfo.classes, or pass the dataset with --data."
            )

    @property
    def metric_names(self) -> list[str]:
        return [f"{self.prefix}/{n}{suffix}" for suffix in _GROUP_SUFFIXES for n in _QUALITY_NAMES]

    def read_ground_truth(self, image_id: Any) -> SegmentMap:
        """Return the segments that the image `image_id` is scored against."""
        if (image := self.images.get(normalize_id(image_id))) is None:
            raise InputError(f"{self.ann_file} has no annotation for the image_id {image_id}.")
        labels = {key: self.labels[name] for key, name, _ in image.segments}
        crowd_ids = {key for key, _, is_crowd in image.segments if is_crowd}
        return SegmentMap(read_segment_ids(image.path), labels, crowd_ids)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            values = sample["pred_panoptic_seg"]["sem_seg"][0].numpy(force=True)
            truth = self.read_ground_truth(sample["img_id"])
            if truth.ids.shape != values.shape:
                raise InputError(
                    f"The panoptic map of {sample['img_path']} has the shape {truth.ids.shape}, "
                    f"and its image {values.shape}."
                )
            prediction = SegmentMap.from_mmdet(values, len(self.classes))
            counts = count_matches(truth, prediction, len(self.classes))
            self.results.append((sample["img_path"], counts))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        self.image_counts = np.array([counts for _, counts in sorted(results, key=lambda r: r[0])])
        qualities = compute_qualities(self.image_counts.sum(0))
        self.per_class = [
            {"class": name, **dict(zip(_QUALITY_NAMES, values.round(2).tolist(), strict=True))}
            for name, values in zip(self.classes, qualities.T, strict=True)
        ]
        metrics, is_defined = {}, np.isfinite(qualities[0])
        for suffix, is_member in self._get_class_groups().items():
            for name, values in zip(
                _QUALITY_NAMES, qualities[:, is_member & is_defined], strict=True
            ):
                metrics[name + suffix] = float(values.mean()) if values.size else math.nan
        return metrics

    def compute_image_statistics(self) -> ImageStatistics:
        """Return the terms of the last evaluation's PQ, in the order of the image paths."""
        counts = self.image_counts.swapaxes(0, 1)
        terms = np.array([100 * counts[_IOU_SUM], _count_segments(counts)])
        return {
            f"{self.prefix}/PQ{suffix}": ClassRatios(*terms[..., is_member])
            for suffix, is_member in self._get_class_groups().items()
            if is_member.any()
        }

    def _get_class_groups(self) -> dict[str, np.ndarray]:
        """Return which classes each key suffix averages: all, the things or the stuff."""
        is_stuff = np.array([name in self.stuff_classes for name in self.classes])
        return dict(zip(_GROUP_SUFFIXES, (is_stuff | True, ~is_stuff, is_stuff), strict=True))

    def _read_annotation_file(self, path: str, png_directory: str) -> None:
        file = parse_panoptic_file(path)
        names = {key: clean_class_name(item["name"]) for key, item in file.categories.items()}
        self.categories = list(names.values())
        self.stuff_classes = {
            names[k] for k, item in file.categories.items() if not item["isthing"]
        }
        for image_id, name in file.png_names.items():
            self.images[image_id] = _ImageLabels(os.path.join(png_directory, name), [])
        for segment in file.segments:
            record = segment.id[1], names[segment.category_id], segment.iscrowd
            self.images[segment.image_id].segments.append(record)

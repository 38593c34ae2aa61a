"""Boxes and instance masks, with mmdet's models."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from mmengine import Config
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData
from PIL import Image
from pycocotools import mask as rle

from ..config.image_size import get_resize_scale, scale_pipeline_sizes
from ..config.loading import get_dataloaders
from ..config.overrides import UserOverrides
from ..config.registry import is_subtype
from ..datasets.image_io import ImageFormat
from ..datasets.index import COCO_MAX_DETECTIONS, DatasetIndex, DataSpec, Sample
from ..datasets.validation.instances import encode_rle
from ..errors import InputError
from ..results import prediction
from ..results.writers import CocoWriter
from ..structures.masks import Mask, to_masks
from ..tiling import TileGrid, make_per_image_step
from ..utils.containers import flatten_config, iter_dicts
from ..visualization import drawing
from .base import ImageTask

_CANDIDATES_PER_OBJECT = 4
# A `bbox_head` that also predicts masks.
_MASK_HEAD = "mmdet.models.dense_heads.rtmdet_ins_head.RTMDetInsHead"


class DetectionTask(ImageTask):
    name = "detection"
    model_class = "mmdet.models.detectors.base.BaseDetector"
    dataset_type = "swin_dense.datasets.detection.DetectionDataset"
    upstream_metric = "CocoMetric"
    metric_type = "swin_dense.evaluation.detection.DetectionMetric"
    writer_class: ClassVar[type[CocoWriter]] = CocoWriter
    benchmark_size = (800, 1280)  # the papers'

    def configure_dataset(
        self, config: Config, data: DatasetIndex, spec: DataSpec, split: str
    ) -> list[str]:
        head = config.model.get("panoptic_head", {})
        objects = (item for sample in data.splits.get("train", ()) for item in sample.instances)
        if head.get("type") == "Mask2FormerHead" and any(item.mask_is_box for item in objects):
            # Upstream's head would learn the box of an object without a mask as its mask.
            head["type"] = "swin_dense.heads.Mask2FormerHead"
        return super().configure_dataset(config, data, spec, split)

    def configure_model(self, config: Config, spec: DataSpec) -> list[str]:
        messages = super().configure_model(config, spec)
        transforms = _find_annotation_transforms(list(get_dataloaders(config).values()))
        if spec.masks:
            # Kept as polygons, objects whose mask is RLE would be dropped silently.
            for transform in transforms:
                transform.pop("poly2mask", None)
            return messages
        if _predicts_masks(config):
            messages.append("There are boxes only, so the model runs without its mask branch.")
        for key in ("mask_head", "mask_roi_extractor"):
            config.model.get("roi_head", {}).pop(key, None)
        if _predicts_masks(config):
            raise InputError(
                f"The data has boxes only, and {config.model.type} cannot work without masks. Use "
                "a config such as mask_rcnn_swin_t, which can."
            )
        for transform in transforms:
            transform["with_mask"] = False
        config.model.get("data_preprocessor", {}).pop("pad_mask", None)
        return messages

    def remove_unlabeled_branches(self, config: Config, user_overrides: UserOverrides) -> list[str]:
        if not config.model.get("roi_head", {}).get("semantic_head"):
            return []
        if user_overrides.is_overridden("model.roi_head.semantic_head"):
            raise InputError(
                f"{config.filename} sets model.roi_head.semantic_head, which needs semantic label "
                "maps, but --data provides only instances. Remove it, or omit --data."
            )
        for key in ("semantic_head", "semantic_roi_extractor"):
            config.model.roi_head.pop(key, None)
        config.model.get("data_preprocessor", {}).pop("pad_seg", None)
        for transform in _find_annotation_transforms(list(get_dataloaders(config).values())):
            transform.pop("with_seg", None)
        return ["The data has no semantic label maps, so the model has no semantic branch."]

    def get_metric_options(
        self, config: Config, options: Any, data: DatasetIndex, split: str
    ) -> dict[str, Any]:
        requested = np.atleast_1d(options.get("metric", ["bbox", "segm"])).tolist()
        metric_names = [
            name for name in requested if name != "segm" or _predicts_masks(config)
        ] or ["bbox"]
        return {"root": data.source, "split": split, "metric": metric_names}

    def get_normalization_length(self, bands: int) -> int:
        return 1

    def set_image_size(self, config: Config, height: int, width: int) -> None:
        """Set the box that images are resized into, in either orientation."""
        box = get_resize_scale(config.get("test_dataloader"))
        if box is None:
            raise InputError(
                f"--image-size needs a Resize step in {config.filename}'s test pipeline."
            )
        scale_pipeline_sizes(config, min(height, width) / min(box), max(height, width) / max(box))

    def prepare_evaluation(self, config: Config) -> None:
        """`DetectionMetric` reads the annotations itself, so the loader need not decode masks."""
        super().prepare_evaluation(config)
        for name in ("val", "test"):
            metric, *other_metrics = [*iter_dicts(config.get(f"{name}_evaluator"))] or [{}]
            is_supported = metric.get("type") == self.metric_type and not other_metrics
            if is_supported and (metric.get("root") or metric.get("ann_file")):
                for transform in _find_annotation_transforms(config.get(f"{name}_dataloader")):
                    transform["with_mask"] = False

    def analyze_errors(self, metric: Any, image_format: ImageFormat, directory: Path) -> list[str]:
        from ..evaluation.error_analysis import analyze_detection_errors

        return analyze_detection_errors(metric, image_format, directory)

    def has_labels(self, sample: Any) -> bool:
        return bool(len(sample.get("gt_instances", [None])))

    def adjust_detection_limits(
        self, config: Config, data: DatasetIndex, user_overrides: UserOverrides, tile: int | None
    ) -> list[str]:
        max_count, messages = max(_count_max_objects(sample, tile) for sample in data.samples), []
        settings = flatten_config(config.model, "model")
        has_queries = any(key.endswith(".num_queries") for key in settings)
        for key, limit in settings.items():
            is_final = ".rpn" not in key and key.endswith(".max_per_img")
            # Proposals and candidates must outnumber the objects several times.
            required = max_count if is_final else _CANDIDATES_PER_OBJECT * max_count
            if not (
                key.endswith((".max_per_img", ".nms_pre", ".num_queries")) and 0 < limit < required
            ):
                continue
            if max_count > COCO_MAX_DETECTIONS and not (
                user_overrides.is_overridden(key) or has_queries
            ):
                config.merge_from_dict({key: 2 * required})
                messages.append(
                    f"An image has {max_count} objects, so {key} is raised to {2 * required}."
                )
            elif limit < max_count:
                messages.append(
                    f"Warning: an image has {max_count} objects, and {key} is only {limit}."
                )
        return messages

    def make_tiled_step(
        self, model: Any, tiling: TileGrid
    ) -> Callable[[dict[str, Any]], list[Any]]:
        from ..tiling.detection import detect_in_tiles

        return make_per_image_step(
            functools.partial(detect_in_tiles, model, tiling=tiling, test_step=model.test_step)
        )

    def to_prediction(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, prefix: str = "pred"
    ) -> prediction.Prediction:
        instances = sample.get(f"{prefix}_instances")
        masks: Any = instances.get("masks")
        if masks is not None:
            masks = to_masks(
                masks if torch.is_tensor(masks) else masks.to_tensor(torch.bool, "cpu")
            )
        scores = instances.scores.tolist() if "scores" in instances else [1.0] * len(instances)
        boxes = getattr(instances.bboxes, "tensor", instances.bboxes).tolist()
        columns = instances.labels.tolist(), scores, boxes, masks or [None] * len(instances)
        objects = [
            prediction.Detection(classes[label], label, score, tuple(box), mask)
            for label, score, box, mask in zip(*columns, strict=True)
        ]
        return prediction.Prediction(image, classes, sorted(objects, key=lambda item: -item.score))

    def get_ground_truth(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, metrics: Sequence[Any]
    ) -> prediction.Prediction:
        # The sample lacks objects that are scored but not trained on, such as VOC's difficult ones.
        from ..evaluation.detection import DetectionMetric

        for metric in metrics:
            if isinstance(metric, DetectionMetric) and metric.has_annotations:
                objects = [
                    prediction.Detection(classes[label], label, 1.0, box, mask)
                    for label, box, mask in metric.iter_scored_objects(sample.img_id)
                ]
                return prediction.Prediction(image, classes, objects)
        return super().get_ground_truth(image, classes, sample, metrics)

    def draw_labels(self, image: np.ndarray, data: DatasetIndex, sample: Sample) -> Image.Image:
        objects, size = [item for item in sample.instances if not item.crowd], image.shape[:2]
        boxes = [(x, y, x + width, y + height) for x, y, width, height in (o.box for o in objects)]
        labels = [data.classes.index(item.name) for item in objects]
        masks = [
            Mask.from_crop(rle.decode(encode_rle(item.mask, *size)), size) if item.mask else None
            for item in (objects if data.has_masks else ())
        ]
        columns = (
            boxes,
            labels,
            map(drawing.get_label_color, range(len(boxes))),
            masks or [None] * len(boxes),
        )
        return drawing.draw_boxes(image, data.classes, [*map(drawing.BoxAnnotation, *columns)])

    def generate_sample(
        self,
        model: Any,
        random: np.random.Generator,
        size: tuple[int, int],
        classes: int,
        count: int,
    ) -> BaseDataElement:
        from mmdet.structures import DetDataSample
        from mmdet.structures.mask import BitmapMasks

        extent = np.array(size[::-1])
        sides = extent * np.exp(random.uniform(np.log(0.03), np.log(0.6), (count, 1)))
        sides = sides * random.uniform(0.6, 1, (count, 2))
        corners = random.uniform(0, extent - sides)
        masks = np.zeros((count, *size), np.uint8)
        for mask, corner, side in zip(masks, corners, sides, strict=True):
            cv2.ellipse(mask, (tuple(corner + side / 2), tuple(side), 0), (1,), -1)
        objects = InstanceData(
            bboxes=torch.tensor(np.hstack([corners, corners + sides]), dtype=torch.float32),
            labels=torch.from_numpy(random.integers(classes, size=count)),
            masks=BitmapMasks(masks, *size),
        )
        return DetDataSample(gt_instances=objects)


def _count_max_objects(sample: Sample, tile: int | None) -> int:
    if not (tile and sample.instances):
        return len(sample.instances)
    # Any tile fits within three by three cells of half its side.
    cells = Counter(
        (x * 2 // tile, y * 2 // tile) for x, y, *_ in (o.box for o in sample.instances)
    )
    offsets = list(itertools.product(range(3), repeat=2))
    corners = {(x - i, y - j) for x, y in cells for i, j in offsets}
    return max(sum(cells[x + i, y + j] for i, j in offsets) for x, y in corners)


def _find_annotation_transforms(loader: Any) -> list[Any]:
    return [
        transform for transform in iter_dicts(loader) if transform.get("type") == "LoadAnnotations"
    ]


def _predicts_masks(config: Config) -> bool:
    has_head = any(p.get("mask_head") or p.get("panoptic_head") for p in iter_dicts(config.model))
    return has_head or is_subtype(config, config.model.get("bbox_head") or {}, MODELS, _MASK_HEAD)

"""Panoptic segmentation, with mmdet's MaskFormer and Mask2Former."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement, PixelData
from PIL import Image

from ..config.checks import iter_class_heads
from ..config.loading import get_dataloaders
from ..datasets.image_io import ImageFormat
from ..datasets.index import IGNORE_INDEX, DatasetIndex, DataSpec, Sample
from ..datasets.validation.segments import read_segment_ids
from ..errors import InputError, format_truncated_list
from ..results.panoptic import PanopticWriter, build_panoptic_prediction
from ..results.prediction import Prediction
from ..structures.segments import SegmentMap
from ..tiling import TileGrid
from ..utils.containers import iter_dicts
from .base import ImageTask
from .detection import DetectionTask

_LOAD_ANNOTATIONS = "swin_dense.datasets.transforms.panoptic.LoadPanopticAnnotations"
_GENERATED_STUFF_COUNT = 4
_TILE_ERROR = "--tile does not support panoptic models. Set a size with --image-size."


class PanopticTask(DetectionTask):
    """A model's classes are its things, followed by its stuff."""

    name = "panoptic"
    model_class = "mmdet.models.detectors.maskformer.MaskFormer"
    dataset_type = "swin_dense.datasets.panoptic.PanopticDataset"
    upstream_metric = "CocoPanopticMetric"
    metric_type = "swin_dense.evaluation.panoptic.PanopticMetric"
    writer_class = PanopticWriter

    def require_image_task(self, feature: str) -> ImageTask:
        if feature == "--tile":
            raise InputError(_TILE_ERROR)
        return self

    def configure_dataset(
        self, config: Config, data: DatasetIndex, spec: DataSpec, split: str
    ) -> list[str]:
        messages = super().configure_dataset(config, data, spec, split)
        stuff = spec.classes[config.model.panoptic_head.num_things_classes :]
        if wrong := [n for n in data.classes if (n in stuff) != (n in data.stuff_classes)]:
            raise InputError(
                f"{data.root} and the model disagree on whether {format_truncated_list(wrong)} is "
                f"a thing. The model's stuff is its last {len(stuff)} classes: "
                f"{format_truncated_list(stuff) or 'none'}. Correct isthing, or metainfo.classes."
            )
        return messages

    def configure_model(self, config: Config, spec: DataSpec) -> list[str]:
        head, stuff_count = config.model.panoptic_head, spec.stuff_count
        if stuff_count is None:
            stuff_count = head.num_stuff_classes
            if (count := head.num_things_classes + stuff_count) != len(spec.classes):
                raise InputError(
                    f"The checkpoint has {len(spec.classes)} classes, and {config.filename} "
                    f"{count}. Set num_things_classes and num_stuff_classes as in training."
                )
        messages = ImageTask.configure_model(self, config, spec)
        for head in iter_class_heads(config.model):
            head.update(num_things_classes=len(spec.classes) - stuff_count)
            head.update(num_stuff_classes=stuff_count)
        # Only the metric on COCO's separate instance files reads these overlapping masks.
        config.model.test_cfg.instance_on = False
        return messages

    def get_metric_options(
        self, config: Config, options: Any, data: DatasetIndex, split: str
    ) -> dict[str, Any]:
        options.pop("seg_prefix", None)
        return {"root": data.source, "split": split}

    def prepare_evaluation(self, config: Config) -> None:
        """Also replace the transform that needs panopticapi. The metrics read their own labels."""
        DetectionTask().prepare_evaluation(config)
        ImageTask.prepare_evaluation(self, config)
        for name, loader in get_dataloaders(config).items():
            for transform in iter_dicts(loader):
                if transform.get("type") == "LoadPanopticAnnotations":
                    transform["type"] = _LOAD_ANNOTATIONS
                if name != "train" and transform.get("type") == _LOAD_ANNOTATIONS:
                    transform.update(with_mask=False, with_seg=False)

    def analyze_errors(self, metric: Any, image_format: ImageFormat, directory: Path) -> list[str]:
        return []

    def has_labels(self, sample: Any) -> bool:
        has_stuff = "gt_sem_seg" in sample and (sample.gt_sem_seg.sem_seg != IGNORE_INDEX).any()
        return bool(has_stuff) or super().has_labels(sample)

    def make_tiled_step(
        self, model: Any, tiling: TileGrid
    ) -> Callable[[dict[str, Any]], list[Any]]:
        raise InputError(_TILE_ERROR)

    def to_prediction(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, prefix: str = "pred"
    ) -> Prediction:
        from mmdet.evaluation.functional import INSTANCE_OFFSET

        if prefix == "pred":
            values = sample.pred_panoptic_seg.sem_seg[0].numpy(force=True)
        else:
            values = sample.gt_sem_seg.sem_seg[0].numpy(force=True).astype(np.int32)
            things = sample.gt_instances
            pairs = zip(things.masks.masks, things.labels.tolist(), strict=True)
            for number, (mask, label) in enumerate(pairs, start=1):
                values[mask > 0] = label + number * INSTANCE_OFFSET
        segments = SegmentMap.from_mmdet(values, len(classes))
        thing_ids = {key for key in segments.labels if key > INSTANCE_OFFSET}
        return build_panoptic_prediction(image, classes, segments, thing_ids)

    def get_ground_truth(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, metrics: Sequence[Any]
    ) -> Prediction:
        from ..evaluation.panoptic import PanopticMetric

        for metric in metrics:
            if isinstance(metric, PanopticMetric):
                segments = metric.read_ground_truth(sample.img_id)
                return _convert_ground_truth(image, classes, segments, metric.stuff_classes)
        raise InputError("--show-dir needs CocoPanopticMetric among a panoptic model's metrics.")

    def draw_labels(self, image: np.ndarray, data: DatasetIndex, sample: Sample) -> Image.Image:
        labels = {item.id: data.classes.index(item.name) for item in sample.instances}
        crowd_ids = {item.id for item in sample.instances if item.crowd}
        segments = SegmentMap(read_segment_ids(sample.labels), labels, crowd_ids)
        return _convert_ground_truth(image, data.classes, segments, data.stuff_classes).draw()

    def generate_sample(
        self,
        model: Any,
        random: np.random.Generator,
        size: tuple[int, int],
        classes: int,
        count: int,
    ) -> BaseDataElement:
        thing_count, stuff_count = model.num_things_classes, model.num_stuff_classes
        sample = super().generate_sample(model, random, size, max(thing_count, 1), count)
        stuff = thing_count + random.integers(max(stuff_count, 1), size=_GENERATED_STUFF_COUNT)
        rows = stuff[np.arange(size[0]) * len(stuff) // size[0]]
        labels = torch.tensor(rows, dtype=torch.int32)[None, :, None].repeat(1, 1, size[1])
        sample.gt_sem_seg = PixelData(sem_seg=labels)
        return sample


def _convert_ground_truth(
    image: np.ndarray, classes: Sequence[str], segments: SegmentMap, stuff_classes: set[str]
) -> Prediction:
    """Crowds are drawn like stuff, without a box."""
    thing_ids = {
        key for key, label in segments.labels.items() if classes[label] not in stuff_classes
    }
    return build_panoptic_prediction(image, classes, segments, thing_ids - {*segments.crowd_ids})

"""A class for each pixel, with mmsegmentation's models."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement, PixelData
from PIL import Image

from ..config.image_size import scale_pipeline_sizes
from ..config.loading import get_leaf_dataset
from ..datasets.image_io import ImageFormat
from ..datasets.index import IGNORE_INDEX, DatasetIndex, DataSpec, LabelEncoding, Sample
from ..datasets.transforms.loading import LabelReader
from ..errors import InputError
from ..evaluation.uncertainty import compute_pixel_uncertainty
from ..heads import get_upstream_type
from ..results.prediction import Prediction
from ..results.writers import LabelWriter
from ..tiling import TileGrid, make_per_image_step
from ..utils.containers import iter_dicts
from ..visualization import drawing
from .base import ImageTask


class SegmentationTask(ImageTask):
    name = "segmentation"
    model_class = "mmseg.models.segmentors.base.BaseSegmentor"
    dataset_type = "swin_dense.datasets.segmentation.SegmentationDataset"
    upstream_metric = "IoUMetric"
    metric_type = "swin_dense.evaluation.segmentation.SegmentationMetric"
    writer_class = LabelWriter
    benchmark_size = (512, 512)  # the crop
    min_train_batch_size = 2  # for batch norm after global pooling

    def configure_dataset(
        self, config: Config, data: DatasetIndex, spec: DataSpec, split: str
    ) -> list[str]:
        for item in iter_dicts(list(config.values())):
            item.update(
                dict.fromkeys({"ignore_index", "seg_pad_val"}.intersection(item), IGNORE_INDEX)
            )
        return super().configure_dataset(config, data, spec, split)

    def get_dataset_options(self, data: DatasetIndex, spec: DataSpec) -> dict[str, Any]:
        # Pairs, because mmengine cannot write a dict with integer keys to a config file.
        pairs = [list(pair) for pair in data.get_value_to_label(spec.classes).items()]
        return {"label_of_value": pairs, "by_color": data.by_color}

    def analyze_errors(self, metric: Any, image_format: ImageFormat, directory: Path) -> list[str]:
        from ..evaluation.error_analysis import analyze_segmentation_errors

        return analyze_segmentation_errors(metric, image_format, directory)

    def has_labels(self, sample: Any) -> bool:
        return bool((sample.gt_sem_seg.data != IGNORE_INDEX).any())

    def set_image_size(self, config: Config, height: int, width: int) -> None:
        """Set the crop size, and scale the resize to match."""
        crop = config.model.get("data_preprocessor", {}).get("size")
        if crop is None:
            raise InputError(f"--image-size needs a size in {config.filename}'s data preprocessor.")
        factor = min(height, width) / min(crop)
        scale_pipeline_sizes(config, factor, factor, {tuple(crop): (height, width)})

    def configure_tta(self, config: Config, is_resized: bool) -> None:
        if not config.get("tta_pipeline"):
            return super().configure_tta(config, is_resized)
        dataset = get_leaf_dataset(config.test_dataloader)
        size = next(
            (transform["scale"] for transform in dataset.pipeline if "scale" in transform), None
        )
        # The recipe's factors multiply each file's own size, which only suits the recipe's data.
        for transform in iter_dicts(config.tta_pipeline) if size and is_resized else ():
            if factor := transform.pop("scale_factor", None):
                transform["scale"] = tuple(round(factor * side) for side in size or ())
        dataset.pipeline = config.tta_pipeline
        # The upstream segmenter keeps the logits of an image of any size, for the average.
        config.model.type = get_upstream_type(config.model.type)
        config.model = {**config.tta_model, "module": config.model}
        if config.model.type in ("SegTTAModel", "mmseg.SegTTAModel"):
            config.model.type = "swin_dense.evaluation.tta.SegTTAModel"
        if config.test_dataloader.batch_size > 1:
            raise InputError("--tta takes one image at a time. Use --batch-size 1.")

    def make_tiled_step(
        self, model: Any, tiling: TileGrid
    ) -> Callable[[dict[str, Any]], list[Any]]:
        from ..tiling.segmentation import segment_in_tiles

        return make_per_image_step(functools.partial(segment_in_tiles, model, tiling=tiling))

    def to_prediction(
        self, image: np.ndarray, classes: Sequence[str], sample: Any, prefix: str = "pred"
    ) -> Prediction:
        labels = sample.get(f"{prefix}_sem_seg").data[0]
        labels = labels.to(torch.uint8 if len(classes) <= IGNORE_INDEX else torch.int32)
        # Reading `seg_logits` would compute them at the image's size.
        logits = sample.get("coarse_logits", getattr(sample.get("seg_logits"), "data", None))
        uncertainty = (
            None if logits is None or prefix == "gt" else compute_pixel_uncertainty(logits)
        )
        return Prediction(image, classes, labels=labels.numpy(force=True), uncertainty=uncertainty)

    def draw_labels(self, image: np.ndarray, data: DatasetIndex, sample: Sample) -> Image.Image:
        reader = LabelReader(data.classes, LabelEncoding(data.value_to_class, data.by_color))
        return drawing.draw_label_map(image, data.classes, reader.read(sample))

    def generate_sample(
        self,
        model: Any,
        random: np.random.Generator,
        size: tuple[int, int],
        classes: int,
        count: int,
    ) -> BaseDataElement:
        from mmseg.structures import SegDataSample

        model.data_preprocessor.size, model.data_preprocessor.size_divisor = size, None
        coarse = random.integers(classes, size=(8, 8)).astype(np.float32)
        labels = cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_NEAREST)
        return SegDataSample(gt_sem_seg=PixelData(data=torch.from_numpy(labels).long()[None]))

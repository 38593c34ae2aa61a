"""Transforms that load images and labels as the reader interpreted them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform

from ..image_io import ImageFormat
from ..index import IGNORE_INDEX, LabelEncoding, Sample
from ..rasterize import rasterize_polygons
from ..validation.label_maps import read_mask


class LoadImage(BaseTransform):
    """`LoadImageFromFile` for deep and multi-band images. Takes `ImageFormat`'s fields."""

    def __init__(self, **image_format: Any) -> None:
        self.image_format = ImageFormat(**image_format)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = self.image_format.read(results["img_path"])
        return results | {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


class LoadLabels(BaseTransform):
    """In place of mmseg's `LoadAnnotations`, for results with the index of their `sample`."""

    def __init__(self, samples: Sequence[Sample], reader: "LabelReader") -> None:
        self.samples, self.reader = samples, reader

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        labels = self.reader.read(self.samples[results["sample"]])
        return results | {"gt_seg_map": labels, "seg_fields": ["gt_seg_map"]}


@dataclass(frozen=True)
class LabelReader:
    """A sample's labels (H, W), for a model with these classes. Unknown values are ignored."""

    classes: Sequence[str]
    default_encoding: LabelEncoding  # for samples without their own

    def read(self, sample: Sample) -> np.ndarray:
        class_indices = {name: label for label, name in enumerate(self.classes)}
        names, by_color = sample.encoding or self.default_encoding
        if sample.polygons is not None:
            return rasterize_polygons(sample, class_indices, class_indices[names[0]])
        mask, values = read_mask(sample.labels, by_color), np.array(sorted(names), np.int32)
        labels = np.array(
            [class_indices.get(names[value], IGNORE_INDEX) for value in sorted(names)], np.uint8
        )
        if mask.dtype == np.uint8:
            table = np.full(256, IGNORE_INDEX, np.uint8)
            is_byte = (values >= 0) & (values < 256)
            table[values[is_byte]] = labels[is_byte]
            return cv2.LUT(mask, table)
        nearest = np.searchsorted(values, mask).clip(max=len(values) - 1)
        return np.where(values[nearest] == mask, labels[nearest], np.uint8(IGNORE_INDEX))

"""Training on crops of large images, at their own scale."""

import contextlib
import dataclasses
import math
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from pycocotools import mask as rle

from ...utils.cache import compute_digest
from ...utils.containers import iter_dicts
from ...utils.files import atomic_write
from ..image_io import ImageFormat
from ..index import IGNORE_INDEX, Instance, Sample
from ..validation.instances import crop_mask
from .loading import LabelReader

# These change an image's scale or extent, or expect a whole image.
_GEOMETRIC_TRANSFORMS = re.compile(
    r"Load|Resize|Crop|Pad|Mosaic|MixUp|Affine|Filter|CopyPaste|Expand"
)
_TARGETED_FRACTION = 2 / 3
_PIXELS_PER_CLASS = 4096
# A cut object is trained on if this much of its box is left, or if it fills 1/64 of the crop.
_MIN_VISIBLE_FRACTION, _MIN_CROP_FRACTION = 0.25, 1 / 64
# Smaller images are as quick to decode again, in crops' areas.
_MIN_CACHED_AREA = 4
_DISK_RESERVE = 10 * 2**30


def remove_geometric_transforms(pipeline: Sequence[Any]) -> list[Any]:
    return [
        step
        for step in pipeline
        if not any(_GEOMETRIC_TRANSFORMS.search(str(part.get("type"))) for part in iter_dicts(step))
    ]


def build_crop_list(samples: Sequence[Sample], crop_size: int) -> list[dict[str, Any]]:
    """An epoch takes as many crops of each image as would cover it."""
    return [
        {
            "sample": index,
            "img_id": index,
            "img_path": instance.image,
            "width": crop_size,
            "height": crop_size,
        }
        for index, instance in enumerate(samples)
        for _ in range(math.ceil(instance.width * instance.height / crop_size**2))
    ]


class LoadCrop(BaseTransform):
    """A random square of an image. Large ones are decoded once, into `cache_dir`."""

    def __init__(self, samples: Sequence[Sample], settings: Any) -> None:
        self.samples, self.crop_size, self.cache_dir = (
            samples,
            settings["crop_size"],
            Path(settings["cache_dir"]),
        )
        self.image_format = ImageFormat(**settings["image_format"])

    def load_cached(
        self, sample: Sample, key: str, compute: Callable[[], np.ndarray]
    ) -> np.ndarray:
        if sample.width * sample.height <= _MIN_CACHED_AREA * self.crop_size**2:
            return compute()
        path = self.cache_dir / f"{compute_digest([sample.image, sample.labels, key])}.npy"
        with contextlib.suppress(FileNotFoundError):
            return np.load(path, mmap_mode="r")
        values = compute()
        with contextlib.suppress(OSError):
            self.cache_dir.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.cache_dir).free > _DISK_RESERVE + values.nbytes:
                with atomic_write(path, durable=False) as temp_path, temp_path.open("wb") as file:
                    np.save(file, values)
        return values

    def sample_window(self, sample: Sample, box: Sequence[float] | None) -> tuple[slice, slice]:
        """Return rows and columns that contain `box` if it fits. None means any position."""
        random_point = np.random.random(4) * (sample.width, sample.height, 0, 0)
        x, y, width, height = random_point if box is None else box
        spans: list[slice] = []
        for start, length, limit in (y, height, sample.height), (x, width, sample.width):
            first = round(start + np.random.random() * (length - self.crop_size))
            first = max(0, min(first, limit - self.crop_size))
            spans.append(slice(first, min(first + self.crop_size, limit)))
        return spans[0], spans[1]

    def crop_image(self, sample: Sample, window: tuple[slice, slice]) -> dict[str, Any]:
        full_image = self.load_cached(sample, "image", lambda: self.image_format.read(sample.image))
        image = np.array(full_image[window])
        shape = image.shape[:2]
        return {"img": image, "img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}


class LoadObjectCrop(LoadCrop):
    """Its `instances` are in the crop's coordinates, with masks if `with_masks`."""

    def __init__(self, convert: Callable[[Instance], Any], with_masks: bool, *rest: Any) -> None:
        super().__init__(*rest)
        self.convert, self.with_masks = convert, with_masks

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        sample = self.samples[results["sample"]]
        trainable = [
            instance for instance in sample.instances if not (instance.crowd or instance.ignored)
        ]
        is_targeted = trainable and np.random.random() < _TARGETED_FRACTION
        window = self.sample_window(
            sample,
            _sample_target_box(trainable[np.random.randint(len(trainable))], self.crop_size)
            if is_targeted
            else None,
        )
        cut = (self._crop_instance(instance, *window) for instance in sample.instances)
        objects = [self.convert(instance) for instance in cut if instance]
        return results | self.crop_image(sample, window) | {"instances": objects}

    def _crop_instance(self, instance: Instance, rows: slice, columns: slice) -> Instance | None:
        x, y, width, height = instance.box
        left, right = max(x, columns.start), min(x + width, columns.stop)
        top, bottom = max(y, rows.start), min(y + height, rows.stop)
        if right - left < 1 or bottom - top < 1:
            return None
        box = left - columns.start, top - rows.start, right - left, bottom - top
        is_cut = box[2] * box[3] < width * height - 1e-6
        mask = (
            crop_mask(instance.mask, rows, columns)
            if instance.mask and (is_cut or self.with_masks)
            else None
        )
        if mask and is_cut:
            if not rle.area(mask):
                return None
            box = tuple(rle.toBbox(mask))
        # mmdet ignores an object whose counts are bytes.
        mask = mask and mask | {"counts": mask["counts"].decode()}
        min_area = min(
            _MIN_VISIBLE_FRACTION * width * height, _MIN_CROP_FRACTION * self.crop_size**2
        )
        return dataclasses.replace(
            instance, box=box, mask=mask, ignored=instance.ignored or box[2] * box[3] < min_area
        )


class LoadLabelCrop(LoadCrop):
    """Aims at each class of an image alike, except at the dataset's most frequent."""

    def __init__(self, reader: LabelReader, *rest: Any) -> None:
        super().__init__(*rest)
        totals: Counter[str] = Counter()
        for sample in self.samples:
            totals.update(sample.counts)
        self.reader, self.most_frequent = reader, reader.classes.index(totals.most_common(1)[0][0])

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        sample, box = self.samples[results["sample"]], None
        labels = self.load_cached(sample, "labels", lambda: self.reader.read(sample))
        if np.random.random() < _TARGETED_FRACTION:
            indices = self.load_cached(sample, "indices", lambda: self._sample_class_pixels(labels))
            if indices.size:
                y, x = divmod(int(indices.flat[np.random.randint(indices.size)]), sample.width)
                box = x, y, 1, 1
        window = self.sample_window(sample, box)
        ground_truth = {"gt_seg_map": np.array(labels[window]), "seg_fields": ["gt_seg_map"]}
        return results | self.crop_image(sample, window) | ground_truth

    def _sample_class_pixels(self, labels: np.ndarray) -> np.ndarray:
        """Return (classes, N) flat indices of pixels that are spread evenly over each class."""
        indices = np.flatnonzero((labels != self.most_frequent) & (labels != IGNORE_INDEX))
        pixel_labels, rows = labels.ravel()[indices], []
        for label in np.flatnonzero(np.bincount(pixel_labels)):
            class_indices = indices[pixel_labels == label]
            rows.append(
                class_indices[
                    np.arange(_PIXELS_PER_CLASS) * len(class_indices) // _PIXELS_PER_CLASS
                ]
            )
        return np.array(rows, np.int32).reshape(-1, _PIXELS_PER_CLASS)


def _sample_target_box(instance: Instance, crop_size: int) -> Sequence[float]:
    """The box of a long, slanted object is mostly empty, so a point of its outline stands in."""
    if max(instance.box[2:]) <= crop_size or not isinstance(instance.mask, list):
        return instance.box
    points = np.concatenate(instance.mask).reshape(-1, 2)
    index = np.random.randint(len(points))
    return *(points[index] + np.random.random() * (points[index - 1] - points[index])), 0, 0

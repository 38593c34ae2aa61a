"""mmsegmentation's costliest transforms, with the same random draws and the same pixels."""

import math
import re
from dataclasses import dataclass
from typing import Any

import cv2
import imagecodecs
import mmcv
import numpy as np
from mmcv.transforms.utils import cache_randomness
from mmengine import fileio
from mmseg.datasets import transforms

from .memory_layout import is_byte_image, make_image_planar, materialize_flip

_VALUES = np.arange(256, dtype=np.uint8)
_MAX_ATTEMPTS = 10
# The signature, and a header chunk with a bit depth of 8 and the color type 0.
_BYTE_PNG_HEADER = re.compile(rb"\x89PNG.{8}IHDR.{8}\x08\x00", re.DOTALL)
# OpenCV counts in float32.
_MAX_COUNTED_PIXELS = 2**24


class LoadAnnotations(transforms.LoadAnnotations):
    """Decodes 8-bit grayscale PNGs with imagecodecs."""

    def _load_seg_map(self, results: dict[str, Any]) -> None:
        reduces_zero = results.get("reduce_zero_label")
        content = fileio.get(results["seg_map_path"], backend_args=self.backend_args)
        is_supported = reduces_zero is not None and self.reduce_zero_label in (None, reduces_zero)
        if not (is_supported and _BYTE_PNG_HEADER.match(content)):
            return super()._load_seg_map(results)  # type: ignore[no-any-return]
        # A transparent value adds an alpha band.
        labels = np.atleast_3d(imagecodecs.png_decode(content))[..., 0]
        if reduces_zero:
            # 0 wraps around to 255, and 255 stays.
            labels = labels - (labels != 255).view(np.uint8)
        if label_map := results.get("label_map"):
            labels = np.array([label_map.get(n, n) for n in range(256)], np.uint8).take(labels)
        results["gt_seg_map"] = labels.squeeze()
        results["seg_fields"].append("gt_seg_map")


class ResizeBeforeCrop(transforms.Resize):
    """Leaves the image's resizing to the crop that must follow, which needs only part of it."""

    def _resize_img(self, results: dict[str, Any]) -> None:
        image, settings = results.get("img"), (self.keep_ratio, self.interpolation, self.backend)
        if not is_byte_image(image) or settings != (True, "bilinear", "cv2"):
            return super()._resize_img(results)  # type: ignore[no-any-return]
        source_height, source_width = results["img"].shape[:2]
        width, height = mmcv.rescale_size((source_width, source_height), results["scale"])
        results.update(
            img=_DeferredResize(results["img"], (height, width, 3)),
            img_shape=(height, width),
            scale_factor=(width / source_width, height / source_height),
            keep_ratio=True,
        )


@dataclass(frozen=True)
class _DeferredResize:
    """`source` resized bilinearly to `shape`, to be indexed by slices of rows and columns."""

    source: np.ndarray
    shape: tuple[int, int, int]

    def __getitem__(self, box: Any) -> np.ndarray:
        # OpenCV's weights depend on the origin, so only the bottom and the right can be left out.
        fy, fx = (self.shape[axis] / self.source.shape[axis] for axis in (0, 1))
        region = self.source[: math.ceil(box[0].stop / fy) + 2, : math.ceil(box[1].stop / fx) + 2]
        resized = cv2.resize(region, None, fx=fx, fy=fy)
        # OpenCV ignores the factors where they round to the same size.
        if resized.shape == region.shape:
            resized = cv2.resize(self.source, self.shape[1::-1])
        return resized[box]  # type: ignore[no-any-return]


class RandomCrop(transforms.RandomCrop):
    """Counts a crop's labels with a histogram, where mmsegmentation sorts them."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        labels = results.get("gt_seg_map")
        is_small = self.crop_size[0] * self.crop_size[1] <= _MAX_COUNTED_PIXELS
        if self.cat_max_ratio >= 1 or labels is None or labels.dtype != np.uint8 or not is_small:
            return super().transform(results)  # type: ignore[no-any-return]
        box = self.draw_box(results["img"].shape[:2], labels)
        for key in ("img", *results.get("seg_fields", [])):
            results[key] = self.crop(results[key], box)
        results["img_shape"] = results["img"].shape[:2]
        return results

    @cache_randomness
    def draw_box(self, size: tuple[int, int], labels: np.ndarray) -> tuple[int, ...]:
        """Return the top, bottom, left and right of a crop that no single class dominates."""
        height, width = self.crop_size
        for attempt in range(_MAX_ATTEMPTS + 1):
            top = np.random.randint(0, max(size[0] - height, 0) + 1)
            left = np.random.randint(0, max(size[1] - width, 0) + 1)
            box = top, top + height, left, left + width
            if attempt == _MAX_ATTEMPTS:
                break
            histogram = cv2.calcHist([self.crop(labels, box)], [0], None, [256], [0, 256]).ravel()
            counts = histogram[(histogram > 0) & (self.ignore_index != _VALUES)].astype(np.int64)
            if len(counts) > 1 and counts.max() / counts.sum() < self.cat_max_ratio:
                break
        return box


class PhotoMetricDistortion(transforms.PhotoMetricDistortion):
    """Changes 8-bit pixels through lookup tables."""

    def transform(self, results: dict[str, Any]) -> Any:
        if is_byte_image(results["img"]):
            results["img"] = materialize_flip(results["img"])
        return super().transform(results)

    def convert(self, img: np.ndarray, alpha: float = 1, beta: float = 0) -> np.ndarray:
        if img.dtype != np.uint8:
            return super().convert(img, alpha, beta)  # type: ignore[no-any-return]
        table, offset = super().convert(_VALUES, alpha, beta), math.floor(beta)
        # A saturating addition takes a tenth of a lookup's time.
        if is_byte_image(img) and (table == (np.arange(256) + offset).clip(0, 255)).all():
            return cv2.add(img, (offset,) * 4)  # type: ignore[no-any-return,call-overload]
        return cv2.LUT(img, table).reshape(img.shape)

    def saturation(self, img: np.ndarray) -> np.ndarray:
        if img.dtype != np.uint8:
            return super().saturation(img)  # type: ignore[no-any-return]
        if not np.random.randint(2):
            return img
        factor = np.random.uniform(self.saturation_lower, self.saturation_upper)
        return _map_hsv_channel(img, 1, super().convert(_VALUES, factor))

    def hue(self, img: np.ndarray) -> np.ndarray:
        if img.dtype != np.uint8:
            return super().hue(img)  # type: ignore[no-any-return]
        if not np.random.randint(2):
            return img
        shift = np.random.randint(-self.hue_delta, self.hue_delta)
        return _map_hsv_channel(img, 0, ((np.arange(256) + shift) % 180).astype(np.uint8))


class PackSegInputs(transforms.PackSegInputs):
    def transform(self, results: dict[str, Any]) -> Any:
        return super().transform(make_image_planar(results))


def _map_hsv_channel(image: np.ndarray, channel: int, table: np.ndarray) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    planes = list(cv2.split(hsv))
    cv2.LUT(planes[channel], table, planes[channel])
    return cv2.cvtColor(cv2.merge(planes, hsv), cv2.COLOR_HSV2BGR)

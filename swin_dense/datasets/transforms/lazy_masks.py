"""Instance masks that are decoded at the training size, and never all at the photo's own."""

from typing import Any

import mmcv
import numpy as np
from mmdet.datasets import transforms
from mmdet.structures.bbox import HorizontalBoxes, get_box_type
from mmdet.structures.mask import BitmapMasks
from pycocotools import mask as rle

from ...structures.cropped_masks import Crop, crop_mask
from ..validation.instances import encode_rle


class LoadLazyAnnotations(transforms.LoadAnnotations):
    """mmdet's `LoadAnnotations`, with `LazyMasks`."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        height, width = results["ori_shape"]
        encoded = [encode_rle(mask, height, width) for mask in self._process_masks(results)]
        for mask, instance in zip(encoded, results.get("instances", ()), strict=True):
            mask["is_box"] = instance.get("mask_is_box", False)
        results["gt_masks"] = LazyMasks(encoded, np.arange(height), np.arange(width))


class LazyMasks(BitmapMasks):
    """Run-length encoded masks, and the rows and columns of them that the transforms have left.

    Flips, crops, resizing, areas and boxes give mmdet's results. Any other use decodes them all.
    """

    def __init__(self, encoded: list[Any], rows: np.ndarray, columns: np.ndarray) -> None:
        self.encoded, self.rows, self.columns = encoded, rows, columns
        self.height, self.width = len(rows), len(columns)

    def __getattr__(self, name: str) -> np.ndarray:
        if name != "masks":
            raise AttributeError(name)
        self.masks = self._decode_masks(self.rows, self.columns).masks
        return self.masks

    def __len__(self) -> int:
        return len(self.encoded) if self._is_lazy() else len(self.masks)

    def __getitem__(self, index: Any) -> BitmapMasks:
        if not self._is_lazy():
            return super().__getitem__(index)
        selected = np.atleast_1d(np.arange(len(self))[index])
        return LazyMasks([self.encoded[n] for n in selected], self.rows, self.columns)

    def flip(self, flip_direction: str = "horizontal") -> BitmapMasks:
        if not self._is_lazy():
            return super().flip(flip_direction)
        down, across = (
            1 if flip_direction == direction else -1 for direction in ("horizontal", "vertical")
        )
        return LazyMasks(self.encoded, self.rows[::down], self.columns[::across])

    def crop(self, bbox: np.ndarray) -> BitmapMasks:
        left, top, right, bottom = bbox.clip(0)
        rows, columns = self.rows[top:bottom], self.columns[left:right]
        if not (self._is_lazy() and len(rows) and len(columns)):
            return super().crop(bbox)
        return LazyMasks(self.encoded, rows, columns)

    def rescale(self, scale: Any, interpolation: str = "nearest") -> BitmapMasks:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1], interpolation)

    def resize(self, out_shape: Any, interpolation: str = "nearest") -> BitmapMasks:
        if not self._is_lazy() or interpolation != "nearest":
            return super().resize(out_shape, interpolation)
        rows, columns = (
            mmcv.imresize(indices[None].astype(np.int32), (length, 1), interpolation="nearest")[0]
            for indices, length in zip((self.rows, self.columns), out_shape, strict=True)
        )
        return LazyMasks(self.encoded, rows, columns)

    @property
    def areas(self) -> np.ndarray:
        if not self._is_lazy():
            return super().areas
        return np.array([crop.pixels.sum() for crop in self.to_crops()], np.uint64)

    def get_bboxes(self, dst_type: Any = "hbox") -> Any:
        if not self._is_lazy() or get_box_type(dst_type)[1] is not HorizontalBoxes:
            return super().get_bboxes(dst_type)
        boxes = np.zeros((len(self), 4), np.float32)
        for box, crop in zip(boxes, self.to_crops(), strict=True):
            # Resizing may have skipped an object's outermost pixels.
            if crop.pixels.any():
                pixels, left, top, _ = crop_mask(np.ascontiguousarray(crop.pixels))
                box[:2] = crop.left + left, crop.top + top
                box[2:] = box[:2] + pixels.shape[::-1]
        return HorizontalBoxes(boxes)

    def to_crops(self) -> list[Crop]:
        """Decode only the rectangle around each object."""
        crops = []
        for encoded in self.encoded:
            is_box = encoded.get("is_box", False)
            left, top, width, height = map(int, rle.toBbox(encoded))
            ys = np.flatnonzero((self.rows >= top) & (self.rows < top + height))
            xs = np.flatnonzero((self.columns >= left) & (self.columns < left + width))
            if not (len(ys) and len(xs)):
                crops.append(Crop(np.zeros((0, 0), np.uint8), 0, 0, is_box))
                continue
            source = rle.decode(encoded)[top : top + height, left : left + width]
            pixels = source.take(self.columns[xs] - left, 1).take(self.rows[ys] - top, 0)
            crops.append(Crop(pixels, int(xs[0]), int(ys[0]), is_box))
        return crops

    def _is_lazy(self) -> bool:
        """Once decoded, the pixels count, because a transform may have edited them."""
        return "masks" not in vars(self)

    def _decode_masks(self, rows: np.ndarray, columns: np.ndarray) -> BitmapMasks:
        masks = np.empty((len(self.encoded), len(rows), len(columns)), np.uint8)
        for mask, encoded in zip(masks, self.encoded, strict=True):
            mask[:] = rle.decode(encoded).T[columns][:, rows].T
        return BitmapMasks(masks, len(rows), len(columns))

"""Ground-truth masks that hold only the rectangle around each object."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from mmdet.structures.mask import BitmapMasks


class Crop(NamedTuple):
    """All nonzero pixels of a mask lie in `pixels`, a uint8 array with this corner."""

    pixels: np.ndarray
    left: int
    top: int
    is_box: bool = False  # the object has no mask, and `pixels` only fill its box


class CroppedMasks(BitmapMasks):
    """`BitmapMasks` that are small to pickle and upload. Reading `masks` expands them."""

    def __init__(self, crops: list[Crop], height: int, width: int) -> None:
        self._crops, self.height, self.width = crops, height, width

    def __getattr__(self, name: str) -> np.ndarray:
        if name != "masks":
            raise AttributeError(name)
        masks = np.zeros((len(self._crops), self.height, self.width), np.uint8)
        for mask, (pixels, left, top, _) in zip(masks, self._crops, strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        self.masks = masks
        return masks

    def __len__(self) -> int:
        return len(self.masks if "masks" in vars(self) else self._crops)

    def pad(self, out_shape: Any, pad_val: int = 0) -> BitmapMasks:
        if pad_val or "masks" in vars(self):
            return super().pad(out_shape, pad_val)
        return CroppedMasks(self._crops, *out_shape)

    def to_crops(self) -> list[Crop]:
        return self._crops


def crop_masks(masks: BitmapMasks) -> list[Crop]:
    """Return the crop of each of `masks`."""
    # Once expanded, the pixels may have been edited.
    if "masks" not in vars(masks):
        return masks.to_crops()
    return [crop_mask(np.ascontiguousarray(mask, np.uint8)) for mask in masks.masks]


def crop_mask(mask: np.ndarray) -> Crop:
    """Return the smallest crop of a uint8 `mask` (H, W)."""
    left, top, width, height = cv2.boundingRect(mask)
    return Crop(mask[top : top + height, left : left + width].copy(), left, top)


def add_margin(crop: Crop, height: int, width: int) -> Crop:
    """Frame `crop` with zeros inside a mask of this size, so that RoIAlign reads both alike."""
    pixels, left, top, is_box = crop
    rows, columns = pixels.shape
    y, x = int(top > 0), int(left > 0)
    shape = y + rows + (top + rows < height), x + columns + (left + columns < width)
    framed = np.zeros(shape, np.uint8)
    framed[y : y + rows, x : x + columns] = pixels
    return Crop(framed, left - x, top - y, is_box)

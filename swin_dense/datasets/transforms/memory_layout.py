"""Copying 8-bit images with OpenCV, which is several times faster at it than NumPy or PyTorch."""

from typing import Any

import cv2
import numpy as np


def is_byte_image(image: Any) -> bool:
    """Return whether `image` is a non-empty uint8 array (H, W, 3)."""
    is_array = isinstance(image, np.ndarray) and image.size > 0
    return is_array and image.dtype == np.uint8 and image.shape[2:] == (3,)


def materialize_flip(image: np.ndarray) -> np.ndarray:
    """Return `image` (H, W, 3), copied if it is a horizontally flipped view."""
    return cv2.flip(image[:, ::-1], 1) if image.strides[1] < 0 else image


def make_image_planar(results: dict[str, Any]) -> dict[str, Any]:
    """Return `results` with `img` laid out as (3, H, W), which packing then need not copy."""
    if not is_byte_image(image := results.get("img")):
        return results
    assert image is not None
    planes = np.empty((3, *image.shape[:2]), np.uint8)
    cv2.split(materialize_flip(image), list(planes))
    return results | {"img": planes.transpose(1, 2, 0)}

"""Predicting a large image at its native scale, one overlapping tile at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .grid import TileGrid

__all__ = ["TileGrid", "make_per_image_step", "remove_resize_transforms"]

# All that mmcv, mmdet and mmseg register.
_RESIZE_TRANSFORMS = {
    *("Resize", "RandomResize", "RandomChoiceResize", "ResizeShortestEdge", "ResizeToMultiple"),
    *("FixScaleResize", "FixShapeResize", "Pad", "RandomCenterCropPad"),
}


def remove_resize_transforms(pipeline: list[Any]) -> list[Any]:
    """Return a test pipeline without its transforms that resize or pad."""
    return [step for step in pipeline if _get_type_name(step["type"]) not in _RESIZE_TRANSFORMS]


def make_per_image_step(
    predict: Callable[[Tensor, Any], Any],
) -> Callable[[dict[str, Any]], list[Any]]:
    """Return a `test_step` that calls `predict(image, sample)` with each image on the host."""
    return lambda batch: list(map(predict, batch["inputs"], batch["data_samples"]))


def _get_type_name(transform_type: str | type) -> str:
    return getattr(transform_type, "__name__", str(transform_type)).rpartition(".")[2]

"""Converts a prediction to the objects that annotation files store."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from ..results.prediction import Detection
from .polygons import trace_polygons


class LabeledObject(NamedTuple):
    """An object in pixel coordinates. If it has `polygons` (N, 2), `box` is their extent."""

    label: int
    box: tuple[float, ...]  # left, top, right, bottom
    area: float
    polygons: list[np.ndarray]
    score: float | None = None


def convert_detection(
    detection: Detection, size: tuple[int, ...], join_parts: bool
) -> LabeledObject | None:
    """Return None if the mask is empty, or the box has under a pixel in the image.

    Args:
        size: the image's height and width.
        join_parts: as for `trace_polygons`.
    """
    if detection.mask:
        if not detection.mask.area:
            return None
        converted = _convert_mask(detection.label, *detection.mask.crop(), join_parts)
        return converted._replace(score=detection.score)
    corners = np.clip(np.reshape(detection.box, (2, 2)), 0, size[::-1]).round(2)
    if not ((sides := corners[1] - corners[0]) >= 1).all():
        return None
    box, area = tuple(corners.ravel().tolist()), round(float(sides.prod()), 2)
    return LabeledObject(detection.label, box, area, [], detection.score)


def iter_regions(labels: np.ndarray, background: int) -> Iterator[LabeledObject]:
    """Yield each connected region of the label map (H, W), except those of `background`."""
    for label in np.setdiff1d(labels, background).tolist():
        _, regions, stats, _ = cv2.connectedComponentsWithStats((labels == label).view(np.uint8))
        for index, (left, top, width, height, _) in enumerate(stats[1:].tolist(), start=1):
            pixels = regions[top : top + height, left : left + width] == index
            yield _convert_mask(label, pixels, left, top, join_parts=True)


def _convert_mask(
    label: int, pixels: np.ndarray, left: int, top: int, join_parts: bool
) -> LabeledObject:
    polygons = [np.add(polygon, (left, top)) for polygon in trace_polygons(pixels, join_parts)]
    vertices = np.concatenate(polygons)
    box = *vertices.min(axis=0).tolist(), *vertices.max(axis=0).tolist()
    return LabeledObject(label, box, int(pixels.sum()), polygons)

"""Converts a mask to simplified polygons that keep its holes and its separate parts."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as rle
from scipy.spatial import KDTree

from ..datasets.validation.instances import encode_rle

MIN_POLYGON_IOU = 0.97
# The largest simplification error: in pixels, and as a fraction of a contour's length.
_MAX_TOLERANCE, _RELATIVE_TOLERANCE = 4, 0.005
# Below this many pixels, no step of a staircase is removed.
_MIN_TOLERANCE = 0.5


def trace_polygons(pixels: np.ndarray, join_parts: bool = False) -> list[np.ndarray]:
    """Return polygons (N, 2) whose union has an IoU of at least `MIN_POLYGON_IOU` with `pixels`.

    A hole is connected to the outline around it by a cut of zero width, which keeps it empty.

    Args:
        pixels: a boolean mask (H, W) that is not empty. Vertices are at its pixels' corners.
        join_parts: connect the separate parts in the same way, so that there is one polygon.
    """
    parts, target = _find_contours(pixels), rle.encode(np.asfortranarray(pixels, np.uint8))
    # At the scale 0 no contour is simplified, so the IoU is 1.
    for scale in (1, 0.5, 0.25, 0):
        polygons = [_join_rings([_simplify_ring(r, scale) for r in rings]) for rings in parts]
        polygons = [_join_rings(polygons)] if join_parts else polygons
        actual = encode_rle([polygon.ravel() for polygon in polygons], *pixels.shape)
        if rle.iou([actual], [target], [0])[0, 0] >= MIN_POLYGON_IOU:
            break
    return polygons


def _find_contours(pixels: np.ndarray) -> list[list[np.ndarray]]:
    """Return the exact outline and then the holes of each part, with the largest part first."""
    # OpenCV traces pixel centers. At twice the size, those round to the original pixels' corners.
    enlarged = pixels.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(enlarged, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[np.ndarray]] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3], strict=True)):
        ring = (contour[:, 0] + 1) // 2
        ring = ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]
        rings = parts.setdefault(index if parent < 0 else parent, [])
        rings.insert(0 if parent < 0 else len(rings), ring)
    return sorted(parts.values(), key=lambda rings: -cv2.contourArea(rings[0]))


def _simplify_ring(ring: np.ndarray, scale: float) -> np.ndarray:
    tolerance = scale * min(_RELATIVE_TOLERANCE * cv2.arcLength(ring, closed=True), _MAX_TOLERANCE)
    if tolerance < _MIN_TOLERANCE:
        return ring
    simplified = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0]
    # A thin ring would collapse, and in YOLO's format a triangle resembles a box with a score.
    keeps_area = math.isclose(cv2.contourArea(simplified), cv2.contourArea(ring), rel_tol=0.2)
    return simplified if len(simplified) > 3 and keeps_area else ring


def _join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return the first ring, with a detour around each other ring from the nearest vertex."""
    first, *others = rings
    if not others:
        return first
    tree, detours = KDTree(first), []
    for ring in others:
        distances, indices = tree.query(ring)
        start = int(distances.argmin())
        detours.append((int(indices[start]), np.concatenate([ring[start:], ring[: start + 1]])))
    pieces, start = [], 0
    for index, detour in sorted(detours, key=lambda pair: pair[0]):
        pieces += [first[start : index + 1], detour]
        start = index
    return np.concatenate([*pieces, first[start:]])

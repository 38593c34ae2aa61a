"""The conversion of masks to polygons."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as rle
from scipy import ndimage

from swin_dense.datasets.validation.instances import encode_rle
from swin_dense.labeling.polygons import trace_polygons
from tests.helpers.labeling import generate_mask


def rasterize_polygons(polygons, size):
    return rle.decode(encode_rle([polygon.ravel() for polygon in polygons], *size)).view(bool)


@pytest.mark.parametrize("join_parts", [False, True])
def test_trace_polygons_keeps_area_holes_and_parts_of_random_masks(join_parts):
    random = np.random.default_rng(0)
    for _ in range(60):
        expected = generate_mask(random, random.integers(1, 70, 2))
        polygons = trace_polygons(expected, join_parts)
        actual = rasterize_polygons(polygons, expected.shape)
        assert (actual & expected).sum() >= 0.97 * (actual | expected).sum()
        parts, part_count = ndimage.label(expected, np.ones((3, 3)))
        assert len(polygons) == (1 if join_parts else part_count)
        assert set(parts[actual]) >= set(range(1, part_count + 1))
        holes, hole_count = ndimage.label(ndimage.binary_fill_holes(expected) & ~expected)
        # The simplified outline beside a hole does not fill it.
        assert set(holes[~actual]) >= set(range(1, hole_count + 1))


def test_trace_polygons_simplifies_a_disc_to_few_vertices():
    disc = cv2.circle(np.zeros((300, 300), np.uint8), (150, 150), 120, 1, -1).view(bool)
    (polygon,) = trace_polygons(disc)
    assert 12 <= len(polygon) <= 40

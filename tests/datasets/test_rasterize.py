"""Painting objects as label maps."""

import numpy as np
import pytest
from pycocotools import mask as rle

from swin_dense.datasets.index import IGNORE_INDEX, Instance, Sample
from swin_dense.datasets.rasterize import rasterize_polygons
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.validation.instances import encode_rle
from tests.helpers.datasets import write_pairs, write_yolo_boxes


@pytest.mark.parametrize("seed", range(5))
def test_rasterize_polygons_matches_pycocotools(seed):
    generator, expected = np.random.default_rng(seed), np.zeros((70, 90), np.uint8)
    sample = Sample("", "", 90, 70, polygons=[])
    for label in range(1, 9):
        polygon = (generator.uniform(-10, 80, 2) + generator.uniform(0, 30, (5, 2))).ravel()
        encoded = encode_rle([polygon], 70, 90)
        expected[rle.decode(encoded) > 0] = label
        mask = [polygon] if label % 2 else encoded | {"counts": encoded["counts"].decode()}
        sample.polygons.append(Instance(label, str(label), None, 0, False, mask))
    assert np.array_equal(rasterize_polygons(sample, {str(n): n for n in range(9)}, 0), expected)


def test_rasterize_polygons_decodes_only_around_each_object(monkeypatch):
    corners = [(x / 8, y / 8) for x in range(8) for y in range(8)]
    lines = (f"0 {x} {y} {x + 0.1} {y} {x + 0.1} {y + 0.1}" for x, y in corners)
    write_yolo_boxes("data", "\n".join(lines), train=1, val=1)
    sample, sizes, decode = read_dataset("data", "segmentation").samples[0], [], rle.decode
    monkeypatch.setattr(rle, "decode", lambda m: sizes.append(np.prod(m["size"])) or decode(m))
    assert rasterize_polygons(sample, {"nut": 1}, 0).sum() == sample.counts["nut"] > 0
    assert len(sizes) == 64 and sum(sizes) < 2 * 64 * 48


def test_difficult_polygons_become_ignored_pixels():
    objects = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><polygon><x1>{x}</x1><y1>0"
        f"</y1><x2>{x + 20}</x2><y2>0</y2><x3>{x + 20}</x3><y3>10</y3><x4>{x}</x4><y4>10</y4>"
        "</polygon></object>"
        for name, difficult, x in (("cat", 0, 0), ("dog", 1, 10))
    )
    labels = f"<annotation>{objects}</annotation>"
    write_pairs("data/{split}/{n}.jpg", "data/{split}/{n}.xml", labels, train=1, val=1)
    dataset = read_dataset("data", "segmentation")
    counts = dataset.count_split("train")
    assert (counts["pixels"]["cat"], counts["pixels"]["dog"], counts["ignored_pixels"]) == (
        200,
        0,
        100,
    )
    assert (rasterize_polygons(dataset.samples[0], {"cat": 1}, 0) == IGNORE_INDEX).sum() == 100

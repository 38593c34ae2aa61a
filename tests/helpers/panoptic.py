"""A generated dataset in COCO's panoptic layout."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT

PANOPTIC_MODEL = ROOT / "tests/configs/tiny_panoptic.py"
# By id, a stuff class precedes the things.
CATEGORIES = [
    dict(id=2, name="sky", isthing=0),
    dict(id=3, name="ball", isthing=1),
    dict(id=7, name="box", isthing=1),
    dict(id=9, name="grass", isthing=0),
]
_COLORS = [(110, 160, 240), (230, 50, 40), (240, 220, 60), (40, 130, 50)]


def save_segment_ids(ids, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.stack([ids % 256, ids // 256 % 256, ids // 65536], axis=2)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def describe_segments(ids, category_ids, crowd_ids=()):
    """Return the `segments_info` of `ids`, given the category id of each segment id."""
    return [
        dict(
            id=key,
            category_id=category_id,
            iscrowd=int(key in crowd_ids),
            area=int(mask.sum()),
            bbox=list(cv2.boundingRect(mask.astype(np.uint8))),
        )
        for key, category_id in category_ids.items()
        if (mask := ids == key).any()
    ]


def write_panoptic_dataset(root, train=4, val=3, size=(56, 72), categories=CATEGORIES):
    """Write scenes of sky, grass and three objects, with unlabeled pixels and one crowd a split.

    `categories` replace sky, ball, box and grass, in that order. Further ones are unused.
    """
    random = np.random.default_rng(0)
    for split, count in (("train2017", train), ("val2017", val)):
        (root / split).mkdir(parents=True)
        images, annotations = [], []
        for index in range(count):
            regions = np.zeros(size, np.uint8)
            regions[round(size[0] * random.uniform(0.3, 0.7)) :] = 1
            kinds = [0, 3, *random.integers(1, 3, 3).tolist()]
            for region in range(2, 5):
                radius = round(size[1] * random.uniform(0.09, 0.14))
                x = round(size[1] * (region - 1.5) / 3)
                y = round(size[0] * random.uniform(0.2, 0.8))
                if kinds[region] == 1:
                    cv2.circle(regions, (x, y), radius, region, -1)
                else:
                    cv2.rectangle(
                        regions, (x - radius, y - radius), (x + radius, y + radius), region, -1
                    )
            pixels = np.take(_COLORS, kinds, 0)[regions] + random.integers(15, size=(*size, 3))
            name = f"{split[0]}{index}"
            Image.fromarray(pixels.astype(np.uint8)).save(root / split / f"{name}.jpg")
            keys = random.integers(1, 2**24, 5)
            ids = keys[regions]
            ids[:, :2] = 0
            save_segment_ids(ids, root / f"annotations/panoptic_{split}/{name}.png")
            category_ids = {
                int(key): categories[kind]["id"] for key, kind in zip(keys, kinds, strict=True)
            }
            segments = describe_segments(ids, category_ids, [keys[4]] if index == 1 else [])
            images.append(
                dict(id=index + 5, file_name=f"{name}.jpg", height=size[0], width=size[1])
            )
            annotations.append(
                dict(image_id=index + 5, file_name=f"{name}.png", segments_info=segments)
            )
        listed = sorted(categories, key=lambda category: category["id"])
        content = dict(images=images, annotations=annotations, categories=listed)
        (root / f"annotations/panoptic_{split}.json").write_text(json.dumps(content))
    return root


def decode_rgb_ids(pixels):
    """Stands in for panopticapi's `rgb2id`."""
    return pixels.astype(np.int32) @ np.array([1, 256, 65536], np.int32)


def assert_same_quality(metrics, reference):
    """Compare our nine `metrics` with a result of `pq_compute`."""
    expected = {
        f"coco_panoptic/{name}{suffix}": 100 * reference[group][name.lower()]
        for group, suffix in (("All", ""), ("Things", "_th"), ("Stuff", "_st"))
        for name in ("PQ", "SQ", "RQ")
    }
    assert metrics == pytest.approx(expected, abs=1e-9)

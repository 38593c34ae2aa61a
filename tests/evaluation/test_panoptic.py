"""Panoptic quality against a worked example, hotcoco, and the matching code in mmdet."""

import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hotcoco.panoptic import pq_compute
from mmdet.evaluation.functional import panoptic_utils

from swin_dense import InputError
from swin_dense.evaluation.panoptic import PanopticMetric, compute_qualities, count_matches
from swin_dense.structures.segments import SegmentMap, measure_segments
from tests.helpers.panoptic import (
    assert_same_quality,
    decode_rgb_ids,
    describe_segments,
    save_segment_ids,
    write_panoptic_dataset,
)

CLASSES = ["a", "b", "sky", "road", "absent"]


def test_count_matches_follows_worked_example():
    truth = SegmentMap(np.array([[1, 1, 1, 1, 0, 0, 2, 2, 3, 3, 3, 0]]), {1: 0, 2: 0, 3: 0}, {3})
    # 5 has an IoU of 3/4 without the void, 6 of exactly 1/2, and 7 lies mostly on the crowd.
    prediction = SegmentMap(np.array([[0, 5, 5, 5, 5, 5, 6, 7, 7, 7, 0, 0]]), {5: 0, 6: 0, 7: 0})
    counts = count_matches(truth, prediction, 2)
    assert counts.T.tolist() == [[0.75, 1, 1, 1], [0, 0, 0, 0]]
    np.testing.assert_array_equal(compute_qualities(counts).T, [[37.5, 75, 50], [np.nan] * 3])


def generate_pair(random):
    """Return ground-truth ids, their labels, and a displaced prediction in mmdet's encoding."""
    cells = random.integers(9, size=(3, 4)).repeat(8, 0).repeat(7, 1)
    keys, labels = np.r_[0, random.integers(1, 2**24, 8)], random.integers(4, size=9)
    predicted = np.where(random.random(9) < 0.8, labels, random.integers(4, size=9))
    values = np.where(predicted < 2, predicted + 1000 * np.arange(1, 10), predicted)
    values[random.random(9) < 0.1] = len(CLASSES)
    displaced = np.roll(values[cells], random.integers(4, size=2), (0, 1))
    return keys[cells], dict(zip(keys[1:].tolist(), labels[1:].tolist(), strict=True)), displaced


@pytest.mark.parametrize("seed", range(4))
def test_panoptic_metric_matches_hotcoco_and_mmdet(seed, monkeypatch):
    random, samples, annotations = np.random.default_rng(seed), [], defaultdict(list)
    for index in range(12):
        ids, labels, values = generate_pair(random)
        crowd_ids = [key for key in labels if random.random() < 0.25]
        predicted = np.where(values == len(CLASSES), 0, values + 50_000)
        predicted_labels = {key: key % 1000 for key in np.unique(predicted).tolist() if key}
        for name, arguments in (
            ("truth", (ids, labels, crowd_ids)),
            ("predicted", (predicted, predicted_labels)),
        ):
            save_segment_ids(arguments[0], Path(name, f"{index}.png"))
            record = dict(image_id=index, file_name=f"{index}.png")
            annotations[name].append(record | dict(segments_info=describe_segments(*arguments)))
        segmentation = dict(sem_seg=torch.tensor(values[None], dtype=torch.int32))
        samples.append(dict(img_id=index, img_path=f"{index:02}", pred_panoptic_seg=segmentation))
    categories = [dict(id=n, name=name, isthing=int(n < 2)) for n, name in enumerate(CLASSES)]
    images = [dict(id=n, file_name=f"{n}.jpg", height=24, width=28) for n in range(12)]
    for name, items in annotations.items():
        content = dict(images=images, categories=categories, annotations=items)
        Path(f"{name}.json").write_text(json.dumps(content))

    metric = PanopticMetric(ann_file="truth.json", seg_prefix="truth")
    metric.dataset_meta = dict(classes=CLASSES)
    metric.process(None, samples)
    metrics = metric.evaluate(len(samples))
    assert list(metrics) == metric.metric_names and 5 < metrics["coco_panoptic/PQ"] < 70
    assert_same_quality(metrics, pq_compute("truth.json", "predicted.json"))
    statistics, weights = metric.compute_image_statistics(), np.ones((len(samples), 1))
    resampled = {key: item.compute_metrics(weights)[""][0] for key, item in statistics.items()}
    assert resampled == pytest.approx({k: v for k, v in metrics.items() if "PQ" in k})

    monkeypatch.setattr(panoptic_utils, "rgb2id", decode_rgb_ids)
    totals = defaultdict(lambda: SimpleNamespace(iou=0, tp=0, fp=0, fn=0))
    monkeypatch.setattr(panoptic_utils, "PQStat", lambda: totals)
    pairs = zip(*annotations.values(), strict=True)
    panoptic_utils.pq_compute_single_core(0, pairs, "truth", "predicted", range(len(CLASSES)))
    expected = [list(vars(totals[label]).values()) for label in range(len(CLASSES))]
    np.testing.assert_allclose(metric.image_counts.sum(0).T, expected, rtol=1e-12)


def test_segment_map_keeps_stuff_with_label_zero():
    segments = SegmentMap.from_mmdet(np.array([[0, 1, 2]]), class_count=2)
    assert segments.ids.tolist() == [[1, 2, 0]] and segments.labels == {1: 0, 2: 1}


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (8, 1), (13, 17)])
def test_measure_segments_matches_per_id_masks(shape):
    ids = np.random.default_rng(0).integers(40, size=shape)
    expected = [
        [item["id"], item["area"], x, y, x + width, y + height]
        for item in describe_segments(ids, dict.fromkeys(range(40)))
        for x, y, width, height in [item["bbox"]]
    ]
    assert measure_segments(ids).tolist() == expected


def test_panoptic_metric_rejects_class_order_and_options(tmp_path):
    prefix = write_panoptic_dataset(tmp_path, 1, 1) / "annotations/panoptic_val2017"
    files = dict(ann_file=f"{prefix}.json", seg_prefix=str(prefix))
    for classes in (["sky", "ball", "box", "grass"], ["ball", "box", "sky", "grass"]):
        with pytest.raises(InputError, match="mislabel"):
            PanopticMetric(**files).dataset_meta = dict(classes=classes)
    with pytest.raises(InputError, match="format_only=True"):
        PanopticMetric(**files, backend_args=None, format_only=True)

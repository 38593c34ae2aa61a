"""The ranking of likely label errors."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from swin_dense.evaluation.detection_errors import DetectionErrors
from swin_dense.evaluation.label_errors import iter_object_errors, iter_pixel_errors
from swin_dense.evaluation.segmentation import SegmentationMetric
from swin_dense.evaluation.uncertainty import compute_pixel_uncertainty
from tests.helpers import DETECTOR, HIGH_LR_FLAGS, edit_json

CLASSES = ["a", "b", "c"]


@pytest.mark.parametrize("seed", range(3))
def test_planted_object_errors_rank_first_with_their_problem(seed):
    random, annotations, predictions = np.random.default_rng(seed), {}, {}
    for image in range(7):
        count = 5 * (image < 6)
        corners = np.c_[100 * np.arange(count), random.uniform(0, 50, count)]
        labels = random.integers(3, size=count)
        annotations[image] = [
            {"category_id": int(label), "bbox": [*corner, 40, 40], "area": 1600}
            for corner, label in zip(corners.tolist(), labels, strict=True)
        ]
        # Each object is also detected as another class, with a low score.
        boxes = np.c_[corners, corners + 40] + random.uniform(-2, 2, (count, 4))
        predictions[image] = {
            "img_id": image,
            "img_path": str(image),
            "bboxes": np.r_[boxes, boxes],
            "labels": np.r_[labels, (labels + 1) % 3],
            "scores": np.r_[random.uniform(0.8, 1, count), random.uniform(0.05, 0.3, count)],
        }
    del annotations[0][2]
    annotations[1][1]["category_id"] = (annotations[1][1]["category_id"] + 2) % 3
    annotations[2][3]["bbox"][0] += 20
    annotations[6].append({"category_id": 0, "bbox": [0, 0, 40, 40], "area": 1600})
    annotations[3][:2] = [{"category_id": 0, "bbox": [0, 0, 150, 99], "area": 1, "iscrowd": 1}]
    errors = DetectionErrors(SimpleNamespace(imgToAnns=annotations), predictions, [0, 1, 2])
    ranking = sorted(iter_object_errors(errors, CLASSES), key=lambda error: -error.score)
    assert {(error.file, error.problem) for error in ranking[:4]} == {
        ("0", "missing label"),
        ("1", "wrong class"),
        ("2", "misplaced box"),
        ("6", "no object"),
    }


def test_planted_region_outranks_a_larger_confusion_that_all_images_share():
    metric, prediction = SegmentationMetric(), torch.arange(20).expand(1, 20, 20) // 7
    metric.dataset_meta = {"classes": CLASSES}
    for index in range(4):
        labels = prediction.clone()
        labels[..., 7:10] = 0
        labels[:, :5, 15:] = 1 if index == 2 else 2
        maps = {"gt_sem_seg": {"data": labels}, "pred_sem_seg": {"data": prediction}}
        metric.process({}, [{"img_path": str(index), **maps}])
    metric.compute_metrics(metric.results)
    (error,) = iter_pixel_errors(metric.image_errors, metric.confusion, CLASSES)
    assert error[:5] == (25 / 400, "2", "wrong class", "b", "c")


def test_pixel_uncertainty_is_the_mean_probability_of_the_other_classes():
    probabilities = torch.tensor([0.1, 0.7, 0.2])[:, None, None].expand(3, 300, 200)
    assert compute_pixel_uncertainty(probabilities.log()) == pytest.approx(0.3, abs=1e-6)
    assert compute_pixel_uncertainty(probabilities[:1]) == pytest.approx(0.1, abs=1e-6)


@pytest.mark.slow
def test_split_train_reports_a_label_on_the_background(cli, command, own_shapes):
    def add_label(content):
        item = content["annotations"][0]
        box = {"bbox": [0, 0, 6, 6], "segmentation": [[0, 0, 6, 0, 6, 6, 0, 6]], "area": 36}
        content["annotations"].append(item | box | {"id": 999})

    edit_json(next(own_shapes.rglob("*train*.json")), add_label)
    flags = "--max-iters", 40, *HIGH_LR_FLAGS
    cli(*command(DETECTOR, *flags, data=own_shapes))
    cli("test", "run/best.pth", "--data", own_shapes, "--split", "train", "--out", "train.json")
    with Path("train_report/label_errors.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert ("no object", "6.0") in [(row["problem"], row["right"]) for row in rows]

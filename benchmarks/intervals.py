"""Time the statistics of `benchmark --seeds` for one run, at 500 and at 5,000 validation images.

    python benchmarks/intervals.py

Detection has COCO's 80 classes, 7 objects and 100 detections for each image. Segmentation has
ADE20K's 150 classes. Times are CPU seconds.
"""

import time
from types import SimpleNamespace

import numpy as np
from tables import print_table

from swin_dense.benchmark.statistics import RESAMPLE_COUNT, draw_resample_weights
from swin_dense.evaluation.coco import compute_precisions
from swin_dense.evaluation.image_statistics import ClassRatios, DetectionMatches

CLASSES, OBJECTS, DETECTIONS = 80, 7, 100


def generate_detections(image_count: int) -> tuple:
    """Return the arguments of `compute_precisions`. Better boxes tend to score higher."""
    random = np.random.default_rng(0)
    truth, predictions = SimpleNamespace(imgs={}, imgToAnns={}), {}
    for image in range(image_count):
        corners, sides = (
            random.uniform(0, 400, (OBJECTS, 2)),
            2 ** random.uniform(3, 8, (OBJECTS, 1)),
        )
        labels = random.choice(random.integers(CLASSES, size=3), OBJECTS)
        truth.imgs[image] = {"width": 640, "height": 640}
        truth.imgToAnns[image] = [
            {"category_id": label, "bbox": [*corner, side, side], "area": side**2}
            for label, corner, (side,) in zip(
                labels.tolist(), corners.tolist(), sides.tolist(), strict=True
            )
        ]
        sources = np.arange(DETECTIONS) % OBJECTS
        noise = np.where(np.arange(DETECTIONS) < OBJECTS, 0.06, 0.5)[:, None]
        errors = random.normal(0, noise, (DETECTIONS, 4))
        boxes = np.c_[corners, corners + sides][sources] + errors * sides[sources]
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
        scores = random.random(DETECTIONS) * np.exp(-3 * abs(errors).mean(1))
        predictions[image] = {"bboxes": boxes, "scores": scores, "labels": labels[sources]}
    return truth, predictions, range(CLASSES), "bbox", np.linspace(0.5, 0.95, 10), [100, 300, 1000]


def time_call(function, *arguments) -> tuple:
    start = time.process_time()
    result = function(*arguments)
    return result, f"{time.process_time() - start:.2f}"


if __name__ == "__main__":
    rows = []
    for image_count in (500, 5000):
        arguments, weights = generate_detections(image_count), draw_resample_weights(image_count)
        _, scoring = time_call(compute_precisions, *arguments)
        matches, matching = time_call(DetectionMatches.from_predictions, *arguments)
        _, resampling = time_call(matches.compute_metrics, weights)
        pixels = np.random.default_rng(0).random((image_count, 150))
        _, miou = time_call(ClassRatios(pixels**2, pixels).compute_metrics, weights)
        rows.append([f"{image_count:,}", scoring, matching, resampling, miou])
    resamples = f"{RESAMPLE_COUNT} resamples"
    header = ["images", "scoring AP once", "keeping the matches", f"AP, {resamples}"]
    print_table([*header, f"mIoU, {resamples}"], rows)

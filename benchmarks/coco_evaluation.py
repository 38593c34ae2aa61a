"""The COCO metric against mmdet's, on generated results of val2017's size."""

import argparse
import contextlib
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.evaluation.metrics import coco_metric
from pycocotools import mask as coco_mask
from tables import print_table

from swin_dense.evaluation.detection import DetectionMetric

HEIGHT, WIDTH, CLASSES, DETECTIONS = 480, 640, 80, 100


def make_polygon(box):
    angles = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    circle = (1 + np.c_[np.cos(angles), np.sin(angles)]) / 2
    return [(box[:2] + circle * (box[2:] - box[:2])).ravel().tolist()]


def sample_boxes(random, count):
    sides = np.exp(random.uniform(2, 5.7, (count, 1))) * random.uniform(0.5, 1, (count, 2))
    corners = random.uniform(0, (WIDTH, HEIGHT) - sides)
    return np.c_[corners, corners + sides]


def generate_results(images, path):
    """About 7 objects an image. Half of the detections are near one, and the rest anywhere."""
    random, objects, results = np.random.default_rng(0), [], []
    for image in range(images):
        boxes = sample_boxes(random, random.integers(1, 14))
        labels = random.choice(random.integers(CLASSES, size=3), len(boxes))
        for box, label in zip(boxes, labels.tolist(), strict=True):
            size = box[2:] - box[:2]
            objects.append(
                dict(
                    id=len(objects) + 1, image_id=image, category_id=label, area=0.77 * size.prod()
                )
                | dict(
                    bbox=[*box[:2], *size],
                    segmentation=make_polygon(box),
                    iscrowd=int(random.random() < 0.01),
                )
            )
        matched, error = (
            random.integers(len(boxes), size=DETECTIONS // 2),
            random.uniform(0, 0.2, DETECTIONS // 2),
        )
        sides = np.tile(boxes[matched, 2:] - boxes[matched, :2], 2)
        detections = boxes[matched] + sides * error[:, None] * random.uniform(-2, 2, sides.shape)
        detections = np.r_[detections, sample_boxes(random, len(matched))].astype(np.float32)
        result = dict(
            img_id=image,
            bboxes=detections,
            scores=np.r_[1 - 4 * error, random.uniform(0.05, 0.5, len(matched))].astype(np.float32),
            labels=np.r_[labels[matched], random.integers(CLASSES, size=len(matched))],
            masks=coco_mask.frPyObjects(
                [make_polygon(box)[0] for box in detections], HEIGHT, WIDTH
            ),
        )
        results.append(({}, result))
    content = dict(
        info={},
        images=[dict(id=image, width=WIDTH, height=HEIGHT) for image in range(images)],
        categories=[dict(id=label, name=str(label)) for label in range(CLASSES)],
        annotations=objects,
    )
    path.write_text(json.dumps(content))
    return results


def run_metric(metric_class, path, results, queue):
    metric = metric_class(ann_file=str(path), metric=["bbox", "segm"])
    metric.dataset_meta = {"classes": [str(label) for label in range(CLASSES)]}
    exact, summarize = [], coco_metric.COCOeval.summarize

    def keep_unrounded(evaluator):
        summarize(evaluator)
        exact.extend(evaluator.stats[:6])

    coco_metric.COCOeval.summarize = keep_unrounded
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        scores = metric.compute_metrics(results)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024e-6
    queue.put((time.perf_counter() - start, added, np.array(exact or list(scores.values()))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    processes, runs = multiprocessing.get_context("fork"), []
    with tempfile.TemporaryDirectory() as directory:
        path, queue = Path(directory, "truth.json"), processes.SimpleQueue()
        results = generate_results(parser.parse_args().images, path)
        # Each in its own process, for its peak memory.
        for metric_class in (DetectionMetric, CocoMetric, DetectionMetric):
            process = processes.Process(
                target=run_metric, args=(metric_class, path, results, queue)
            )
            process.start()
            process.join()
            assert not process.exitcode
            runs.append((metric_class.__name__, *queue.get()))
    _, upstream_seconds, _, upstream = runs[1]
    rows = [
        [
            name,
            f"{seconds:.1f}",
            f"{upstream_seconds / seconds:.1f}x",
            f"{added:.0f}",
            f"{abs(scores - upstream).max():.0e}",
        ]
        for name, seconds, added, scores in runs
    ]
    print_table(["", "seconds", "gain", "MB added", "largest difference"], rows)
    print(f"Box mAP {upstream[0]:.3f}, mask mAP {upstream[6]:.3f}")


if __name__ == "__main__":
    main()

"""The fast COCO metric against pycocotools."""

import json

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense.evaluation import coco as coco_evaluation
from swin_dense.evaluation.detection import DetectionMetric
from swin_dense.structures.masks import PackedMasks, to_masks

CLASSES = {7: "a", 3: "b", 11: "never seen"}
SIDE = 160


def write_scene(seed, path):
    """Crowds, tied scores, empty images and masks, and images that nothing was predicted for."""
    random = np.random.default_rng(seed)
    images, objects, samples = [], [], []
    for image in random.permutation(12).tolist():
        images.append({"id": image, "width": SIDE, "height": SIDE})
        corners = random.uniform(0, 40, (random.integers(6), 2))
        boxes = np.c_[corners, corners + random.uniform(2, 120, (len(corners), 1))]
        labels = random.integers(2, size=len(boxes))
        for (x, y, right, bottom), label in zip(boxes.tolist(), labels, strict=True):
            polygon = [[x, y, right, y, right, bottom, x + 1, bottom]]
            is_crowd = random.random() < 0.15
            if is_crowd:
                (polygon,) = coco_mask.frPyObjects(polygon, SIDE, SIDE)
                polygon["counts"] = polygon["counts"].decode()
            objects.append(
                dict(id=len(objects) + 1, image_id=image, category_id=list(CLASSES)[label])
                | dict(bbox=[x, y, right - x, bottom - y], area=0.9 * (right - x) ** 2)
                | dict(iscrowd=int(is_crowd), segmentation=polygon)
            )
        copies = 60 if image == 1 else 3
        detections = np.repeat(boxes, copies, axis=0) + random.normal(
            0, 3, (copies * len(boxes), 4)
        )
        detections[:, 2:] = np.maximum(detections[:, 2:], detections[:, :2])
        masks = torch.zeros(len(detections), SIDE, SIDE, dtype=torch.bool)
        for mask, (x, y, right, bottom) in zip(masks, detections.clip(0).astype(int), strict=True):
            mask[y:bottom, x + 2 : right] = True
        prediction = dict(
            bboxes=torch.tensor(detections).float(),
            scores=torch.tensor(random.integers(1, 9, len(detections)) / 9).float(),
            labels=torch.tensor(np.repeat(labels, copies) + (random.random(len(detections)) < 0.2)),
            masks=masks,
        )
        if image:
            samples.append(dict(img_id=image, ori_shape=(SIDE, SIDE), pred_instances=prediction))
    categories = [{"id": key, "name": name} for key, name in CLASSES.items()]
    path.write_text(
        json.dumps(dict(info={}, images=images, annotations=objects, categories=categories))
    )
    return samples


def compute_metrics(type_name, path, samples, **options):
    metric = type_name(ann_file=str(path), metric=["bbox", "segm"], **options)
    metric.dataset_meta = {"classes": list(CLASSES.values())}
    metric.process(None, samples)
    return metric, metric.compute_metrics(metric.results)


@pytest.mark.parametrize("seed", range(4))
def test_detection_metric_matches_pycocotools(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(coco_evaluation, "_CHUNK_SIZE", 5)
    path = tmp_path / "truth.json"
    samples = write_scene(seed, path)
    _, upstream = compute_metrics(CocoMetric, path, samples, outfile_prefix="upstream")
    for detections in (sample["pred_instances"] for sample in samples):
        detections["masks"] = PackedMasks(to_masks(detections["masks"]), (SIDE, SIDE))
    metric, optimized = compute_metrics(DetectionMetric, path, samples)
    assert {name: round(value, 3) for name, value in optimized.items()} == upstream
    for type_name in ("bbox", "segm"):
        results = json.loads((tmp_path / f"upstream.{type_name}.json").read_text())
        for result in results if type_name == "segm" else ():
            del result["bbox"]
        truth = COCO(path)
        reference = COCOeval(truth, truth.loadRes(results), type_name)
        reference.params.maxDets = [100, 300, 1000]
        reference.evaluate(), reference.accumulate(), reference.summarize()
        values = [value for name, value in optimized.items() if name.startswith(type_name)]
        assert values == pytest.approx(reference.stats[:6], abs=1e-9) and values[0] > 0
        for row, category in zip(metric.per_class[:2], CLASSES, strict=False):
            expected = reference.eval["precision"][:, :, sorted(CLASSES).index(category), 0, -1]
            assert row[f"{type_name}_mAP"] == round(expected.mean(), 3)
    assert np.isnan(metric.per_class[2]["bbox_mAP"])


def test_detection_metric_is_zero_without_detections(tmp_path):
    samples = write_scene(0, tmp_path / "truth.json")
    for sample in samples:
        sample["pred_instances"] = {k: v[:0] for k, v in sample["pred_instances"].items()}
    _, scores = compute_metrics(DetectionMetric, tmp_path / "truth.json", samples)
    assert scores["bbox_mAP"] == scores["segm_mAP"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_weighted_matches_equal_rescoring_repeated_images(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(coco_evaluation, "_CHUNK_SIZE", 5)
    path = tmp_path / "truth.json"
    samples, random = write_scene(seed, path), np.random.default_rng(seed)
    metric, expected = compute_metrics(DetectionMetric, path, samples)

    def assert_reweighted_equal(metric, counts, expected):
        actual = {
            key.removeprefix("coco/") + suffix: np.nan_to_num(value[0], nan=-1)
            for key, matches in metric.compute_image_statistics().items()
            for suffix, value in matches.compute_metrics(np.float32(counts)[:, None]).items()
        }
        assert actual == pytest.approx(expected, abs=1e-6)

    assert_reweighted_equal(metric, [1] * 12, expected)
    # Copies of an image would interleave its tied scores differently from weights.
    for detections in (sample["pred_instances"] for sample in samples):
        detections["scores"] = torch.rand(len(detections["scores"]))
    metric, _ = compute_metrics(DetectionMetric, path, samples)
    truth, drawn = json.loads(path.read_text()), list(enumerate(random.integers(12, size=12)))
    objects = [
        item | {"image_id": n}
        for n, image in drawn
        for item in truth["annotations"]
        if item["image_id"] == image
    ]
    truth["annotations"] = [item | {"id": n} for n, item in enumerate(objects, start=1)]
    path.write_text(json.dumps(truth))
    copies = [s | {"img_id": n} for n, image in drawn for s in samples if s["img_id"] == image]
    counts = np.bincount([image for _, image in drawn], minlength=12)
    assert_reweighted_equal(metric, counts, compute_metrics(DetectionMetric, path, copies)[1])

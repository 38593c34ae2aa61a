"""Tiling, around stub models whose correct result is known."""

import json
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from mmseg.structures import SegDataSample

from swin_dense.datasets.synthetic import write_shapes_dataset
from swin_dense.evaluation.segmentation import SegmentationMetric
from swin_dense.tasks import TASKS
from swin_dense.tiling import TileGrid
from tests.helpers import DETECTOR, ROOT


def predict_in_tiles(model, image, sample, tile_size):
    task = TASKS["segmentation" if isinstance(sample, SegDataSample) else "detection"]
    return task.make_tiled_step(model, TileGrid(tile_size))(
        {"inputs": [image], "data_samples": [sample]}
    )[0]


def make_segmenter(coarse_logits):
    def preprocess(data, _):
        return {"inputs": torch.stack(data["inputs"])}

    preprocess.device = torch.device("cpu")
    return SimpleNamespace(
        decode_head=None,
        out_channels=3,
        align_corners=False,
        data_preprocessor=preprocess,
        encode_decode=lambda inputs, _: coarse_logits(inputs),
    )


@pytest.mark.parametrize("seed", range(8))
def test_segment_in_tiles_matches_a_local_model(seed):
    size = np.random.default_rng(seed).integers(1, 330, 2).tolist()
    image = torch.randn(3, *size)

    def pool_locally(inputs):
        return F.avg_pool2d(inputs, 4, ceil_mode=True)

    actual = predict_in_tiles(
        make_segmenter(pool_locally), image, SegDataSample(), 64
    ).pred_sem_seg.data
    expected = F.interpolate(pool_locally(image[None]), scale_factor=4, mode="bilinear").argmax(1)
    assert (actual != expected[:, : size[0], : size[1]]).sum() <= 1


def test_segment_in_tiles_blends_disagreeing_tiles():
    # Class 0 wins above a line, and each tile puts that line at another height.
    offsets = iter([-12.0, 12.0] * 9)

    def compute_biased_logits(inputs):
        margin = F.avg_pool2d(inputs[:, :1], 4) + next(offsets)
        return torch.cat([-margin, margin, margin - 99], dim=1)

    image = (torch.arange(128.0) - 64)[None, :, None].expand(3, 128, 512)
    actual = predict_in_tiles(
        make_segmenter(compute_biased_logits), image, SegDataSample(), 128
    ).pred_sem_seg.data[0]
    border = (actual == 0).sum(0)
    assert border.max() - border.min() >= 20 and border.diff().abs().max() <= 2


def find_blobs(batch):
    """Every connected region of each color, as a perfect detector would see it in a tile."""
    (image,), (sample,) = batch["inputs"], batch["data_samples"]
    rows = []
    for label in (0, 1):
        count, regions, stats, _ = cv2.connectedComponentsWithStats(
            image[label].contiguous().numpy()
        )
        for n in range(1, count):
            x, y, width, height, _ = stats[n]
            rows.append(([x, y, x + width, y + height], label, regions == n))
    sample.pred_instances = InstanceData(
        bboxes=torch.tensor([row[0] for row in rows]).float().view(-1, 4),
        labels=torch.tensor([row[1] for row in rows]).long(),
        scores=torch.rand(len(rows)),
        masks=torch.from_numpy(np.array([row[2] for row in rows])).view(-1, *image.shape[1:]),
    )
    return [sample]


@pytest.mark.parametrize("seed", range(6))
def test_detect_in_tiles_returns_each_object_once_and_uncut(seed):
    random = np.random.default_rng(seed)
    image = np.zeros((2, 500, 700), np.uint8)
    cv2.line(image[0], (20, 30), (650, 470), 1, 5)
    for _ in range(150):
        shape = np.zeros_like(image[0])
        radius = int(np.exp(random.uniform(1, 4.8)))
        cv2.circle(shape, random.integers((700, 500)).tolist(), radius, 1, -1)
        plane = image[random.integers(2)]
        if not (cv2.dilate(shape, np.ones((3, 3))) & plane).any():
            plane |= shape
    image = torch.from_numpy(image)
    model = SimpleNamespace(bbox_head=None, test_step=find_blobs)
    actual = predict_in_tiles(model, image, DetDataSample(), 128).pred_instances
    (expected,) = find_blobs({"inputs": [image], "data_samples": [DetDataSample()]})

    def describe_objects(objects):
        columns = (
            objects.bboxes.tolist(),
            objects.labels.tolist(),
            objects.masks.sum((1, 2)).tolist(),
        )
        return sorted(zip(*columns, strict=True))

    assert (
        describe_objects(actual) == describe_objects(expected.pred_instances) and len(actual) > 20
    )


def test_detect_in_tiles_applies_nms_across_tiles():
    # Both tiles see the first box; the second's other proposal only overlaps the first's version.
    proposals = iter([[[98.0, 0, 118, 20]], [[0.0, 0, 20, 20], [7, 0, 27, 20]]])

    def propose_boxes(batch):
        boxes = torch.tensor(next(proposals))
        scores, labels = boxes[:, 0] / 200 + 0.5, torch.zeros(len(boxes)).long()
        return [
            DetDataSample(pred_instances=InstanceData(bboxes=boxes, scores=scores, labels=labels))
        ]

    settings = {"rcnn": {"nms": {"type": "nms", "iou_threshold": 0.5}}}
    model = SimpleNamespace(roi_head=None, test_step=propose_boxes, test_cfg=settings)
    assert (
        len(predict_in_tiles(model, torch.zeros(3, 64, 224), DetDataSample(), 128).pred_instances)
        == 1
    )


def test_segmentation_metric_counts_exactly_beyond_float32():
    labels = torch.zeros(4100, 4101, dtype=torch.uint8)
    labels[0, 0] = 255
    areas = SegmentationMetric.intersect_and_union(labels, labels, 2, 255)
    assert [area.tolist() for area in areas] == [[4100 * 4101 - 1, 0]] * 4


def test_tile_flag_works_in_test_and_predict(cli, tmp_path):
    checkpoint = ROOT / "tests/fixtures/mask_rcnn_format_1.pth"
    write_shapes_dataset(tmp_path / "data", train=1, val=1, size=150)
    cli("test", DETECTOR, checkpoint, "--data", "data", "--tile", 64, "--out", "scores.json")
    assert "coco/segm_mAP" in json.loads(Path("scores.json").read_text())
    image_path = Path("data/images/train/0000.png")
    cli(
        "predict",
        ROOT / "tests/fixtures/upernet_format_1.pth",
        image_path,
        "--tile",
        64,
        "--out",
        "o",
    )
    assert cv2.imread(str(next(Path("o/labels").iterdir()))).shape == (150, 150, 3)
    assert "multiple of 32" in cli(
        "predict", checkpoint, image_path, "--tile", 70, "--out", "p", status=2
    )

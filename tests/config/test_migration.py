"""Checkpoints and saved configs of every format version. Never regenerate the fixtures.

Each archive in `fixtures/format_1` holds a generated dataset, the work directory of a run that was
interrupted two steps before its end, and the results that the last format-1 release gave for it.
"""

import json
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

import swin_dense
from swin_dense.checkpoint.metadata import CheckpointMetadata
from swin_dense.config.loading import load_config
from swin_dense.config.migration import migrate_config, migrate_metadata, revert_config
from swin_dense.points import CloudPredictor
from swin_dense.weights.load import Checkpoint
from tests.helpers import DETECTOR, ROOT, SEGMENTER, edit_json, mark_slow

RUNS = [
    "mask_rcnn_tile",
    "upernet_amp_16_bit",
    "erwin",
    mark_slow("retinanet_resnet"),
    mark_slow("upernet_first_release"),
]
FORMAT_1_PATHS = """
    compat.precision.Bfloat16OptimWrapper data.detection.DetectionDataset
    data.detection.DetectionMetric data.segmentation.SegmentationDataset
    data.segmentation.SegmentationMetric data.transforms.LoadImage engine.checkpoints.CheckpointHook
    engine.progress.ProgressHook heads.ConvFCBBoxHead heads.DINO heads.EncoderDecoder heads.FCNHead
    heads.FCNMaskHead heads.FPN heads.FPNHead heads.FocalLoss heads.MSDeformAttnPixelDecoder
    heads.MaxIoUAssigner heads.RPNHead heads.RandomSampler heads.RetinaHead heads.Shared2FCBBoxHead
    heads.SingleRoIExtractor heads.UPerHead points.Centre points.Erwin points.NearbyPoints
    points.PointModel points.RegressionHead points.SegmentationHead points.TurnAndMirror
    points.datasets.CloudDataset points.datasets.CloudMetric resnet.ResNet
    registered.PyramidBackbone registered.SwinBackbone registered.SwinV2Backbone
"""
# The recorded losses depend on mmdet's random draws. `heads.RandomSampler` makes other draws.
UPSTREAM_SAMPLERS = [f"model.train_cfg.{key}.sampler.type=RandomSampler" for key in ("rpn", "rcnn")]


def extract_run(name):
    """Write `data/` and `run/` to the current directory, and return the recorded results."""
    with zipfile.ZipFile(ROOT / f"tests/fixtures/format_1/{name}.zip") as archive:
        archive.extractall()
    return json.loads(Path("expected.json").read_text())


def resume_run(cli, config, expected):
    options = "--cfg-options", *expected["cfg_options"]
    cli("train", config, "--work-dir", "run", "--resume", *options)


def read_last_row():
    return json.loads(Path("run/history.jsonl").read_text().splitlines()[-1])


def test_migrate_config_resolves_every_format_1_path():
    original = [{"type": f"swin_dense.{path}"} for path in FORMAT_1_PATHS.split()]
    migrated = [dict(sub_config) for sub_config in original]
    migrate_config(migrated)
    classes = {pkgutil.resolve_name(sub_config["type"]) for sub_config in migrated}
    assert len(classes) == len(original) and all(isinstance(cls, type) for cls in classes)
    revert_config(migrated)
    assert migrated == original


def test_migrate_config_keeps_arguments_of_other_classes():
    config = {"type": "UserDataset", "by_colour": True, "most": 1, "crops": {"side": 2}}
    migrate_config(config)
    assert config == {"type": "UserDataset", "by_colour": True, "most": 1, "crops": {"side": 2}}


def test_load_config_migrates_cfg_options():
    overrides = {"train_dataloader.dataset.pipeline.1.most": 5}
    crop = load_config("erwin_semantickitti", overrides).train_dataloader.dataset.pipeline[1]
    assert crop.max_points == 5 and "most" not in crop


def test_metadata_keeps_every_format_1_field():
    extract_run("mask_rcnn_tile")
    stored = torch.load("run/best.pth")["meta"]["swin_dense"]
    metadata = CheckpointMetadata.from_checkpoint(Checkpoint.open("run/best.pth"))
    assert stored["format_version"] == 1 and metadata.to_dict()["format_version"] == 2
    assert metadata.train_sample_count == stored["images"] > 0
    assert metadata.effective_batch_size == stored["batch"] > 0
    assert metadata.best_metric == stored["score"] > 0
    assert metadata.validation_digest == stored["scored_on"] is not None
    assert metadata.cpu_algorithms == stored["cpu_routes"] != {}
    assert metadata.train_fingerprints == set(stored["trained_on"].tolist()) != set()
    crops = metadata.config["train_dataloader"]["dataset"]["crops"]
    assert (crops["crop_size"], crops["cache_dir"]) == (64, "run/.decoded")


@pytest.mark.parametrize("name", RUNS)
def test_format_1_checkpoint_gives_recorded_metrics_and_predictions(name):
    expected = extract_run(name)
    # A rounding difference can flip a pixel. mIoU is in percent, and mAP a fraction.
    tolerance = 0.1 if "mIoU" in expected["metrics"] else 1e-3
    metrics = swin_dense.evaluate("run/best.pth", data="data")
    assert metrics == pytest.approx(expected["metrics"], abs=tolerance)

    if name == "erwin":
        labels = CloudPredictor("run/best.pth")("data/points/0.npy").values
    else:
        prediction = swin_dense.Predictor("run/best.pth")("data/images/val/0000.png")
        labels = None if prediction.labels is None else prediction.labels[::4, ::4].ravel()
    if labels is not None:
        assert np.count_nonzero(labels != expected["labels"]) <= 1
    else:
        rows = [[item.label, item.score, *item.box] for item in prediction.objects[:3]]
        np.testing.assert_allclose(rows, expected["objects"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_format_1_run_resumes_from_saved_config_and_keeps_best(name, cli):
    expected = extract_run(name)
    expected["cfg_options"] += UPSTREAM_SAMPLERS if name == "mask_rcnn_tile" else []
    resume_run(cli, next(Path("run").glob("*.py")), expected)
    last = read_last_row()
    assert last["step"] == expected["last_step"]
    assert last["val"]["loss"] == pytest.approx(expected["last_val_loss"], rel=1e-2)
    assert not Path("run/best.pth.old").exists()
    assert torch.load(f"run/iter_{last['step']}.pth")["meta"]["swin_dense"]["format_version"] == 2


@pytest.mark.parametrize(
    "name", ["erwin", mark_slow("mask_rcnn_tile"), mark_slow("upernet_amp_16_bit")]
)
def test_format_1_run_resumes_from_original_config_and_keeps_best(name, cli):
    expected = extract_run(name)
    checkpoint = torch.load("run/best.pth")
    checkpoint["meta"]["swin_dense"]["score"] = 101.0
    torch.save(checkpoint, "run/best.pth")
    unbeatable = Path("run/best.pth").read_bytes()
    resume_run(cli, ROOT / expected["config"], expected)
    assert read_last_row()["step"] == expected["last_step"]
    assert Path("run/best.pth").read_bytes() == unbeatable


@pytest.mark.slow
def test_format_1_best_is_backed_up_after_labels_change(cli):
    expected = extract_run("mask_rcnn_tile")
    edit_json(next(Path("data").rglob("*val*.json")), lambda content: content["annotations"].pop())
    resume_run(cli, "run/tiny_mask_rcnn.py", expected)
    assert Path("run/best.pth.old").is_file()


def test_config_fromfile_migrates_saved_config():
    extract_run("retinanet_resnet")
    config = Config.fromfile("run/retinanet_r50.py")
    assert config.model.backbone.type == "swin_dense.models.resnet.ResNet"


@pytest.mark.slow
def test_init_detector_loads_format_1_run_without_importing_the_package_first():
    extract_run("retinanet_resnet")
    code = (
        "from mmengine import Config; config = Config.fromfile('run/retinanet_r50.py')\n"
        "from mmdet.apis import init_detector\n"
        "print(type(init_detector(config, 'run/best.pth', device='cpu').backbone))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "swin_dense.models.resnet.ResNet" in output


@pytest.mark.parametrize(
    ("config", "name", "loss"),
    [(DETECTOR, "mask_rcnn_format_1", 3.28967), (SEGMENTER, "upernet_format_1", 2.01386)],
)
def test_format_1_checkpoint_resumes_to_recorded_loss(config, name, loss, cli, shapes):
    checkpoint = ROOT / f"tests/fixtures/{name}.pth"
    options = ["--cfg-options", *UPSTREAM_SAMPLERS] if config == DETECTOR else []
    cli("train", config, "--resume", checkpoint, "--data", shapes, "--work-dir", "run", *options)
    last = json.loads(Path("run/history.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["val"]["loss"]) == (4, pytest.approx(loss, rel=1e-2))


@pytest.mark.parametrize(
    ("version", "head", "expected"),
    [
        (1, "swin_dense.heads.RPNHead", "swin_dense.heads.MaskRCNN"),
        (1, "RPNHead", "MaskRCNN"),
        (2, "swin_dense.heads.RPNHead", "MaskRCNN"),
    ],
)
def test_migrate_metadata_selects_detector_of_optimized_heads(version, head, expected):
    model = {"type": "MaskRCNN", "rpn_head": {"type": head}}
    assert Config({"model": model}).model.type == "MaskRCNN"
    metadata = migrate_metadata({"format_version": version, "config": {"model": model}})
    assert metadata["config"]["model"]["type"] == expected

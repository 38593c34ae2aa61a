"""The mmsegmentation example of docs/own-config.md."""

import copy
import json
import re
from pathlib import Path

import pytest
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image

from swin_dense.benchmark.workload import Workload
from tests.helpers import ROOT, SMALL_BACKBONE, randomize_module, write_config
from tests.helpers.models import assert_same_training


@pytest.fixture
def deeplab_config():
    """Return the path of a config that inherits the example, with small widths."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-config.md").read_text(), re.S)
    Path("deeplab_swin.py").write_text(examples[1])
    model = dict(
        backbone=dict(SMALL_BACKBONE, init_cfg=None, drop_path_rate=0.0),
        decode_head=dict(in_channels=128, c1_in_channels=16, channels=8),
        auxiliary_head=dict(in_channels=64, channels=8),
    )
    return write_config("deeplab_swin.py", f"model = {model}")


def test_deeplab_example_matches_mmseg_swin_losses_and_gradients(deeplab_config):
    config = Config.fromfile(deeplab_config)
    config.model.data_preprocessor.size = (70, 90)
    upstream_config = copy.deepcopy(config)
    upstream_config.model.backbone.type = "SwinTransformer"
    del upstream_config.model.backbone["arch"]
    optimized, upstream = Workload(config), Workload(upstream_config)
    upstream.model.load_state_dict(randomize_module(optimized.model).state_dict())
    assert optimized.model.backbone.out_strides == (4, 8, 16, 16)
    assert_same_training(optimized, upstream, optimized.make_batch((70, 90), 3), 1e-3)


@pytest.mark.slow
def test_deeplab_example_runs_in_every_command(deeplab_config, cli, command, shapes):
    cli(*command(deeplab_config, "--max-iters", 2))
    cli("test", "run/best.pth", "--data", shapes, "--out", "metrics.json")
    assert 0 <= json.loads(Path("metrics.json").read_text())["mIoU"] <= 100
    cli("predict", "run/best.pth", next(shapes.rglob("images/val/*")), "--out", "results")
    assert list(Path("results").rglob("*.png"))
    assert "Wrote" in cli("export", "run/best.pth", "--out", "model.onnx")


@pytest.mark.slow
def test_deeplab_example_trains_with_mmengine_runner(deeplab_config):
    config = Config.fromfile(deeplab_config)
    image_dir, label_dir = (
        Path("data/ade/ADEChallengeData2016", name, "training")
        for name in ("images", "annotations")
    )
    image_dir.mkdir(parents=True), label_dir.mkdir(parents=True)
    for index in range(2):
        Image.new("RGB", (64, 64), "red").save(image_dir / f"{index}.jpg")
        Image.new("L", (64, 64), index + 1).save(label_dir / f"{index}.png")
    config.merge_from_dict(
        {
            "work_dir": "run",
            "train_cfg.max_iters": 1,
            "train_dataloader": dict(batch_size=2, num_workers=0, persistent_workers=False),
            **dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator")),
        }
    )
    assert all(
        parameter.isfinite().all() for parameter in Runner.from_cfg(config).train().parameters()
    )
    assert Path("run/iter_1.pth").is_file()

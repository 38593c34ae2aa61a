"""The patches, through OpenMMLab's tools and functions and in an installed package."""

import pickle
import py_compile
import shutil
import zipfile
from pathlib import Path

import mmcv
import mmdet
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine import Config
from mmengine.logging import HistoryBuffer
from mmengine.optim import OneCycleLR
from mmengine.runner import CheckpointLoader
from mmseg.apis import inference_model, init_model

from swin_dense import InputError
from tests.helpers import DETECTOR, ROOT, SEGMENTER, assert_close, randomize_module
from tests.helpers.processes import assert_runs, run_python

IMAGE = np.random.default_rng(0).integers(256, size=(45, 61, 3), dtype=np.uint8)


def test_patches_apply_if_mmdet_is_imported_first():
    assert_runs(
        "-c",
        "import sys; assert 'torch' not in sys.modules\n"
        "from mmdet.models.layers import bbox_nms; assert 'swin_dense' not in sys.modules\n"
        "import swin_dense; assert bbox_nms.batched_nms.__wrapped__",
    )


def test_backbone_imports_neither_mmdet_nor_opencv():
    assert_runs(
        "-c",
        "import sys, torch, swin_dense; swin_dense.SwinBackbone()(torch.zeros(1, 3, 9, 9))\n"
        "assert not {'mmdet', 'mmseg', 'cv2'} & set(sys.modules)",
    )


def test_compiled_mmcv_takes_precedence():
    shutil.copytree(Path(mmcv.__file__).parent, "site/mmcv")
    # Bytecode, since what is not a .py file counts as compiled.
    py_compile.compile(ROOT / "swin_dense/compat/operators/_ext.py", "site/mmcv/_ext.pyc")
    code = "import torch, swin_dense, mmcv._ext; from swin_dense.heads import FPN\n"
    code += "maps = FPN([4], 4, 1)([torch.zeros(1, 4, 5, 5)])\n"
    code += "print(maps[0].is_contiguous(), mmcv._ext.__file__)"
    is_contiguous, file = assert_runs("-c", code, PYTHONPATH="site").split()
    assert is_contiguous == "True" and file.endswith("site/mmcv/_ext.pyc")


def test_checkpoint_loader_keeps_upstream_errors_and_override(monkeypatch):
    with pytest.raises(FileNotFoundError):
        CheckpointLoader.load_checkpoint("work_dirs/latest")
    torch.save({"path": Path("any")}, "a.pth")
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint("a.pth")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert CheckpointLoader.load_checkpoint("a.pth") == {"path": Path("any")}


def test_require_opencv_names_missing_system_libraries():
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    result = run_python(ROOT / "tools/train.py", "mask_rcnn_swin_t", PYTHONPATH=".")
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "libgl1" in result.stderr and "opencv-python-headless" in result.stderr


def test_wheel_contains_configs_and_startup_hook():
    shutil.copytree(
        ROOT,
        "source",
        ignore=shutil.ignore_patterns(".*", "work_dirs", "build", "*.egg-info", "tests"),
    )
    assert_runs("-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source")
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    assert Path("site/swin_dense_mmcv_ext.pth").is_file()
    assert Path("site/_swin_dense_removed_apis.py").is_file()
    code = "from swin_dense.config.loading import *\n"
    code += "print(load_config('upernet_swinv2_t', {}).filename)"
    assert "site/swin_dense/configs" in assert_runs("-c", code, PYTHONPATH="site")


@pytest.mark.slow
def test_mmdet_tool_trains_and_resumes_packaged_config(cli, shapes):
    cli(
        "train",
        DETECTOR,
        "--data",
        shapes,
        "--max-iters",
        1,
        "--image-size",
        64,
        64,
        "--work-dir",
        "plugin",
    )
    Path("own.py").write_text(
        f"_base_ = [{str(DETECTOR)!r}]\n"
        f"data = dict(data_root={str(shapes)!r}, ann_file='instances_train.json',\n"
        "    data_prefix=dict(img='images/train'),\n"
        "    metainfo=dict(classes=('disc', 'square', 'triangle')),\n"
        "    pipeline=_base_.train_pipeline[:2] + _base_.train_pipeline[3:])\n"
        "train_dataloader = dict(dataset=data)\n"
        "val_dataloader = val_cfg = val_evaluator = None\n"
        "head = dict(num_classes=3)\n"
        "model = dict(roi_head=dict(bbox_head=head, mask_head=head))\n"
        "train_cfg = dict(max_epochs=1)\n"
    )
    tool = (
        Path(mmdet.__file__).parent / ".mim/tools/train.py",
        "own.py",
        "--work-dir",
        "upstream",
        "--cfg-options",
    )
    assert_runs(*tool, "load_from=plugin/best.pth")
    assert "resumed epoch: 1" in assert_runs(*tool, "train_cfg.max_epochs=2", "--resume")
    cli("test", DETECTOR, "upstream/epoch_2.pth", "--data", shapes, "--image-size", 64, 64)


def test_checkpoint_loader_allows_mmengine_training_state():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    schedule = OneCycleLR(optimizer, eta_max=1, total_steps=9).state_dict()
    torch.save(
        {"log": HistoryBuffer([1.5], [2]), "schedule": schedule, "n": np.float32(2)}, "a.pth"
    )
    assert CheckpointLoader.load_checkpoint("a.pth")["log"].current() == 1.5
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load("a.pth")


def make_config_pair(path):
    """Return a tiny model's config with `SwinBackbone`, and with the upstream backbone."""
    configs = [Config.fromfile(path) for _ in range(2)]
    for config, type_name in zip(configs, ("SwinBackbone", "SwinTransformer"), strict=True):
        config.model.backbone.type = type_name
        config.model.backbone.pop("arch")
        config.test_dataloader.dataset.pipeline[1].scale = (96, 64)
        config.test_pipeline = config.test_dataloader.dataset.pipeline
        if path == DETECTOR:
            config.model.test_cfg.rcnn.score_thr = 0
    return configs


@pytest.mark.parametrize("direction", [1, -1], ids=["to upstream", "from upstream"])
def test_checkpoints_are_interchangeable_with_upstream(direction):
    pairs = []
    for path, init in ((DETECTOR, init_detector), (SEGMENTER, init_model)):
        first, second = make_config_pair(path)[::direction]
        source = randomize_module(init(first, device="cpu"))
        torch.save({"state_dict": source.state_dict(), "meta": {}}, "model.pth")
        pairs.append((source, init(second, "model.pth", device="cpu")))
    a, b = (inference_detector(model, IMAGE).pred_instances for model in pairs[0])
    assert len(a) and torch.equal(a.labels, b.labels)
    assert_close(a.bboxes, b.bboxes), assert_close(a.scores, b.scores)
    init_detector(make_config_pair(DETECTOR)[0], device="cpu")
    assert_close(*(inference_model(model, IMAGE).seg_logits.data for model in pairs[1]))


@pytest.mark.parametrize(("path", "init"), [(DETECTOR, init_detector), (SEGMENTER, init_model)])
def test_upstream_loaders_convert_or_reject_backbone_keys(path, init):
    source = randomize_module(init(make_config_pair(path)[0], device="cpu"))
    state = {}
    for key, value in source.state_dict().items():
        if "downsample" in key:
            value = value.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
        for openmmlab, official in [
            ("backbone.stages", "backbone.layers"),
            ("w_msa.", ""),
            ("projection", "proj"),
            ("ffn.layers.0.0", "mlp.fc1"),
            ("ffn.layers.1", "mlp.fc2"),
        ]:
            key = key.replace(openmmlab, official)
        state[key] = value
    torch.save({"state_dict": state, "meta": {}}, "official.pth")
    loaded = init(make_config_pair(path)[0], "official.pth", device="cpu")
    torch.testing.assert_close(loaded.state_dict(), source.state_dict(), rtol=0, atol=0)
    torch.save(
        {"state_dict": {k: v for k, v in state.items() if "layers.2" not in k}, "meta": {}},
        "cut.pth",
    )
    with pytest.raises(InputError, match="would stay random"):
        init(make_config_pair(path)[0], "cut.pth", device="cpu")


def test_box_arithmetic_keeps_precision_under_bfloat16():
    model = init_detector(make_config_pair(DETECTOR)[0], device="cpu")
    rois = torch.tensor([[0, 1203.0, 1, 1210, 9]])
    ramp = torch.arange(320.0).sub(300).expand(1, 8, 4, 320)
    pooled = [
        model.roi_head.bbox_roi_extractor([ramp.to(dtype)] * 4, rois)
        for dtype in (torch.bfloat16, torch.float32)
    ]
    assert_close(*pooled)
    scores, deltas = torch.zeros(1, 3, 1, 303), torch.zeros(1, 12, 1, 303)
    scores[0, 1, 0, 301] = 9
    maps = [[tensor.bfloat16()] + [tensor[..., :1].bfloat16()] * 4 for tensor in (scores, deltas)]
    metas = [dict(img_shape=(64, 1333))]
    assert (
        model.rpn_head.predict_by_feat(*maps, batch_img_metas=metas)[0].bboxes[0, 0] == 4 * 301 - 16
    )

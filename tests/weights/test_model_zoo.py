"""Loading and fine-tuning the published whole models."""

import functools
import hashlib
import http.server
import json
import re
import threading
from collections import OrderedDict
from pathlib import Path

import mmdet
import mmseg
import numpy as np
import pytest
import torch
from mmengine import Config

import swin_dense
from swin_dense import InputError, SwinBackbone, load_weights
from swin_dense.benchmark.workload import Workload
from swin_dense.checkpoint import loading
from swin_dense.config.loading import list_packaged_configs, load_config
from swin_dense.engine.runner.fine_tuning import match_classes
from swin_dense.heads import use_upstream_modules
from swin_dense.weights.load import Checkpoint, load_model
from swin_dense.weights.model_zoo import PUBLISHED_MODELS
from tests.helpers import (
    DETECTOR,
    HIGH_LR_OPTIONS,
    ROOT,
    SEGMENTER,
    assert_close,
    mark_slow,
    read_log,
    read_state_dict,
)
from tests.helpers.models import (
    MINIMAL_BACKBONE,
    assert_same_training,
    build_workload_pair,
    get_minimal_options,
)


class CountingHandler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        self.server.request_count += 1
        target.write(source.read(self.server.limit))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(CountingHandler, directory=tmp_path)
    ) as server:
        server.request_count, server.limit = 0, -1
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def publish_model(name, config, server, monkeypatch):
    """Serve an upstream model's file, in mmcv 1.3's format, under a published name."""
    upstream, model = Config.fromfile(config), PUBLISHED_MODELS[name]
    use_upstream_modules(upstream.model)
    is_coco = model.dataset == "COCO"
    if is_coco:
        upstream.model.backbone.type = "SwinTransformer"
        del upstream.model.backbone["arch"]
    meta = {"mmcv_version": "1.3.4", "config": "model = dict()\n", "CLASSES": tuple(model.classes)}
    meta |= {
        "PALETTE": [[0, 0, 0]] * 150,
        "hook_msgs": {"best_score": np.float64(0.4)},
        "seed": None,
    }
    state = OrderedDict(Workload(upstream).model.state_dict())
    torch.save(
        {"meta": meta, "state_dict": state}, "file.pth", _use_new_zipfile_serialization=False
    )
    sha256 = model.sha256 and hashlib.sha256(Path("file.pth").read_bytes()).hexdigest()
    source = model.source._replace(base_url=f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setitem(
        PUBLISHED_MODELS, name, model._replace(source=source, file="file", sha256=sha256)
    )
    monkeypatch.setattr(loading, "list_packaged_configs", lambda: {name: config})
    return Path("file.pth")


def test_published_models_match_openmmlab_metafiles():
    directories = (Path(package.__file__).with_name(".mim") for package in (mmdet, mmseg))
    metafiles = "".join(
        p.read_text() for directory in directories for p in directory.rglob("metafile.y*ml")
    )
    for name, model in PUBLISHED_MODELS.items():
        assert name in list_packaged_configs()
        assert not model.sha256 or model.sha256.startswith(model.file[-8:])
        if "openmmlab" in model.url:
            entry = next(item for item in metafiles.split("Name:") if f"{model.url}\n" in item)
            assert all(score in entry for score in model.score.split(" / "))


@pytest.mark.parametrize(
    ("name", "config"), [("mask_rcnn_swin_t_3x", DETECTOR), ("upernet_swin_t", SEGMENTER)]
)
def test_published_name_resolves_to_weights(
    name, config, server, monkeypatch, cli, command, own_shapes
):
    publish_model(name, config, server, monkeypatch)
    for file in own_shapes.glob("*.*"):
        text = file.read_text().replace("disc", "chair").replace("square", "car")
        file.write_text(text.replace("triangle", "person").replace("background", "wall"))
    cli("predict", name, own_shapes / "images/val/0000.png", "--out", "out")
    cli("test", name, "--data", own_shapes, "--image-size", 64, 64, "--out", "scores.json")
    assert {"mIoU", "coco/segm_mAP"} & set(json.loads(Path("scores.json").read_text()))
    cli(*command(config, "--load-from", name, "--max-iters", 1, data=own_shapes))
    assert "chair, car, person; new: none" in read_log("run") and server.request_count == 1
    assert "Did you mean" in cli("predict", "mask_rcnn_swinv2_t", "x.jpg", "--out", "o", status=2)


@pytest.mark.parametrize("message", ["closed early", "SHA-256"])
def test_corrupt_published_download_is_not_cached(message, server, monkeypatch):
    file = publish_model("mask_rcnn_swin_t", DETECTOR, server, monkeypatch)
    server.limit = 1000 if message == "closed early" else -1
    file.write_bytes(file.read_bytes() + b"0")
    with pytest.raises(InputError, match=message):
        Checkpoint.open("mask_rcnn_swin_t")
    assert {path.suffix for path in Path("hub").rglob("*.*")} <= {".lock"}


@torch.no_grad()
def test_transformers_upernet_gives_same_logits():
    transformers = pytest.importorskip("transformers")
    stages = [f"stage{n}" for n in range(1, 5)]
    backbone = transformers.SwinConfig(
        embed_dim=4, depths=[2, 1, 1, 1], num_heads=[1, 1, 2, 2], out_features=stages
    )
    sizes = dict(hidden_size=8, auxiliary_in_channels=16, auxiliary_channels=8)
    settings = transformers.UperNetConfig(
        backbone_config=backbone, id2label=dict(enumerate("cab")), **sizes
    )
    source = transformers.UperNetForSemanticSegmentation(settings).eval()
    source.save_pretrained("saved")
    Path("own.py").write_text(
        f"_base_ = [{str(SEGMENTER)!r}]\nmodel = dict(backbone=dict(type='SwinBackbone'))"
    )
    predictor, images = swin_dense.Predictor("saved", "own.py"), torch.randn(1, 3, 96, 128)
    assert predictor.classes == list("cab")
    logits = torch.nn.functional.interpolate(predictor.model(images), (96, 128), mode="bilinear")
    assert_close(logits, source(images).logits)


@pytest.mark.parametrize("config", [DETECTOR, SEGMENTER], ids=lambda path: path.stem)
def test_class_mapping_preserves_metric_for_reordered_and_added_classes(config, own_shapes):
    settings = dict(data=own_shapes, image_size=(64, 64), seed=0)
    first = swin_dense.train(
        config, max_iters=40, work_dir="first", cfg_options=HIGH_LR_OPTIONS, **settings
    )
    classes = ["triangle", "extra", "disc", "square"] + ["background"] * (config == SEGMENTER)
    frozen = {"optim_wrapper.optimizer.lr": 0, "train_dataloader.dataset.metainfo.classes": classes}
    if config == SEGMENTER:
        frozen["model.decode_head.norm_cfg.momentum"] = 0
    second = swin_dense.train(
        config, load_from=first.best, max_iters=1, work_dir="second", cfg_options=frozen, **settings
    )
    assert "new: extra;" in read_log("second")
    key = "mIoU" if config == SEGMENTER else "coco/bbox_mAP_50"
    assert second.metrics[key] >= 0.75 * first.metrics[key] > 0
    old, new = read_state_dict(first.best), read_state_dict(second.best)
    if config == DETECTOR:
        key = "roi_head.bbox_head.fc_reg.weight"
        assert torch.equal(new[key][:4], old[key][8:]) and torch.equal(new[key][8:], old[key][:8])
        key = "roi_head.bbox_head.fc_cls.bias"
        assert torch.equal(new[key][[2, 3, 0, 4]], old[key])


@torch.no_grad()
def test_class_mapping_remaps_dense_head_per_anchor():
    configs = [
        load_config("retinanet_swin_t", get_minimal_options("retinanet_swin_t", num_classes=n))
        for n in (3, 2)
    ]
    old, new = (Workload(config).model for config in configs)
    class_mapping, _ = match_classes(configs[1], new, ["a", "b", "c"], ["C", "a"])
    load_model(new, Checkpoint.open(old.state_dict()), True, class_mapping)
    x = torch.randn(1, 256, 2, 2)
    scores = [model.bbox_head.forward_single(x)[0].unflatten(1, (9, -1)) for model in (old, new)]
    assert_close(scores[1], scores[0][:, :, [2, 0]], 1e-6)


def test_load_weights_reports_uninitialized_keys_and_unused_heads(monkeypatch):
    lines = []
    monkeypatch.setattr("swin_dense.weights.load.print_log", lambda line, **_: lines.append(line))
    state = Workload(Config.fromfile(DETECTOR)).model.state_dict()
    report = load_weights(SwinBackbone(**MINIMAL_BACKBONE, use_abs_pos_embed=True), state)
    assert report.uninitialized == ["absolute_pos_embed"] and "--load-from" in lines[-1]


@pytest.mark.parametrize(
    "name", ["dino_swin_t", "mask2former_swin_t", mark_slow("mask2former_semantic_swinv2_t")]
)
def test_query_models_match_upstream_losses_and_gradients(name):
    optimized, upstream = build_workload_pair(
        list_packaged_configs()[name], get_minimal_options(name)
    )
    for workload in (optimized, upstream):
        workload.model.data_preprocessor.batch_augments = None
        batch = workload.make_batch((64, 96), 2, objects=2)
    assert_same_training(optimized, upstream, batch, 1e-4)


@pytest.mark.parametrize(
    "name", ["dino_swinv2_t", "mask2former_swinv2_t", "mask2former_semantic_swin_t"]
)
def test_query_models_train_and_predict_on_custom_data(name, shapes):
    options = get_minimal_options(name) | {
        f"{item}_dataloader.num_workers": 0 for item in ("train", "val")
    }
    options = {
        k: v
        for k, v in swin_dense.utils.containers.flatten_config(options).items()
        if "class" not in k
    }
    options |= {"model.num_queries": 300} if "dino" in name else {}
    run = swin_dense.train(name, data=shapes, image_size=(96, 96), max_iters=2, cfg_options=options)
    assert swin_dense.evaluate(run.best, data=shapes) == run.metrics
    assert swin_dense.Predictor(run.best)(shapes / "images/val/0000.png").draw().size == (64, 64)


def test_documented_ema_and_early_stopping_config_trains(command, cli):
    text = re.search(r"```python\n(_base_.*?)```", (ROOT / "docs/own-data.md").read_text(), re.S)[1]
    Path("own.py").write_text(text.replace("configs/mask_rcnn_swin_t.py", str(DETECTOR)))
    cli(*command("own.py", "--max-iters", 30, "--val-every", 2))
    assert "did not improve" in read_log("run") and not Path("run/iter_30.pth").exists()
    assert any(key.startswith("module.") for key in torch.load("run/best.pth")["ema_state_dict"])

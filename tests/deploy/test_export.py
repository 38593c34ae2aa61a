"""`swin-dense export`, the serving example of docs/export.md, and `torch.export`."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.export import Dim

import swin_dense
from swin_dense import InputError, Predictor, SwinBackbone, SwinV2Backbone
from swin_dense.apis import exporting
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from tests.helpers import (
    DETECTOR,
    HIGH_LR_OPTIONS,
    ROOT,
    SEGMENTER,
    assert_all_close,
    mark_slow,
    randomize_module,
    write_config,
)
from tests.helpers.models import MINIMAL_BACKBONE, get_minimal_options, get_tiny_cascade_config

onnx = pytest.importorskip("onnx")
from swin_dense.deploy import serving, tracing, verification  # noqa: E402

SAVED_DETECTOR = ROOT / "tests/fixtures/mask_rcnn_format_1.pth"
# Tracing time grows with the number of blocks.
SHALLOW = {"model.backbone.depths": (1, 1, 1, 1)}
# --image-size 64 64 divides the window by 8.
SLIDE = {"model.test_cfg": {"mode": "slide", "crop_size": (384, 320), "stride": (256, 216)}}
PADDED = {"model.data_preprocessor.test_cfg": {"size_divisor": 32}}


def run_serving_example(image):
    """Return the variables of the example, after it has run on `image`."""
    image.save("photo.jpg")
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]
    exec(source, variables := {})
    return variables


def assert_same_objects(checkpoint, image, **options):
    """Assert that `Predictor` returns the same objects for `checkpoint` and model.onnx."""
    expected = Predictor(checkpoint, **options)(image)
    actual = Predictor("model.onnx", **options)(image)
    assert actual.min_score == expected.min_score
    # Mask2Former gives an empty mask the score 0, which in a file means padding.
    references = [item for item in expected.objects if item.score > 0]
    assert len(actual.objects) == len(references) > 0
    for detection, reference in zip(actual.objects, references, strict=True):
        assert detection.name == reference.name
        assert detection.score == pytest.approx(reference.score, abs=1e-3)
        assert np.allclose(detection.box, reference.box, atol=0.1)
        assert (detection.mask is None) == (reference.mask is None)
        if reference.mask is not None:
            assert (detection.mask.array() != reference.mask.array()).sum() <= 2


def assert_served_objects(checkpoint, image):
    actual, predictor = run_serving_example(image)["objects"], Predictor(checkpoint)
    expected = [o for o in predictor("photo.jpg").objects if o.score >= predictor.draw_threshold]
    assert len(actual) == len(expected) > 0
    for (name, _, box, mask), detection in zip(actual, expected, strict=True):
        assert name == detection.name and np.allclose(box, detection.box, atol=0.1)
        if detection.mask is None:
            assert mask is None
        else:
            assert (mask != detection.mask.array()).sum() <= 2


def save_random_model(name, options):
    """Return the arguments that export a model with random weights."""
    config = load_config(str(name), options)
    torch.save({"state_dict": randomize_module(Workload(config).model).state_dict()}, "weights.pth")
    config.dump("config.py")
    return "export", "weights.pth", "--config", "config.py", "--out", "model.onnx"


@pytest.mark.parametrize("backbone_type", [SwinBackbone, mark_slow(SwinV2Backbone)])
@torch.no_grad()
@pytest.mark.parametrize("strides", [(4, 2), mark_slow((4, 1))], ids=str)
def test_torch_export_accepts_dynamic_shapes(backbone_type, strides):
    backbone = backbone_type(embed_dims=8, depths=(2, 1), num_heads=(1, 2), strides=strides)
    backbone = randomize_module(backbone)
    sizes = {0: Dim("batch"), 2: Dim("height", min=33), 3: Dim("width", min=33)}
    program = torch.export.export(backbone, (torch.randn(2, 3, 224, 224),), dynamic_shapes=(sizes,))
    for shape in ((1, 3, 33, 290), (3, 3, 101, 135), (1, 3, 112, 64)):
        images = torch.randn(shape)
        assert_all_close(program.module()(images), backbone(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tile"),
    [
        (SLIDE | PADDED, None),
        (PADDED, 64),
        ({"model.decode_head.align_corners": True}, None),
    ],
    ids=["slide", "tile", "whole"],
)
def test_served_segmenter_matches_predictor(options, tile, shapes, capsys):
    size = {"tile": tile} if tile else {"image_size": (64, 64)}
    options = options | HIGH_LR_OPTIONS | SHALLOW
    run = swin_dense.train(
        SEGMENTER, data=shapes, max_iters=10, seed=0, cfg_options=options, **size
    )
    # So briefly trained, its own classifier would predict only the background.
    content = torch.load(run.best)
    content["state_dict"]["decode_head.conv_seg.weight"].normal_()
    content["state_dict"]["decode_head.conv_seg.bias"].zero_()
    torch.save(content, run.best)
    miou = swin_dense.evaluate(run.best, data=shapes)["mIoU"]
    Image.open(shapes / "images/val/0000.png").resize((171, 90)).save("photo.jpg")
    expected = Predictor(run.best)("photo.jpg").labels
    assert len(np.unique(expected)) > 1
    capsys.readouterr()
    with torch.backends.flags(fp32_precision="tf32"):
        swin_dense.export(run.best, out="model.onnx", data=shapes)
    output = capsys.readouterr().out
    assert f"mIoU is {miou:.4f} for the file" in output and "report" not in output
    graph = onnx.load("model.onnx")
    onnx.checker.check_model(graph)
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes() and not graph.functions
    image = Image.open(shapes / "images/val/0000.png").resize((171, 90))
    assert (run_serving_example(image)["labels"] != expected).sum() <= 2
    assert (Predictor("model.onnx")("photo.jpg").labels != expected).sum() <= 2
    with pytest.raises(InputError, match="part of its graph; got tile=128"):
        Predictor("model.onnx", tile=128)


@pytest.mark.slow
def test_served_one_channel_segmenter_applies_the_threshold(cli):
    head = {"num_classes": 2, "out_channels": 1, "threshold": 0.45}
    options = {
        f"model.{name}_head.{k}": v for name in ("decode", "auxiliary") for k, v in head.items()
    }
    options["test_dataloader.dataset.metainfo"] = {"classes": ("road", "crack")}
    options["test_dataloader.dataset.pipeline.1.scale"] = (256, 64)
    cli(*save_random_model(SEGMENTER, options | SHALLOW))
    image = Image.effect_noise((90, 70), 90).convert("RGB")
    actual = run_serving_example(image)["labels"]
    assert (actual != Predictor("weights.pth", "config.py")("photo.jpg").labels).sum() <= 2


@pytest.mark.parametrize("has_masks", [True, mark_slow(False)])
def test_served_detector_matches_predictor_with_very_low_rpn_logits(has_masks, shapes, capsys, cli):
    options = HIGH_LR_OPTIONS | SHALLOW | ({} if has_masks else {"model.roi_head.mask_head": None})
    run = swin_dense.train(
        DETECTOR, data=shapes, image_size=(64, 64), seed=0, cfg_options=options, max_iters=40
    )
    # The sigmoid of these logits is 0 in any runtime.
    content = torch.load(run.best)
    content["state_dict"]["rpn_head.rpn_cls.bias"] -= 110
    # So that the resized image below still has objects to compare.
    content["meta"]["swin_dense"]["threshold"] *= 0.7
    torch.save(content, "shifted.pth")
    score = swin_dense.evaluate("shifted.pth", data=shapes)["coco/bbox_mAP"]
    swin_dense.export("shifted.pth", out="model.onnx", data=shapes)
    assert score > 0 and f"bbox_mAP is {score:.4f} for the file" in capsys.readouterr().out
    graph = onnx.load("model.onnx")
    onnx.checker.check_model(graph)
    assert [item.name for item in graph.graph.input] == ["images"] and not graph.functions
    names = ["boxes", "scores", "labels", "masks"][: 3 + has_masks]
    assert [item.name for item in graph.graph.output] == names
    image = Image.open(shapes / "images/val/0000.png")
    assert_served_objects("shifted.pth", image.crop((0, 0, 64, 56)).resize((96, 84)))
    assert_same_objects("shifted.pth", "photo.jpg")
    contents = []
    for name in ("shifted.pth", "model.onnx"):
        cli("predict", name, "photo.jpg", "--out", f"results_{name}")
        contents.append(json.loads(Path(f"results_{name}/predictions.json").read_text()))
    assert contents[0]["categories"] == contents[1]["categories"]
    assert len(contents[0]["annotations"]) == len(contents[1]["annotations"]) > 0
    arguments = "predict", "model.onnx", "photo.jpg", "--out", "unused"
    assert "runs on the CPU in float32" in cli(*arguments, "--amp", status=2)


@pytest.mark.slow
def test_tiled_detector_matches_predictor_and_the_score_tolerance_applies(shapes, monkeypatch):
    run = swin_dense.train(
        DETECTOR, data=shapes, tile=64, seed=0, cfg_options=HIGH_LR_OPTIONS | SHALLOW, max_iters=40
    )
    swin_dense.export(run.best, out="model.onnx", data=shapes)
    image = Image.fromarray(np.tile(Image.open(shapes / "images/val/0000.png"), (2, 3, 1)))
    assert max(box[2] for _, _, box, _ in run_serving_example(image)["objects"]) > 128
    assert_same_objects(run.best, "photo.jpg")
    monkeypatch.setattr(exporting, "_MAP_TOLERANCE", -1)
    with pytest.raises(InputError, match="discarded: coco/bbox_mAP is"):
        swin_dense.export(run.best, out="other.onnx", data=shapes)


@pytest.mark.slow
def test_export_accepts_a_detector_whose_rpn_logits_tie(cli):
    arguments = save_random_model(DETECTOR, SHALLOW)
    content = torch.load("weights.pth")
    content["state_dict"]["rpn_head.rpn_cls.weight"].zero_()
    torch.save(content, "weights.pth")
    assert "reproduces 100%" in cli(*arguments)


@pytest.mark.slow
def test_export_discards_a_backbone_that_differs(cli, monkeypatch):
    # The limit applies to what is exported, so the heads do not count.
    weights = Predictor(SAVED_DETECTOR).model.backbone.state_dict().values()
    monkeypatch.setattr(exporting, "_MAX_BYTES", sum(tensor.nbytes for tensor in weights))
    assert "over the 2 GB" in cli("export", SAVED_DETECTOR, "--out", "b.onnx", status=2)
    compare = verification.compare_feature_maps

    def compare_twice(served, backbone, images):
        assert compare(served, backbone, images) < 1e-4
        return compare(served, lambda x: [1.01 * level for level in backbone(x)], images)

    monkeypatch.setattr(verification, "compare_feature_maps", compare_twice)
    message = cli("export", SAVED_DETECTOR, "--out", "b.onnx", "--backbone-only", status=2)
    assert "differs from PyTorch" in message and not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retinanet_swin_t", "semantic_fpn_swin_t", "cascade"])
def test_export_supports_other_heads(name, cli):
    is_cascade = name == "cascade"
    name, options = get_tiny_cascade_config() if is_cascade else (name, get_minimal_options(name))
    assert "Wrote" in cli(*save_random_model(name, options | SHALLOW))
    assert b"winograd" not in Path("model.onnx").read_bytes()


@pytest.mark.slow
def test_export_writes_winograd_convolutions_on_request(cli):
    options = get_minimal_options(name := "semantic_fpn_swin_t") | SHALLOW
    assert "Wrote" in cli(*save_random_model(name, options), "--winograd")
    assert b"winograd" in Path("model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "base", ["fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", "atss/atss_r50_fpn_1x_coco.py"]
)
def test_served_centerness_detector_matches_predictor(base, shapes):
    backbone = dict(_delete_=True, type="SwinBackbone", **MINIMAL_BACKBONE | {"depths": (1,) * 4})
    model = dict(
        backbone=backbone,
        neck=dict(in_channels=[4, 8, 16, 32], out_channels=64),
        bbox_head=dict(in_channels=64, feat_channels=64, stacked_convs=1),
        test_cfg=dict(max_per_img=9),
    )
    config = write_config(
        f"mmdet::{base}",
        f"model = {model}",
        "optim_wrapper = dict(_delete_=True, optimizer=dict(type='AdamW', lr=0.01))",
        "train_dataloader = val_dataloader = test_dataloader = dict(num_workers=0, "
        "persistent_workers=False)",
    )
    run = swin_dense.train(config, data=shapes, image_size=(64, 64), seed=0, max_iters=60)
    assert run.metrics["coco/bbox_mAP"] > 0
    swin_dense.export(run.best, out="model.onnx", data=shapes)
    assert_served_objects(run.best, Image.open(shapes / "images/val/0000.png").resize((96, 84)))
    assert_same_objects(run.best, "photo.jpg")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dino_swin_t", "mask2former_swin_t"])
def test_served_query_detector_matches_predictor(name, cli):
    # With 300 queries, DINO pads two of the verified shapes, and the image below.
    options = get_minimal_options(name, num_queries=300) | SHALLOW
    options["test_dataloader.dataset.pipeline.1.scale"] = (96, 64)
    cli(*save_random_model(name, options))
    graph = onnx.load("model.onnx")
    onnx.checker.check_model(graph)
    assert [item.name for item in graph.graph.input] == ["images"]
    onnx.helper.set_model_props(
        graph, {item.key: item.value for item in graph.metadata_props} | {"threshold": "1e-9"}
    )
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 130, 3), dtype="u1"))
    image.save("photo.jpg")
    assert_same_objects("weights.pth", "photo.jpg", config="config.py")
    onnx.save(graph, "model.onnx")
    expected = Predictor("weights.pth", "config.py", min_score=1e-9)("photo.jpg").objects
    actual = run_serving_example(image)["objects"]
    assert sorted(row[0] for row in actual) == sorted(item.name for item in expected)
    for item in (item for item in expected if item.mask is not None):
        assert min((mask != item.mask.array()).sum() for *_, mask in actual) <= 2


@pytest.mark.slow
def test_served_semantic_mask2former_matches_predictor(cli):
    name = "mask2former_semantic_swin_t"
    options = get_minimal_options(name) | SHALLOW
    options["test_dataloader.dataset.pipeline.1.scale"] = (256, 64)
    cli(*save_random_model(name, options))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype="u1"))
    example = run_serving_example(image)
    # These weights leave pixels with probabilities that ONNX Runtime's Sigmoid rounds to 0.
    assert 0 < example["logits"].max(0).min() < 1e-7
    actual = example["labels"]
    expected = Predictor("weights.pth", "config.py")("photo.jpg").labels
    assert (actual != expected).sum() <= 2
    assert (Predictor("model.onnx")("photo.jpg").labels != expected).sum() <= 2


def test_export_rejects_unsupported_heads_before_tracing(cli, monkeypatch):
    monkeypatch.setattr(tracing.torch.onnx, "export", None)
    options = {"model.roi_head.bbox_roi_extractor.roi_layer.aligned": False}
    assert "--backbone-only" in cli(*save_random_model(DETECTOR, options), status=2)


@torch.no_grad()
def test_verification_rejects_wrong_outputs():
    def serve(*outputs):
        served = object.__new__(serving.ServedModel)
        preprocessing = {"channels": "RGB", "mean": [0.0], "std": [255.0]}
        served.metadata = {"preprocessing": preprocessing, "mask_threshold": 0.5}
        served.metadata["mask_region"] = "box"
        served.run = lambda *_, **__: list(outputs)
        return served

    model, images = Predictor(SAVED_DETECTOR).model, torch.randint(256, (1, 3, 64, 96)).byte()
    maps = model.backbone(serve().normalize_images(images))
    assert verification.compare_feature_maps(serve(*maps), model.backbone, images) < 1e-6
    with pytest.raises(InputError, match="differs from PyTorch by"):
        verification.compare_feature_maps(serve(*(1.01 * x for x in maps)), model.backbone, images)
    labels, grids = torch.zeros(1, 10).long(), torch.rand(1, 10, 28, 28)
    served = serve(torch.rand(1, 10, 4), torch.ones(1, 10), labels, grids)
    with pytest.raises(InputError, match="reproduces 0%"):
        verification.compare_detections(served, model, images)
    with pytest.raises(InputError, match="when nothing is detected"):
        verification.check_empty_results(served, images)
    segmenter = Predictor(ROOT / "tests/fixtures/upernet_format_1.pth").model
    served = serve(torch.randn(1, segmenter.out_channels, 64, 96))
    with pytest.raises(InputError, match="differs from PyTorch by"):
        verification.compare_logits(served, segmenter.test_step, images)


def test_check_any_input_fails_only_if_every_input_fails():
    def check_positive(value):
        if value < 0:
            raise InputError(f"{value} is negative")
        return value

    assert verification.check_any_input(check_positive, [-1, 2, 3]) == 2
    with pytest.raises(InputError, match="-3 is negative"):
        verification.check_any_input(check_positive, [-1, -2, -3])


def test_export_names_missing_packages(monkeypatch):
    monkeypatch.setattr(exporting.importlib.util, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(InputError, match=r"needs onnxscript.*\.\[export\]"):
        swin_dense.export(SAVED_DETECTOR, out="model.onnx")


def test_export_explains_missing_onnxruntime_on_python_3_15(monkeypatch):
    monkeypatch.setattr(exporting.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(exporting, "sys", SimpleNamespace(version_info=(3, 15, 0)))
    with pytest.raises(InputError, match=r"onnxruntime, which has no build.*on Python 3\.14"):
        swin_dense.export(SAVED_DETECTOR, out="model.onnx")

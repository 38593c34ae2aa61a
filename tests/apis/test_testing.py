"""Evaluating a checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from swin_dense import InputError, Predictor, check_data, evaluate, train
from swin_dense.datasets.synthetic import write_shapes_dataset
from swin_dense.engine.hooks.best_metric import BestMetricTracker
from tests.helpers import DETECTOR, HIGH_LR_OPTIONS, SEGMENTER, edit_json, write_config

QUICK = dict(max_iters=2, image_size=(64, 64), seed=0)


def list_scored_images(checkpoint, data):
    shutil.rmtree("seen", ignore_errors=True)
    evaluate(checkpoint, data=data, show_dir="seen", cfg_options={"test_dataloader.num_workers": 0})
    return {path.stem.partition("_")[2] for path in Path("seen").glob("*.jpg")}


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_evaluate_excludes_training_images_after_files_move(has_fingerprints):
    write_shapes_dataset(Path("all"), train=14, val=1, size=64)
    for type_name in ("images", "masks"):
        shutil.copytree(
            f"all/{type_name}/train", f"data/{type_name}", ignore=lambda *_: ["0013.png"]
        )
    run = train(SEGMENTER, data="data", **QUICK)
    held_out = {Path(line).stem for line in (run.work_dir / "held_out.txt").read_text().split()}
    if not has_fingerprints:
        content = torch.load(run.best)
        del content["meta"]["swin_dense"]["train_fingerprints"]
        torch.save(content, run.best)
    shutil.copy(run.best, "alone.pth")
    assert (
        list_scored_images("alone.pth" if has_fingerprints else run.best, "data") == held_out
        and len(held_out) == 3
    )
    for type_name in ("images", "masks"):
        shutil.copytree(f"data/{type_name}", f"moved/{type_name}/batch1")
        shutil.copy(f"all/{type_name}/train/0013.png", f"moved/{type_name}/batch1")
        shutil.copy(
            f"data/{type_name}/{min({'0000', '0001', '0002', '0003'} - held_out)}.png",
            f"moved/{type_name}/copy.png",
        )
    assert set() < list_scored_images(run.best, "moved") <= held_out | {"0013"}
    if not has_fingerprints:
        with pytest.raises(InputError, match="does not record which of its files"):
            evaluate("alone.pth", data="moved")


def test_check_data_excludes_duplicate_of_training_image(own_shapes):
    Image.open(own_shapes / "images/train/0002.png").save(
        own_shapes / "images/val/0001.png", compress_level=0
    )
    report = check_data(own_shapes)
    assert report["splits"]["val"]["images"] == 1 and "val/0001.png" in report["warnings"][0]


@pytest.mark.parametrize(
    ("metric_name", "step"), [("auto", 3), ("mIoU", 3), ("mse", 1), ("loss", 2), ("bbox_mAP_50", 1)]
)
def test_best_metric_tracker_infers_direction_and_prefers_later_step(metric_name, step):
    best = BestMetricTracker("best.pth", metric_name, None)
    for index, row in enumerate([(5, 1, 3, 0.9), (2, 4, 1, 0.1), (5, 2, 2, float("nan"))], start=1):
        best.update_best(
            dict(zip(("mIoU", "mse", "val_loss", "coco/bbox_mAP_50"), row, strict=True)), index
        )
    assert best.step == step


def test_train_rejects_unknown_save_best_before_first_step(shapes):
    with pytest.raises(InputError, match="Did you mean 'mIoU'"):
        train(
            SEGMENTER,
            data=shapes,
            cfg_options={"default_hooks.checkpoint.save_best": "mIOU"},
            **QUICK,
        )
    assert not list(Path().rglob("*.pth"))


def test_resume_backs_up_best_checkpoint_after_labels_change(own_shapes):
    run = train(SEGMENTER, data=own_shapes, **QUICK)
    content = torch.load(run.best)
    content["meta"]["swin_dense"]["best_metric"] = 100.0
    torch.save(content, run.best)
    train(SEGMENTER, resume=True, max_iters=3)
    assert torch.load(run.best)["meta"]["iter"] == 2
    shutil.copy(own_shapes / "masks/val/0000.png", own_shapes / "masks/val/0001.png")
    train(SEGMENTER, resume=True, max_iters=4)
    assert [torch.load(f"{run.best}{end}")["meta"]["iter"] for end in ("", ".old")] == [4, 2]


def test_evaluate_is_independent_of_batch_size_and_config_source(own_shapes):
    anchors = {"model.rpn_head.anchor_generator.scales": [4]}
    run = train(
        DETECTOR,
        data=own_shapes,
        cfg_options=HIGH_LR_OPTIONS | anchors,
        **QUICK | {"max_iters": 40},
    )
    assert evaluate(run.best, DETECTOR, data=own_shapes) == run.metrics
    assert run.metrics["coco/bbox_mAP"] > 0
    other = write_config(
        DETECTOR, "model = dict(roi_head=dict(bbox_roi_extractor=dict(finest_scale=9)))"
    )
    with pytest.raises(InputError, match="finest_scale is 9, and was None in training"):
        evaluate(run.best, other, data=own_shapes)
    file = own_shapes / "images/val/0000.png"
    Image.open(file).crop((0, 0, 64, 160)).save(file)
    edit_json(own_shapes / "instances_val.json", lambda c: c["images"][0].update(height=160))
    scores = [
        evaluate(run.best, data=own_shapes, image_size=(64, 160), batch_size=n) for n in (1, 2)
    ]
    assert scores[0] == scores[1]


def test_tta_scales_follow_image_size(shapes, monkeypatch):
    from mmseg.models import EncoderDecoder

    run, sides, extract = train(SEGMENTER, data=shapes, **QUICK), set(), EncoderDecoder.extract_feat
    monkeypatch.setattr(
        EncoderDecoder, "extract_feat", lambda m, x: sides.add(x.shape[3]) or extract(m, x)
    )
    evaluate(run.best, data=shapes, tta=True, image_size=(32, 32))
    assert sides == {16, 24, 32, 40, 48, 56}


def test_predict_keeps_training_category_ids_and_user_heads(own_shapes, cli):
    edit_json(
        own_shapes / "instances_val.json",
        lambda c: [k.update(id=4 - k["id"]) for k in c["categories"]],
    )
    run = train(DETECTOR, data=own_shapes, cfg_options={"model.neck.type": "FPN"}, **QUICK)
    cli("predict", run.best, own_shapes / "images/val", "--out", "out")
    categories = json.loads(Path("out/predictions.json").read_text())["categories"]
    assert [(item["id"], item["name"]) for item in categories] == [
        (1, "disc"),
        (2, "square"),
        (3, "triangle"),
    ]
    assert type(Predictor(run.best).model.neck).__module__.startswith("mmdet")

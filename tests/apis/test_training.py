"""The train and test commands, on tiny models."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from swin_dense import SwinBackbone
from swin_dense.datasets.synthetic import write_shapes_dataset
from tests.helpers import (
    DETECTOR,
    HIGH_LR_FLAGS,
    ROOT,
    SEGMENTER,
    assert_same_weights,
    edit_json,
    mark_slow,
    read_log,
    read_state_dict,
)

BOTH = pytest.mark.parametrize("config", [DETECTOR, SEGMENTER], ids=["detector", "segmenter"])


def read_last_metrics(work_dir):
    rows = map(json.loads, Path(work_dir, "history.jsonl").read_text().splitlines())
    return [row["val"] for row in rows if "val" in row][-1]


@BOTH
def test_train_writes_reports_and_test_reproduces_metrics(config, command, cli, shapes, tmp_path):
    cli(*command(config, "--max-iters", 40, *HIGH_LR_FLAGS))
    run = tmp_path / "run"
    files = {
        "iter_40.pth",
        "best.pth",
        "last_checkpoint",
        config.name,
        "curves.png",
        "per_class.csv",
    }
    assert files <= {path.name for path in run.iterdir()}
    assert "eta:" in read_log(run) and "Effective batch 2" in read_log(run)
    checkpoint = (run / "last_checkpoint").read_text()
    cli(
        "test", config, checkpoint, "--data", shapes, "--out", "m/scores.json", "--show-dir", "seen"
    )
    scores = json.loads((tmp_path / "m/scores.json").read_text())
    assert scores["mIoU" if config == SEGMENTER else "coco/bbox_mAP"] > 0
    assert scores | {"loss": read_last_metrics(run)["loss"]} == read_last_metrics(run)
    assert len(list((tmp_path / "seen").iterdir())) == 3
    # The saved config needs no flags.
    cli("test", run / config.name, checkpoint, "--out", "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == scores


@pytest.mark.parametrize("is_persistent", [False, True])
def test_gradient_hook_skips_non_finite_step_and_stops_diverged_run(
    is_persistent, command, cli, monkeypatch
):
    from mmdet.models import MaskRCNN

    calls, parse = iter(range(999)), MaskRCNN.parse_losses

    def corrupt_loss(self, losses):
        loss, logged = parse(self, losses)
        step = next(calls)
        return loss * (torch.nan if step == 4 or (is_persistent and step > 4) else 1), logged

    monkeypatch.setattr(MaskRCNN, "parse_losses", corrupt_loss)
    output = cli(
        *command(DETECTOR, "--max-iters", 28, "--checkpoint-every", 4), status=2 * is_persistent
    )
    assert re.search(
        r"Lower the learning rate.*iter_4.pth" if is_persistent else "Step 5 is skipped", output
    )
    assert all(
        t.isfinite().all()
        for t in read_state_dict(Path("run/last_checkpoint").read_text()).values()
    )


def test_gradient_accumulation_equals_larger_batch(command, cli):
    # Plain SGD and a loss that averages over pixels, with nothing random or shared in a batch.
    Path("plain.py").write_text(
        f"_base_ = [{str(SEGMENTER)!r}]\n"
        "head = dict(norm_cfg=None, dropout_ratio=0)\n"
        "model = dict(backbone=dict(drop_path_rate=0), decode_head=head, auxiliary_head=head)\n"
        "optim_wrapper = dict(optimizer=dict(_delete_=True, type='SGD', lr=0.5, weight_decay=0))\n"
    )
    cli(*command("plain.py", "--max-iters", 3, "--batch-size", 16, work_dir="large"))
    cli(*command("plain.py", "--max-iters", 3, "--batch-size", 4, "--match-recipe"))
    assert "4 images x 4 accumulated" in read_log("run")
    torch.testing.assert_close(
        read_state_dict("run/iter_3.pth"), read_state_dict("large/iter_3.pth")
    )


def test_train_fine_tunes_other_classes_on_box_only_data(command, cli, own_shapes):
    cli(*command(DETECTOR, "--max-iters", 1, work_dir="first"))
    write_shapes_dataset(own_shapes, train=4, val=2, size=64, seed=1)
    for file in own_shapes.glob("*.json"):
        edit_json(file, lambda c: [a.update(segmentation=[]) for a in c["annotations"]])
        edit_json(file, lambda c: c["categories"].append(dict(id=9, name="=1+1")))
    (own_shapes / "instances_val.json").unlink()
    cli(
        *command(
            DETECTOR,
            "--max-iters",
            1,
            "--cfg-options",
            "load_from=first/iter_1.pth",
            data=own_shapes,
        )
    )
    assert "without its mask branch" in read_log("run")
    assert re.search(
        r"(?s)kept from the checkpoint: .*mask branch dropped, class layers", read_log("run")
    )
    assert not any("mask" in key for key in read_state_dict("run/iter_1.pth"))
    assert len(Path("run/held_out.txt").read_text().splitlines()) == 1
    assert "'=1+1" in Path("run/per_class.csv").read_text()
    assert "not trained on" in cli(
        "test", DETECTOR, "first/iter_1.pth", "--data", own_shapes, status=2
    )


def test_evaluate_matches_classes_by_name(command, cli, own_shapes):
    def table(work_dir):
        cli("test", "run/best.pth", "--data", own_shapes, "--work-dir", work_dir)
        return next(Path(work_dir).glob("*/per_class.csv")).read_text(encoding="utf-8-sig")

    cli(*command(DETECTOR, "--max-iters", 40, *HIGH_LR_FLAGS, data=own_shapes))
    before = table("before")
    for file in own_shapes.glob("*.json"):
        edit_json(file, lambda c: [item.update(id=-item["id"]) for item in c["categories"]])
        edit_json(
            file, lambda c: [a.update(category_id=-a["category_id"]) for a in c["annotations"]]
        )
    assert table("after") == before
    assert len({line.split(",")[1] for line in before.splitlines()[1:]} - {""}) > 1


@BOTH
def test_amp_matches_float32_and_tta_needs_segmenter(config, command, cli, shapes):
    cli(*command(config, "--max-iters", 3, "--amp"))
    cli(*command(config, "--max-iters", 3, work_dir="full"))
    assert read_last_metrics("run")["loss"] == pytest.approx(
        read_last_metrics("full")["loss"], rel=0.05
    )
    assert read_last_metrics("run")["loss"] != read_last_metrics("full")["loss"]
    test = ("test", config, "run/best.pth", "--data", shapes)
    cli(*test, "--amp")
    output = cli(*test, "--tta", "--show-dir", "seen", status=0 if config == SEGMENTER else 2)
    assert ("mIoU" if config == SEGMENTER else "segmentation") in output


def test_tensorboard_backend_receives_scalars(command, cli):
    cli(
        *command(
            SEGMENTER,
            "--max-iters",
            2,
            "--cfg-options",
            "visualizer.vis_backends.0.type=TensorboardVisBackend",
            "visualizer.name=board",
        )
    )
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(next(Path("run").glob("*/vis_data")))).Reload()
    assert {"loss", "mIoU", "val_loss"} <= set(events.Tags()["scalars"])


THREADS_AT_EXIT = """
import atexit, pathlib, torch
from swin_dense.compat.distributed import init_cpu_process_group
names = lambda: [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: print("gloo" in str(names())))
init_cpu_process_group()
cycle = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))]
cycle.append(cycle)
del cycle
print("gloo" in str(names()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_process_group_stops_threads_at_exit():
    alone = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    printed = subprocess.check_output(
        [sys.executable, "-c", THREADS_AT_EXIT], env=os.environ | alone
    )
    assert printed.split() == [b"True", b"False"]


@pytest.mark.slow
@pytest.mark.parametrize("find_unused", [False, True])
def test_torchrun_trains_resumes_and_matches_single_process_metrics(
    find_unused, command, cli, shapes
):
    config, options = (
        SEGMENTER,
        ["model.backbone.with_cp=True", f"find_unused_parameters={find_unused}"],
    )
    options += HIGH_LR_FLAGS[1:]
    if find_unused:
        options += ["model.backbone.frozen_stages=1"]
    else:
        # The neck ignores the first output, and the last stage never runs.
        config = DETECTOR
        options += ["model.neck.start_level=1", "model.backbone.frozen_stages=0"]
        options += ["model.backbone.out_indices=[0,1,2]", "model.neck.in_channels=[4,8,16]"]

    def torchrun(tool, *arguments):
        launcher = (
            "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
        )
        port = str(29640 + find_unused)
        line = [
            sys.executable,
            *launcher.split(),
            port,
            ROOT / f"tools/{tool}.py",
            *map(str, arguments),
        ]
        subprocess.run([*line, "--cfg-options", *options], check=True, timeout=200)

    torchrun(*command(config, "--max-iters", 40, "--checkpoint-every", 35))
    torchrun(*command(config, "--resume", "run/iter_35.pth", work_dir="resumed"))
    assert "2 devices" in read_log("run")
    assert_same_weights("resumed/iter_40.pth", "run/iter_40.pth")
    cli(
        "test",
        config,
        "run/best.pth",
        "--data",
        shapes,
        "--out",
        "one.json",
        "--cfg-options",
        *options,
    )
    scores = json.loads(Path("one.json").read_text())
    rows = map(json.loads, Path("run/history.jsonl").read_text().splitlines())
    best_step = torch.load("run/best.pth")["meta"]["iter"]
    (expected,) = (row["val"] for row in rows if "val" in row and row["step"] == best_step)
    assert scores.items() <= expected.items() and max(scores.values()) > 0


@pytest.mark.parametrize(
    ("config", "extra_arguments", "message"),
    [
        ("mask_rcnn_swin_x", [], "Did you mean"),
        (DETECTOR, ["--seed", 1], "more than once"),
        (DETECTOR, ["--pretrained", "absent.pth"], "absent.pth does not exist"),
        (DETECTOR, ["--cfg-options", "model.backbone.arch=tinny"], "Unknown arch"),
        (DETECTOR, ["--cfg-options", "model.backbone.depth=50"], "Did you mean 'depths'"),
        (DETECTOR, ["--cfg-options", "model.neck.num_out=5"], "num_out"),
        (DETECTOR, ["--cfg-options", "data_root=x"], "no effect"),
        (DETECTOR, ["--match-recipe", "--batch-size", 3], "divides 16"),
        (SEGMENTER, ["--batch-size", 1], "--batch-size 2"),
        (SEGMENTER, ["--pretrained", "v1.pth"], "seems to be SwinBackbone"),
        (
            DETECTOR,
            ["--pretrained", "v1.pth", "--cfg-options", "model.data_preprocessor.bgr_to_rgb=False"],
            "BGR",
        ),
        (
            DETECTOR,
            ["--pretrained", "v1.pth", "--cfg-options", "model.data_preprocessor.std=[1,1,1]"],
            "unscaled",
        ),
    ],
)
def test_train_reports_invalid_input_in_one_paragraph(
    config, extra_arguments, message, command, cli
):
    torch.save(SwinBackbone(embed_dims=4, depths=(1,), num_heads=(1,)).state_dict(), "v1.pth")
    output = cli(*command(config, "--max-iters", 1, *extra_arguments), status=2)
    assert message in output and output.count("\n") == 1
    assert not list(Path().glob("run/*.pth"))


@BOTH
def test_train_without_data_names_expected_directory(config, cli):
    output = cli("train", config, status=2)
    assert ("data/coco" if config == DETECTOR else "data/ade/ADEChallengeData2016") in output
    assert "--data" in output
    assert "nowhere does not exist" in cli("train", config, "--data", "nowhere", status=2)


@pytest.mark.parametrize(
    ("config", "name", "directory"),
    [
        (DETECTOR, "coco", "data/coco"),
        mark_slow(SEGMENTER, "ade20k", "data/ade/ADEChallengeData2016"),
    ],
)
def test_dataset_reader_matches_upstream_metrics_on_public_layouts(
    config, name, directory, shared, cli, monkeypatch
):
    def predict_shifted_boxes(self, inputs, samples):
        for sample in samples:
            truth = sample.gt_instances
            boxes = truth.bboxes + 2
            masks = torch.zeros(len(boxes), *sample.ori_shape, dtype=torch.bool)
            for mask, (left, top, right, bottom) in zip(masks, boxes.long(), strict=True):
                mask[top:bottom, left:right] = True
            scores = boxes.sum(1).round().sin().abs()
            sample.pred_instances = type(truth)(
                bboxes=boxes, labels=truth.labels, scores=scores, masks=masks
            )
        return samples

    monkeypatch.setattr("swin_dense.heads.MaskRCNN.predict", predict_shifted_boxes)
    shutil.copytree(shared / "data" / name, directory)
    cli("train", config, "--max-iters", 2, "--image-size", 64, 96, "--work-dir", "run")
    cli("test", config, "run/iter_2.pth", "--data", directory, "--out", "ours.json")
    scores = json.loads(Path("ours.json").read_text())
    assert scores.items() <= read_last_metrics("run").items() and min(scores.values()) > 0


def test_evaluate_rejects_incompatible_checkpoints(command, cli, shapes):
    cli(*command(SEGMENTER, "--max-iters", 1))
    torch.save(
        {k[9:]: v for k, v in read_state_dict("run/best.pth").items() if "backbone" in k},
        "bare.pth",
    )
    assert "lacks the heads" in cli("test", SEGMENTER, "bare.pth", "--data", shapes, status=2)
    assert "a segmenter" in cli("test", DETECTOR, "run/best.pth", "--data", shapes, status=2)
    cli(
        *command(SEGMENTER, "--max-iters", 1, "--cfg-options", "load_from=bare.pth", work_dir="new")
    )
    assert "left fresh: decode_head, auxiliary_head." in read_log("new")
    content = torch.load("run/best.pth")
    content["meta"]["swin_dense"]["format_version"] += 1
    torch.save(content, "newer.pth")
    assert "Upgrade" in cli("test", SEGMENTER, "newer.pth", "--data", shapes, status=2)


def test_saved_config_preserves_class_names_and_paths(command, cli, own_shapes):
    names = ['it\'s "a\\b"', "猫 $x$", "{{fileDirname}} {{_base_.model}}"]
    for file in own_shapes.glob("*.json"):
        edit_json(
            file, lambda c: [item.update(name=names[item["id"] - 1]) for item in c["categories"]]
        )
    data = shutil.move(own_shapes, "été's data")
    cli(*command(DETECTOR, "--max-iters", 1, "--show-dir", "seen", data=data))
    assert torch.load("run/best.pth")["meta"]["dataset_meta"]["classes"] == tuple(names)
    cli("test", f"run/{DETECTOR.name}", "run/best.pth")


def test_train_rejects_class_order_that_differs_from_annotations(cli, shapes):
    Path("own.py").write_text(
        f"_base_ = [{str(DETECTOR)!r}]\n"
        f"data = dict(data_root={str(shapes)!r}, ann_file='instances_val.json',\n"
        "    data_prefix=dict(img='images/val'), metainfo=dict(classes=('square', 'disc')))\n"
        "train_dataloader = val_dataloader = dict(dataset=data)\n"
        f"val_evaluator = dict(ann_file={str(shapes / 'instances_val.json')!r})\n"
    )
    assert "num_classes=80" in cli("train", "own.py", status=2)
    sizes = [f"model.roi_head.{head}_head.num_classes=2" for head in ("bbox", "mask")]
    assert "mislabel" in cli("train", "own.py", "--cfg-options", *sizes, status=2)


def test_documented_fcos_config_trains(cli, shapes):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-config.md").read_text(), re.S)[0]
    Path("fcos_swin.py").write_text(code)
    small = ("--image-size", 64, 64, "--max-iters", 1, "--pretrained", "none")
    assert "bbox_mAP" in cli("train", "fcos_swin.py", "--data", shapes, *small)

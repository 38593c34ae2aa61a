"""`swin-dense benchmark`."""

import csv
import json
import shlex
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config
from PIL import Image

from swin_dense.benchmark import runs
from swin_dense.benchmark.complexity import compute_complexity
from swin_dense.benchmark.report import format_latex, format_markdown
from swin_dense.benchmark.workload import Workload
from swin_dense.datasets import reader
from swin_dense.engine.hooks.report import read_history
from swin_dense.engine.runner import loops
from swin_dense.evaluation.image_statistics import load_image_statistics
from tests.helpers import DETECTOR, SEGMENTER, assert_same_weights, edit_json

QUICK_FLAGS = ("--image-size", 64, 64, "--rounds", 1)


def make_backbone_config(**backbone):
    return Config(dict(default_scope="mmdet", model=dict(backbone=backbone)))


def test_compute_complexity_counts_attention():
    config = make_backbone_config(type="PyramidBackbone", network="test_vit", strides=(16,))
    width, blocks, tokens = 64, 6, 1 + 20 * 20
    linear = tokens * blocks * (4 + 2 * 3) * width**2 + (tokens - 1) * 3 * 16**2 * width
    gmacs = compute_complexity(config, (320, 320), backbone_only=True)["gmacs"]
    assert gmacs * 1e9 == pytest.approx(linear + blocks * 2 * tokens**2 * width)


def test_compute_complexity_matches_published_swin_t():
    counts = compute_complexity(
        make_backbone_config(type="SwinBackbone"), (224, 224), backbone_only=True
    )
    assert counts["params"] == 27_520_698 and counts["gmacs"] == pytest.approx(4.5, rel=0.01)


def test_workload_fills_all_detection_slots():
    workload = Workload(Config.fromfile(DETECTOR))
    rows = {}
    roi_head = workload.model.roi_head
    # The mask head is not called as a module, but its convolutions are.
    layers = {"bbox_head": roi_head.bbox_head, "mask_head": roi_head.mask_head.convs[0]}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda _, x, name=name: rows.update({name: len(x[0])}))
    batch = workload.make_batch((64, 64), 1, objects=1)
    assert not len(workload.infer(batch)[0].pred_instances)
    workload.fill_detections(batch)
    workload.infer(batch)
    assert rows == {"bbox_head": 20, "mask_head": 10}
    workload.train(batch)
    assert rows["mask_head"] == 4


def test_benchmark_writes_every_output_format(cli):
    Path("=a|b.py").write_text(
        f"_base_ = [{str(DETECTOR)!r}]\nmodel = dict(backbone=dict(mlp_ratio=8))"
    )
    files = "t.md", "t.csv", "t.png"
    first, second = json.loads(
        cli("benchmark", DETECTOR, "=a|b.py", *QUICK_FLAGS, "--json", "--out", *files)
    )
    assert first["params_ratio"] == 1 < second["gmacs_ratio"] == second["gmacs"] / first["gmacs"]
    gmacs = [first[f"{name}_gmacs"] for name in ("backbone", "neck", "heads")]
    assert min(gmacs) > 0 and sum(gmacs) == pytest.approx(first["gmacs"])
    assert first["train_peak_mb"] > first["peak_mb"] > 4e-6 * first["params"]
    assert (
        r"| =a\|b " in Path("t.md").read_text() and "float32; batch 1" in Path("t.md").read_text()
    )
    rows = list(csv.DictReader(Path("t.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows[1]["config"] == "'=a|b" and float(rows[0]["images_per_s"]) == first["images_per_s"]
    assert Image.open("t.png").width > 500


def test_benchmark_sweep_returns_one_row_per_size(cli):
    flags = "--backbone-only", "--amp", "--no-training", "--rounds", 1, "--out", "sweep.svg"
    small, large = json.loads(cli("benchmark", SEGMENTER, "--sweep", 256, 512, *flags, "--json"))
    assert 3 < large["gmacs"] / small["gmacs"] <= 4 and large["precision"] == "bfloat16"
    assert small["latency_ms"] == pytest.approx(1000 / small["images_per_s"], rel=0.01)
    table = format_markdown([small, large])
    assert "latency, ms" in table and "±" not in table, "one round has no spread"


def interrupt_fourth_step(monkeypatch):
    """Return the list to which each training step appends its index."""
    steps, take_step = [], loops._run_step

    def interrupt_once(loop, *arguments):
        steps.append(loop.iter)
        if len(steps) == 4:
            raise KeyboardInterrupt
        take_step(loop, *arguments)

    monkeypatch.setattr(loops, "_run_step", interrupt_once)
    return steps


@pytest.mark.slow
def test_benchmark_resumes_interrupted_training(cli, own_shapes, monkeypatch):
    Path("twin.py").write_text(f"_base_ = [{str(DETECTOR)!r}]")
    command = "benchmark", DETECTOR, "twin.py", *QUICK_FLAGS, "--data", own_shapes, "--no-training"
    steps = interrupt_fourth_step(monkeypatch)
    cli(*command, "--max-iters", 2, status=130)
    table = cli(*command, "--max-iters", 2, "--out", "plot.png")
    assert steps == [0, 1, 0, 1, 1]
    assert "after step 2" in table and "one seed gives no interval" in table
    assert_same_weights(*Path().glob("work_dirs/benchmark/*/seed_0/iter_2.pth"))
    for checkpoint in Path().rglob("*.pth"):
        checkpoint.unlink()
    assert "differs in its max_iters" in cli(*command, "--max-iters", 3, status=2)
    labels = next(own_shapes.rglob("*val*.json"))
    edit_json(labels, lambda content: content["annotations"].pop())
    assert "differs in its data" in cli(*command, "--max-iters", 2, status=2)


def test_benchmark_compares_backbones_over_seeds(cli, shapes, monkeypatch):
    reads, read_directory = [], reader._read_directory
    monkeypatch.setattr(reader, "_read_directory", lambda *a: reads.append(a) or read_directory(*a))
    names = "test_resnet", "test_convnext"
    flags = *QUICK_FLAGS, "--data", shapes, "--max-iters", 2, "--no-training", "--seeds", 2
    command = "benchmark", SEGMENTER, "--backbones", *names, *flags
    steps = interrupt_fourth_step(monkeypatch)
    cli(*command, status=130)
    rows = json.loads(cli(*command, "--json"))
    assert steps == [0, 1, 0, 1, 1, 0, 1, 0, 1] and len(reads) == 2, "one read for each command"
    assert tuple(row["backbone"] for row in rows) == names
    assert "differs in its amp" in cli(*command, "--amp", status=2)
    directory = Path("work_dirs/benchmark/tiny_upernet")
    for name, row in zip(names, rows, strict=True):
        work_dirs = [directory / name / f"seed_{seed}" for seed in range(2)]
        values = [read_history(path)[-1]["val"]["mIoU"] for path in work_dirs]
        assert row["mIoU"] == pytest.approx(statistics.mean(values))
        assert 0 < row["mIoU_std"] == pytest.approx(statistics.stdev(values))
        for key, item in load_image_statistics(work_dirs[0] / "image_statistics.npz").items():
            (value,) = item.compute_metrics(np.ones((3, 1)))[""]
            assert value == pytest.approx(row[f"{key}_values"][0], abs=0.005)
    first, second = rows
    assert second["mIoU_diff_low"] < second["mIoU"] - first["mIoU"] < second["mIoU_diff_high"]
    assert r"\toprule" in (directory / "results.tex").read_text()
    record = json.loads((directory / "results.record.json").read_text())
    assert record["versions"]["torch"] == torch.__version__ and len(record["runs"]) == 4
    monkeypatch.setattr(runs, "train_model", None)
    repeated = json.loads(cli(*shlex.split(record["command"])[1:]))
    assert repeated[1]["mIoU_diff_high"] == second["mIoU_diff_high"]


def test_reports_escape_names_and_state_noise():
    row = dict(device="cpu", precision="float32", batch=1, backbone_only=True, height=32, width=32)
    row |= dict(params=1e6, gmacs=1, params_ratio=1, steps=9, seed=0, seeds=3, val_images=5)
    row |= dict(weights="w", mIoU=40, mIoU_std=1)
    interval = dict(mIoU_diff=-2, mIoU_diff_low=-3, mIoU_diff_high=-1, mIoU_within_noise=False)
    rows = [
        row | dict(config=r"[a_1]&\input{x}%"),
        row | interval | dict(config="worse"),
        row | interval | dict(config="same", mIoU_diff_high=1, mIoU_within_noise=True),
    ]
    latex = format_latex(rows)
    assert r"{[}a\_1{]}\&\textbackslash{}input\{x\}\% & 40.00 $\pm$ 1.00 \\" in latex
    assert r"worse & mIoU & $-$2.00 & $-$3.00 to $-$1.00 & lower \\" in latex
    assert r"worse & 1.0 & 1.00 & 1.0 \\" in latex
    worse, same = format_markdown(rows).splitlines()[-2:]
    assert "2.00 mIoU below" in worse and "more than noise" in worse and "within noise" in same


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--seeds", 3), "need --data"),
        ((DETECTOR, "--data", "."), "need --max-iters"),
        ((DETECTOR, "--backbones", "swin_t"), "takes one CONFIG"),
        (("--backbones", "swin_tt"), "Did you mean 'swin_t'"),
        (("--out", "table.xlsx"), "must end in"),
        (("--image-size", 64, 90000), "from 32 to 8192"),
    ],
)
def test_benchmark_rejects_invalid_flags(cli, flags, message):
    assert message in cli("benchmark", DETECTOR, *flags, status=2)

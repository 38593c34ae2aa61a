"""Stopping a run, and resuming it exactly."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from swin_dense.datasets import detection
from swin_dense.ops.cpu import autotune as cpu_autotune
from tests.helpers import DETECTOR, ROOT, SEGMENTER, assert_same_weights, inject_at_step, mark_slow


@pytest.mark.parametrize(
    ("config", "length", "last"),
    [
        (SEGMENTER, ["--max-iters", 9], "iter_9.pth"),
        (DETECTOR, ["--max-iters", 9, "--match-recipe", "--batch-size", 8], "iter_9.pth"),
        (DETECTOR, ["--cfg-options", "train_cfg.max_epochs=3"], "epoch_3.pth"),
    ],
)
@pytest.mark.parametrize("stop", [mark_slow(3), 5])
def test_resume_after_sigint_gives_same_weights(
    config, length, last, stop, command, cli, monkeypatch
):
    cli(*command(config, *length, work_dir="whole"))
    with monkeypatch.context() as patch:
        inject_at_step(patch, stop, lambda: signal.raise_signal(signal.SIGINT))
        cli(*command(config, *length), status=130)
    assert torch.load(Path("run/last_checkpoint").read_text())["meta"]["iter"] == stop + 1
    options = length if "--cfg-options" in length else []
    cli("train", config, "--work-dir", "run", "--resume", *options)
    assert_same_weights(f"run/{last}", f"whole/{last}")
    assert Path("run/history.jsonl").read_text() == Path("whole/history.jsonl").read_text()


@pytest.mark.parametrize(
    "sent", [mark_slow(signal.SIGKILL), mark_slow(signal.SIGINT), signal.SIGTERM]
)
def test_resume_after_group_signal_gives_same_weights_with_workers(sent, command, cli):
    length = ("--max-iters", 15, "--checkpoint-every", 1, "--cfg-options")
    length += ("default_hooks.checkpoint.max_keep_ckpts=-1",)
    cli(*command(SEGMENTER, *length, "train_dataloader.num_workers=0", work_dir="whole"))
    arguments = command(SEGMENTER, *length, "train_dataloader.num_workers=2")
    tool = [sys.executable, ROOT / "tools/train.py", *map(str, arguments[1:])]
    with subprocess.Popen(tool, start_new_session=True, stderr=subprocess.PIPE) as process:
        while not Path("run/iter_3.pth").exists():
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, sent)
        assert process.stderr.read().endswith(b"Interrupted.\n") == (sent != signal.SIGKILL)
    assert not Path("run/iter_15.pth").exists()
    cli(*arguments, "--resume")
    assert_same_weights("run/iter_15.pth", "whole/iter_15.pth")


def test_resume_keeps_cpu_algorithms(command, cli, monkeypatch):
    monkeypatch.setattr(cpu_autotune, "_chosen", None)
    monkeypatch.setattr(
        cpu_autotune,
        "autotune_cpu_algorithms",
        lambda: cpu_autotune.CpuAlgorithms(True, False, True),
    )
    cli(*command(SEGMENTER, "--max-iters", 1, "--device", "cpu"))
    monkeypatch.setattr(cpu_autotune, "autotune_cpu_algorithms", cpu_autotune.CpuAlgorithms)
    cpu_autotune.set_cpu_algorithms(cpu_autotune.CpuAlgorithms())
    cli(*command(SEGMENTER, "--max-iters", 2, "--device", "cpu", "--resume"))
    assert cpu_autotune.get_cpu_algorithms() == cpu_autotune.CpuAlgorithms(True, False, True)


def test_resume_skips_earlier_batches_and_extends_schedule(command, cli, monkeypatch):
    cli(*command(DETECTOR, "--max-iters", 20))
    loaded, prepare = [], detection.DetectionDataset.prepare_data
    monkeypatch.setattr(
        detection.DetectionDataset,
        "prepare_data",
        lambda self, i: loaded.append(self.split) or prepare(self, i),
    )
    cli(*command(DETECTOR, "--max-iters", 40, "--resume"))
    assert loaded.count("train") == 2 * 20
    cli(*command(DETECTOR, "--max-iters", 40, work_dir="whole"))
    groups = [torch.load(f"{d}/iter_40.pth")["optimizer"]["param_groups"] for d in ("run", "whole")]
    assert [g["lr"] for g in groups[0]] == [g["lr"] for g in groups[1]]


def test_checkpoint_hook_keeps_last_checkpoint_on_full_disk(command, cli, monkeypatch):
    def half_save(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    arguments = command(
        SEGMENTER,
        "--max-iters",
        4,
        "--checkpoint-every",
        1,
        "--cfg-options",
        "default_hooks.checkpoint.max_keep_ckpts=1",
    )
    with monkeypatch.context() as patch:
        inject_at_step(patch, 2, lambda: patch.setattr(torch, "save", half_save))
        assert "--resume" in cli(*arguments, status=2)
    assert [path.name for path in Path("run").glob("*.pth*")] == ["iter_2.pth"]
    cli(*arguments, "--resume")
    assert sorted(path.name for path in Path("run").glob("*.pth*")) == ["best.pth", "iter_4.pth"]


def test_train_protects_checkpoints_of_earlier_run(command, cli):
    cli(*command(SEGMENTER, "--max-iters", 2, "--checkpoint-every", 1))
    before = {path: path.read_bytes() for path in Path("run").glob("*.p*")}
    assert "--resume" in cli(*command(SEGMENTER, "--max-iters", 2), status=2)
    assert "earlier run" in cli(*command(SEGMENTER, "--resume", "run/iter_1.pth"), status=2)
    assert "batch was 2" in cli(*command(SEGMENTER, "--resume", "--batch-size", 3), status=2)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("config", [SEGMENTER, DETECTOR], ids=["segmenter", "detector"])
def test_resume_from_saved_config_keeps_best_metric_and_schedule(config, command, cli):
    length = "--max-iters", 2, "--checkpoint-every", 1
    cli(*command(config, *length, "--show-dir", "drawn", "--cfg-options", "cuda_graphs=False"))
    content = torch.load("run/best.pth")
    content["meta"]["swin_dense"]["best_metric"] = 101.0
    torch.save(content, "run/best.pth")
    assert "schedule differs" not in cli("train", f"run/{config.name}", "--resume")
    cli("train", f"run/{config.name}", "--resume", "--max-iters", 3)
    assert Path("run/iter_3.pth").is_file() and not Path("run/best.pth.old").exists()
    assert torch.load("run/best.pth")["meta"]["swin_dense"]["best_metric"] == 101.0

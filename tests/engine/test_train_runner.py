"""Saving a checkpoint and reporting the cause when a run stops early."""

import errno
import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from swin_dense import InputError, Predictor, train
from swin_dense.engine.runner import resume
from swin_dense.results.writers import ImageWriter
from tests.helpers import DETECTOR, SEGMENTER, inject_at_step, read_state_dict

SMALL = dict(image_size=(64, 64), seed=0, work_dir="run")


def kill_worker(_):
    multiprocessing.active_children()[0].kill()
    time.sleep(5)


def make_raiser(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize(
    ("action", "workers", "cause"),
    [
        (lambda root: os.truncate(root / "images/train/0003.png", 100), 0, "0003.png"),
        (lambda root: os.remove(root / "images/train/0003.png"), 1, "0003.png"),
        (kill_worker, 1, "killed"),
        (make_raiser(OSError(errno.ENOSPC, "No space left on device")), 0, "No space left"),
        (make_raiser(torch.OutOfMemoryError()), 0, "--batch-size"),
        (make_raiser(ZeroDivisionError("oops")), 0, "error.log"),
    ],
)
def test_train_runner_saves_checkpoint_on_failure(action, workers, cause, own_shapes, monkeypatch):
    inject_at_step(monkeypatch, 3, lambda: action(own_shapes))
    options = {"train_dataloader.num_workers": workers}
    with pytest.raises(InputError, match=f"{cause}.*--resume") as caught:
        train(SEGMENTER, data=own_shapes, max_iters=50, cfg_options=options, **SMALL)
    (saved,) = Path("run").glob("*.pth")
    assert torch.load(saved)["meta"]["iter"] >= 3 and "\n" not in str(caught.value)


def test_resume_accepts_removed_training_image(own_shapes):
    train(SEGMENTER, data=own_shapes, max_iters=2, **SMALL)
    for type_name in ("images", "masks"):
        os.remove(own_shapes / type_name / "train/0003.png")
    assert train(SEGMENTER, resume=True, max_iters=4, work_dir="run").last.name == "iter_4.pth"


def test_gradient_hook_restores_batch_norm_after_nan_batch(shapes, monkeypatch):
    from mmseg.models import EncoderDecoder

    calls, extract = iter(range(99)), EncoderDecoder.extract_feat
    monkeypatch.setattr(
        EncoderDecoder, "extract_feat", lambda m, x: extract(m, x / (next(calls) != 1) * x.sign())
    )
    run = train(SEGMENTER, data=shapes, max_iters=4, **SMALL)
    assert all(tensor.isfinite().all() for tensor in read_state_dict(run.last).values())


def test_resume_skips_damaged_checkpoint_among_three_kept(shapes):
    train(SEGMENTER, data=shapes, max_iters=5, checkpoint_every=1, **SMALL)
    assert sorted(path.stem for path in Path("run").glob("*.pth")) == [
        "best",
        "iter_3",
        "iter_4",
        "iter_5",
    ]
    expected = read_state_dict("run/iter_5.pth")
    for name in ("iter_5", "best"):
        os.truncate(f"run/{name}.pth", 5000)
    run = train(SEGMENTER, resume=True, work_dir="run")
    for path in (run.last, run.best):
        torch.testing.assert_close(read_state_dict(path), expected, rtol=0, atol=0)


def test_lock_work_dir_detects_checkpoints_written_while_waiting(shapes, monkeypatch):
    lock_work_dir = resume.lock_work_dir

    def after_another_run(work_dir, stamps):
        work_dir.mkdir()
        (work_dir / "iter_1.pth").write_text("other run")
        return lock_work_dir(work_dir, stamps)

    monkeypatch.setattr(resume, "lock_work_dir", after_another_run)
    with pytest.raises(InputError, match="Another run"):
        train(SEGMENTER, data=shapes, max_iters=1, **SMALL)
    assert Path("run/iter_1.pth").read_text() == "other run"


def test_predict_marks_interrupted_output_and_keeps_earlier_output(shapes, cli, monkeypatch):
    best = train(DETECTOR, data=shapes, max_iters=1, **SMALL).best
    command = "predict", best, shapes / "images/train", "--overwrite", "--out"
    cli(*command, "old")
    write = ImageWriter.write

    def interrupting(self, path, prediction):
        if path.name == "0002.png":
            os.kill(os.getpid(), signal.SIGTERM)
        write(self, path, prediction)

    monkeypatch.setattr(ImageWriter, "write", interrupting)
    cli(*command, "old", status=130), cli(*command, "new", status=130)
    for name, is_whole in (
        ("old/predictions", True),
        ("old/predictions.partial", False),
        ("new/predictions", False),
    ):
        content = json.loads(Path(f"{name}.json").read_text())
        assert content["info"]["complete"] == is_whole == (len(content["images"]) == 7)


def test_predict_errors_name_their_cause(shapes, cli, monkeypatch):
    best = train(SEGMENTER, data=shapes, max_iters=1, **SMALL).best
    Path("empty").mkdir()
    Path("clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    for path, cause in (
        ("clip.mp4", "not an image"),
        ("empty", "directory"),
        ("none.png", "No such"),
    ):
        with pytest.raises(InputError, match=cause):
            Predictor(best)(path)
    monkeypatch.setattr(os, "fsync", make_raiser(OSError(errno.ENOSPC, "No space left on device")))
    assert "disk is full (out/labels/" in cli(
        "predict", best, shapes / "images/val", "--out", "out", status=2
    )

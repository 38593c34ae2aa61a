"""The Python functions, the flags that they share with the commands, and the package's layers."""

import gc
import inspect
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from mmengine.logging import MMLogger
from mmengine.registry import MODELS, DefaultScope

import swin_dense
from swin_dense import InputError, check_data, evaluate, train
from swin_dense.cli import main
from tests.helpers import (
    DETECTOR,
    HIGH_LR_OPTIONS,
    ROOT,
    SEGMENTER,
    edit_json,
    mark_slow,
    write_config,
)

SMALL = dict(image_size=(64, 64), seed=0)


@pytest.mark.parametrize(("config", "key"), [(DETECTOR, "coco/bbox_mAP"), (SEGMENTER, "mIoU")])
def test_evaluate_reproduces_training_metrics_without_config(config, key, shapes, cli):
    run = train(config, data=shapes, max_iters=40, cfg_options=HIGH_LR_OPTIONS, **SMALL)
    assert run.best == run.work_dir / "best.pth" and run.last.name == "iter_40.pth"
    assert evaluate(run.best, data=shapes) == run.metrics and run.metrics[key] > 0
    assert "--data DIR" in cli("test", run.best, status=2)
    assert key in cli("test", config, "--data", shapes, run.best)


def test_train_rereads_data_and_restores_global_state(own_shapes):
    def state():
        scope, handler = DefaultScope.get_current_instance(), signal.getsignal(signal.SIGINT)
        generators = random.getstate(), torch.get_rng_state().tolist()
        return scope, handler, generators, gc.isenabled(), MMLogger.get_current_instance()

    before = state()
    with torch.no_grad():
        first = train(DETECTOR, data=own_shapes, max_iters=1, work_dir="first", **SMALL)
    for file in own_shapes.glob("*.json"):
        edit_json(file, lambda content: content["categories"][0].update(name="ring"))
    assert state() == before
    with ThreadPoolExecutor(1) as thread:
        options = dict(data=own_shapes, max_iters=1, work_dir="second", **SMALL)
        second = thread.submit(train, DETECTOR, **options).result()
    names = [torch.load(run.best)["meta"]["dataset_meta"]["classes"][0] for run in (first, second)]
    assert names == ["disc", "ring"] and check_data(own_shapes)["classes"][0] == "ring"
    for run in (first, second):
        (scalars,) = run.work_dir.glob("*/vis_data/scalars.json")
        assert scalars.read_text().count("val_loss") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_iter=5), "Did you mean 'max_iters'"),
        (dict(max_iters=0), "--max-iters cannot be 0"),
        (dict(image_size=64), "expected 2 values"),
        (dict(amp="yes"), "True or False"),
        (dict(cfg_options="a=1"), "KEY=VALUE"),
        (dict(cfg_options={"model.type": "ResNet"}), "not a detector, a segmenter or a point"),
    ],
)
def test_train_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        train(DETECTOR, **options)


def test_translate_build_errors_propagates_bug_in_user_module(shapes):
    class BuggyNeck(torch.nn.Module):
        def __init__(self, **_):
            len(5)

    MODELS.register_module(module=BuggyNeck, force=True)
    with pytest.raises(TypeError, match="has no len"):
        train(DETECTOR, data=shapes, cfg_options={"model.neck.type": "BuggyNeck"})


def test_help_lists_every_keyword_without_importing_torch():
    code = "import sys, atexit; from swin_dense.cli import main\n"
    code += "atexit.register(lambda: print({'torch', 'numpy', 'mmengine'} & set(sys.modules)))\n"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{code}main(['train', '-h'])"], text=True
    )
    keywords = list(inspect.signature(train).parameters)[1:]
    assert len(keywords) > 10 and all(f"--{name.replace('_', '-')}" in printed for name in keywords)
    assert printed.endswith("set()\n")


@pytest.mark.parametrize(
    "first",
    [
        "swin_dense",
        mark_slow("swin_dense.weights.load"),
        mark_slow("swin_dense.compat.precision"),
        "mmengine",
    ],
)
def test_backbones_are_registered_in_any_import_order(first):
    code = f"import {first}, swin_dense; from mmengine import MODELS\n"
    code += "assert MODELS.get('SwinBackbone')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_readme_example_runs(shapes):
    code = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    code = code.replace('"mask_rcnn_swin_t"', repr(str(DETECTOR))).replace("DIR", str(shapes))
    code = code.replace("max_iters=500", "max_iters=1, image_size=(64, 64)")
    exec(code.replace("photo.jpg", str(shapes / "images/val/0000.png")), {})
    assert Path("result.jpg").is_file()
    assert swin_dense.__version__ in (ROOT / "CHANGELOG.md").read_text()


def test_api_expands_home_directory_in_every_path(own_shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_config(SEGMENTER)
    options = dict(data="~/data", work_dir="~/run", show_dir="~/drawn", **SMALL)
    train("~/own.py", max_iters=1, **options)
    run = train("~/own.py", max_iters=2, resume="~/run/iter_1.pth", **options)
    evaluate(
        "~/run/best.pth", data="~/data", out="~/metrics.json", cfg_options={"work_dir": "~/test"}
    )
    assert run.work_dir == tmp_path / "run" and not Path("~").exists()
    assert {"drawn", "metrics.json", "test"} <= {path.name for path in tmp_path.iterdir()}


def test_cli_exits_silently_when_stdout_is_closed(shapes, monkeypatch, capsys):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert main(["check-data", str(shapes)]) == 128 + signal.SIGPIPE
    assert "Error" not in capsys.readouterr().err

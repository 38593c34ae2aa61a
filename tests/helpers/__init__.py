import json
from pathlib import Path

import pytest
import torch

from swin_dense.backbones.backends.autotune_worker import randomize_parameters
from swin_dense.engine.runner import loops

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
DETECTOR = ROOT / "tests/configs/tiny_mask_rcnn.py"
SEGMENTER = ROOT / "tests/configs/tiny_upernet.py"
# With this learning rate a tiny model's metric exceeds zero within 40 steps.
HIGH_LR_OPTIONS = {"optim_wrapper.optimizer.lr": 0.01}
HIGH_LR_FLAGS = ("--cfg-options", "optim_wrapper.optimizer.lr=0.01")
SMALL_BACKBONE = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(2, 2, 4, 4))


def mark_slow(*values):
    """Return a parametrize case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def randomize_module(module):
    return randomize_parameters(module).eval() or module


def assert_close(actual, expected, tolerance=1e-4, name=""):
    """Assert that the maximum error is within `tolerance` of the maximum of `|expected|`."""
    assert actual.shape == expected.shape, name
    error = (actual.double() - expected.double()).abs().max()
    assert error <= tolerance * expected.abs().max(), f"{name}: {error} of {expected.abs().max()}"


def assert_all_close(actual, expected, tolerance=1e-4):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, name=f"output {index}")


def run_backward(outputs):
    generator = torch.Generator().manual_seed(1)
    sum(
        (out * torch.randn(out.shape, generator=generator).to(out)).sum() for out in outputs
    ).backward()


def get_gradients(module):
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


def read_state_dict(path):
    return torch.load(path)["state_dict"]


def read_log(work_dir):
    return "".join(path.read_text() for path in sorted(Path(work_dir).glob("*/*.log")))


def read_table_rows(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def write_config(base, *lines):
    Path("own.py").write_text("\n".join([f"_base_ = [{str(base)!r}]", *lines]))
    return "own.py"


def assert_same_weights(a, b):
    torch.testing.assert_close(read_state_dict(a), read_state_dict(b), rtol=0, atol=0)


def inject_at_step(monkeypatch, step, action):
    """Call `action` before training iteration `step`."""
    take_step = loops._run_step

    def wrapper(loop, *arguments):
        if loop.iter == step:
            action()
        take_step(loop, *arguments)

    monkeypatch.setattr(loops, "_run_step", wrapper)

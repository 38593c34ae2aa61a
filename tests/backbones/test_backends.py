"""Backend selection: autotuning, and the modifications that make layers run as modules."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from swin_dense import SwinBackbone, SwinV2Backbone
from swin_dense.backbones.backends import autotune
from swin_dense.ops import triton as triton_ops
from tests.helpers import ROOT, SMALL_BACKBONE, assert_all_close, mark_slow, randomize_module

BOTH_BACKBONES = pytest.mark.parametrize("backbone_class", [SwinBackbone, SwinV2Backbone])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def run_autotune(tmp_path, monkeypatch):
    """Return a function that calls `autotune_backends` without its in-process cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("WORKER_START_LOG", str(tmp_path / "started"))
    monkeypatch.setattr(
        autotune, "_COMMAND", (sys.executable, ROOT / "tests/scripts/faulty_autotune_worker.py")
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU A")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))

    def run(*candidates, backbone_class=SwinBackbone, dtype=torch.float32):
        options = backbone_class(
            embed_dims=16, depths=(2,), num_heads=(1,), window_size=4
        ).selector.signature[0]
        case = options, candidates, DEVICE, dtype, dtype != torch.float32
        return autotune.autotune_backends.__wrapped__(*case)

    return run


@pytest.mark.parametrize(
    ("backbone_class", "dtype"),
    [(SwinBackbone, torch.float32), mark_slow(SwinV2Backbone, torch.float16)],
)
def test_autotune_ranks_only_correct_backends(backbone_class, dtype, run_autotune):
    correct = "reference", "sdpa", "slow", "kernel", "fused"
    incorrect = "unshifted", "padded_with_zeros", "wrong_gradient", "not_a_number"
    result = run_autotune(
        *incorrect,
        "raising",
        *correct,
        "crashing",
        "hanging",
        backbone_class=backbone_class,
        dtype=dtype,
    )
    for training in (False, True):
        ranking = result.rank_backends(training)
        assert set(ranking) == set(correct) and ranking.index("sdpa") < ranking.index("slow")
    assert all("is wrong by" in result.errors[name] for name in incorrect)
    assert "out of resources" in result.errors["raising"]
    assert "crashed" in result.errors["crashing"]


def test_autotune_timeout_is_cached_across_concurrent_calls(run_autotune, monkeypatch):
    monkeypatch.setattr(autotune, "TIMEOUT_SECONDS", 20)
    start = time.monotonic()
    # As the processes of a distributed run do.
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: run_autotune("sdpa", "hanging"), range(2))
    assert time.monotonic() - start < 100 and Path("started").read_text() == "x"
    assert first == second == run_autotune("sdpa", "hanging")
    assert first.rank_backends(True) == ("sdpa",) and "did not finish" in first.errors["hanging"]


def test_autotune_caches_per_gpu_and_only_if_worker_started(run_autotune, monkeypatch, capsys):
    def set_worker_report(text):
        script = f"import sys; open(sys.argv[2], 'w').write({text!r})"
        monkeypatch.setattr(autotune, "_COMMAND", (sys.executable, "-c", script))

    monkeypatch.setattr(autotune, "print_log", lambda message, **_: print(message))
    set_worker_report("")
    assert run_autotune("fused").rank_backends(True) == ("sdpa",)
    assert "up to 300 s" in capsys.readouterr().out
    set_worker_report('{"name": "fused", "seconds": [1, 2]}\n')
    assert run_autotune("fused").rank_backends(True) == ("fused",)
    set_worker_report("")
    assert run_autotune("fused").rank_backends(True) == ("fused",)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU B")
    assert run_autotune("fused").rank_backends(True) == ("sdpa",)


def test_autotune_runs_with_unwritable_home(run_autotune, monkeypatch):
    Path("home").touch()
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    for name in ("XDG_CACHE_HOME", "TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert set(run_autotune("reference", "sdpa").rank_backends(False)) == {"reference", "sdpa"}


def test_triton_is_unsupported_below_compute_capability_8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "8.0" in triton_ops.get_unsupported_reason(torch.device("cuda"), torch.float16, 7, 32)


@BOTH_BACKBONES
def test_forward_hooks_receive_whole_maps_once(backbone_class):
    backbone, images = (
        randomize_module(backbone_class(**SMALL_BACKBONE)),
        torch.randn(2, 3, 250, 370),
    )
    block, shapes = backbone.stages[0].blocks[1], []
    with torch.no_grad():
        expected = backbone(images)
        for layer in (block.norm1, block.attention.qkv, block.attn, *block.mlp_layers, block):
            hook = layer.register_forward_hook(lambda _, __, out: shapes.append(out.shape[:3]))
            assert_all_close(backbone(images), expected)
            hook.remove()
    assert shapes == [(2, 63, 93)] * 6
    assert "CPU backend" in backbone.describe_backend(images)


@BOTH_BACKBONES
def test_dynamic_quantization_changes_outputs(backbone_class):
    backbone, images = randomize_module(backbone_class(**SMALL_BACKBONE)), torch.randn(1, 3, 70, 90)
    quantized = torch.ao.quantization.quantize_dynamic(backbone, {nn.Linear})
    assert not any(type(layer) is nn.Linear for layer in quantized.modules())
    actual, expected = quantized(images)[0], backbone(images)[0]
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.2

"""CPU linear layers, and the choice of matrix library."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from swin_dense.ops.cpu import autotune as cpu_autotune
from swin_dense.ops.cpu import linear
from tests.helpers import assert_all_close


@pytest.mark.parametrize("onednn", [False, True])
def test_linear_matches_pytorch_with_either_library(onednn, monkeypatch):
    monkeypatch.setattr(cpu_autotune, "_chosen", cpu_autotune.CpuAlgorithms(*[onednn] * 3))
    x, *layer = leaves = [torch.randn(s).requires_grad_() for s in ((3, 40, 9), (5, 9), (5,))]
    outputs = linear.linear(*leaves, True), nn.functional.linear(nn.functional.gelu(x), *layer)
    assert_all_close(*([y, *torch.autograd.grad(y.sin().sum(), leaves)] for y in outputs), 1e-5)


@pytest.mark.parametrize(
    ("onednn_seconds", "is_selected"), [(0.5, True), (1.0, False), (1.6, False)]
)
def test_autotune_selects_faster_matrix_library(onednn_seconds, is_selected, monkeypatch):
    times = {"False": SimpleNamespace(best=1.0), "True": SimpleNamespace(best=onednn_seconds)}
    monkeypatch.setattr(cpu_autotune, "time_interleaved", lambda *_: times)
    assert set(cpu_autotune._measure_algorithms()) == {
        is_selected and torch.backends.mkldnn.is_available()
    }

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from swin_dense.ops.cpu import autotune as cpu_autotune
from swin_dense.ops.cpu import winograd
from swin_dense.ops.cpu.layers import Conv2d
from tests.helpers import assert_all_close, assert_close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def winograd_calls(monkeypatch):
    """Enable every algorithm, and collect the input shapes of `winograd.convolve`."""
    monkeypatch.setattr(
        cpu_autotune,
        "_chosen",
        cpu_autotune.CpuAlgorithms(*[True] * len(cpu_autotune.CpuAlgorithms._fields)),
    )
    shapes, convolve = [], winograd.convolve
    monkeypatch.setattr(
        winograd, "convolve", lambda x, *rest: shapes.append(x.shape) or convolve(x, *rest)
    )
    return shapes


def make_feature_map(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(16, 14, 14), (45, 6, 5), (31, 1, 2)])
def test_winograd_keeps_the_maps_of_a_mosaic_apart(shape):
    x, weight = make_feature_map(shape[0], 3, *shape[1:]), torch.randn(5, 3, 3, 3)
    pixels = x.permute(0, 2, 3, 1)
    assert winograd._plan_mosaics(pixels.shape)[0] > 1
    kernel = winograd.transform_kernel(weight, winograd.count_band_tiles(pixels.shape))
    actual = winograd.convolve(pixels, kernel)
    assert_close(actual.permute(0, 3, 1, 2), F.conv2d(x, weight, padding=1), 1e-5)
    expected = nn.grad.conv2d_weight(x, weight.shape, actual.permute(0, 3, 1, 2), padding=1)
    assert_close(winograd.compute_kernel_gradient(pixels, actual, False), expected, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_winograd_matches_conv2d_at_any_size(seed):
    randint = random.Random(seed).randint
    batch, height, width, channels, outputs = (randint(1, n) for n in (9, 40, 40, 9, 9))
    x, grad = (torch.randn(batch, height, width, n) for n in (channels, outputs))
    weight, bias = torch.randn(outputs, channels, 3, 3, requires_grad=True), torch.randn(outputs)
    expected = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)
    kernel = winograd.transform_kernel(weight.detach(), winograd.count_band_tiles(x.shape))
    assert_close(winograd.convolve(x, kernel, bias), expected, 1e-5)
    actual = winograd.compute_kernel_gradient(x, grad, onednn=seed % 2)
    assert_close(actual, torch.autograd.grad(expected, weight, grad)[0], 1e-5)


@pytest.mark.parametrize("second_order", [False, True])
def test_conv2d_gradients_match_pytorch(second_order, winograd_calls):
    layer, x = Conv2d(256, 256, 3, padding=1), make_feature_map(2, 256, 63, 67).requires_grad_()
    results = []
    for y in (layer(x), F.conv2d(x, layer.weight, layer.bias, padding=1)):
        leaves = x, layer.weight, layer.bias
        grads = torch.autograd.grad(y.sin().sum(), leaves, create_graph=second_order)
        if second_order:
            grads = torch.autograd.grad(grads[0].square().sum(), leaves)
        results.append([y, *grads])
    assert winograd_calls
    assert_all_close(*results, 3e-5)


@torch.no_grad()
def test_kernel_cache_is_invalidated_by_weight_change(winograd_calls):
    layer, x = Conv2d(256, 256, 3, padding=1, bias=False), make_feature_map(1, 256, 32, 32)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert_all_close([layer(x), copy.deepcopy(layer)(x)], [2 * before] * 2, 1e-5)
    assert len(winograd_calls) == 3


@torch.no_grad()
def test_conv2d_skips_winograd_if_small_narrow_or_traced(winograd_calls):
    wide, x = Conv2d(256, 256, 3, padding=1), make_feature_map(1, 256, 32, 32)
    wide(make_feature_map(1, 256, 13, 21))
    Conv2d(64, 64, 3, padding=1)(make_feature_map(1, 64, 128, 128))
    with torch.autocast("cpu"):
        wide(x[..., :16])
    assert "conv2d" in str(torch.export.export(nn.Sequential(wide), (x,)).graph)
    with FlopCounterMode(display=False) as counter:
        wide(x)
    assert counter.get_total_flops() == 2 * wide.weight.numel() * 32 * 32 and not winograd_calls

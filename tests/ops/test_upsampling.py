"""Operators with a fused bilinear upsampling."""

import pytest
import torch
import torch.nn.functional as F

from swin_dense.ops import cross_entropy, upsampling
from tests.helpers import assert_close


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sizes", [[(9, 14), (5, 7), (1, 2)], [(131, 260), (66, 130), (17, 33)]])
def test_convolve_upsampled_matches_interpolate_then_conv2d(sizes, aligned):
    maps = [torch.randn(2, 2 + n, *size).double().requires_grad_() for n, size in enumerate(sizes)]
    layer = torch.nn.Conv2d(9, 4, 3).double()
    actual, weight = upsampling.convolve_upsampled(maps, layer, aligned), layer.weight
    resized = [F.interpolate(x, sizes[0], mode="bilinear", align_corners=aligned) for x in maps]
    expected = F.conv2d(torch.cat(resized, dim=1), weight, padding=1)
    assert_close(actual, expected, 1e-12)
    grad_output = torch.randn_like(expected)
    pairs = (torch.autograd.grad(out, [weight, *maps], grad_output) for out in (actual, expected))
    for pair in zip(*pairs, strict=True):
        assert_close(*pair, 1e-12)


@pytest.mark.parametrize(("coarse", "fine"), [((5, 7), (19, 27)), ((75, 40), (300, 157))])
@pytest.mark.parametrize(
    "compute", [cross_entropy._compute_in_bands, cross_entropy._compute_whole_batch]
)
def test_upsampled_cross_entropy_matches_interpolate_then_loss(coarse, fine, compute, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_compute_in_bands", compute)
    logits = (5 * torch.randn(2, 21, *coarse)).double().requires_grad_()
    labels = torch.randint(22, (2, *fine))
    actual, counts = cross_entropy.UpsampledCrossEntropy.apply(
        logits, labels, 21, False, 0.4, cross_entropy.compute_cross_entropy
    )
    upsampled = F.interpolate(logits, fine, mode="bilinear")
    expected = 0.4 * F.cross_entropy(upsampled, labels, ignore_index=21, reduction="sum")
    assert_close(actual, expected, 1e-12)
    assert labels.numel() - counts.sum() == (upsampled.argmax(1) == labels).sum()
    assert counts[1] == (labels == 21).sum()
    assert_close(*(torch.autograd.grad(3 * loss, logits)[0] for loss in (actual, expected)), 1e-12)

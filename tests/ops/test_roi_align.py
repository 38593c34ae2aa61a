"""RoIAlign against torchvision's."""

import numpy as np
import pytest
import torch
import torchvision

from swin_dense.ops.roi_align import roi_align
from tests.helpers import assert_close


@pytest.mark.parametrize("seed", range(6))
def test_roi_align_matches_torchvision(seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(1, 60, 2).tolist()
    features = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    corners = random.uniform(-20, 2 * max(height, width), (40, 2))
    sides = np.exp(random.uniform(-3, 5, (40, 2))) * (random.random((40, 2)) > 0.05)
    rois = torch.tensor(np.c_[random.integers(2, size=40), corners, corners + sides])
    size, samples = (7, 3 + seed), (0, 2)[seed % 2]
    actual = roi_align(features, rois, size, 0.5, samples).permute(0, 3, 1, 2)
    expected = torchvision.ops.roi_align(features, rois, size, 0.5, samples, aligned=True)
    assert_close(actual, expected, 1e-12)
    grad_output = torch.randn_like(expected)
    assert_close(
        *(torch.autograd.grad(out, features, grad_output)[0] for out in (actual, expected)), 1e-12
    )

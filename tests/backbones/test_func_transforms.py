"""The backbones under `torch.func` and forward-mode differentiation."""

import pytest
import torch
from torch.autograd import forward_ad

from swin_dense import SwinBackbone, SwinV2Backbone
from swin_dense.ops.cpu import autotune
from tests.helpers import SMALL_BACKBONE, assert_all_close, assert_close, randomize_module

pytestmark = pytest.mark.parametrize("backbone_class", [SwinBackbone, SwinV2Backbone])


@pytest.mark.parametrize("backend", ["auto", "reference", "sdpa"])
def test_vmap_matches_batched_forward(backbone_class, backend):
    backbone = randomize_module(backbone_class(**SMALL_BACKBONE, backend=backend))
    images = torch.randn(2, 3, 37, 50)
    outputs = torch.func.vmap(backbone)(images[:, None])
    assert_all_close([output[:, 0] for output in outputs], backbone(images))


@pytest.mark.parametrize("with_cp", [False, True])
def test_per_sample_gradients_match_backward(backbone_class, with_cp):
    options = dict(drop_path_rate=0, with_cp=with_cp, use_abs_pos_embed=True)
    backbone = randomize_module(backbone_class(**SMALL_BACKBONE, **options)).double().train()
    parameters, images = dict(backbone.named_parameters()), torch.randn(2, 1, 3, 37, 50).double()

    def compute_loss(parameters, image):
        outputs = torch.func.functional_call(backbone, parameters, image)
        return sum(output.sin().sum() for output in outputs)

    actual = torch.func.vmap(torch.func.grad(compute_loss), (None, 0))(parameters, images)
    expected = torch.autograd.grad(compute_loss(parameters, images[1]), list(parameters.values()))
    torch.testing.assert_close([gradient[1] for gradient in actual.values()], list(expected))


def test_vmap_over_stacked_parameters_matches_each_model(backbone_class):
    models = [randomize_module(backbone_class(**SMALL_BACKBONE)) for _ in range(2)]
    images = torch.randn(1, 3, 37, 50)
    outputs = torch.func.vmap(lambda state: torch.func.functional_call(models[0], state, images))(
        torch.func.stack_module_state(models)
    )
    assert_all_close([output[1] for output in outputs], models[1](images))


def test_forward_mode_matches_finite_difference(backbone_class):
    backbone = randomize_module(backbone_class(**SMALL_BACKBONE)).double()
    images, tangent = torch.randn(2, 1, 3, 37, 50).double()
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(backbone(forward_ad.make_dual(images, tangent))[-1]).tangent
    above, below = (backbone(images + step * tangent)[-1] for step in (1e-6, -1e-6))
    assert_close(actual, (above - below) / 2e-6)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_batched_backward_matches_separate_backward(backbone_class, backend, monkeypatch):
    monkeypatch.setattr(
        autotune, "_chosen", autotune.CpuAlgorithms(*[torch.backends.mkldnn.is_available()] * 3)
    )
    backbone = randomize_module(backbone_class(**SMALL_BACKBONE, backend=backend))
    images = torch.randn(1, 3, 37, 50, requires_grad=True)
    output = backbone(images)[-1]
    cotangents = torch.randn(2, *output.shape)

    def compute_gradient(cotangent, **options):
        return torch.autograd.grad(output, images, cotangent, retain_graph=True, **options)[0]

    expected = torch.stack([compute_gradient(cotangent) for cotangent in cotangents])
    assert_close(compute_gradient(cotangents, is_grads_batched=True), expected)
    assert_close(torch.func.vmap(compute_gradient)(cotangents), expected)

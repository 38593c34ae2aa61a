import pytest
import torch

from swin_dense.ops import reference, sdpa
from swin_dense.ops.cpu.attention import rescale_queries_and_keys
from tests.helpers import assert_all_close


@pytest.mark.parametrize("is_cosine", [False, True])
@pytest.mark.parametrize("second_order", [False, True])
def test_attention_gradients_match_reference(is_cosine, second_order):
    shapes = (2, 5, 7, 24), (2, 9, 9), (24,), (2,)
    qkv, bias, padding, scale = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    # SwinV2's padded keys are zero.
    padding[8:16] = 0
    leaves = [x.requires_grad_() for x in (qkv, bias, padding, scale)][: 3 + is_cosine]
    terms = reference.AttentionTerms(3, 1, bias, scale if is_cosine else 0.5, padding)
    results = []
    for backend in (sdpa, reference):
        output = backend.compute_attention(qkv, terms)
        grads = torch.autograd.grad(output.sin().sum(), leaves, create_graph=second_order)
        if second_order:
            grads = torch.autograd.grad(grads[0].square().sum(), leaves[:2])
        results.append([output, *grads])
    assert_all_close(*results, 1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rescale_queries_and_keys_rounds_only_the_result(dtype):
    qkv, scale = torch.randn(50, 3, 2, 8).to(dtype), torch.tensor([3.3, 97.1])
    qkv[0] = 0
    q, k, v = qkv.clone().unbind(1)
    expected = scale[:, None] * reference.normalize_vectors(q), reference.normalize_vectors(k), v
    rescale_queries_and_keys(qkv.flatten(1), scale)
    tolerance = torch.finfo(dtype).eps / 2 + 1e-6
    torch.testing.assert_close(qkv.float(), torch.stack(expected, 1), rtol=tolerance, atol=0)

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from swin_dense import InputError, SwinBackbone, SwinV2Backbone
from swin_dense.backbones import attention_maps
from tests.helpers import assert_all_close, mark_slow, randomize_module

WINDOW = 4
ARCHITECTURE = dict(embed_dims=8, depths=(2, 2, 2), num_heads=(2, 2, 4), window_size=WINDOW)
BOTH = pytest.mark.parametrize("backbone_type", [SwinBackbone, SwinV2Backbone])


def build_backbone(backbone_type, **options):
    return randomize_module(backbone_type(**ARCHITECTURE | options))


def record_attention_calls(backbone, images):
    """Return the module, input and output of each attention layer on the reference backend."""
    calls = []
    hooks = [
        block.attention.register_forward_hook(lambda m, args, out: calls.append((m, *args, out)))
        for stage in backbone.stages
        for block in stage.blocks
    ]
    backend, backbone.backend = backbone.backend, "reference"
    with torch.no_grad():
        backbone(images)
    backbone.backend = backend
    for hook in hooks:
        hook.remove()
    return calls


@torch.no_grad()
def compute_expected_attention(layer, tokens, row, column, shift):
    """Return the map (B, heads, H, W) and the layer's output (B, C) for one query.

    The keys are found by coordinates on the padded grid, without rolling or masking.
    """
    batch, height, width, channels = tokens.shape
    tokens = F.pad(tokens, (0, 0, 0, -width % WINDOW, 0, -height % WINDOW))
    keys = [
        (r, c)
        for r, c in itertools.product(*map(range, tokens.shape[1:3]))
        if (r - shift) // WINDOW == (row - shift) // WINDOW
        and (c - shift) // WINDOW == (column - shift) // WINDOW
    ]
    rows, columns = torch.tensor(keys).T
    qkv = F.linear(tokens[:, rows, columns], layer.qkv.weight, layer.qkv.bias)
    if is_v2 := hasattr(layer, "logit_scale"):
        qkv = qkv + torch.cat([layer.q_bias, torch.zeros(channels), layer.v_bias])
        table = 16 * layer.cpb_mlp(layer.relative_coords_table).flatten(0, 2).sigmoid()
    else:
        table = layer.relative_position_bias_table
    q, k, v = qkv.view(batch, len(keys), 3, table.shape[1], -1).unbind(2)
    q = q[:, keys.index((row, column)), None]
    if is_v2:
        logits = F.cosine_similarity(q, k, dim=-1) * layer.logit_scale.flatten().exp().clamp(
            max=100
        )
    else:
        logits = (q * k).sum(-1) / math.sqrt(q.shape[-1])
    offsets = (row - rows + WINDOW - 1) * (2 * WINDOW - 1) + column - columns + WINDOW - 1
    probabilities = (logits + table[offsets]).softmax(1)
    result = torch.zeros(batch, table.shape[1], *tokens.shape[1:3])
    result[:, :, rows, columns] = probabilities.mT
    output = layer.proj((probabilities[..., None] * v).sum(1).flatten(1))
    return result[:, :, :height, :width], output


@BOTH
@pytest.mark.parametrize(
    ("size", "strides", "backend"),
    [
        ((45, 70), (4, 2, 2), "auto"),
        ((64, 64), (4, 2, 2), "reference"),
        ((51, 38), (4, 2, 1), "sdpa"),
        ((9, 3), (4, 1, 2), "auto"),
        mark_slow((21, 18), (4, 2, 2), "triton"),
    ],
)
def test_get_attention_maps_matches_independent_windows_at_edges(
    backbone_type, size, strides, backend
):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    backbone = build_backbone(backbone_type, strides=strides, backend=backend)
    images, (height, width) = torch.randn(2, 3, *size), size
    calls = record_attention_calls(backbone, images)
    points = list(itertools.product((0, width // 2, width - 1), (0, height / 3, height - 1)))
    for x, y in points[::8] if backend == "triton" else points:
        maps = backbone.to(device).get_attention_maps(images.to(device), point=(x, y))
        backbone.cpu()
        assert len(maps) == 6
        for index, (actual, (layer, tokens, output)) in enumerate(zip(maps, calls, strict=True)):
            stride, shift = math.prod(strides[: index // 2 + 1]), index % 2 * WINDOW // 2
            row, column = int(y // stride), x // stride
            expected, expected_output = compute_expected_attention(
                layer, tokens, row, column, shift
            )
            torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-5)
            # The expected probabilities are those that the forward pass used.
            torch.testing.assert_close(
                output[:, row, column], expected_output, rtol=1e-3, atol=1e-4
            )


@BOTH
def test_compute_attention_distances_matches_sum_over_queries(backbone_type, monkeypatch):
    monkeypatch.setattr(attention_maps, "_CHUNK_SIZE", 1)
    backbone = build_backbone(backbone_type, depths=(2, 2), num_heads=(2, 4))
    images, expected = torch.randn(2, 3, 19, 26), []
    for index, (layer, tokens, _) in enumerate(record_attention_calls(backbone, images)):
        height, width = tokens.shape[1:3]
        weighted_sum = probability_sum = 0
        for row, column in itertools.product(range(height), range(width)):
            weights, _ = compute_expected_attention(layer, tokens, row, column, index % 2 * 2)
            squares = (torch.arange(height)[:, None] - row) ** 2 + (
                torch.arange(width) - column
            ) ** 2
            weighted_sum += (weights * squares.sqrt()).sum((2, 3))
            probability_sum += weights.sum((2, 3))
        expected.append(4 * 2 ** (index // 2) * weighted_sum / probability_sum)
    assert_all_close(attention_maps.compute_attention_distances(backbone, images), expected)


def test_get_attention_maps_is_deterministic_and_keeps_training_mode():
    options = dict(drop_path_rate=0.9, attn_drop_rate=0.5, frozen_stages=1, out_indices=(1,))
    backbone, images = build_backbone(SwinBackbone, **options), torch.randn(4, 3, 32, 32)
    expected = backbone.get_attention_maps(images, (5, 20))
    modes = [module.training for module in backbone.train().modules()]
    backend = backbone.describe_backend(images)
    actual = backbone.get_attention_maps(images, (5, 20))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert len(actual) == 4 and not actual[-1].requires_grad
    assert [module.training for module in backbone.modules()] == modes
    assert backbone.describe_backend(images) == backend


@pytest.mark.parametrize("point", [(-1, 0), (40, 0), (0, 32), (math.nan, 0), (1,), None, (0, "a")])
def test_get_attention_maps_rejects_invalid_point(point):
    with pytest.raises(InputError, match="point"):
        build_backbone(SwinBackbone).get_attention_maps(torch.randn(1, 3, 32, 40), point)

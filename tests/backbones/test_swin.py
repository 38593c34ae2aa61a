import copy
import random

import mmseg.models
import pytest
import torch
from mmdet.models.backbones import SwinTransformer

import swin_dense.backbones.backends.implementations
from swin_dense import InputError, SwinBackbone, SwinV2Backbone, load_weights
from swin_dense.weights.converters import convert_state_dict
from tests.helpers import (
    SMALL_BACKBONE,
    assert_all_close,
    assert_close,
    get_gradients,
    oracles,
    randomize_module,
    run_backward,
)

BOTH_BACKBONES = pytest.mark.parametrize("backbone_class", [SwinBackbone, SwinV2Backbone])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((1, 1), {}),
        ((5, 37), {}),
        ((101, 135), {}),
        ((224, 224), {}),
        ((401, 667), {}),
        ((90, 130), dict(window_size=12)),
        ((50, 70), dict(qkv_bias=False, qk_scale=0.5, patch_norm=False, mlp_ratio=2)),
        ((64, 64), dict(use_abs_pos_embed=True, pretrain_img_size=64, in_channels=6)),
        (
            (33, 47),
            dict(act_cfg=dict(type="SiLU"), out_indices=(1, 3), patch_size=2, strides=(2,) * 4),
        ),
        ((45, 70), dict(strides=(4, 2, 2, 1))),
        ((29, 50), dict(strides=[4, 1, 3, 4])),
    ],
)
def test_swin_matches_mmdet_outputs_and_gradients(size, options, backend):
    upstream = randomize_module(SwinTransformer(**SMALL_BACKBONE, **options))
    backbone = SwinBackbone(**SMALL_BACKBONE, **options, backend=backend).eval()
    backbone.load_state_dict(upstream.state_dict())
    images = torch.randn(2, options.get("in_channels", 3), *size)
    inputs = [images.clone().requires_grad_() for _ in range(2)]
    actual, expected = backbone(inputs[0]), upstream(inputs[1])
    assert_all_close(actual, expected)
    with torch.no_grad():
        assert_all_close(backbone(images), expected)
    run_backward(actual), run_backward(expected)
    assert_close(inputs[0].grad, inputs[1].grad)
    assert get_gradients(backbone).keys() == get_gradients(upstream).keys()
    for name, gradient in get_gradients(upstream).items():
        assert_close(get_gradients(backbone)[name], gradient, name=name)


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_strides_match_mmseg_outputs_and_gradients(backend):
    options = dict(SMALL_BACKBONE, strides=(4, 2, 1, 1))
    upstream = randomize_module(mmseg.models.SwinTransformer(**options))
    backbone = SwinBackbone(**options, backend=backend, pretrained=upstream.state_dict()).eval()
    images = torch.randn(2, 3, 37, 50)
    actual, expected = backbone(images), upstream(images)
    assert_all_close(actual, expected)
    assert backbone.out_strides == (4, 8, 8, 8)
    run_backward(actual), run_backward(expected)
    for name, gradient in get_gradients(upstream).items():
        assert_close(get_gradients(backbone)[name], gradient, name=name)


def test_drop_path_matches_mmdet_random_stream():
    upstream = randomize_module(SwinTransformer(**SMALL_BACKBONE, drop_path_rate=0.6))
    backbone = SwinBackbone(**SMALL_BACKBONE, drop_path_rate=0.6)
    backbone.load_state_dict(upstream.state_dict())
    upstream.train()
    images = torch.randn(6, 3, 40, 40)
    torch.manual_seed(3)
    expected = upstream(images)
    torch.manual_seed(3)
    with torch.no_grad():
        assert_all_close(backbone(images), expected)


@pytest.mark.parametrize(
    ("build", "options", "size"),
    [
        (oracles.from_transformers, {}, (7, 9)),
        (oracles.from_transformers, {}, (101, 135)),
        (oracles.from_transformers, dict(pretrained_window_sizes=[6, 6, 6, 3]), (75, 210)),
        (oracles.from_torchvision, {}, (140, 172)),
        (oracles.from_timm, dict(pretrained_window_sizes=[6, 6, 6, 3]), (128, 256)),
    ],
)
def test_swinv2_matches_oracle_outputs_and_gradients(build, options, size):
    oracle, compute_stages = build(v2=True, window=4, **options)
    backbone = SwinV2Backbone(
        **SMALL_BACKBONE, window_size=4, **options, pretrained=oracle.state_dict()
    )
    oracles.remove_output_norms(backbone)
    images = torch.randn(2, 3, *size)
    actual, expected = backbone(images), compute_stages(images)
    assert_all_close(actual, expected)
    with torch.no_grad():
        assert_all_close(backbone(images), expected)
    run_backward(actual), run_backward(expected)
    expected_gradients = convert_state_dict(get_gradients(oracle)).tensors
    assert expected_gradients.keys() == get_gradients(backbone).keys()
    for name, gradient in get_gradients(backbone).items():
        assert_close(gradient, expected_gradients[name], name=name)


@pytest.mark.parametrize("seed", range(30))
def test_cpu_backend_matches_reference_on_random_shapes(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(
        swin_dense.backbones.backends.implementations, "_BAND_TOKENS", rng.choice([1, 100, 3000])
    )
    backbone_class = rng.choice([SwinBackbone, SwinV2Backbone])
    backbone = randomize_module(
        backbone_class(
            embed_dims=12,
            depths=(2, 2),
            num_heads=(1, 3),
            window_size=rng.randint(2, 13),
            qkv_bias=rng.random() < 0.8,
            strides=(4, (2, 2, 1, 2, 3)[seed % 5]),
        )
    )
    images = torch.randn(rng.randint(1, 3), 3, rng.randint(1, 150), rng.randint(1, 150))
    with torch.inference_mode():
        optimized = backbone(images)
    backbone.backend = "reference"
    assert_all_close(optimized, backbone(images))


def test_auto_backend_uses_wrapped_and_modified_layers():
    backbone = randomize_module(SwinBackbone(**SMALL_BACKBONE))
    images = torch.randn(1, 3, 60, 60)
    with torch.no_grad():
        before = backbone(images)
        attention = backbone.stages[0].blocks[0].attention
        attention.qkv = torch.nn.Sequential(attention.qkv, torch.nn.Tanh())
        attention.relative_position_bias_table.data.mul_(3)
        after = backbone(images)
    backbone.backend = "reference"
    assert_all_close(after, backbone(images))
    assert not torch.allclose(before[0], after[0], atol=1e-2)


@BOTH_BACKBONES
def test_shift_mask_blocks_attention_across_image_borders(backbone_class):
    backbone = randomize_module(
        backbone_class(embed_dims=8, depths=(2,), num_heads=(2,), window_size=4)
    )
    images = torch.randn(1, 3, 64, 64)
    changed = images.clone()
    changed[..., :4, :] += 1
    with torch.no_grad():
        difference = (backbone(images)[0] - backbone(changed)[0]).abs().amax(dim=(0, 1, 3))
    assert difference[0] > 1e-2 and difference[8:].max() < 1e-6


@BOTH_BACKBONES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("zeros", [False, True])
def test_half_precision_stays_finite_and_close(backbone_class, dtype, autocast, zeros):
    backbone = randomize_module(backbone_class(embed_dims=16, depths=(2, 2), num_heads=(2, 2)))
    images = torch.randn(2, 3, 37, 50) * (not zeros)
    expected = backbone(images)
    if not autocast:
        backbone, images = backbone.to(dtype), images.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        outputs = backbone(images)
        with torch.no_grad():
            assert_all_close(backbone(images), expected, 20 * torch.finfo(dtype).eps)
    assert_all_close(outputs, expected, 20 * torch.finfo(dtype).eps)
    sum(out.float().square().mean() for out in outputs).backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())


@pytest.mark.parametrize(
    ("backbone_class", "options", "count"),
    [
        (SwinBackbone, dict(arch="tiny"), 27_520_698),
        (SwinBackbone, dict(arch="small"), 48_838_602),
        (SwinBackbone, dict(arch="base", window_size=12), 86_880_376),
        (SwinBackbone, dict(arch="large"), 194_998_164),
        (SwinV2Backbone, dict(arch="tiny"), 27_579_498),
        (SwinV2Backbone, dict(arch="small"), 48_960_762),
        (SwinV2Backbone, dict(arch="base"), 86_895_608),
        (SwinV2Backbone, dict(arch="large"), 195_205_620),
        (SwinV2Backbone, dict(arch="huge"), 655_079_632),
        (SwinV2Backbone, dict(arch="giant"), 2_997_850_848),
    ],
)
def test_parameter_count_matches_published(backbone_class, options, count):
    with torch.device("meta"):
        assert (
            sum(parameter.numel() for parameter in backbone_class(**options).parameters()) == count
        )


@pytest.mark.parametrize("frozen", range(-1, 5))
def test_frozen_stages_match_mmdet_from_construction(frozen):
    upstream = SwinTransformer(**SMALL_BACKBONE, frozen_stages=frozen)
    upstream.train()
    backbone = SwinBackbone(**SMALL_BACKBONE, frozen_stages=frozen)
    trainable = [
        {n for n, p in m.named_parameters() if p.requires_grad} for m in (backbone, upstream)
    ]
    assert trainable[0] == trainable[1]
    assert [stage.training for stage in backbone.train().stages] == [
        s.training for s in upstream.stages
    ]


@BOTH_BACKBONES
def test_backward_reaches_every_trainable_parameter(backbone_class):
    backbone = backbone_class(**SMALL_BACKBONE, out_indices=(1,), frozen_stages=1, with_cp=True)
    assert (backbone.out_channels, backbone.out_strides) == ((32,), (8,))
    run_backward(backbone(torch.randn(2, 3, 30, 30)))
    assert {n for n, p in backbone.named_parameters() if p.requires_grad} == set(
        get_gradients(backbone)
    )


@BOTH_BACKBONES
def test_checkpointing_leaves_gradients_unchanged(backbone_class):
    plain = randomize_module(
        backbone_class(**SMALL_BACKBONE, drop_path_rate=0.5, frozen_stages=0)
    ).train()
    checkpointed = backbone_class(
        **SMALL_BACKBONE, drop_path_rate=0.5, frozen_stages=0, with_cp=True
    )
    load_weights(checkpointed, plain.state_dict())
    images = torch.randn(3, 3, 41, 53)
    for backbone in (plain, checkpointed):
        torch.manual_seed(2)
        run_backward(backbone(images))
    torch.testing.assert_close(get_gradients(checkpointed), get_gradients(plain), rtol=0, atol=0)


def test_absolute_position_embedding_accepts_any_size_after_deepcopy():
    backbone = copy.deepcopy(SwinBackbone(**SMALL_BACKBONE, use_abs_pos_embed=True))
    sizes = [tuple(out.shape[2:]) for out in backbone(torch.randn(1, 3, 101, 135))]
    assert sizes == [(26, 34), (13, 17), (7, 9), (4, 5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(arch="tinny"), "tiny, small, base, large"),
        (dict(drop_path=0.1), "Did you mean 'drop_path_rate'"),
        (dict(embed_dims=100), "num_heads"),
        (dict(out_indices=(4,)), "0 to 3"),
        (dict(strides=(4, 2, 2)), "each of its 4 stages"),
        (dict(strides=(4, 2, 2, 0)), "a positive integer"),
        (dict(strides=(1, 2, 1, 1)), "patch_size=4"),
        (dict(backend="fast"), "auto, reference"),
        (dict(norm_cfg=dict(type="BN")), "LN"),
        (dict(**SMALL_BACKBONE, pretrained=True), "No ImageNet weights"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, message):
    with pytest.raises(InputError, match=message):
        SwinBackbone(**options)


def test_forward_rejects_channels_last_shape():
    with pytest.raises(InputError, match=r"\(1, 32, 32, 3\)"):
        SwinBackbone(**SMALL_BACKBONE)(torch.zeros(1, 32, 32, 3))

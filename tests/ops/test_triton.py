"""The Triton kernels against the reference path: on a GPU if there is one, else interpreted."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from swin_dense import InputError, SwinBackbone, SwinV2Backbone
from swin_dense.backbones.backends import selector
from swin_dense.ops import reference, sdpa
from swin_dense.ops import triton as triton_ops
from swin_dense.ops.triton import launcher
from swin_dense.utils.devices import disable_tf32
from tests.helpers import (
    ROOT,
    assert_all_close,
    assert_close,
    get_gradients,
    mark_slow,
    randomize_module,
    run_backward,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
BOTH = pytest.mark.parametrize("backbone_type", [SwinBackbone, SwinV2Backbone])
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def assert_attention_matches(
    batch, height, width, heads, head_width, window, shift, cosine, dtype, implementation=triton_ops
):
    channels = 3 * heads * head_width
    shapes = [(batch, height, width, channels), (channels,), (heads, window**2, window**2)]
    values = [torch.randn(shape).to(dtype) for shape in shapes] + [
        (1 + 20 * torch.rand(heads)).to(dtype)
    ]
    results = []
    for attend, dtypes in (
        (implementation.compute_attention, [dtype] * 2 + [torch.float32] * 2),
        (reference.compute_attention, [torch.float64] * 4),
    ):
        qkv, padding, bias, scale = leaves = [
            value.to(DEVICE, backbone_type, copy=True).requires_grad_()
            for value, backbone_type in zip(values, dtypes, strict=True)
        ]
        scale = scale if cosine else head_width**-0.5
        out = attend(qkv, reference.AttentionTerms(window, shift, bias, scale, padding))
        run_backward([out])
        results.append([out, *(leaf.grad for leaf in leaves[: 3 + cosine])])
    for name, actual, expected in zip(
        ("out", "qkv", "padding", "bias", "scale"), *results, strict=False
    ):
        # Without padding, or with all of it masked, the exact gradient is below float32's range.
        if name == "padding" and expected.abs().max() < 1e-25:
            assert actual is None or actual.abs().max() < 1e-25
        else:
            assert_close(actual, expected, TOLERANCES[dtype], name)


@pytest.mark.parametrize("seed", [*range(7), *map(mark_slow, range(7, 24))])
def test_attention_kernel_matches_reference(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(launcher, "TARGET_PROGRAM_COUNT", draw.choice([1, 7, 2048]))
    window = draw.choice([4, 5, 6, 7, 7, 8, 9, 12])
    height, width = (draw.randint(2, min(2 * window, 16)) for _ in "hw")
    dtype = draw.choice(list(TOLERANCES)[: 3 if DEVICE == "cuda" else 2])
    heads, head_width = draw.randint(1, 2), draw.choice([8, 32, 44])
    assert_attention_matches(
        draw.randint(1, 2),
        height,
        width,
        heads,
        head_width,
        window,
        draw.randrange(window),
        seed % 2 == 1,
        dtype,
    )


@pytest.mark.parametrize("seed", range(24))
def test_sdpa_attention_matches_reference(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(sdpa, "_MAX_WINDOWS", draw.choice([2, 65535]))
    window = draw.randint(2, 9)
    sizes = draw.randint(1, 3), *(draw.randint(2, 4 * window) for _ in "hw"), draw.randint(1, 3), 8
    assert_attention_matches(
        *sizes, window, draw.randrange(window), seed % 2 == 1, torch.float32, sdpa
    )


@pytest.mark.parametrize("seed", range(16))
def test_norm_kernel_matches_drop_path_addition_and_layer_norm(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(launcher, "TARGET_PROGRAM_COUNT", draw.choice([1, 1024]))
    post_norm, planar, dtype = seed % 2 == 1, seed % 4 == 2, draw.choice(list(TOLERANCES)[:2])
    shape = 3, draw.randint(1, 9), draw.randint(1, 9), draw.choice([5, 96, 200, 1536])
    norm = randomize_module(torch.nn.LayerNorm(shape[3], eps=0.01)).to(DEVICE)
    x, values = (3 + torch.randn(shape, device=DEVICE) for _ in range(2))
    leaves = [t.requires_grad_() for t in (x, values.to(dtype), x[0, 0, 0] - 2)]
    x, values, bias = leaves
    draws = torch.tensor([0.1, 0.25, 0.9], device=DEVICE)
    options = triton_ops.NormOptions(norm.eps, 0.25, post_norm, planar, torch.float32, dtype)
    actual = triton_ops.norm.run_norm(x, values, bias, draws, norm.weight, norm.bias, options)
    kept = (draws >= 0.25)[:, None, None, None] / 0.75
    total = x + kept * (norm(values + bias) if post_norm else values + bias)
    expected = total, total if post_norm else norm(total)
    assert actual[1].dtype == dtype and (
        not planar or actual[1].permute(0, 3, 1, 2).is_contiguous()
    )
    slopes = torch.randn_like(x), torch.randn_like(x)
    inputs = *leaves, *norm.parameters()
    operands = values if post_norm else actual[0], bias, draws, norm.weight
    grad_x, grad_values, (grad_weight, grad_bias, grad_branch_bias) = (
        triton_ops.norm.run_norm_backward(operands, *slopes, options, (x.dtype, dtype))
    )
    assert_all_close(
        [*actual, grad_x, grad_values, grad_branch_bias, grad_weight, grad_bias],
        [*expected, *torch.autograd.grad(expected, inputs, slopes)],
        TOLERANCES[dtype],
    )


@pytest.mark.parametrize("shape", [(1, 3), (2, 37, 200), (70, 128)])
def test_gelu_kernel_matches_reference(shape, monkeypatch):
    monkeypatch.setattr(launcher, "TARGET_PROGRAM_COUNT", 3)
    x, bias = leaves = [
        4 * torch.randn(s, device=DEVICE).requires_grad_() for s in (shape, shape[-1])
    ]
    slope = torch.randn_like(x)
    expected = F.gelu(x + bias)
    grad_x, recomputed, sums = triton_ops.gelu.gelu_backward(x, bias, slope)
    assert_all_close(
        [triton_ops.gelu.gelu_forward(x, bias), recomputed, grad_x, sums.sum(0)],
        [expected, expected, *torch.autograd.grad(expected, leaves, slope)],
        1e-5,
    )


@pytest.mark.parametrize("window", [16, mark_slow(24), pytest.param(32, marks=ON_GPU)])
def test_attention_kernel_with_large_windows(window):
    assert_attention_matches(
        1, window - 3, window - 1, 1, 32, window, window // 2, True, torch.float16
    )


@ON_GPU
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("window", [7, 8, 12])
def test_attention_kernel_at_detection_sizes(window, dtype):
    assert_attention_matches(2, 200, 333, 3, 32, window, window // 2, window == 8, dtype)


@ON_GPU
def test_attention_kernel_with_64_bit_offsets():
    qkv = torch.randn(1, 200, 336, 288, device=DEVICE, dtype=torch.float16).repeat(112, 1, 1, 1)
    assert qkv.requires_grad_().numel() > 2**31
    bias = torch.randn(3, 49, 49, device=DEVICE)
    out = triton_ops.compute_attention(
        qkv, reference.AttentionTerms(7, 3, bias, 0.2, qkv[0, 0, 0].detach())
    )
    out.backward(out.detach())
    assert torch.equal(out[-1], out[0]) and torch.equal(qkv.grad[-1], qkv.grad[0])


@ON_GPU
def test_backbone_does_not_recompile_for_new_sizes(monkeypatch):
    import triton

    backbone = create_small_backbone(SwinBackbone)
    run_backward(backbone(torch.randn(2, 3, 90, 70, device=DEVICE)))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(1)
    )
    for shape in [(1, 3, 4, 4), (16, 3, 64, 448), (3, 3, 801, 1333)]:
        run_backward(backbone(torch.randn(shape, device=DEVICE)))
    assert not compiled


def create_small_backbone(backbone_type, **options):
    size = dict(embed_dims=16, depths=(2,), num_heads=(2,), window_size=4, backend="triton")
    return randomize_module(backbone_type(**size | options)).to(DEVICE)


def run_forward_backward(backbone, images, call=None):
    backbone.zero_grad()
    outputs = (backbone if call is None else call)(images)
    run_backward(outputs)
    return [*outputs, *get_gradients(backbone).values()]


TWO_STAGES = dict(depths=(2, 2), num_heads=(2, 2), drop_path_rate=0.5)


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        TWO_STAGES,
        dict(with_cp=True, drop_path_rate=0.5),
        dict(TWO_STAGES, out_indices=(1,), patch_norm=False, qkv_bias=False),
        mark_slow(dict(TWO_STAGES, strides=(4, 1))),
        dict(TWO_STAGES, frozen_stages=1, use_abs_pos_embed=True),
        dict(extra_norm_every=1),
    ],
    ids=str,
)
def test_triton_backend_matches_reference(backbone_type, options):
    if "extra_norm_every" in options and backbone_type is SwinBackbone:
        options = dict(depths=(1,), mlp_ratio=1.5)
    backbone, results = create_small_backbone(backbone_type, **options).train(), []
    images = torch.randn(2, 3, 18, 27, device=DEVICE)
    assert "fused Triton kernels" in backbone.describe_backend(images)
    for backbone.backend in ("triton", "reference"):
        torch.manual_seed(1)
        with disable_tf32():
            results.append(run_forward_backward(backbone, images))
    assert all(out.is_contiguous() for out in results[0][: len(backbone.out_indices)])
    assert_all_close(*results)


@BOTH
def test_autocast_on_a_blank_image_is_finite_and_repeats_exactly(backbone_type, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    backbone = (
        backbone_type(embed_dims=16, depths=(2,), num_heads=(2,), backend="triton")
        .to(DEVICE)
        .eval()
    )
    images = torch.zeros(1, 3, 22, 27, device=DEVICE)
    # This also fills new tensors with NaN, so that an element left unwritten shows.
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(DEVICE, torch.float16):
            first, second = (
                run_forward_backward(backbone, images),
                run_forward_backward(backbone, images),
            )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(a.isfinite().all() and torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("backbone_type", "backend"),
    [
        (SwinBackbone, "triton"),
        mark_slow(SwinV2Backbone, "auto"),
        mark_slow(SwinBackbone, "auto"),
        mark_slow(SwinV2Backbone, "triton"),
    ],
)
def test_compiled_backbone_does_not_recompile_for_new_sizes(backbone_type, backend):
    torch.compiler.reset()
    backbone = create_small_backbone(backbone_type, backend=backend)
    compiled = torch.compile(backbone, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, size in enumerate([(22, 27), (37, 18)]):
        images = torch.randn(2, 3, *size, device=DEVICE)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            assert_all_close(
                run_forward_backward(backbone, images, compiled),
                run_forward_backward(backbone, images),
            )


def test_attention_operator_passes_opcheck():
    shapes = [(1, 5, 3, 24), (24,), (1, 16, 16), (1,)]
    arguments = *(torch.randn(shape, device=DEVICE) for shape in shapes), 1.0, 4, 2
    report = torch.library.opcheck(torch.ops.swin_dense.window_attention, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_flops_are_counted_as_on_the_plain_path():
    counts = []
    for attend in (triton_ops.compute_attention, reference.compute_attention):
        qkv = torch.randn(2, 5, 6, 48, device=DEVICE, requires_grad=True)
        bias = torch.randn(2, 16, 16, device=DEVICE)
        with FlopCounterMode(display=False) as counter:
            attend(
                qkv, reference.AttentionTerms(4, 2, bias, 0.3, qkv.new_zeros(48))
            ).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(window_size=40), "4 to 32"),
        (dict(attn_drop_rate=0.1), "dropout"),
        ({}, "not installed"),
    ],
)
def test_unsupported_case_is_refused_or_falls_back(options, reason, monkeypatch):
    monkeypatch.setattr(triton_ops, "_HAS_TRITON", bool(options))
    monkeypatch.setattr(
        selector, "_compute_device_ranking", selector._compute_device_ranking.__wrapped__
    )
    backbone, images = (
        create_small_backbone(SwinBackbone, **options).train(),
        torch.randn(1, 3, 9, 9, device=DEVICE),
    )
    with pytest.raises(InputError, match=reason):
        backbone(images)
    backbone.backend = "auto"
    assert backbone(images)[0].isfinite().all()


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (90, 227)])
@pytest.mark.skipif(DEVICE == "cuda", reason="needs no GPU, and is slow")
def test_kernels_compile_without_spilling(capability, kilobytes):
    """99 KB of shared memory is the least among the GPUs that run sm_80 code."""
    cases = "first,7,bfloat16", "first,8,bfloat16,v2"
    script = [sys.executable, ROOT / "tests/scripts/compile_kernels.py", str(capability), *cases]
    printed = subprocess.check_output(script, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = list(map(json.loads, printed.splitlines()))
    assert {kernel["kernel"].split()[0] for kernel in kernels} == {"attention", "norm", "gelu"}
    for kernel in kernels:
        assert not kernel["spilled"] and kernel["shared"] <= kilobytes * 1024, kernel
        assert kernel["tensor_cores"] == kernel["kernel"].startswith("attention"), kernel


@ON_GPU
def test_backbone_compiles_with_reduce_overhead():
    backbone = create_small_backbone(SwinBackbone)
    compiled = torch.compile(backbone, mode="reduce-overhead")
    for _ in range(4):
        images = torch.randn(2, 3, 40, 52, device=DEVICE)
        with disable_tf32():
            actual = [x.clone() for x in run_forward_backward(backbone, images, compiled)]
            assert_all_close(actual, run_forward_backward(backbone, images))

"""The parts of an exported graph that compute a layer in another way than PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmseg.models.decode_heads import UPerHead

from tests.helpers import assert_close, randomize_module

onnx = pytest.importorskip("onnx")
from swin_dense.deploy import serving, text_format, uper_head, winograd  # noqa: E402


def build_convolution(weights, attributes):
    """Return a model with one Conv node, whose further inputs are `weights`."""
    text = f"output = Conv<{attributes}>(images, {', '.join(weights)})"
    signature = "convolution (float[b, c, h, w] images) => (float[b, k, y, x] output)"
    graph = text_format.parse_graph(text, "", signature)
    for name, tensor in weights.items():
        graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize("has_bias", [True, False])
def test_winograd_rewrite_matches_the_convolution_at_any_size(has_bias):
    weights = {"weight": torch.randn(136, 128, 3, 3)}
    weights |= {"bias": 30 * torch.randn(136)} if has_bias else {}
    model = build_convolution(weights, "pads=[1, 1, 1, 1]")
    winograd.rewrite_convolutions(model)
    onnx.checker.check_model(model, full_check=True)
    assert "MatMul" in {node.op_type for node in model.graph.node}
    served = serving.ServedModel(model.SerializeToString())
    for batch, *size in [(1, 1, 1), *np.random.default_rng(0).integers(1, (4, 14, 14), (12, 3))]:
        images = torch.randn(batch, 128, *size)
        assert_close(served.run(images)[0], F.conv2d(images, *weights.values(), padding=1), 1e-5)


@pytest.mark.parametrize(
    "attributes",
    [
        "pads=[0, 0, 0, 0]",
        "pads=[1, 1, 1, 1], strides=[2, 2]",
        "pads=[1, 1, 1, 1], dilations=[2, 2]",
        "pads=[1, 1, 1, 1], group=2",
    ],
)
def test_winograd_rewrite_keeps_other_convolutions(attributes):
    model = build_convolution({"weight": torch.randn(128, 128, 3, 3)}, attributes)
    expected = model.SerializeToString()
    winograd.rewrite_convolutions(model)
    assert model.SerializeToString() == expected


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("norm_cfg", [None, {"type": "BN"}])
@torch.no_grad()
def test_exportable_uper_head_matches_upstream(align_corners, norm_cfg):
    widths = [3, 4, 5, 6]
    options = {"channels": 8, "num_classes": 3, "align_corners": align_corners}
    head = UPerHead(in_channels=widths, in_index=[0, 1, 2, 3], norm_cfg=norm_cfg, **options)
    exportable = uper_head.ExportableUPerHead(randomize_module(head))
    for size in [(1, 1), *np.random.default_rng(0).integers(1, 30, (6, 2))]:
        maps = [
            torch.randn(2, width, *(-(-side // 2**level) for side in size))
            for level, width in enumerate(widths)
        ]
        assert_close(exportable(maps), head(maps), 1e-5)

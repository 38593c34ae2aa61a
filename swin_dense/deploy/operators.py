"""ONNX forms of NMS, pooling and GELU. Shapes depend on the data only inside these forms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_gelu
from torch import Tensor

op: Any = opset18


@torch.library.custom_op("swin_dense_onnx::suppress_boxes", mutates_args=())
def suppress_boxes(boxes: Tensor, scores: Tensor, iou: float, count: int) -> Tensor:
    """Return `scores` (B, N), with minus infinity except for the top `count` boxes after NMS."""
    raise NotImplementedError("This operator exists only for ONNX export.")


@torch.library.custom_op("swin_dense_onnx::pool_rois", mutates_args=())
def pool_rois(
    maps: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
) -> Tensor:
    """Return RoIAlign (R, C, *size) of each of `rois` (R, 5) on the map of its level."""
    raise NotImplementedError("This operator exists only for ONNX export.")


suppress_boxes.register_fake(lambda boxes, scores, *_: torch.empty_like(scores))
pool_rois.register_fake(
    lambda maps, rois, levels, scales, size, _: rois.new_empty(
        rois.shape[0], maps[0].shape[1], *size
    )
)


def _make_int_constant(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _translate_suppress_boxes(boxes: Any, scores: Any, iou: float, count: int) -> Any:
    scores = op.Unsqueeze(scores, _make_int_constant(1))
    limits = (
        _make_int_constant(count),
        op.Constant(value_floats=[iou]),
        op.Constant(value_floats=[-math.inf]),
    )
    kept = op.NonMaxSuppression(boxes, scores, *limits)
    padding = op.Expand(limits[-1], op.Shape(scores))
    return op.Squeeze(op.ScatterND(padding, kept, op.GatherND(scores, kept)), _make_int_constant(1))


def _translate_pool_rois(
    maps: Any,
    rois: Any,
    levels: Any,
    scales: Sequence[float],
    size: Sequence[int],
    sampling_ratio: int,
) -> Any:
    count = op.Shape(rois, end=1)
    rois = op.Pad(rois, _make_int_constant(0, 0, 1, 0))
    pooled, orders = [], []
    for level, (features, scale) in enumerate(zip(maps, scales, strict=True)):
        # Every level also pools the appended region, since runtimes fail on an empty level.
        indices = op.Reshape(
            op.NonZero(op.Equal(levels, _make_int_constant(level))), _make_int_constant(-1)
        )
        orders.append(op.Concat(indices, count, axis=0))
        level_rois = op.Gather(rois, orders[-1])
        images = op.CastLike(op.Gather(level_rois, op.Constant(value_int=0), axis=1), count)
        boxes = op.Gather(level_rois, _make_int_constant(1, 2, 3, 4), axis=1)
        geometry: Any = {"output_height": size[0], "output_width": size[1], "spatial_scale": scale}
        pooled.append(
            op.RoiAlign(features, boxes, images, sampling_ratio=sampling_ratio, **geometry)
        )
    order = op.Concat(*orders, axis=0)
    inverse_order = op.TopK(order, count, largest=0)[1]
    return op.Gather(op.Concat(*pooled, axis=0), inverse_order)


def _translate_gelu(x: Any, approximate: str = "none") -> Any:
    """ONNX Runtime fuses this order of the factors into one kernel, and not the exporter's."""
    if approximate != "none":
        return aten_gelu(x, approximate)
    root_two, one, half = (op.Constant(value_float=value) for value in (math.sqrt(2), 1.0, 0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root_two)), one)), half)


ONNX_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.gelu.default: _translate_gelu,
    torch.ops.swin_dense_onnx.suppress_boxes.default: _translate_suppress_boxes,
    torch.ops.swin_dense_onnx.pool_rois.default: _translate_pool_rois,
}

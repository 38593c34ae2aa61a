"""A segmenter as one graph, including its test-time padding, sliding windows and tiles.

Only the network is traced. The rest is written in ONNX's text format around it, so that one window
at a time is in memory. Each template reads the tensor `$input`, lets `$body` compute
`$inner_output` from `$inner_input`, and defines `$output`.
"""

from string import Template
from typing import Any

import onnx
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..heads.decode_heads.segmentation import has_plain_logits
from ..ops.sizes import ceil_div
from ..tiling.grid import TILE_ALIGNMENT, TileGrid
from ..tiling.segmentation import add_background_logit
from .mask2former import compute_semantic_logits
from .text_format import fill_template, parse_graph
from .tracing import OPSET, to_onnx
from .transformer import replace_deformable_attention
from .uper_head import ExportableUPerHead, has_plain_uper_head

_PAD = """
#size = Shape<start=2>($input)
#rounded = Add(#size, {$divisor_minus_one})
#multiples = Div(#rounded, {$divisor})
#divisible = Mul(#multiples, {$divisor})
#target = Max(#divisible, {$height, $width})
#ends = Sub(#target, #size)
#pads = Concat<axis=0>({0, 0, 0, 0, 0, 0}, #ends)
#value = Constant<value=float{$value}>()
$inner_input = Pad($input, #pads, #value)
$body
#extended = Add(#size, {$scale_minus_one})
#cells = Div(#extended, {$scale})
$output = Slice($inner_output, {0, 0}, #cells, {2, 3})
"""
_UPSAMPLE = """
$inner_input = Identity($input)
$body
#scales = Constant<value_floats=[1.0, 1.0, $scale.0, $scale.0]>()
coarse_logits = Identity($inner_output)
#upsampled = Resize<mode="linear">($inner_output, , #scales)
#size = Shape<start=2>($input)
$output = Slice(#upsampled, {0, 0}, #size, {2, 3})
"""
# The weighted mean of overlapping windows along `$axis`. Logits have one cell per `$scale` pixels.
_WINDOWS = """
#length = Shape<start=$axis, end=$next_axis>($input)
#extended = Add(#length, {$scale_minus_one})
#cell_count = Div(#extended, {$scale})
#excess = Sub(#cell_count, {$window_cells})
#last_start = Max(#excess, {0})
#rounded = Add(#last_start, {$stride_cells_minus_one})
#step_count = Div(#rounded, {$stride_cells})
#divisor = Max(#step_count, {1})
#counts = Add(#step_count, {1})
#count = Squeeze(#counts)
#true = Constant<value=bool{1}>()
#zero = Constant<value=float[1,1,1,1]{0}>()
#half = Constant<value=float{0.5}>()
#one = Constant<value=float{1}>()
#max_weight = Constant<value=float{$max_weight}>()
#sum, #weight_sum = Loop<body=#window(
    int64 #index, bool #condition, float[?,?,?,?] #old_sum, float[?,?,?,?] #old_weights
) => (bool #next_condition, float[?,?,?,?] #new_sum, float[?,?,?,?] #new_weights) {
    #next_condition = Identity(#condition)
    $start
    #first_pixel = Mul(#start, {$scale})
    #end_pixel = Add(#first_pixel, {$window})
    $inner_input = Slice($input, #first_pixel, #end_pixel, {$axis})
    $body
    #cells = Shape<start=$axis, end=$next_axis>($inner_output)
    #cell_scalar = Squeeze(#cells)
    #extent = Cast<to=1>(#cell_scalar)
    #forward = Range(#half, #extent, #one)
    #backward = Sub(#extent, #forward)
    #ramp = Min(#forward, #backward, #max_weight)
    #weights = Reshape(#ramp, {$weight_shape})
    #weighted = Mul($inner_output, #weights)
    #end = Add(#start, #cells)
    #remainder = Sub(#cell_count, #end)
    #pads = Concat<axis=0>(#start, #remainder)
    #padded = Pad(#weighted, #pads, , {$axis})
    #padded_weights = Pad(#weights, #pads, , {$axis})
    #new_sum = Add(#old_sum, #padded)
    #new_weights = Add(#old_weights, #padded_weights)
}>(#count, #true, #zero, #zero)
$output = Div(#sum, #weight_sum)
"""
# As in mmseg's `slide_inference`.
_STRIDED_START = """
#unclipped = Mul(#index, {$stride_cells})
#start = Min(#unclipped, #last_start)
"""
# As in `TileGrid.compute_spans`.
_EVEN_START = """
#last_pixel = Mul(#last_start, {$scale})
#product = Mul(#index, #last_pixel)
#unaligned = Div(#product, #divisor)
#aligned = Add(#unaligned, {$scale_minus_one})
#start = Div(#aligned, {$scale})
"""


class ExportableSegmenter(nn.Module):
    """From normalized images (B, C, H, W) to logits (B, classes, ⌈H/scale⌉, ⌈W/scale⌉)."""

    def __init__(self, segmenter: Any, scale: int) -> None:
        super().__init__()
        replace_deformable_attention(segmenter)
        self.segmenter, self.scale = segmenter, scale
        head = segmenter.decode_head
        self.head = ExportableUPerHead(head) if has_plain_uper_head(segmenter) else head

    def forward(self, images: Tensor) -> tuple[Tensor]:
        model = self.segmenter
        head, maps = model.decode_head, model.extract_feat(images)
        is_mask2former = hasattr(head, "pixel_decoder")
        logits = compute_semantic_logits(head, maps, images) if is_mask2former else self.head(maps)
        # Tiling resizes other than plain logits to the input size first.
        for scale in sorted({self.scale} if has_plain_logits(model) else {1, self.scale}):
            size = [ceil_div(side, scale) for side in images.shape[2:]]
            logits = F.interpolate(logits, size, mode="bilinear", align_corners=model.align_corners)
        return (add_background_logit(logits, head),)


def check_segmenter_supported(model: Any) -> None:
    """Raise `InputError` if `export_segmenter` does not cover the head of `model`."""
    head = model.decode_head
    if hasattr(head, "pixel_decoder"):
        type_names = type(head).__name__, type(head.pixel_decoder).__name__
        is_supported = type_names == ("Mask2FormerHead", "MSDeformAttnPixelDecoder")
    else:
        is_supported = hasattr(head, "conv_seg")
    if not is_supported:
        raise InputError(
            f"decode_head ({type(head).__name__}) cannot be exported. Add --backbone-only."
        )


def export_segmenter(model: Any, band_count: int, tile: int | None) -> onnx.ModelProto:
    """Return the graph from `images` (B, C, H, W) to `logits` (B, classes, H, W).

    With `tile`, it also returns `coarse_logits`, from before the last upsampling.
    """
    scale = TILE_ALIGNMENT if tile else 1
    stages: list[str] = []
    if settings := model.data_preprocessor.test_cfg:
        height, width = (settings.get("size") or (0, 0))[-2:]
        divisor, value = settings.get("size_divisor") or 1, float(model.data_preprocessor.pad_val)
        stages = [
            fill_template(
                _PAD, height=height, width=width, divisor=divisor, scale=scale, value=value
            )
        ]
    if tile:
        overlap = TileGrid(tile).overlap
        windows = _build_windows([tile] * 2, [tile - overlap] * 2, scale, overlap / scale)
        stages = [fill_template(_UPSAMPLE, scale=scale), *windows, *stages]
    elif model.test_cfg.get("mode") == "slide":
        stages += _build_windows(model.test_cfg.crop_size, model.test_cfg.stride, 1, 0.5)
    depth = len(stages)
    inputs = ["images", *(f"images_{index}" for index in range(depth))]
    outputs = ["logits", *(f"logits_{index}" for index in range(depth))]
    traced = to_onnx(ExportableSegmenter(model, scale).eval(), band_count, inputs[-1], outputs[-1:])
    if not stages:
        return traced
    text = f"{outputs[-1]} = Traced({inputs[-1]})"
    for index in reversed(range(depth)):
        text = Template(stages[index].replace("#", f"stage{index}_")).substitute(
            input=inputs[index],
            output=outputs[index],
            inner_input=inputs[index + 1],
            inner_output=outputs[index + 1],
            body=text,
        )
    class_count = max(model.out_channels, 2)
    results = f"float[batch, {class_count}, height, width] logits"
    if tile:
        results += f", float[batch, {class_count}, rows, columns] coarse_logits"
    signature = f"segmenter (float[batch, {band_count}, height, width] images) => ({results})"
    graph = parse_graph(text, "", signature)
    _replace_placeholder(graph, traced.graph.node)
    graph.initializer.extend(traced.graph.initializer)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=traced.ir_version)


def _build_windows(sizes: Any, strides: Any, scale: int, max_weight: float) -> list[str]:
    """Return the loops over rows and over columns. A `max_weight` of 0.5 gives equal weights."""
    template = _WINDOWS.replace("$start", _STRIDED_START if scale == 1 else _EVEN_START)
    return [
        fill_template(
            template,
            axis=axis,
            next_axis=axis + 1,
            scale=scale,
            window=size,
            window_cells=size // scale,
            stride_cells=stride // scale,
            max_weight=max_weight,
            weight_shape=shape,
        )
        for axis, size, stride, shape in zip(
            (2, 3), sizes, strides, ("1, 1, -1, 1", "1, 1, 1, -1"), strict=True
        )
    ]


def _replace_placeholder(graph: onnx.GraphProto, traced_nodes: Any) -> None:
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type == "Loop":
            _replace_placeholder(node.attribute[0].g, traced_nodes)
        nodes += traced_nodes if node.op_type == "Traced" else [node]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output))

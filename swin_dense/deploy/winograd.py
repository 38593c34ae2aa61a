"""Rewriting a graph's wide 3x3 convolutions as Winograd's F(4x4, 3x3), in standard operators.

ONNX Runtime has no such kernel for a CPU. This form needs under a third of the multiplications.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..ops.cpu import winograd
from .text_format import fill_template, parse_nodes

_MIN_CHANNELS, _MAX_CHANNELS = 128, 512
# Pixels are rows of channels. The file keeps the 3x3 kernel, which a runtime transforms on loading.
# The 36 products are one grouped convolution, which ONNX Runtime runs faster than a batched MatMul.
_CONVOLUTION = """
#kernel = Transpose<perm=[2, 3, 0, 1]>(#weight)
#taps = Reshape(#kernel, {9, -1})
#flat_kernel = MatMul(winograd_kernel, #taps)
#matrices = Reshape(#flat_kernel, {-1, $in_channels, 1, 1})

#batch = Shape<end=1>(#input)
#height = Shape<start=2, end=3>(#input)
#width = Shape<start=3>(#input)
$indices
#pixels = Transpose<perm=[0, 2, 3, 1]>(#input)
#rows = Reshape(#pixels, {-1, $in_channels})
#table = Pad(#rows, {1, 0, 0, 0})
#patches = Gather(#table, #patch_indices)
#inputs = MatMul(winograd_input, #patches)
#one_row = Reshape(#inputs, {1, 1, -1, $patch_length})
#grouped = Transpose<perm=[0, 3, 1, 2]>(#one_row)
#products = Conv<group=36>(#grouped, #matrices)
#product_row = Transpose<perm=[0, 2, 3, 1]>(#products)
#by_tile = Reshape(#product_row, {-1, 36, $out_channels})
#tiles = MatMul(winograd_output, #by_tile)
#results = Reshape(#tiles, {-1, $out_channels})
#map = Gather(#results, #pixel_indices)
#biased = $add_bias
#output = Transpose<perm=[0, 3, 1, 2]>(#biased)
"""
# `#patch_indices` (tiles, 36) are 0 for padding. `#pixel_indices` (B, H, W) index (tiles x 16).
_INDICES = """
#zero = Constant<value_int=0>()
#one = Constant<value_int=1>()
#area = Mul(#height, #width)
#pixel_count = Mul(#batch, #area)
#pixel_limit = Squeeze(#pixel_count)
#from_zero = Range(#zero, #pixel_limit, #one)
#from_one = Add(#from_zero, #one)
#map_shape = Concat<axis=0>(#batch, #height, #width)
#numbers = Reshape(#from_one, #map_shape)
#size = Concat<axis=0>(#height, #width)
#extended = Add(#size, {3})
#tile_counts = Div(#extended, {4})
#covered = Mul(#tile_counts, {4})
#excess = Sub(#covered, #size)
#ends = Add(#excess, {1})
#pads = Concat<axis=0>({0, 1, 1, 0}, #ends)
#framed = Pad(#numbers, #pads)
#row_limit = Gather(#covered, #zero)
#column_limit = Gather(#covered, #one)
#four = Constant<value_int=4>()
#tops = Range(#zero, #row_limit, #four)
#lefts = Range(#zero, #column_limit, #four)
#top_column = Unsqueeze(#tops, {1})
#left_column = Unsqueeze(#lefts, {1})
#ys = Add(#top_column, {0, 1, 2, 3, 4, 5})
#xs = Add(#left_column, {0, 1, 2, 3, 4, 5})
#bands = Gather<axis=1>(#framed, #ys)
#squares = Gather<axis=3>(#bands, #xs)
#ordered = Transpose<perm=[0, 1, 3, 2, 4]>(#squares)
#patch_indices = Reshape(#ordered, {-1, 36})

#tile_shape = Concat<axis=0>(#batch, #tile_counts, {4, 4})
#result_count = ReduceProd<keepdims=0>(#tile_shape)
#result_numbers = Range(#zero, #result_count, #one)
#in_tiles = Reshape(#result_numbers, #tile_shape)
#in_rows = Transpose<perm=[0, 1, 3, 2, 4]>(#in_tiles)
#covered_shape = Concat<axis=0>(#batch, #covered)
#in_map = Reshape(#in_rows, #covered_shape)
#pixel_indices = Slice(#in_map, {0, 0}, #size, {1, 2})
"""


def rewrite_convolutions(model: onnx.ModelProto) -> None:
    """Replace each convolution of `model` that gains from the transform, in place."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    if _rewrite_graph(model.graph, shapes):
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(matrix, np.float32), f"winograd_{name}")
            for name, matrix in winograd.get_transforms().items()
        )


def _rewrite_graph(graph: onnx.GraphProto, shapes: dict[str, tuple[int, ...]]) -> int:
    """Return the number of replaced nodes. `shapes` has those of the initializers, by name."""
    nodes, count = [], 0
    for node in graph.node:
        if node.op_type == "Loop":
            count += _rewrite_graph(node.attribute[0].g, shapes)
        if node.op_type == "Conv" and _is_suitable(node, shape := shapes.get(node.input[1], ())):
            nodes += _build_nodes(node, shape)
            count += 1
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return count


def _is_suitable(node: onnx.NodeProto, shape: tuple[int, ...]) -> bool:
    actual = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    defaults: dict[str, Any] = {"group": 1, "strides": [1, 1], "dilations": [1, 1]}
    return (
        shape[2:] == (3, 3)
        and all(_MIN_CHANNELS <= channels <= _MAX_CHANNELS for channels in shape[:2])
        and actual.get("pads") == [1] * 4
        and all(actual.get(name, value) == value for name, value in defaults.items())
    )


def _build_nodes(node: onnx.NodeProto, shape: tuple[int, ...]) -> list[onnx.NodeProto]:
    prefix = f"{node.output[0]}_winograd_"
    text = fill_template(
        _CONVOLUTION,
        indices=_INDICES,
        out_channels=shape[0],
        in_channels=shape[1],
        patch_length=36 * shape[1],
        add_bias="Add(#map, #bias)" if any(node.input[2:]) else "Identity(#map)",
    )
    names = dict(zip(("#input", "#weight", "#bias"), node.input, strict=False))
    return parse_nodes(text, prefix, names | {"#output": node.output[0]})

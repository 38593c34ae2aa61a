"""DINO as one graph, including the padding of an image with fewer positions than queries."""

import math
from typing import Any

import onnx
import torch
from mmdet.models.layers import inverse_sigmoid
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn

from ..heads.task_modules.box_coding import gather_rows
from .detector import compute_sigmoid, zero_padding
from .text_format import fill_template, parse_nodes
from .tracing import to_onnx
from .transformer import (
    compute_cell_centers,
    describe_levels,
    join_levels,
    replace_deformable_attention,
)

# As the data preprocessor and then `heads.DINO.forward`. Row k of `#sizes` has k further strides.
_PAD = """
image_size = Shape<start=2>(images)
#rounded = Add(image_size, {$divisor_minus_one})
#multiples = Div(#rounded, {$divisor})
#divisible = Mul(#multiples, {$divisor})
#first_ends = Sub(#divisible, image_size)
#value = Constant<value=float{$value}>()
#first_pads = Concat<axis=0>({0, 0}, #first_ends)
#padded = Pad(images, #first_pads, #value, {2, 3})
#extras = Reshape({$extras}, {-1, 1, 1})
#strides = Reshape({$strides}, {-1, 1})
#sizes = Add(#divisible, #extras)
#last_pixels = Sub(#sizes, {1})
#last_cells = Div(#last_pixels, #strides)
#map_sizes = Add(#last_cells, {1})
#areas = ReduceProd<keepdims=0>(#map_sizes, {2})
#position_counts = ReduceSum<keepdims=0>(#areas, {1})
#is_too_small = Less(#position_counts, {$query_count})
#flags = Cast<to=7>(#is_too_small)
#step_count = ReduceSum(#flags)
#extra = Mul(#step_count, {$stride})
#pads = Concat<axis=0>({0, 0}, #extra, #extra)
padded_images = Pad(#padded, #pads, , {2, 3})
"""


def export_dino(model: Any, band_count: int) -> onnx.ModelProto:
    """Return the graph from `images` and `min_score` to `boxes`, `scores` and `labels`."""
    replace_deformable_attention(model)
    strides, preprocessor = model.list_level_strides(), model.data_preprocessor
    max_step_count = math.isqrt(model.num_queries) + 1
    traced = to_onnx(
        _ExportableDino(model).eval(),
        band_count,
        "padded_images",
        ["boxes", "scores", "labels"],
        min_side=max_step_count * strides[0],
        min_score=torch.tensor(0.5),
        image_size=torch.tensor([99, 99]),
    )
    text = fill_template(
        _PAD,
        divisor=preprocessor.pad_size_divisor,
        value=float(preprocessor.pad_value),
        extras=", ".join(str(step * strides[0]) for step in range(max_step_count)),
        strides=", ".join(map(str, strides)),
        stride=strides[0],
        query_count=model.num_queries,
    )
    for index, node in enumerate(parse_nodes(text, "padding_", {})):
        traced.graph.node.insert(index, node)
    traced.graph.input[0].name = "images"
    del traced.graph.input[-1]
    # The traced shapes name the padded sizes as the input names its own.
    del traced.graph.value_info[:]
    return traced


class _ExportableDino(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor, min_score: Tensor, image_size: Tensor) -> tuple[Tensor, ...]:
        """`image_size` is the (height, width) of `images` (B, C, H, W) without their padding."""
        model, head = self.model, self.model.bbox_head
        maps = model.extract_feat(images)
        masks, positions, centers, extents = [], [], [], []
        for level, x in enumerate(maps):
            rows, columns = (
                _find_valid_cells(x.shape[2 + axis], images.shape[2 + axis], image_size[axis])
                for axis in (0, 1)
            )
            masks.append(~(rows[:, None] & columns)[None])
            encoding = model.positional_encoding(masks[-1])
            positions.append(encoding + model.level_embed[level][:, None, None])
            extents.append(torch.stack([columns.sum(), rows.sum()]).float())
            centers.append(compute_cell_centers(x, extents[-1]))
        levels, mask = describe_levels(maps), torch.cat([x.flatten(1) for x in masks], dim=1)
        ratios = (torch.stack(extents) / levels["spatial_shapes"].flip(1))[None]
        memory, points = join_levels(maps), torch.cat(centers)[None, :, None] * ratios[:, None]
        encodings = join_levels(positions)
        for layer in model.encoder.layers:
            memory = layer(memory, encodings, mask, reference_points=points, **levels)
        states, references = model.decoder(
            query=model.query_embedding.weight.expand(images.shape[0], -1, -1),
            value=memory,
            key_padding_mask=mask,
            self_attn_mask=None,
            reference_points=self._propose_boxes(memory, mask, centers),
            valid_ratios=ratios,
            reg_branches=head.reg_branches,
            **levels,
        )
        last = model.decoder.num_layers - 1
        boxes = head.reg_branches[last](states[last]) + inverse_sigmoid(references[last])
        bounds = image_size.flip(0).repeat(2).float()
        boxes = (bbox_cxcywh_to_xyxy(boxes.sigmoid()) * bounds).clamp(min=0).minimum(bounds)
        count = head.test_cfg.get("max_per_img", model.num_queries)
        logits, index = head.cls_branches[last](states[last]).flatten(1).topk(count)
        boxes, labels = gather_rows(boxes, index // head.num_classes), index % head.num_classes
        scores = compute_sigmoid(logits)
        return zero_padding(scores > min_score, boxes, scores, labels)

    def _propose_boxes(self, memory: Tensor, mask: Tensor, centers: list[Tensor]) -> Tensor:
        """Return the queries' first boxes (B, queries, 4), as fractions of the image."""
        model, head, branch = self.model, self.model.bbox_head, self.model.decoder.num_layers
        sizes = [torch.full_like(xy, 0.05 * 2**level) for level, xy in enumerate(centers)]
        anchors = torch.cat([torch.cat(centers), torch.cat(sizes)], dim=1)
        is_valid = ((anchors > 0.01) & (anchors < 0.99)).all(1, keepdim=True) & ~mask[0, :, None]
        memory = model.memory_trans_norm(model.memory_trans_fc(memory * is_valid))
        index = head.cls_branches[branch](memory).amax(2).topk(model.num_queries)[1]
        anchor_logits = (anchors / (1 - anchors)).log().where(is_valid, torch.inf)[index]
        return (head.reg_branches[branch](gather_rows(memory, index)) + anchor_logits).sigmoid()


def _find_valid_cells(cell_count: int, padded_length: int, length: Tensor) -> Tensor:
    """Return which cells lie in the image, with the rounding of PyTorch's nearest resize."""
    lengths = torch.tensor([padded_length, cell_count]).float()
    return (torch.arange(cell_count) * (lengths[0] / lengths[1])).floor() < length

"""What the RPN and RetinaNet's head share: anchors, their assignment, and their decoding."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import AnchorGenerator
from torch import Tensor

from ...ops.constants import cache_constants
from ..task_modules.box_coding import decode_boxes, gather_rows, iter_unsupported_box_settings
from ..task_modules.sampling import iter_unsupported_assigner_settings
from ..task_modules.suppression import find_top_k, iter_unsupported_nms_settings
from ..task_modules.targets import HeadInputs


def iter_unsupported_anchor_settings(head: Any, limits: Any, training: bool) -> Iterator[str]:
    """Yield the names of the settings of `head` and `limits` that this module does not cover."""
    generator = head.prior_generator
    if type(generator) is not AnchorGenerator or generator.use_box_type:
        yield "anchor_generator"
    if not head.use_sigmoid_cls or head.loss_cls.reduction != "mean":
        yield "loss_cls"
    yield from iter_unsupported_box_settings(head)
    yield from iter_unsupported_nms_settings(limits)
    if limits.get("nms_pre", 0) < 1:
        yield "nms_pre"
    if training:
        yield from iter_unsupported_assigner_settings(getattr(head, "assigner", None))


def get_anchors(head: Any, maps: Sequence[Tensor]) -> Tensor:
    """Return the anchors of all levels (N, 4), in the order of the head's outputs."""
    sizes = tuple(tuple(x.shape[2:]) for x in maps)
    return _build_anchors(weakref.ref(head.prior_generator), sizes, maps[0].device)


@cache_constants
def _build_anchors(generator: Any, sizes: Sequence[Any], device: torch.device) -> Tensor:
    return torch.cat(generator().grid_priors(sizes, device=device))


def assign_anchors(head: Any, anchors: Tensor, inputs: HeadInputs) -> Tensor:
    """Return the assignment (B, N). Anchors that lie outside their own image are ignored."""
    generator, sizes, levels = head.prior_generator, inputs.fields["padded_sizes"], []
    for x, (step_x, step_y), count in zip(
        inputs.maps, generator.strides, generator.num_base_priors, strict=True
    ):
        rows = torch.arange(0, x.shape[2] * step_y, step_y, device=x.device) < sizes[:, :1]
        columns = torch.arange(0, x.shape[3] * step_x, step_x, device=x.device) < sizes[:, 1:]
        cells = rows[:, :, None, None] & columns[:, None, :, None].expand(-1, -1, -1, count)
        levels.append(cells.flatten(1))
    is_valid = torch.cat(levels, dim=1)
    if (border := head.train_cfg["allowed_border"]) >= 0:
        ends = inputs.fields["limits"][..., :2] + border
        is_valid &= ((anchors[:, :2] >= -border) & (anchors[:, 2:] < ends)).all(2)
    return head.assigner.assign_batch(anchors[None], is_valid, inputs)


def flatten_level(output: Tensor, width: int) -> Tensor:
    """Reshape one level's output (B, A * width, H, W) to (B, H * W * A, width)."""
    return output.permute(0, 2, 3, 1).reshape(len(output), -1, width)


def decode_candidates(head: Any, inputs: HeadInputs, limits: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Run `head`, and decode the `limits.nms_pre` best pairs of anchor and class in each level.

    Returns:
        Logits (B, L, N), sorted within each level; boxes (B, L, N, 4); and labels (B, L, N).
        Padding, and boxes below `limits.min_bbox_size`, have a logit of minus infinity.
    """
    outputs, classes = list(zip(*head(inputs.maps), strict=True)), head.cls_out_channels
    count = min(limits.nms_pre, max(logits[0].numel() for logits, _ in outputs))
    scores, indices, deltas, start = [], [], [], 0
    for logits, offsets in outputs:
        logits = flatten_level(logits, classes)
        best, index = _find_best_pairs(logits, count)
        if padding := count - best.shape[1]:
            best, index = F.pad(best, (0, padding), value=-torch.inf), F.pad(index, (0, padding))
        scores.append(best)
        indices.append(index + start * classes)
        deltas.append(gather_rows(flatten_level(offsets, 4), index // classes))
        start += logits.shape[1]
    logits, index = torch.stack(scores, 1).float(), torch.stack(indices, 1)
    anchors = get_anchors(head, inputs.maps)[index // classes]
    corners = inputs.fields["limits"][:, None]
    boxes = decode_boxes(head.bbox_coder, anchors, torch.stack(deltas, 1), corners)
    if (min_size := limits.get("min_bbox_size", -1)) >= 0:
        logits = logits.where((boxes[..., 2:] - boxes[..., :2]).amin(3) > min_size, -torch.inf)
    return logits, boxes, index % classes


def _find_best_pairs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `logits.flatten(1).topk(count)` for `logits` (B, anchors, classes)."""
    _, anchor_count, classes = logits.shape
    if classes == 1 or anchor_count <= count:
        return find_top_k(logits.flatten(1), min(count, anchor_count * classes))
    # The best pairs all belong to the anchors that have the best maxima.
    anchors = find_top_k(logits.amax(2), count)[1].sort().values
    best, index = find_top_k(gather_rows(logits, anchors).flatten(1), count)
    return best, anchors.gather(1, index // classes) * classes + index % classes

"""Box deltas and box losses for padded batches, with the settings of mmdet's coders and losses."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from mmdet.models import losses
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor

from ...ops.constants import get_constant

_MAX_LOG_RATIO = abs(math.log(16 / 1000))
_MIN_SIDE = 1e-6


def iter_unsupported_box_settings(head: Any) -> Iterator[str]:
    """Yield the names of the settings of `head` that this module does not cover."""
    coder = head.bbox_coder
    if type(coder) is not DeltaXYWHBBoxCoder or coder.add_ctr_clamp or coder.use_box_type:
        yield "bbox_coder"
    is_covered = type(head.loss_bbox) in (losses.L1Loss, losses.SmoothL1Loss, losses.GIoULoss)
    if not is_covered or head.loss_bbox.reduction != "mean":
        yield "loss_bbox"


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[b, index[b, n]]`, from (B, M, K) and (B, N) to (B, N, K)."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def compute_areas(boxes: Tensor) -> Tensor:
    """Return the areas of `boxes` (..., 4)."""
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    return width * height


def compute_intersections(a: Tensor, b: Tensor) -> Tensor:
    """Return the areas that boxes `a` and `b` (..., 4) share. They broadcast."""
    sides = a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])
    width, height = sides.clamp(min=0).unbind(-1)
    return width * height


def encode_boxes(coder: Any, priors: Tensor, objects: Tensor) -> Tensor:
    """Return the deltas from `priors` to `objects`, both (..., 4). Empty boxes stay finite."""
    size, object_size = ((x[..., 2:] - x[..., :2]).clamp(min=_MIN_SIDE) for x in (priors, objects))
    center, object_center = ((x[..., :2] + x[..., 2:]) * 0.5 for x in (priors, objects))
    deltas = torch.cat([(object_center - center) / size, (object_size / size).log()], dim=-1)
    means, stds = _get_statistics(coder, deltas.device)
    return (deltas - means) / stds


def decode_boxes(coder: Any, priors: Tensor, deltas: Tensor, limits: Tensor | None) -> Tensor:
    """Apply `deltas` to `priors`, both (..., 4), and clip to `limits` if the coder clips."""
    means, stds = _get_statistics(coder, deltas.device)
    deltas, size = deltas * stds + means, priors[..., 2:] - priors[..., :2]
    center = torch.add(size * deltas[..., :2], priors[..., :2] + priors[..., 2:], alpha=0.5)
    size = size * deltas[..., 2:].clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    boxes = torch.cat([center.sub(size, alpha=0.5), center.add(size, alpha=0.5)], dim=-1)
    return boxes.clamp(min=0).minimum(limits) if limits is not None and coder.clip_border else boxes


def sum_box_loss(
    head: Any, priors: Tensor, deltas: Tensor, objects: Tensor, is_positive: Tensor
) -> Tensor:
    """Return the head's box loss, summed over `is_positive` (...). The others are (..., 4)."""
    loss, predicted, expected = head.loss_bbox, deltas.float(), objects
    if head.reg_decoded_bbox:
        predicted = decode_boxes(head.bbox_coder, priors, predicted, None)
    else:
        expected = encode_boxes(head.bbox_coder, priors, objects)
    if type(loss) is losses.GIoULoss:
        errors = loss.loss_weight * (1 - _compute_giou(predicted, expected, loss.eps))[..., None]
    else:
        # With a weight, mmdet's losses would ask the device whether it is all zero.
        errors = loss(predicted, expected, reduction_override="none")
    return errors.where(is_positive[..., None], 0).sum()


def _compute_giou(a: Tensor, b: Tensor, eps: float) -> Tensor:
    shared = compute_intersections(a, b)
    union = (compute_areas(a) + compute_areas(b) - shared).clamp(min=eps)
    sides = a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])
    width, height = sides.clamp(min=0).unbind(-1)
    enclosing = (width * height).clamp(min=eps)
    return shared / union - (enclosing - union) / enclosing


def _get_statistics(coder: Any, device: torch.device) -> Tensor:
    return get_constant((tuple(coder.means), tuple(coder.stds)), device)

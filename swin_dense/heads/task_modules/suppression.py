"""From scored candidates to each image's final detections, in tensors of a fixed shape."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.head_operators import HeadOperators
from .box_coding import gather_rows

# NMS sees only the best candidates, since no box is suppressed by a worse one.
MIN_CANDIDATE_COUNT, _CANDIDATES_PER_DETECTION, _GROWTH = 2048, 4, 8


class Detections(NamedTuple):
    """Each image's detections, best first, followed by padding."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    counts: Tensor  # (B,); -1 where further candidates might have survived


def iter_unsupported_nms_settings(limits: Any) -> Iterator[str]:
    """Yield the names of the settings in a `test_cfg` that this module does not cover."""
    nms = (limits or {}).get("nms") or {}
    if nms.get("type", "nms") != "nms" or nms.keys() - {"type"} != {"iou_threshold"}:
        yield "nms"
    elif limits.get("max_per_img", 0) < 1:
        yield "max_per_img"


def find_top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `values.topk(count)` for `values` (B, N), with ties in the order of their indices.

    Ties are common, and NMS keeps the first of them. mmdet's sort and ONNX's TopK have this order.
    """
    bits = values.float().view(torch.int32)
    # Inverting the magnitude of a negative float gives its bits the order of its value.
    ordered = bits.where(bits >= 0, bits ^ 0x7FFFFFFF).long()
    offsets = torch.arange(0, -values.shape[1], -1, device=values.device)
    index = offsets.add(ordered, alpha=2**32).topk(count).indices
    return values.gather(1, index), index


def select_detections(
    scores: Tensor,
    get_candidates: Callable[[Tensor], tuple[Tensor, Tensor]],
    limits: Any,
    operators: HeadOperators,
    exhaustive: bool,
) -> Detections:
    """Apply `score_thr`, NMS within each class, and `max_per_img`.

    Args:
        scores: (B, M), negative for padding.
        get_candidates: maps indices (B, N) into `scores` to boxes (B, N, 4) and labels (B, N).
        limits: the head's `test_cfg`.
        exhaustive: synchronize, and take more candidates until no count is -1.
    """
    total = scores.shape[1]
    count = max(MIN_CANDIDATE_COUNT, _CANDIDATES_PER_DETECTION * limits.max_per_img)
    while True:
        count = min(count, total)
        best, index = find_top_k(scores, count)
        boxes, labels = get_candidates(index)
        is_valid = best > max(limits.get("score_thr", 0), -0.5)
        keep = operators.suppress_boxes(boxes, is_valid, labels, limits.nms["iou_threshold"])
        ranks = keep * torch.arange(count, 0, -1, dtype=torch.int32, device=keep.device)
        ranks, index = ranks.topk(min(limits.max_per_img, count))
        is_kept = ranks > 0
        counts = is_kept.sum(1)
        if count < total:
            counts = counts.where(is_kept[:, -1] | ~is_valid[:, -1], -1)
        if not exhaustive or counts.min() >= 0:
            boxes = gather_rows(boxes, index).where(is_kept[..., None], 0)
            return Detections(boxes, best.gather(1, index), labels.gather(1, index), counts)
        count *= _GROWTH

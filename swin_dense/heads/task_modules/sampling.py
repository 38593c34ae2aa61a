"""Assigning boxes to objects and sampling them, for a whole padded batch at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from mmdet.models import task_modules
from mmdet.models.task_modules import AssignResult, BboxOverlaps2D
from torch import Tensor

from ...ops.head_operators import match_overlaps
from .box_coding import compute_areas, compute_intersections
from .targets import HeadInputs


class MaxIoUAssigner(task_modules.MaxIoUAssigner):
    """Matches all objects at once, where mmdet loops over them."""

    def assign_batch(self, boxes: Tensor, is_valid: Tensor, inputs: HeadInputs) -> Tensor:
        """As `HeadOperators.assign_boxes`, for `boxes` (B or 1, N, 4) and `is_valid` (B, N)."""
        objects, counts = inputs.fields["boxes"], inputs.fields["counts"]
        if self.ignore_iof_thr > 0:
            pair = boxes[:, :, None], inputs.fields["ignored"][:, None]
            areas = compute_areas(pair[0 if self.ignore_wrt_candidates else 1]).clamp(min=1e-6)
            is_ignored = (compute_intersections(*pair) / areas).amax(2) > self.ignore_iof_thr
            # mmdet ignores no region of an image without objects.
            is_valid = is_valid & ~(is_ignored & (counts[:, None] > 0))
        return inputs.operators.assign_boxes(boxes, is_valid, objects, counts, self._thresholds)

    def assign_wrt_overlaps(self, overlaps: Tensor, gt_labels: Tensor) -> AssignResult:
        if not (overlaps.numel() and self.gt_max_assign_all and type(self.neg_iou_thr) is float):
            return super().assign_wrt_overlaps(overlaps, gt_labels)
        assigned, best = match_overlaps(overlaps, *self._thresholds)
        labels = torch.cat([gt_labels.new_full((1,), -1), gt_labels])[assigned.clamp(min=0)]
        return AssignResult(len(overlaps), assigned, best, labels)

    @property
    def _thresholds(self) -> tuple[float, float, float | None]:
        min_iou = float(self.min_pos_iou) if self.match_low_quality else None
        return float(self.pos_iou_thr), self.neg_iou_thr, min_iou


class Sample(NamedTuple):
    """Each is (B, S). An image's positives come first, then its negatives, and then padding."""

    indices: Tensor
    is_positive: Tensor
    is_sampled: Tensor


class RandomSampler(task_modules.RandomSampler):
    """Draws from mmdet's distribution by two top-k calls on random keys."""

    @property
    def max_positive_count(self) -> int:
        return int(self.num * self.pos_fraction)

    def sample_batch(self, assigned: Tensor) -> Sample:
        """Sample from `assigned` (B, N), the result of `assign_batch`."""
        keys, count = self.draw_keys(assigned), assigned.shape[1]
        best, index = keys.where(assigned > 0, -3).topk(
            min(self.max_positive_count, count), sorted=False
        )
        keys = keys.where(assigned == 0, -1).scatter_reduce_(1, index, best + 2, "amax")
        keys, index = keys.topk(min(self.num, count))
        is_positive, is_sampled = keys >= 2, keys >= 0
        if self.neg_pos_ub >= 0:
            positives = is_positive.sum(1, keepdim=True)
            negatives = (positives.clamp(min=1).double() * self.neg_pos_ub).long()
            is_sampled &= torch.arange(index.shape[1], device=index.device) < positives + negatives
        return Sample(index, is_positive, is_sampled)

    def draw_keys(self, assigned: Tensor) -> Tensor:
        """Return a key in [0, 1) for each box. Boxes with higher keys are sampled first."""
        return torch.rand(assigned.shape, device=assigned.device)


def iter_unsupported_assigner_settings(assigner: Any) -> Iterator[str]:
    """Yield "assigner" unless `assign_batch` covers its type and settings."""
    if not (
        type(assigner) is MaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and assigner.iou_calculator.dtype is None
        and type(assigner.neg_iou_thr) is float
        and assigner.gt_max_assign_all
        and assigner.perm_repeat_gt_cfg is None
    ):
        yield "assigner"

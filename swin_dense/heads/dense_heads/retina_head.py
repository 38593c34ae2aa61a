"""The head of RetinaNet, and its loss."""

from collections.abc import Iterator
from typing import Any

import torch
from mmdet.models import dense_heads, losses
from mmdet.models.task_modules import PseudoSampler
from torch import Tensor

from ..layers import CpuOptimizedMixin
from ..task_modules.box_coding import gather_rows, sum_box_loss
from ..task_modules.suppression import Detections, select_detections
from ..task_modules.targets import HeadInputs
from . import anchors

_LOGITS_PER_CHUNK = 2**18


class RetinaHead(CpuOptimizedMixin, dense_heads.RetinaHead):
    """Adds losses and detections for a compute_loss padded batch."""

    def iter_unsupported_settings(self, training: bool) -> Iterator[str]:
        """Yield the names of the settings that `compute_losses` or `detect_objects` lacks."""
        yield from anchors.iter_unsupported_anchor_settings(self, self.test_cfg, training)
        if type(self.loss_cls) not in (FocalLoss, losses.FocalLoss) or self.loss_cls.activated:
            yield "loss_cls"
        if training and type(self.sampler) is not PseudoSampler:
            yield "sampler"

    def compute_losses(self, inputs: HeadInputs) -> dict[str, Tensor]:
        """Return "loss_cls" and "loss_bbox", summed over the levels."""
        priors = anchors.get_anchors(self, inputs.maps)
        assigned = anchors.assign_anchors(self, priors, inputs)
        is_positive, owners = assigned > 0, (assigned - 1).clamp(min=0)
        labels = inputs.fields["labels"].gather(1, owners).where(is_positive, self.num_classes)
        weights = (assigned >= 0).float()
        if (weight := self.train_cfg["pos_weight"]) > 0:
            weights = weights.masked_fill(is_positive, weight)
        # mmdet counts at least one positive for each image.
        total = is_positive.sum(1).clamp(min=1).sum()

        scores, offsets = self(inputs.maps)
        levels = [anchors.flatten_level(x, self.cls_out_channels) for x in scores]
        counts = [level.shape[1] for level in levels]
        parts = zip(levels, labels.split(counts, 1), weights.split(counts, 1), strict=True)
        class_losses = [
            self.loss_cls(x.flatten(0, 1).float(), y.flatten(), w.flatten(), avg_factor=total)
            for x, y, w in parts
        ]
        deltas = torch.cat([anchors.flatten_level(x, 4) for x in offsets], dim=1)
        rows = [priors.expand_as(deltas), deltas, gather_rows(inputs.fields["boxes"], owners)]
        if not inputs.operators.is_static:
            rows, is_positive = [x[is_positive] for x in rows], is_positive[is_positive]
        return {
            "loss_cls": torch.stack(class_losses).sum(),
            "loss_bbox": sum_box_loss(self, *rows, is_positive=is_positive) / total,  # type: ignore[misc]
        }

    def detect_objects(self, inputs: HeadInputs, exhaustive: bool) -> Detections:
        """Return the detections in input pixels. `exhaustive` is as for `select_detections`."""
        candidates = anchors.decode_candidates(self, inputs, self.test_cfg)
        logits, boxes, labels = (x.flatten(1, 2) for x in candidates)
        return select_detections(
            logits.sigmoid().where(logits > -torch.inf, -1),
            lambda index: (gather_rows(boxes, index), labels.gather(1, index)),
            self.test_cfg,
            inputs.operators,
            exhaustive,
        )


class FocalLoss(losses.FocalLoss):
    """On a CPU, takes as many anchors at a time as stay in the cache."""

    def forward(
        self, pred: Tensor, target: Tensor, weight: Any = None, avg_factor: Any = None, **rest: Any
    ) -> Tensor:
        compute_loss, rows = super().forward, max(1, _LOGITS_PER_CHUNK // pred.shape[-1])
        is_sum = self.reduction == "mean" and avg_factor is not None and not rest
        if not (pred.is_cpu and is_sum and weight is not None and len(weight) == len(pred) > rows):
            return compute_loss(pred, target, weight, avg_factor, **rest)
        parts = zip(pred.split(rows), target.split(rows), weight.split(rows), strict=True)
        return torch.stack([compute_loss(*part, avg_factor) for part in parts]).sum()

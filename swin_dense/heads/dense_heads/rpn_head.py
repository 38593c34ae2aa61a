"""The region proposal network, with a backward pass over its sampled anchors only."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import dense_heads, losses
from mmengine.structures import InstanceData
from torch import Tensor

from ...backbones.backends.selector import select_head_operators
from ...ops.constants import get_constant
from ...structures.batches import PackedBatch
from ..layers import CpuOptimizedMixin
from ..task_modules.box_coding import gather_rows, sum_box_loss
from ..task_modules.sampling import RandomSampler
from ..task_modules.suppression import find_top_k
from ..task_modules.targets import HeadInputs, collect_targets
from . import anchors


class RPNHead(CpuOptimizedMixin, dense_heads.RPNHead):
    """The loss touches 256 anchors an image, so only their pixels are computed with gradients."""

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = F.relu(self.rpn_conv(x), inplace=self.num_convs == 1)
        return self.rpn_cls(hidden), self.rpn_reg(hidden)

    def iter_unsupported_settings(self, limits: Any, training: bool) -> Iterator[str]:
        """Yield the names of the settings that `propose_boxes` and `compute_losses` lack."""
        yield from anchors.iter_unsupported_anchor_settings(self, limits, training)
        if not training:
            return
        if self.num_convs != 1:
            yield "num_convs"
        if type(self.loss_cls) is not losses.CrossEntropyLoss or self.loss_cls.class_weight:
            yield "loss_cls"
        if type(self.sampler) is not RandomSampler or self.sampler.add_gt_as_proposals:
            yield "sampler"

    def loss_and_predict(
        self, x: Sequence[Tensor], batch_data_samples: list[Any], proposal_cfg: Any = None
    ) -> tuple[dict[str, Any], list[Any]]:
        """mmdet's interface, for a detector that has no batched RoI head."""
        samples, limits = batch_data_samples, proposal_cfg or self.test_cfg
        if type(self) is not RPNHead or any(self.iter_unsupported_settings(limits, True)):
            return super().loss_and_predict(x, samples, proposal_cfg)
        sizes = [sample.pad_shape for sample in samples]
        targets = collect_targets(samples, sizes, self.assigner.ignore_iof_thr > 0)
        fields = PackedBatch.from_fields(targets, x[0].device).unpack()
        inputs = HeadInputs.from_maps(x, fields, select_head_operators(x[0]))
        results = {name: [loss] for name, loss in self.compute_losses(inputs).items()}
        proposals = []
        for boxes, logits in zip(*self.propose_boxes(inputs, limits), strict=True):
            count = int((logits > -torch.inf).sum())
            labels, scores = logits.new_zeros(count, dtype=torch.long), logits[:count].sigmoid()
            proposals.append(InstanceData(bboxes=boxes[:count], scores=scores, labels=labels))
        return results, proposals

    @torch.no_grad()
    def propose_boxes(self, inputs: HeadInputs, limits: Any) -> tuple[Tensor, Tensor]:
        """Return boxes (B, R, 4) and logits (B, R), best first. Padding has minus infinity."""
        logits, boxes, _ = anchors.decode_candidates(self, inputs, limits)
        keep = inputs.operators.suppress_boxes(
            boxes.flatten(0, 1), logits.flatten(0, 1) > -torch.inf, None, limits.nms.iou_threshold
        )
        logits = logits.where(keep.view_as(logits), -torch.inf).flatten(1)
        logits, index = find_top_k(logits, min(limits.max_per_img, logits.shape[1]))
        boxes = gather_rows(boxes.flatten(1, 2), index)
        return boxes.where(logits[..., None] > -torch.inf, 0), logits

    def compute_losses(self, inputs: HeadInputs) -> dict[str, Tensor]:
        """Call this before `propose_boxes`, whose casts autocast would reuse without gradients."""
        priors = anchors.get_anchors(self, inputs.maps)
        assigned = anchors.assign_anchors(self, priors, inputs)
        index, is_positive, is_sampled = self.sampler.sample_batch(assigned)
        logits, deltas = self._compute_outputs(inputs, index)
        objects = gather_rows(inputs.fields["boxes"], (assigned.gather(1, index) - 1).clamp(min=0))
        weights = is_sampled.float()
        if (weight := self.train_cfg["pos_weight"]) > 0:
            weights = weights.masked_fill(is_positive, weight)
        entropy = F.binary_cross_entropy_with_logits(
            logits[..., 0], is_positive.float(), weights, reduction="sum"
        )
        # mmdet counts at least one positive and one negative for each image.
        total = torch.stack([is_positive, is_sampled ^ is_positive]).sum(2).clamp(min=1).sum()
        return {
            "loss_rpn_cls": self.loss_cls.loss_weight * entropy / total,
            "loss_rpn_bbox": sum_box_loss(self, priors[index], deltas, objects, is_positive)
            / total,
        }

    def _compute_outputs(self, inputs: HeadInputs, index: Tensor) -> list[Tensor]:
        """Return the logits (B, S, 1) and deltas (B, S, 4) of the anchors `index` (B, S)."""
        shape_count = self.num_base_priors
        patches = _gather_patches(inputs, index // shape_count)
        kernel = self.rpn_conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(patches, kernel, self.rpn_conv.bias).relu()
        shapes = (index % shape_count)[..., None, None]
        return [
            F.linear(hidden, layer.weight.flatten(1), layer.bias)
            .unflatten(2, (shape_count, -1))
            .take_along_dim(shapes, 2)[:, :, 0]
            .float()
            for layer in (self.rpn_cls, self.rpn_reg)
        ]


def _gather_patches(inputs: HeadInputs, pixels: Tensor) -> Tensor:
    """Return the zero-padded 3x3 patches (B, S, 9C) of `pixels` (B, S), counted over all levels."""
    sizes, device = [tuple(x.shape[2:]) for x in inputs.maps], pixels.device
    starts = (0, *itertools.accumulate(height * width for height, width in sizes[:-1]))
    # In two parts, since float32 holds integers only up to 2**24.
    rows = tuple((*divmod(start, 4096), *size) for start, size in zip(starts, sizes, strict=True))
    high, low, heights, widths = get_constant(rows, device).long().unbind(1)
    first = 4096 * high + low
    level = torch.bucketize(pixels, first, right=True) - 1
    pixels, height, width = pixels - first[level], heights[level], widths[level]
    y, x = pixels // width, pixels % width
    image = torch.arange(len(pixels), device=device)[:, None].expand_as(x)
    # With one bin for each pixel, RoIAlign reads whole pixels.
    rois = torch.stack([image, x - 1, y - 1, x + 2, y + 2], dim=2).flatten(0, 1).float()
    patches = inputs.pool(rois, level.flatten(), [1.0] * len(sizes), (3, 3), 1)
    taps = torch.arange(-1, 2, device=device)
    in_rows, in_columns = (
        ((center[..., None] + taps >= 0) & (center[..., None] + taps < extent[..., None]))
        for center, extent in ((y, height), (x, width))
    )
    is_inside = in_rows[..., :, None, None] & in_columns[..., None, :, None]
    return (patches.unflatten(0, pixels.shape) * is_inside).flatten(2)

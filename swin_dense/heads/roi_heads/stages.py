"""mmdet's `StandardRoIHead` and `CascadeRoIHead`, computed for a whole padded batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models import roi_heads
from torch import Tensor, nn

from ...ops.modes import has_hooks, is_synchronized_batch_norm
from ..task_modules.box_coding import decode_boxes, gather_rows
from ..task_modules.sampling import RandomSampler, iter_unsupported_assigner_settings
from ..task_modules.suppression import Detections, iter_unsupported_nms_settings, select_detections
from ..task_modules.targets import HeadInputs
from .bbox_head import ConvFCBBoxHead, Shared2FCBBoxHead
from .mask_head import FCNMaskHead
from .roi_extractor import SingleRoIExtractor


class Stage(NamedTuple):
    """The parts of one stage, under mmdet's attribute names. Absent ones are None."""

    bbox_roi_extractor: Any
    bbox_head: Any
    mask_roi_extractor: Any
    mask_head: Any
    bbox_assigner: Any
    bbox_sampler: Any
    train_cfg: Any


def list_stages(roi_head: Any) -> list[Stage]:
    """Return the stages of a cascade, or the only stage of a standard head."""
    parts = [getattr(roi_head, name, None) for name in Stage._fields]
    if type(roi_head) is not roi_heads.CascadeRoIHead:
        return [Stage(*parts)]
    indices = range(roi_head.num_stages)
    return [Stage(*(part[index] if part else None for part in parts)) for index in indices]


def iter_unsupported_roi_settings(roi_head: Any, training: bool) -> Iterator[str]:
    """Yield the names of the settings of `roi_head` that this module does not cover."""
    is_known = type(roi_head) in (roi_heads.StandardRoIHead, roi_heads.CascadeRoIHead)
    if not is_known or roi_head.with_shared_head:
        yield "type"
        return
    yield from () if training else iter_unsupported_nms_settings(roi_head.test_cfg)
    for stage in list_stages(roi_head):
        for branch in ("bbox", "mask")[: 1 + roi_head.with_mask]:
            extractor = getattr(stage, f"{branch}_roi_extractor")
            if type(extractor) is not SingleRoIExtractor or not extractor.is_supported:
                yield f"{branch}_roi_extractor"
            elif has_hooks(extractor):
                yield f"{branch}_roi_extractor.hooks"
        if type(stage.bbox_head) in (ConvFCBBoxHead, Shared2FCBBoxHead):
            yield from (f"bbox_head.{name}" for name in stage.bbox_head.iter_unsupported_settings())
        else:
            yield "bbox_head"
        if type(stage.mask_head) is FCNMaskHead:
            names = stage.mask_head.iter_unsupported_settings(training)
            yield from (f"mask_head.{name}" for name in names)
        elif stage.mask_head is not None:
            yield "mask_head"
        if training:
            yield from iter_unsupported_assigner_settings(stage.bbox_assigner)
            if type(stage.bbox_sampler) is not RandomSampler:
                yield "sampler"


def compute_roi_losses(
    roi_head: Any, inputs: HeadInputs, boxes: Tensor, is_valid: Tensor
) -> dict[str, Tensor]:
    """Return the losses of all stages, from proposals `boxes` (B, R, 4) and `is_valid` (B, R)."""
    fields, losses, stages = inputs.fields, {}, list_stages(roi_head)
    numbers = torch.arange(1, fields["boxes"].shape[1] + 1, device=boxes.device)
    for number, stage in enumerate(stages):
        head, sampler, added_count = stage.bbox_head, stage.bbox_sampler, 0
        assigned = stage.bbox_assigner.assign_batch(boxes, is_valid, inputs)
        if sampler.add_gt_as_proposals:
            selected = numbers.where(numbers <= fields["counts"][:, None], -1)
            assigned, boxes = (
                torch.cat([selected, assigned], 1),
                torch.cat([fields["boxes"], boxes], 1),
            )
            added_count = len(numbers)
        index, is_positive, is_sampled = sampler.sample_batch(assigned)
        boxes, owners = gather_rows(boxes, index), (assigned.gather(1, index) - 1).clamp(min=0)
        labels = fields["labels"].gather(1, owners)
        logits, deltas = outputs = _run_box_head(stage, inputs, boxes, is_sampled)
        stage_losses = head.compute_losses(
            outputs,
            boxes,
            gather_rows(fields["boxes"], owners),
            labels.where(is_positive, head.num_classes),
            is_sampled,
            stage.train_cfg.pos_weight,
        )
        if stage.mask_head is not None:
            count = max(sampler.max_positive_count, 1)
            positives = (x[:, :count] for x in (boxes, owners, labels, is_positive))
            stage_losses["loss_mask"] = _compute_mask_loss(stage, inputs, *positives)
        if type(roi_head) is not roi_heads.CascadeRoIHead:
            return stage_losses
        for name, value in stage_losses.items():
            weight = roi_head.stage_loss_weights[number] if name != "acc" else 1
            losses[f"s{number}.{name}"] = value * weight
        if number + 1 < len(stages):
            labels = labels.where(is_positive, logits[..., :-1].argmax(2))
            boxes = head.refine_boxes(boxes, deltas.detach(), labels, fields["limits"])
            is_valid = is_sampled & (index >= added_count)
    return losses


def detect_objects(
    roi_head: Any, inputs: HeadInputs, boxes: Tensor, is_valid: Tensor, exhaustive: bool
) -> Detections:
    """Return the detections in input pixels. `exhaustive` is as for `select_detections`."""
    stages, limits, stage_logits = list_stages(roi_head), inputs.fields["limits"], []
    for stage in stages:
        logits, deltas = _run_box_head(stage, inputs, boxes, is_valid)
        head = stage.bbox_head
        stage_logits.append(logits.float())
        if stage is not stages[-1]:
            boxes = head.refine_boxes(boxes, deltas, logits[..., :-1].argmax(2), limits)
    scores = _average(stage_logits).softmax(2)[..., :-1].where(is_valid[..., None], -1)

    def get_candidates(index: Tensor) -> tuple[Tensor, Tensor]:
        rows = index // head.num_classes
        selected = gather_rows(
            deltas.view(len(rows), -1, 4), rows if head.reg_class_agnostic else index
        )
        decoded = decode_boxes(head.bbox_coder, gather_rows(boxes, rows), selected, limits)
        return decoded, index % head.num_classes

    return select_detections(
        scores.flatten(1), get_candidates, roi_head.test_cfg, inputs.operators, exhaustive
    )


def predict_masks(roi_head: Any, inputs: HeadInputs, detections: Detections) -> Tensor:
    """Return the probabilities (B, K, h, w) on a grid over each box, averaged over the stages."""
    boxes, _, labels, counts = detections
    is_real = torch.arange(labels.shape[1], device=labels.device) < counts[:, None]
    rows = _Rows(is_real, padded=inputs.operators.is_static)
    rois, labels = rows.create_rois(boxes), rows.select(labels)
    grids = [
        _run_mask_head(stage, inputs, rois, labels).sigmoid() for stage in list_stages(roi_head)
    ]
    return rows.restore(_average(grids))


def _average(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)


class _Rows:
    """The rows of a (B, R) batch that a head computes: all if `padded`, else only `is_real`."""

    def __init__(self, is_real: Tensor, padded: bool) -> None:
        self.shape, self.index = is_real.shape, None
        if not padded:
            index = is_real.flatten().nonzero()[:, 0]
            # One row at least, so that every parameter gets a gradient.
            self.index = index if len(index) else index.new_zeros(1)

    def select(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return values if self.index is None else values[self.index]

    def create_rois(self, boxes: Tensor) -> Tensor:
        images = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
        return self.select(torch.cat([images[:, None, None].expand(*self.shape, 1), boxes], dim=2))

    def restore(self, values: Tensor) -> Tensor:
        if self.index is not None and len(values) < self.shape.numel():
            zeros = values.new_zeros(self.shape.numel(), *values.shape[1:])
            values = zeros.index_copy_(0, self.index, values)
        return values.unflatten(0, self.shape)


def _run_box_head(
    stage: Stage, inputs: HeadInputs, boxes: Tensor, is_real: Tensor
) -> tuple[Tensor, Tensor]:
    head = stage.bbox_head
    # Processes have different amounts of padding, which shared statistics cannot make up for.
    padded = inputs.operators.is_static and not any(map(is_synchronized_batch_norm, head.modules()))
    rows = _Rows(is_real, padded)
    rois = rows.create_rois(boxes)
    features = stage.bbox_roi_extractor.pool_rois(inputs.pool, rois, len(inputs.maps))
    logits, deltas = head.forward_padded(features, is_real.flatten()) if padded else head(features)
    return rows.restore(logits), rows.restore(deltas)


def _run_mask_head(stage: Stage, inputs: HeadInputs, rois: Tensor, labels: Tensor) -> Tensor:
    features = stage.mask_roi_extractor.pool_rois(inputs.pool, rois, len(inputs.maps))
    return stage.mask_head.compute_logits(features, labels)


def _compute_mask_loss(
    stage: Stage,
    inputs: HeadInputs,
    boxes: Tensor,
    owners: Tensor,
    labels: Tensor,
    is_positive: Tensor,
) -> Tensor:
    fields, crops = inputs.fields, gather_rows(inputs.fields["crops"], owners)
    # An object without a mask trains only the box branch.
    is_positive = is_positive & (crops[..., 5] == 0)
    rows = _Rows(is_positive, inputs.operators.is_static)
    # Empty boxes cost the kernels least.
    boxes = boxes * is_positive[..., None]
    logits = _run_mask_head(stage, inputs, rows.create_rois(boxes), rows.select(labels))
    targets = inputs.operators.pool_masks(
        fields["pixels"],
        rows.select(crops[..., :5]),
        rows.select(boxes.clamp(min=0).minimum(fields["mask_limits"])),
        nn.modules.utils._pair(stage.train_cfg.mask_size),
    )
    if not stage.train_cfg.get("soft_mask_target"):
        targets = (targets >= 0.5).float()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((1, 2))
    total = entropy.where(rows.select(is_positive), 0).sum() / is_positive.sum().clamp(min=1)
    return stage.mask_head.loss_mask.loss_weight * total

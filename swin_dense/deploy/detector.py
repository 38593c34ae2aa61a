"""A detector as one graph whose shapes do not depend on its detections.

Every list of boxes has a fixed length for each image. Its padding has the rank minus infinity, and
in the outputs the score 0. Anchors are ranked by their logits, since sigmoid underflows to ties.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..heads.roi_heads.stages import list_stages
from ..heads.task_modules.box_coding import gather_rows
from ..ops.sizes import round_up
from .operators import pool_rois, suppress_boxes

# By attribute name. A subclass could change the computation, so only these exact names qualify.
_SUPPORTED_TYPES = {
    "": (
        *("FasterRCNN", "MaskRCNN", "CascadeRCNN", "RetinaNet"),
        *("FCOS", "ATSS", "DINO", "Mask2Former"),
    ),
    "rpn_head": ("RPNHead",),
    "roi_head": ("StandardRoIHead", "CascadeRoIHead"),
    "bbox_head": (
        *("ConvFCBBoxHead", "Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
        *("RetinaHead", "FCOSHead", "ATSSHead", "DINOHead"),
    ),
    "panoptic_head": ("Mask2FormerHead",),
    "pixel_decoder": ("MSDeformAttnPixelDecoder",),
    "panoptic_fusion_head": ("MaskFormerFusionHead",),
    "mask_head": ("FCNMaskHead",),
    "bbox_roi_extractor": ("SingleRoIExtractor",),
    "mask_roi_extractor": ("SingleRoIExtractor",),
    "roi_layers": ("RoIAlign",),
    "shared_head": (),
}


def check_detector_supported(model: Any) -> None:
    """Raise `InputError` if export does not cover a module or setting of `model`."""
    for path, module in model.named_modules():
        attribute, type_name = path.rstrip(".0123456789").rpartition(".")[2], type(module).__name__
        coder_name = type(getattr(module, "bbox_coder", None)).__name__
        coder_type = "DistancePointBBoxCoder" if type_name == "FCOSHead" else "DeltaXYWHBBoxCoder"
        if (
            type_name not in (*_SUPPORTED_TYPES.get(attribute, [type_name]), "ModuleList")
            or coder_name not in ("NoneType", coder_type)
            or (type_name == "DINOHead" and not module.loss_cls.use_sigmoid)
            or getattr(module, "custom_cls_channels", False)
            or not getattr(module, "use_sigmoid_cls", True)
            or (type_name == "RoIAlign" and not (module.aligned and module.pool_mode == "avg"))
        ):
            raise InputError(
                f"{path or 'The model'} ({type_name}) cannot be exported as configured. Faster, "
                "Mask and Cascade R-CNN, RetinaNet, FCOS, ATSS, DINO and Mask2Former can, with "
                "their usual heads. Add --backbone-only."
            )
    if has_queries(model):
        return
    for limits in filter(None, (model.test_cfg.get("rpn"), get_test_cfg(model))):
        has_limits = min(limits.max_per_img, limits.get("nms_pre", 1)) >= 1
        if limits.nms.get("type", "nms") != "nms" or not has_limits:
            raise InputError(
                "Export needs nms.type='nms' and positive max_per_img and nms_pre in test_cfg; "
                f"got {dict(limits)}."
            )


def has_queries(model: Any) -> bool:
    """Return whether `model` is DINO or Mask2Former, which have no NMS and no `score_thr`."""
    return any(hasattr(module, "num_queries") for module in model.modules())


def get_test_cfg(model: Any) -> Any:
    """Return the `test_cfg` of the model's last stage."""
    return model.test_cfg.get("rcnn", model.test_cfg)


class ExportableDetector(nn.Module):
    """From normalized images (B, C, H, W) to `output_names`, best first, in input pixels."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.output_names = ["boxes", "scores", "labels", *["masks"] * bool(model.with_mask)]

    def forward(self, images: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        model, (height, width) = self.model, images.shape[2:]
        maps = model.extract_feat(pad_images(model, images))
        bounds = torch.stack([images.new_ones(side).sum() for side in (width, height)]).repeat(2)
        limits = get_test_cfg(model)
        if not hasattr(model, "roi_head"):
            boxes, logits, labels, _, *centerness = _decode_anchors(
                model.bbox_head, maps, bounds, limits
            )
            scores = compute_sigmoid(logits)
            ranks = scores * compute_sigmoid(centerness[0]) if centerness else logits
            ranks = ranks.where(scores > min_score, -torch.inf)
            boxes, ranks, labels = _select_boxes(boxes, ranks, labels, limits)
            return boxes, ranks.clamp(min=0) if centerness else compute_sigmoid(ranks), labels
        boxes, logits, _, levels = _decode_anchors(model.rpn_head, maps, bounds, model.test_cfg.rpn)
        proposals, logits, _ = _select_boxes(boxes, logits, levels, model.test_cfg.rpn)
        stages = list_stages(model.roi_head)
        boxes, scores = _classify_proposals(stages, maps, proposals, bounds)
        labels = torch.arange(scores.shape[2]).expand_as(scores)
        scores = scores.where((scores > min_score) & (logits[..., None] > -torch.inf), -torch.inf)
        candidates = boxes.flatten(1, 2), scores.flatten(1), labels.flatten(1)
        boxes, scores, labels = _select_boxes(*candidates, limits)
        outputs = boxes, scores.clamp(min=0), labels
        return (*outputs, _predict_masks(stages, maps, *outputs)) if model.with_mask else outputs


def pad_images(model: Any, images: Tensor) -> Tensor:
    """Pad `images` (B, C, H, W) as the data preprocessor of `model` does."""
    divisor, (height, width) = model.data_preprocessor.pad_size_divisor, images.shape[2:]
    padding = 0, round_up(width, divisor) - width, 0, round_up(height, divisor) - height
    return F.pad(images, padding, value=model.data_preprocessor.pad_value)


def zero_padding(is_kept: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
    """Return each of `outputs` (B, N, ...) with zeros where `is_kept` (B, N) is false."""
    return tuple(x * is_kept[(..., *[None] * (x.dim() - 2))] for x in outputs)


def compute_sigmoid(logits: Tensor) -> Tensor:
    """ONNX Runtime's Sigmoid is an approximation that returns 0 below -18."""
    return 1 / (1 + (-logits).exp())


def _decode_anchors(head: Any, maps: Sequence[Tensor], bounds: Tensor, limits: Any) -> list[Tensor]:
    """Return the boxes (B, N, 4), logits, labels and levels (B, N) of each level's top anchors.

    The centerness logits (B, N) follow, if `head` has them.
    """
    generator, class_count, results = head.prior_generator, head.cls_out_channels, []
    for level, (logits, deltas, *centerness) in enumerate(zip(*head(maps), strict=True)):
        stride = torch.tensor([*generator.strides[level]] * 2)
        if hasattr(generator, "base_anchors"):
            shapes = generator.base_anchors[level].cpu()
        else:
            shapes = generator.offset * stride[None, :2]
        width, shape_count = logits.shape[3], len(shapes)
        # A small map may have fewer than `nms_pre` anchors.
        flat = F.pad(logits.permute(0, 2, 3, 1).flatten(1), (0, limits.nms_pre), value=-torch.inf)
        logits, index = flat.topk(limits.nms_pre)
        anchor_index = index * (logits > -torch.inf) // class_count
        row = anchor_index // shape_count // width
        cells = torch.stack([anchor_index // shape_count - row * width, row] * 2, dim=2)
        anchors = (cells * stride)[..., : shapes.shape[1]] + shapes[anchor_index % shape_count]
        deltas = deltas.permute(0, 2, 3, 1).reshape(deltas.shape[0], -1, 4)
        boxes = _decode_boxes(head, anchors, gather_rows(deltas, anchor_index), bounds)
        if (min_size := limits.get("min_bbox_size", -1)) >= 0:
            logits = logits.where((boxes[..., 2:] - boxes[..., :2]).amin(2) > min_size, -torch.inf)
        centerness = [x.permute(0, 2, 3, 1).flatten(1).gather(1, anchor_index) for x in centerness]
        results.append((boxes, logits, index % class_count, index * 0 + level, *centerness))
    return [torch.cat(column, dim=1) for column in zip(*results, strict=True)]


def _classify_proposals(
    stages: list[Any], maps: Sequence[Tensor], boxes: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """Return boxes (B, R, classes, 4) and scores (B, R, classes) for `boxes` (B, R, 4)."""
    stage_logits = []
    for stage in stages:
        head = stage.bbox_head
        logits, deltas = head(_pool_rois(stage.bbox_roi_extractor, maps, _to_rois(boxes)))
        stage_logits.append(logits.unflatten(0, boxes.shape[:2]))
        deltas = deltas.view(*boxes.shape[:2], -1, 4).expand(-1, -1, head.num_classes, -1)
        if stage is stages[-1]:
            boxes = _decode_boxes(head, boxes[:, :, None].expand_as(deltas), deltas, bounds)
        else:
            labels = stage_logits[-1][..., :-1].argmax(2)[..., None, None].expand(-1, -1, 1, 4)
            boxes = _decode_boxes(head, boxes, deltas.gather(2, labels)[:, :, 0], bounds)
    return boxes, torch.stack(stage_logits).mean(0).softmax(2)[..., :-1]


def _predict_masks(
    stages: list[Any], maps: Sequence[Tensor], boxes: Tensor, scores: Tensor, labels: Tensor
) -> Tensor:
    """Return the probabilities (B, N, h, w) on a grid over each box."""
    is_detected, grids = (scores > 0).flatten(), []
    # Only detections are computed. Two spare rows avoid the sizes on which a trace specializes.
    rows = F.pad(is_detected.nonzero()[:, 0], (0, 2))
    rois, row_labels = _to_rois(boxes)[rows], labels.flatten()[rows]
    for stage in stages:
        logits = stage.mask_head(_pool_rois(stage.mask_roi_extractor, maps, rois))
        channels = row_labels.view(-1, 1, 1, 1) * int(not stage.mask_head.class_agnostic)
        grids.append(logits.gather(1, channels.expand(-1, 1, *logits.shape[2:]))[:, 0].sigmoid())
    masks = (
        torch.stack(grids)
        .mean(0)
        .index_select(0, is_detected.long().cumsum(0) - is_detected.long())
    )
    return zero_padding(scores > 0, masks.unflatten(0, labels.shape))[0]


def _select_boxes(boxes: Tensor, ranks: Tensor, groups: Tensor, limits: Any) -> tuple[Tensor, ...]:
    """Apply NMS within each group. Return the top `max_per_img` boxes, ranks and groups."""
    count, separated = limits.max_per_img, boxes
    if not limits.nms.get("class_agnostic", False):
        separated = boxes + groups[..., None] * (boxes.max() - boxes.min() + 1)
    ranks = suppress_boxes(separated, ranks, limits.nms.iou_threshold, count)
    ranks, index = F.pad(ranks, (0, count), value=-torch.inf).topk(count)
    is_kept = ranks > -torch.inf
    index = index * is_kept
    boxes, groups = zero_padding(is_kept, gather_rows(boxes, index), groups.gather(1, index))
    return boxes, ranks, groups


def _to_rois(boxes: Tensor) -> Tensor:
    """Convert `boxes` (B, R, 4) to (B x R, 5), each after the index of its image."""
    images = torch.arange(boxes.shape[0]).to(boxes)[:, None, None].expand(-1, boxes.shape[1], 1)
    return torch.cat([images, boxes], dim=2).flatten(0, 1)


def _pool_rois(extractor: Any, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
    layers = extractor.roi_layers
    levels = extractor.map_roi_levels(rois, len(layers))
    scales, size = [layer.spatial_scale for layer in layers], list(layers[0].output_size)
    return pool_rois(
        list(maps[: len(layers)]), rois, levels, scales, size, layers[0].sampling_ratio
    )


def _decode_boxes(head: Any, anchors: Tensor, deltas: Tensor, bounds: Tensor) -> Tensor:
    boxes = head.bbox_coder.decode(anchors.flatten(0, -2), deltas.flatten(0, -2)).view(deltas.shape)
    return boxes.clamp(min=0).minimum(bounds) if head.bbox_coder.clip_border else boxes

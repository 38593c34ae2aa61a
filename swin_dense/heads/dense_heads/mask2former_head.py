"""Mask2Former's head, for data in which some objects have no mask."""

from typing import Any

import torch.nn.functional as F
from mmdet.models import dense_heads
from mmengine.structures import InstanceData
from torch import Tensor

from ...structures.cropped_masks import crop_masks


class Mask2FormerHead(dense_heads.Mask2FormerHead):
    """An object without a mask is matched by its filled box, and trains only the class."""

    def preprocess_gt(self, batch_gt_instances: Any, batch_gt_semantic_segs: Any) -> Any:
        # Before upstream expands the masks, which discards their flags.
        flags = [[crop.is_box for crop in crop_masks(item.masks)] for item in batch_gt_instances]
        targets = super().preprocess_gt(batch_gt_instances, batch_gt_semantic_segs)
        for target, is_box in zip(targets, flags, strict=True):
            # The stuff classes follow the objects.
            padding = 0, len(target) - len(is_box)
            target.is_box = F.pad(target.labels.new_tensor(is_box), padding).bool()
        return targets

    def _get_targets_single(
        self, cls_score: Tensor, mask_pred: Tensor, gt_instances: InstanceData, img_meta: Any
    ) -> tuple[Any, ...]:
        labels, label_weights, masks, mask_weights, positives, negatives, sampling = (
            super()._get_targets_single(cls_score, mask_pred, gt_instances, img_meta)
        )
        is_box = gt_instances.is_box[sampling.pos_assigned_gt_inds]
        masks, mask_weights[positives[is_box]] = masks[~is_box], 0
        sampling.avg_factor = max(len(masks), 1)
        return labels, label_weights, masks, mask_weights, positives, negatives, sampling

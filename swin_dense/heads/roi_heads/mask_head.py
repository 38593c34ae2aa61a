"""The mask branch of R-CNNs."""

from collections.abc import Iterator
from typing import Any

import torch
from mmdet.models import losses, roi_heads
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...ops.cpu.linear import linear
from ...ops.modes import copy_to_device, disable_autocast, has_hooks
from ...structures.masks import PackedMasks, paste_masks
from ..layers import CpuOptimizedMixin


class FCNMaskHead(CpuOptimizedMixin, roi_heads.FCNMaskHead):
    """Computes one class for each region, and no image-sized array. It predicts `PackedMasks`."""

    def iter_unsupported_settings(self, training: bool) -> Iterator[str]:
        """Yield the names of the settings that `compute_logits` and the mask loss lack."""
        # `compute_logits` bypasses the calls of these modules.
        if any(map(has_hooks, filter(None, (self, self.upsample, self.conv_logits)))):
            yield "hooks"
        if self.upsample_method != "deconv":
            yield "upsample_cfg"
        if dict(self.predictor_cfg) != {"type": "Conv"}:
            yield "predictor_cfg"
        loss = self.loss_mask
        is_plain = type(loss) is losses.CrossEntropyLoss and loss.reduction == "mean"
        if training and not (is_plain and loss.use_mask and loss.class_weight is None):
            yield "loss_mask"
        if training and any(isinstance(layer, _BatchNorm) for layer in self.modules()):
            yield "norm_cfg"

    def compute_logits(self, x: Tensor, labels: Tensor) -> Tensor:
        """From features (R, C, h, w), return the upsampled float32 logits of `labels` (R,)."""
        for conv in self.convs:
            x = conv(x)
        (count, _, height, width), factor = x.shape, self.scale_factor
        # A transposed convolution whose stride is its kernel size is a linear layer.
        kernel = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        hidden = linear(x.permute(0, 2, 3, 1), kernel, self.upsample.bias.repeat(factor**2))
        hidden = nn.functional.relu(hidden, inplace=not torch.is_grad_enabled())
        labels, layer = labels * (not self.class_agnostic), self.conv_logits
        weights = layer.weight.flatten(1).index_select(0, labels)[:, None]
        logits = weights @ hidden.view(count, -1, weights.shape[2]).mT
        logits = logits.view(count, height, width, factor, factor).transpose(2, 3)
        bias = layer.bias.index_select(0, labels)[:, None, None]
        return logits.reshape(count, factor * height, factor * width) + bias.float()

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict[str, Any],
        rcnn_test_cfg: Any,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Tensor:
        """`mask_preds` has every class, or as (R, 1, h, w) only each region's label."""
        threshold, device = rcnn_test_cfg.mask_thr_binary, bboxes.device
        if mask_preds.shape[1] > 1:
            mask_preds = mask_preds.take_along_dim(labels[:, None, None, None], 1)
        if threshold <= 0 or not rescale:
            arguments = bboxes, 0 * labels, img_meta, rcnn_test_cfg, rescale, activate_map
            return super()._predict_by_feat_single(mask_preds, *arguments)
        # In place, since the caller leaves rescaling the boxes to this method.
        bboxes /= copy_to_device([torch.tensor([*img_meta["scale_factor"]] * 2).float()], device)[0]
        grids, size = mask_preds[:, 0].detach().float(), tuple(img_meta["ori_shape"][:2])
        with disable_autocast(grids):
            masks = paste_masks(grids if activate_map else grids.sigmoid(), bboxes, size, threshold)
        return PackedMasks(masks, size, device)

"""The box branch of R-CNNs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import losses, roi_heads
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ...ops.constants import get_constant
from ..layers import CpuOptimizedMixin
from ..task_modules.box_coding import decode_boxes, iter_unsupported_box_settings, sum_box_loss


class ConvFCBBoxHead(CpuOptimizedMixin, roi_heads.ConvFCBBoxHead):
    """Adds losses and decoding for rows of RoIs, some of which may be padding."""

    def iter_unsupported_settings(self) -> Iterator[str]:
        """Yield the names of the settings that the methods below do not cover."""
        loss = self.loss_cls
        if not (self.with_cls and self.with_reg):
            yield "with_cls or with_reg"
        is_plain = type(loss) is losses.CrossEntropyLoss and loss.reduction == "mean"
        if not is_plain or loss.use_sigmoid or loss.use_mask or loss.ignore_index is not None:
            yield "loss_cls"
        yield from iter_unsupported_box_settings(self)

    def forward_padded(self, features: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, with batch norm statistics over only the rows in `is_real` (R,)."""
        with contextlib.ExitStack() as stack:
            for norm in self.modules():
                if isinstance(norm, _BatchNorm) and norm.training:
                    shares = is_real.float() / is_real.sum().clamp(min=1)
                    for register, hook in (
                        (norm.register_forward_pre_hook, _replace_padding),
                        (norm.register_forward_hook, _undo_spread),
                    ):
                        stack.enter_context(register(functools.partial(hook, shares)))
            return self(features)

    def select_deltas(self, deltas: Tensor, labels: Tensor) -> Tensor:
        """From `deltas` (..., 4 * classes), return those (..., 4) of `labels` (...)."""
        if self.reg_class_agnostic:
            return deltas
        return deltas.unflatten(-1, (-1, 4)).take_along_dim(labels[..., None, None], -2)[..., 0, :]

    def refine_boxes(self, boxes: Tensor, deltas: Tensor, labels: Tensor, limits: Tensor) -> Tensor:
        """Move `boxes` (B, R, 4) by the `deltas` (B, R, 4 * classes) of `labels` (B, R)."""
        return decode_boxes(self.bbox_coder, boxes, self.select_deltas(deltas, labels), limits)

    def compute_losses(
        self,
        outputs: tuple[Tensor, Tensor],
        boxes: Tensor,
        objects: Tensor,
        labels: Tensor,
        is_sampled: Tensor,
        pos_weight: float,
    ) -> dict[str, Tensor]:
        """Return "loss_cls", "acc" and "loss_bbox".

        Args:
            outputs: logits (B, R, classes + 1) and deltas (B, R, 4 * classes).
            boxes, objects: (B, R, 4), the RoIs and the objects that they are assigned to.
            labels: (B, R), where `num_classes` is the background.
        """
        (logits, deltas), loss = outputs, self.loss_cls
        is_positive, weights = labels < self.num_classes, is_sampled.float()
        total = weights.sum().clamp(min=1)
        if pos_weight > 0:
            weights = weights.masked_fill(is_positive, pos_weight)
        by_class = None
        if loss.class_weight is not None:
            by_class = get_constant(tuple(map(float, loss.class_weight)), logits.device)
        rows = logits.flatten(0, 1).float(), labels.flatten()
        entropy = F.cross_entropy(*rows, by_class, reduction="none") * weights.flatten()
        deltas = self.select_deltas(deltas, labels.clamp(max=self.num_classes - 1))
        return {
            "loss_cls": loss.loss_weight * entropy.sum() / total,
            "acc": ((logits.argmax(2) == labels) & is_sampled).sum() * 100 / total,
            "loss_bbox": sum_box_loss(self, boxes, deltas, objects, is_positive) / total,
        }


class Shared2FCBBoxHead(ConvFCBBoxHead, roi_heads.Shared2FCBBoxHead):
    pass


def _replace_padding(shares: Tensor, _: Any, inputs: tuple[Tensor]) -> Tensor:
    """Give all rows together the real rows' mean and variance.

    Padding becomes the mean, and the real rows spread out to make up for it.
    """
    (x,), shares = inputs, shares[:, None, None, None]
    mean = (x.mean((2, 3), keepdim=True, dtype=torch.float32) * shares).sum(0, keepdim=True)
    return torch.lerp(mean.to(x.dtype), x, (shares * len(x)).sqrt().to(x.dtype))


def _undo_spread(shares: Tensor, norm: Any, _: Any, output: Tensor) -> Tensor:
    spread = (shares.amax() * len(output)).sqrt().to(output.dtype).clamp(min=1)
    bias = norm.bias[:, None, None].to(output.dtype) if norm.affine else output.new_zeros(())
    return torch.lerp(bias, output, 1 / spread)

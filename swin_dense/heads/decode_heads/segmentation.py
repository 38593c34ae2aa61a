"""Segmentation heads that put off upsampling for as long as the result stays the same."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.models import SegDataPreProcessor, decode_heads, segmentors
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss, cross_entropy
from torch import Tensor

from ...backbones.backends.selector import select_head_operators
from ...errors import InputError
from ...ops import upsampling
from ...ops.cpu.layers import Conv2d
from ...ops.cross_entropy import UpsampledCrossEntropy
from ...ops.head_operators import HeadOperators
from ...ops.modes import disable_autocast, is_eager_mode, prefers_channels_last, to_channels_last
from ...ops.sizes import round_up
from ...structures.batches import Field
from ...structures.lazy_tensor import LazyTensor
from ..fixed_shape import FixedShapeModel, Normalization, collect_images
from ..layers import CpuOptimizedMixin, apply_norm_and_activation

# Below this, regrouping the bottleneck's weights costs more than it saves.
_MIN_PIXELS = 2048
# Past this many logits (1 GB), a GPU also works in bands.
_MAX_LOGITS = 2**28


class _FusedLossHead(CpuOptimizedMixin, BaseDecodeHead):
    @property
    def has_plain_loss(self) -> bool:
        """Whether `compute_losses` covers the configured loss."""
        loss = self.loss_decode
        is_plain = type(loss) is CrossEntropyLoss and loss.cls_criterion is cross_entropy
        return (
            is_plain and loss.class_weight is None and loss.reduction == "mean" and not self.sampler
        )

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: list[Any]) -> dict[str, Tensor]:
        if not self.has_plain_loss:
            return super().loss_by_feat(seg_logits, batch_data_samples)
        labels = self._stack_batch_gt(batch_data_samples)[:, 0]
        return self.compute_losses(seg_logits, labels, select_head_operators(seg_logits))

    def compute_losses(
        self, logits: Tensor, labels: Tensor, operators: HeadOperators
    ) -> dict[str, Tensor]:
        """Return the loss and "acc_seg", for `logits` (B, K, h, w) and `labels` (B, H, W)."""
        loss = self.loss_decode
        weight = loss.loss_weight / (1 if loss.avg_non_ignore else labels.numel())
        options = self.ignore_index, self.align_corners, weight, operators.compute_cross_entropy
        total, (wrong, ignored) = UpsampledCrossEntropy.apply(logits, labels, *options)
        counted = (labels.numel() - ignored).clamp(min=1)
        return {
            loss.loss_name: total / counted if loss.avg_non_ignore else total,
            "acc_seg": torch.rsub(wrong / counted, 100, alpha=100)[None],
        }


class FCNHead(_FusedLossHead, decode_heads.FCNHead):
    """Upsamples inside its cross-entropy."""


class FPNHead(_FusedLossHead, decode_heads.FPNHead):
    """Upsamples inside its cross-entropy."""


class UPerHead(_FusedLossHead, decode_heads.UPerHead):
    """Also runs three quarters of its largest convolution at the coarse maps' own sizes."""

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        maps, fuse = self._transform_inputs(inputs), self.fpn_bottleneck
        if not (
            is_eager_mode()
            and type(fuse.conv) is Conv2d
            and _benefits_from_coarse_convolution(maps)
        ):
            return super()._forward_feature(inputs)
        maps = list(map(to_channels_last, maps))
        laterals = [layer(x) for layer, x in zip(self.lateral_convs, maps, strict=False)]
        *sums, top = upsampling.merge_top_down(
            [*laterals, to_channels_last(self.psp_forward(maps))], self.align_corners
        )
        levels = [*(layer(x) for layer, x in zip(self.fpn_convs, sums, strict=True)), top]
        x = upsampling.convolve_upsampled(levels, fuse.conv, self.align_corners)
        if fuse.conv.bias is not None:
            x = x + fuse.conv.bias[:, None, None]
        return apply_norm_and_activation(fuse, x)


class EncoderDecoder(FixedShapeModel, segmentors.EncoderDecoder):
    """Finds the labels a few rows at a time. `seg_logits` are computed only if they are read."""

    def iter_unsupported_settings(self, samples: Sequence[Any], training: bool) -> Iterator[str]:
        for prefix, head in self._list_heads().items():
            if type(head) not in (FCNHead, FPNHead, UPerHead) or not head.has_plain_loss:
                yield f"{prefix} head's type or loss"

    def get_normalization(self) -> Normalization | None:
        source = self.data_preprocessor
        if type(source) is not SegDataPreProcessor or source.batch_augments is not None:
            return None
        mean, std = (source.mean, source.std) if source._enable_normalize else (None, None)
        return Normalization(bool(source.channel_conversion), mean, std, source.pad_val)

    def collect_fields(self, data: dict[str, Any]) -> dict[str, Field]:
        images, source, head = data["inputs"], self.data_preprocessor, self.decode_head
        sides = zip(*(x.shape[1:] for x in images), (source.size or (0, 0))[-2:], strict=True)
        size = tuple(round_up(max(side), source.size_divisor or 1) for side in sides)
        labels = []
        for image, sample in zip(images, data["data_samples"], strict=True):
            values = sample.gt_sem_seg.data[0].numpy().astype(np.int32)
            is_unknown = (values.view(np.uint32) >= head.out_channels) & (
                values != head.ignore_index
            )
            if values.shape != image.shape[1:] or is_unknown.any():
                raise InputError(
                    f"{sample.get('seg_map_path') or sample.get('img_path')}: expected labels of "
                    f"shape {tuple(image.shape[1:])} below num_classes={head.out_channels}, or "
                    f"ignore_index={head.ignore_index}; got shape {values.shape} with values "
                    f"{np.unique(values).tolist()!s:.200}."
                )
            labels.append(values)
        fields = collect_images(images, size)
        return fields | {"labels": Field(labels, size, torch.int32, source.seg_pad_val)}

    def compute_losses(self, images: Tensor, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        maps, operators = self.extract_feat(images), self.select_operators(images)
        losses: dict[str, Tensor] = {}
        for prefix, head in self._list_heads().items():
            head_losses = head.compute_losses(head.forward(maps), fields["labels"], operators)
            losses |= {f"{prefix}.{name}": value for name, value in head_losses.items()}
        return losses

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[Any]) -> Tensor:
        if not has_plain_logits(self):
            return super().encode_decode(inputs, batch_img_metas)
        return self.decode_head.predict_by_feat(self.compute_logits(inputs), batch_img_metas)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the decode head's logits (B, K, h, w), before any resizing."""
        return self.run_inference(lambda x: [self.decode_head(self.extract_feat(x))], images)[0]

    def _list_heads(self) -> dict[str, Any]:
        """Return the heads by the prefix of their losses."""
        extra = self.auxiliary_head if self.with_auxiliary_head else ()
        if isinstance(extra, torch.nn.ModuleList | tuple):
            return {"decode": self.decode_head} | {f"aux_{i}": h for i, h in enumerate(extra)}
        return {"decode": self.decode_head, "aux": extra}

    def predict(self, inputs: Tensor, data_samples: list[Any] | None = None) -> list[Any]:
        metas = [sample.metainfo for sample in data_samples or ()]
        is_plain = self.test_cfg.get("mode") == "whole" and has_plain_logits(self)
        if (
            not (data_samples and is_plain)
            or torch.is_grad_enabled()
            or any(map(_is_flipped_or_padded, metas))
        ):
            return super().predict(inputs, data_samples)
        pixels = max(math.prod(meta["ori_shape"][:2]) for meta in metas)
        if not inputs.is_cpu and pixels * self.out_channels <= _MAX_LOGITS:
            return super().predict(inputs, data_samples)
        batch = self.compute_logits(inputs).permute(0, 2, 3, 1).float()
        between = metas[0].get("pad_shape", metas[0]["img_shape"])
        for sample, logits in zip(data_samples, batch.contiguous(), strict=True):
            size = sample.ori_shape[:2]
            down, across = upsampling.build_axis_resizes(
                logits.shape[:2], between[:2], size, align_corners=self.align_corners
            )
            labels = upsampling.compute_upsampled_labels(logits, down, across)
            sample.pred_sem_seg = PixelData(data=labels[None])
            sample.coarse_logits = logits.permute(2, 0, 1)
            compute_logits = functools.partial(_resize_logits, logits, down, across)
            shape = logits.shape[2], *size
            sample.seg_logits = PixelData(
                data=LazyTensor(compute_logits, shape, logits.dtype, logits.device)
            )
        return data_samples


def _resize_logits(
    logits: Tensor, down: upsampling.AxisResize, across: upsampling.AxisResize
) -> Tensor:
    result = logits.new_empty(logits.shape[2], down.lengths[-1], across.lengths[-1])
    with disable_autocast(logits):
        for rows, band, _ in upsampling.iter_upsampled_bands(logits, down, across):
            result[:, rows] = band.permute(2, 0, 1)
    return result


def has_plain_logits(segmenter: Any) -> bool:
    """Whether its prediction is the argmax of one head's output, resized."""
    head = type(segmenter.decode_head)
    return segmenter.out_channels > 1 and all(
        getattr(head, name, None) is getattr(BaseDecodeHead, name)
        for name in ("predict", "predict_by_feat")
    )


def _is_flipped_or_padded(meta: dict[str, Any]) -> bool:
    return bool(meta.get("flip")) or any(meta.get("img_padding_size", meta.get("padding_size", ())))


def _benefits_from_coarse_convolution(maps: Sequence[Tensor]) -> bool:
    fine, *coarse = (x[:, 0].numel() for x in maps)
    is_pyramid = bool(coarse) and 2 * max(coarse) <= fine
    return fine >= _MIN_PIXELS and is_pyramid and prefers_channels_last(maps[0])

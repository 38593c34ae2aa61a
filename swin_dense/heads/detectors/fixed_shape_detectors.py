"""Detectors that train and predict on whole padded batches, with mmdet's results."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmdet.models import detectors
from mmdet.models.data_preprocessors import DetDataPreprocessor
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops.modes import copy_to_device
from ...ops.sizes import round_up
from ...structures.batches import Field, PackedBatch
from ..dense_heads.retina_head import RetinaHead
from ..dense_heads.rpn_head import RPNHead
from ..fixed_shape import FixedShapeModel, Normalization, collect_images
from ..roi_heads import stages as roi_stages
from ..task_modules.targets import HeadInputs, Size, collect_limits, collect_masks, collect_targets


class _Detector(FixedShapeModel, detectors.BaseDetector):
    def list_assigners(self) -> list[Any]:
        raise NotImplementedError

    def detect_objects(self, inputs: HeadInputs, exhaustive: bool) -> Sequence[Tensor]:
        """Return the fields of `Detections`, and the mask probabilities if there are any."""
        raise NotImplementedError

    def is_capturable(self, like: Tensor) -> bool:
        return like.is_cuda and self.select_operators(like).is_static

    def get_normalization(self) -> Normalization | None:
        source = self.data_preprocessor
        if type(source) is not DetDataPreprocessor or source.batch_augments:
            return None
        if source.pad_mask and source.mask_pad_value:
            return None
        mean, std = (source.mean, source.std) if source._enable_normalize else (None, None)
        return Normalization(source._channel_conversion, mean, std, source.pad_value)

    def collect_fields(self, data: dict[str, Any]) -> dict[str, Field]:
        images, source = data["inputs"], self.data_preprocessor
        sizes = [[round_up(n, source.pad_size_divisor) for n in x.shape[1:]] for x in images]
        size = tuple(map(max, zip(*sizes, strict=True)))
        targets = self._collect_targets(data["data_samples"], sizes, source.pad_mask and size)
        return collect_images(images, size) | targets

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Any]:
        samples = batch_data_samples
        if not self.is_supported(samples, training=True):
            return super().loss(batch_inputs, samples)
        targets = self._collect_targets(samples, [sample.pad_shape for sample in samples], None)
        batch = PackedBatch.from_fields(targets, batch_inputs.device)
        return self.compute_losses(batch_inputs, batch.unpack())

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[Any], rescale: bool = True
    ) -> list[Any]:
        samples = batch_data_samples
        if not self.is_supported(samples, training=False):
            return super().predict(batch_inputs, samples, rescale)

        def detect(images: Tensor, limits: Tensor, exhaustive: bool = False) -> Sequence[Tensor]:
            inputs = self._extract_inputs(images, {"limits": limits})
            return self.detect_objects(inputs, exhaustive or not inputs.operators.is_static)

        batch = PackedBatch.from_fields(collect_limits(samples), batch_inputs.device)
        arguments = batch_inputs, batch.unpack()["limits"]
        outputs = self.run_inference(detect, *arguments)
        if min(counts := outputs[3].tolist()) < 0:
            outputs = detect(*arguments, exhaustive=True)
            counts = outputs[3].tolist()
        results = [
            self._create_result(
                [x[index, :count] for x in (*outputs[:3], *outputs[4:])], sample, rescale
            )
            for index, (count, sample) in enumerate(zip(counts, samples, strict=True))
        ]
        return self.add_pred_to_datasample(samples, results)

    def _extract_inputs(self, images: Tensor, fields: dict[str, Tensor]) -> HeadInputs:
        operators = self.select_operators(images)
        return HeadInputs.from_maps(self.extract_feat(images), fields, operators)

    def _collect_targets(
        self, samples: Sequence[Any], sizes: Sequence[Size], mask_size: Size | None
    ) -> dict[str, Field]:
        with_ignored = any(assigner.ignore_iof_thr > 0 for assigner in self.list_assigners())
        fields = collect_targets(samples, sizes, with_ignored)
        return fields | collect_masks(samples, mask_size) if self.with_mask else fields

    def _create_result(self, columns: list[Tensor], sample: Any, rescale: bool) -> InstanceData:
        boxes, scores, labels, *grids = columns
        result = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        if grids:
            # This also rescales the boxes.
            head, limits = (
                roi_stages.list_stages(self.roi_head)[-1].mask_head,
                self.roi_head.test_cfg,
            )
            arguments = [grids[0][:, None]], [result], [sample.metainfo], limits, rescale
            return head.predict_by_feat(*arguments, activate_map=True)[0]
        if rescale:
            factors = torch.tensor([1 / factor for factor in sample.scale_factor] * 2).float()
            result.bboxes = boxes * copy_to_device([factors], boxes.device)[0]
        return result


class _TwoStageDetector(_Detector):
    def iter_unsupported_settings(self, samples: Sequence[Any], training: bool) -> Iterator[str]:
        rpn = self.rpn_head if self.with_rpn else None
        if type(rpn) is not RPNHead or "proposals" in samples[0]:
            yield "rpn_head"
            return
        names = rpn.iter_unsupported_settings(self._get_proposal_limits(training), training)
        yield from (f"rpn_head.{name}" for name in names)
        names = roi_stages.iter_unsupported_roi_settings(self.roi_head, training)
        yield from (f"roi_head.{name}" for name in names)
        for sample in samples if training and self.with_mask else ():
            if not isinstance(sample.gt_instances.get("masks"), BitmapMasks):
                yield "masks, which are not bitmaps"

    def list_assigners(self) -> list[Any]:
        stages = roi_stages.list_stages(self.roi_head)
        return [self.rpn_head.assigner, *(stage.bbox_assigner for stage in stages)]

    def compute_losses(self, images: Tensor, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = self._extract_inputs(images, fields)
        losses = self.rpn_head.compute_losses(inputs)
        boxes, logits = self.rpn_head.propose_boxes(inputs, self._get_proposal_limits(True))
        is_valid = logits > -torch.inf
        return losses | roi_stages.compute_roi_losses(self.roi_head, inputs, boxes, is_valid)

    def detect_objects(self, inputs: HeadInputs, exhaustive: bool) -> Sequence[Tensor]:
        boxes, logits = self.rpn_head.propose_boxes(inputs, self._get_proposal_limits(False))
        detections = roi_stages.detect_objects(
            self.roi_head, inputs, boxes, logits > -torch.inf, exhaustive
        )
        if not self.with_mask:
            return detections
        return *detections, roi_stages.predict_masks(self.roi_head, inputs, detections)

    def _get_proposal_limits(self, training: bool) -> Any:
        return (training and self.train_cfg.get("rpn_proposal")) or self.rpn_head.test_cfg


class FasterRCNN(_TwoStageDetector, detectors.FasterRCNN):
    """mmdet's Faster R-CNN, with fixed shapes where its parts come from `swin_dense.heads`."""


class MaskRCNN(_TwoStageDetector, detectors.MaskRCNN):
    """mmdet's Mask R-CNN, with fixed shapes where its parts come from `swin_dense.heads`."""


class CascadeRCNN(_TwoStageDetector, detectors.CascadeRCNN):
    """mmdet's Cascade R-CNN, with fixed shapes where its parts come from `swin_dense.heads`."""


class RetinaNet(_Detector, detectors.RetinaNet):
    """mmdet's RetinaNet, with fixed shapes where its parts come from `swin_dense.heads`."""

    def iter_unsupported_settings(self, samples: Sequence[Any], training: bool) -> Iterator[str]:
        if type(self.bbox_head) is not RetinaHead:
            yield "bbox_head"
            return
        names = self.bbox_head.iter_unsupported_settings(training)
        yield from (f"bbox_head.{name}" for name in names)

    def list_assigners(self) -> list[Any]:
        return [self.bbox_head.assigner]

    def compute_losses(self, images: Tensor, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.bbox_head.compute_losses(self._extract_inputs(images, fields))

    def detect_objects(self, inputs: HeadInputs, exhaustive: bool) -> Sequence[Tensor]:
        return self.bbox_head.detect_objects(inputs, exhaustive)

"""Running an exported file in ONNX Runtime, with nothing but its metadata."""

import contextlib
import json
from typing import Any

import numpy as np
import onnxruntime
import torch
from mmengine.structures import InstanceData, PixelData
from torch import Tensor

from ..errors import InputError
from ..ops import upsampling
from ..structures.masks import PackedMasks, paste_masks
from .mask_logits import resize_instances


class ServedModel:
    """The serialized ONNX model `content` on the CPU, with a model's interface for prediction.

    Args:
        name: starts the message of a runtime error.
    """

    def __init__(self, content: bytes, name: str = "The export is discarded") -> None:
        self.name = name
        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its idle threads would spin on the cores that PyTorch needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        entries = self.session.get_modelmeta().custom_metadata_map
        self.metadata: dict[str, Any] = {}
        for key, value in entries.items():
            # Other tools add entries in plain text.
            with contextlib.suppress(json.JSONDecodeError):
                self.metadata[key] = json.loads(value)

    @property
    def test_cfg(self) -> dict[str, Any]:
        """The settings that merging a detector's tiles reads."""
        return {"nms": self.metadata["nms"]}

    @property
    def out_channels(self) -> int:
        return int(self.session.get_outputs()[0].shape[1])

    def run(self, images: Tensor, **scalars: float) -> list[Tensor]:
        """Return the outputs for normalized `images` (B, C, H, W) and any further inputs."""
        inputs = {name: np.array(value, np.float32) for name, value in scalars.items()}
        try:
            outputs = self.session.run(None, {"images": images.numpy(force=True), **inputs})
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"{self.name}: at input shape {tuple(images.shape)}, ONNX Runtime fails: {cause}"
            ) from None
        return list(map(torch.from_numpy, outputs))

    def normalize_images(self, images: Tensor) -> Tensor:
        """Normalize `images` (B, C, H, W), which are BGR from 0 to 255 as a pipeline packs them."""
        settings = self.metadata["preprocessing"]
        images = images.flip(1) if settings["channels"] == "RGB" else images
        mean, std = (torch.tensor(settings[key]).view(-1, 1, 1) for key in ("mean", "std"))
        return (images.float().cpu() - mean) / std

    def test_step(self, batch: dict[str, Any]) -> list[Any]:
        """Replace a model's `test_step`."""
        for image, sample in zip(batch["inputs"], batch["data_samples"], strict=True):
            outputs = [output[0] for output in self.run(self.normalize_images(image[None]))]
            size = tuple(sample.ori_shape[:2])
            if self.metadata["task"] == "detection":
                scale = sample.get("scale_factor", (1, 1))
                sample.pred_instances = self.to_instances(outputs, size, scale)
            else:
                sample.pred_sem_seg = PixelData(data=self._compute_labels(outputs[0], size)[None])
                sample.coarse_logits = outputs[0]
        return list(batch["data_samples"])

    def compute_tile_logits(self, tile: Tensor) -> Tensor:
        """Return a tiled segmenter's `coarse_logits` (h, w, classes) for `tile` (C, H, W)."""
        return self.run(self.normalize_images(tile[None]))[1][0].permute(1, 2, 0)

    def to_instances(self, outputs: Any, size: tuple[int, int], scale: Any) -> InstanceData:
        """Convert one image's `outputs` to detections in an image of `size` (height, width).

        Args:
            scale: (x, y), the input's size relative to `size`.
        """
        boxes, scores, labels, *grids = (output[outputs[1] > 0] for output in outputs)
        boxes = boxes / boxes.new_tensor(scale).repeat(2)
        instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        if grids and self.metadata["mask_region"] == "image":
            return resize_instances(instances, grids[0], size)
        if grids:
            masks = paste_masks(grids[0], boxes, size, self.metadata["mask_threshold"])
            instances.masks = PackedMasks(masks, size)
        return instances

    def _compute_labels(self, logits: Tensor, size: tuple[int, int]) -> Tensor:
        """Return the argmax of `logits` (classes, h, w), resized to `size` in bands of rows."""
        logits = logits.permute(1, 2, 0).contiguous()
        if logits.shape[:2] == size:
            return upsampling.compute_argmax(logits).long()
        resizes = upsampling.build_axis_resizes(
            logits.shape[:2], size, align_corners=self.metadata["align_corners"]
        )
        return upsampling.compute_upsampled_labels(logits, *resizes)

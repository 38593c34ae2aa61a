"""The DINO detector."""

from typing import Any

import torch.nn.functional as F
from mmdet.models import detectors
from torch import Tensor

from ...ops.sizes import ceil_div
from .deformable_attention import DeformableAttentionMixin


class DINO(DeformableAttentionMixin, detectors.DINO):
    """Pads an image that has fewer feature positions than queries, on which upstream fails."""

    def list_level_strides(self) -> list[int]:
        stride = getattr(self.backbone, "out_strides", [8])[0]
        return [stride * 2**level for level in range(self.num_feature_levels)]

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        strides, (height, width) = self.list_level_strides(), inputs.shape[2:]
        while sum(ceil_div(height, s) * ceil_div(width, s) for s in strides) < self.num_queries:
            height, width = height + strides[0], width + strides[0]
        if width > inputs.shape[3]:
            inputs = F.pad(inputs, (0, width - inputs.shape[3], 0, height - inputs.shape[2]))
            for sample in data_samples or ():
                sample.set_metainfo({"batch_input_shape": (height, width)})
        return super().forward(inputs, data_samples, mode)

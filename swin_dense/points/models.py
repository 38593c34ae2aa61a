"""A backbone with a head, as mmengine's runner trains it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError

UNLABELED = 0


class _Head(nn.Sequential):
    def __init__(self, in_channels: int, outputs: int) -> None:
        super().__init__(
            nn.Linear(in_channels, in_channels), nn.GELU(), nn.Linear(in_channels, outputs)
        )


class RegressionHead(_Head):
    """One value for each point. It learns standardized values, and predicts in the data's units."""

    mean: Tensor
    std: Tensor

    def __init__(self, in_channels: int, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__(in_channels, 1)
        self.register_buffer("mean", torch.tensor(float(mean)))
        self.register_buffer("std", torch.tensor(float(std)))

    def loss(self, x: Tensor, values: Tensor) -> Tensor:
        return F.mse_loss(self(x)[:, 0].float(), ((values - self.mean) / self.std).float())

    def predict(self, x: Tensor) -> Tensor:
        return self(x)[:, 0].float() * self.std + self.mean


class SegmentationHead(_Head):
    """A label from 1 to `num_classes` for each point. Points labeled 0 are not trained on."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__(in_channels, num_classes)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        total = F.cross_entropy(
            self(x).float(), labels - 1, ignore_index=UNLABELED - 1, reduction="sum"
        )
        return total / (labels != UNLABELED).sum().clamp(min=1)

    def predict(self, x: Tensor) -> Tensor:
        return self(x).argmax(1) + 1


class PointModel(BaseModel):
    """Takes a list of clouds, each (N, D).

    Args:
        features: the backbone's input for a point. "fourier" is learned sines and cosines of
            its position; "height" is its last coordinate, for scenes with no fixed origin.
    """

    def __init__(
        self, backbone: Mapping[str, Any], point_head: Mapping[str, Any], features: str = "fourier"
    ) -> None:
        super().__init__()
        self.backbone = MODELS.build(dict(backbone))
        self.point_head = MODELS.build({"in_channels": self.backbone.out_channels, **point_head})
        channels, self.frequencies = self.backbone.in_channels, None
        if features == "fourier" and channels % 2 == 0:
            self.frequencies = nn.Parameter(torch.randn(self.backbone.dimensions, channels // 2))
        elif (features, channels) != ("height", 1):
            raise InputError(
                f"features={features!r} is invalid for in_channels={channels}: 'fourier' needs an "
                "even number, and 'height' needs 1."
            )

    def forward(  # type: ignore[override]
        self, inputs: list[Tensor], data_samples: Any = None, mode: str = "tensor"
    ) -> Any:
        counts, positions = [len(cloud) for cloud in inputs], torch.cat(inputs)
        batch = torch.repeat_interleave(torch.tensor(counts, device=positions.device))
        features = positions[:, -1:]
        if self.frequencies is not None:
            # Not a matrix product, which mixed precision would round.
            phases = math.pi * (positions[..., None] * self.frequencies).sum(1)
            features = torch.cat([phases.sin(), phases.cos()], dim=1)
        x = self.backbone(features, positions, batch)
        if mode == "loss":
            return {"loss": self.point_head.loss(x, torch.cat(data_samples))}
        return list((self.point_head.predict(x) if mode == "predict" else x).split(counts))

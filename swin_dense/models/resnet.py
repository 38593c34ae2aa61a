"""The ResNet of the baseline configs. Separate from `backbones`, because it imports mmdet."""

from typing import Any

from mmdet.models import backbones
from torch import Tensor

from ..heads.layers import CpuOptimizedMixin
from ..ops.modes import is_eager_mode, to_channels_last
from .backbones import PretrainedMixin


class ResNet(PretrainedMixin, CpuOptimizedMixin, backbones.ResNet):
    """mmdet's ResNet, whose `init_cfg` takes hub ids and loads strictly.

    With `deep_stem=True` it is also mmsegmentation's ResNetV1c.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        width = (
            options.get("base_channels", 64)
            * backbones.ResNet.arch_settings[options["depth"]][0].expansion
        )
        self.out_channels = tuple(width * 2**n for n in options.get("out_indices", range(4)))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return super().forward(to_channels_last(x) if x.is_cpu and is_eager_mode() else x)

    def init_weights(self) -> None:
        if self.has_pretrained_cfg():
            super().init_weights()
        else:
            backbones.ResNet.init_weights(self)

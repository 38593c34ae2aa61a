"""The FPN in channels-last memory format."""

import itertools
from collections.abc import Sequence

import torch
from mmcv import _ext
from mmdet.models import necks
from torch import Tensor

from ...ops.modes import is_eager_mode, prefers_channels_last, to_channels_last
from ..layers import CpuOptimizedMixin

# Compiled mmcv's kernels read any tensor as if it were contiguous.
_OPERATORS_ARE_COMPILED = not _ext.__file__.endswith(".py")


class FPN(CpuOptimizedMixin, necks.FPN):
    """Works channels-last, which the heads' convolutions then inherit."""

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not prefers_channels_last(inputs[0]) or (_OPERATORS_ARE_COMPILED and inputs[0].is_cuda):
            return super().forward(inputs)
        used = range(self.start_level, self.backbone_end_level)
        inputs = [to_channels_last(x) if level in used else x for level, x in enumerate(inputs)]
        maps = (
            self._run_broadcast(inputs) if self._can_broadcast(inputs) else super().forward(inputs)
        )
        return tuple(x.contiguous() for x in maps) if _OPERATORS_ARE_COMPILED else maps

    def _can_broadcast(self, inputs: Sequence[Tensor]) -> bool:
        is_plain = not self.add_extra_convs and self.upsample_cfg == {"mode": "nearest"}
        is_valid = len(inputs) == len(self.lateral_convs) and inputs[0].is_cpu and is_eager_mode()
        pairs = itertools.pairwise(x.shape[2:] for x in inputs)
        return is_plain and is_valid and all(a == (2 * h, 2 * w) for a, (h, w) in pairs)

    def _run_broadcast(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Add by broadcasting, which needs each map to be half the size of the previous one."""
        coarser = None
        maps: list[Tensor] = []
        levels = list(zip(inputs, self.lateral_convs, self.fpn_convs, strict=True))
        for x, lateral, output in reversed(levels):
            x = lateral(x).permute(0, 2, 3, 1)
            if coarser is not None:
                cells = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
                coarser = coarser[:, :, None, :, None]
                sums = cells + coarser if torch.is_grad_enabled() else cells.add_(coarser)
                x = sums.reshape(x.shape)
            coarser = x
            maps.insert(0, output(x.permute(0, 3, 1, 2)))
        while len(maps) < self.num_outs:
            maps.append(to_channels_last(maps[-1][:, :, ::2, ::2]))
        return tuple(maps)

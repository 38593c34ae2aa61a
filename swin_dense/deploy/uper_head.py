"""UPerHead for a trace, with the saving of `upsampling.convolve_upsampled` at symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models import decode_heads
from torch import Tensor, nn

from ..heads.decode_heads.segmentation import UPerHead
from ..heads.layers import apply_norm_and_activation


def has_plain_uper_head(model: Any) -> bool:
    """Return whether `ExportableUPerHead` computes the decode head of `model`."""
    head = model.decode_head
    is_uper_head = type(head) in (UPerHead, decode_heads.UPerHead)
    return (
        is_uper_head and len(head.fpn_convs) > 0 and isinstance(head.fpn_bottleneck.conv, nn.Conv2d)
    )


class ExportableUPerHead(nn.Module):
    """Each tap of the fusing convolution mixes a coarse map's channels before it is upsampled."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head: Any = head
        fine, *coarse = head.fpn_bottleneck.conv.weight.split(head.channels, dim=1)
        self.fine_kernel = nn.Parameter(fine.contiguous())
        # (row tap, input channel, column tap x output channel)
        self.coarse_kernels = nn.ParameterList(x.permute(2, 1, 3, 0).flatten(2) for x in coarse)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        head, maps = self.head, self.head._transform_inputs(inputs)
        x = head.psp_forward(maps)
        levels = [x]
        for level in reversed(range(len(maps) - 1)):
            size = maps[level].shape[2:]
            upsampled = F.interpolate(x, size, mode="bilinear", align_corners=head.align_corners)
            x = head.lateral_convs[level](maps[level]) + upsampled
            levels.insert(0, head.fpn_convs[level](x))
        fine = F.conv2d(levels[0], self.fine_kernel, head.fpn_bottleneck.conv.bias, padding=1)
        total = fine + self._convolve_coarse_levels(levels[1:], *fine.shape[2:])
        return head.cls_seg(apply_norm_and_activation(head.fpn_bottleneck, total))

    def _convolve_coarse_levels(self, maps: list[Tensor], height: int, width: int) -> Tensor:
        channels, rows, row_weights = self.head.channels, [], []
        for x, kernel in zip(maps, self.coarse_kernels, strict=True):
            batch, _, map_height, map_width = x.shape
            projected = x.flatten(2).mT[:, None] @ kernel
            column_weights = self._compute_taps(map_width, width).mT.flatten(1)
            resized = column_weights @ projected.reshape(-1, 3 * map_width, channels)
            rows.append(resized.reshape(batch, 3 * map_height, width * channels))
            row_weights.append(self._compute_taps(map_height, height).flatten(1))
        total = torch.cat(row_weights, dim=1) @ torch.cat(rows, dim=1)
        return total.unflatten(2, (width, channels)).permute(0, 3, 1, 2)

    def _compute_taps(self, source: int, target: int) -> Tensor:
        """Return (target, 3, source): the bilinear weights, shifted for each tap."""
        last_source, last_target = torch.tensor([source, target]).float() - 1
        pixels = torch.arange(target)[:, None] + torch.arange(-1, 2)
        if self.head.align_corners:
            positions = pixels * (last_source / last_target.clamp(min=1))
        else:
            positions = (pixels + 0.5) * ((last_source + 1) / (last_target + 1)) - 0.5
        distances = positions.clamp(min=0).minimum(last_source)[..., None] - torch.arange(source)
        is_inside = (pixels >= 0) & (pixels <= last_target)
        return (1 - distances.abs()).clamp(min=0) * is_inside[..., None]

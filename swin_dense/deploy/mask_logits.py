"""Masks as logits over a whole image, from which Mask2Former derives its boxes and scores."""

import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData
from torch import Tensor

from ..structures.masks import Mask, PackedMasks


def measure_masks(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the box (..., 4) of each mask in `logits` (..., H, W), and its mean probability."""
    is_inside = (logits > 0).float()
    starts, ends = [], []
    for counts in (is_inside.sum(-2), is_inside.sum(-1)):
        index = torch.arange(counts.shape[-1])
        ends.append(((index + 1) * (counts > 0)).amax(-1))
        starts.append(index.where(counts > 0, ends[-1][..., None]).amin(-1))
    qualities = (logits.sigmoid() * is_inside).sum(-1).sum(-1) / (counts.sum(-1) + 1e-6)
    return torch.stack([*starts, *ends], dim=-1).float(), qualities


def resize_instances(
    instances: InstanceData, logits: Tensor, size: tuple[int, int]
) -> InstanceData:
    """Give `instances` the masks of `logits` (N, h, w) at `size`, with their boxes and scores."""
    masks = []
    for index, plane in enumerate(logits):
        if plane.shape != size:
            old_quality = measure_masks(plane)[1]
            plane = F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
            instances.bboxes[index], quality = measure_masks(plane)
            instances.scores[index] *= quality / old_quality
        masks.append(Mask.from_crop(plane.numpy() > 0, size))
    instances.masks = PackedMasks(masks, size)
    return instances

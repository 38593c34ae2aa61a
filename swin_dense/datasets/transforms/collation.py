"""Making samples small before a loader's worker sends them to the training process."""

from collections.abc import Callable
from typing import Any

import torch

from .transfer import SharedBatch


def collate_compactly(collate: Callable[[Any], Any], items: list[Any]) -> Any:
    """Return `collate(items)`, with cropped masks. A worker returns it as a `SharedBatch`."""
    batch = collate(items)
    for item in items:
        sample = item.get("data_samples") if isinstance(item, dict) else None
        fields = getattr(sample, "__dict__", {})
        for name in ("_gt_instances", "_ignored_instances"):
            if "masks" in fields.get(name, ()):
                _crop_instance_masks(fields[name])
    return batch if torch.utils.data.get_worker_info() is None else SharedBatch(batch)


def _crop_instance_masks(instances: Any) -> None:
    # Imported on demand, so that a segmenter does not load mmdet.
    from ...structures.cropped_masks import BitmapMasks, CroppedMasks, crop_masks

    if isinstance(masks := instances.masks, BitmapMasks):
        instances.masks = CroppedMasks(crop_masks(masks), masks.height, masks.width)

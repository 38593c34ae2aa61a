"""Loading panoptic labels."""

from typing import Any

import numpy as np
from mmdet.datasets import transforms
from pycocotools import mask as rle

from ...structures.segments import map_segment_ids
from ..index import IGNORE_INDEX
from ..validation.segments import read_segment_ids
from .lazy_masks import LazyMasks


class LoadPanopticAnnotations(transforms.LoadPanopticAnnotations):
    """Gives the labels of mmdet's transform, without panopticapi and with `LazyMasks`."""

    def __init__(self, with_mask: bool = True, with_seg: bool = True, **options: Any) -> None:
        # The parent's constructor only adds the import of panopticapi.
        transforms.LoadAnnotations.__init__(self, with_mask, with_seg=with_seg, **options)

    def _load_masks_and_semantic_segs(self, results: dict[str, Any]) -> None:
        if results.get("seg_map_path") is None:
            return
        ids, segments = read_segment_ids(results["seg_map_path"]), results["segments_info"]
        if self.with_mask:
            by_column = np.asfortranarray(ids)
            things = (by_column == segment["id"] for segment in segments if segment["is_thing"])
            encoded = [rle.encode(mask.view(np.uint8)) for mask in things]
            results["gt_masks"] = LazyMasks(encoded, *map(np.arange, ids.shape))
        if self.with_seg:
            labels = {segment["id"]: segment["category"] for segment in segments}
            results["gt_seg_map"] = map_segment_ids(ids, labels, IGNORE_INDEX)

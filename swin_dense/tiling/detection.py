"""Detecting in tiles: detections that agree where two tiles overlap are merged."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from ..structures.masks import Mask, PackedMasks, to_masks
from .grid import TileGrid

_SAME_OBJECT_IOU = 0.5
# A box this close to a tile's inner edge may have been cut by it.
_EDGE_PIXELS = 8


@dataclass(eq=False)
class _TileDetection:
    """A detection in one tile. `box` and `tile` are (x1, y1, x2, y2) in the image."""

    tile: tuple[int, int, int, int]
    box: np.ndarray
    score: float
    label: int
    mask: Mask | None  # within the tile

    def crop_mask(self, region: np.ndarray) -> np.ndarray:
        """Return the mask within `region` (left, top, right, bottom) of the image."""
        assert self.mask is not None
        crop, left, top = self.mask.crop()
        x, y = left + self.tile[0] - region[0], top + self.tile[1] - region[1]
        canvas = np.zeros((region[3] - region[1], region[2] - region[0]), bool)
        crop = crop[max(-y, 0) :, max(-x, 0) :]
        target = canvas[max(y, 0) :, max(x, 0) :][: crop.shape[0], : crop.shape[1]]
        target[:] = crop[: target.shape[0], : target.shape[1]]
        return canvas


def detect_in_tiles(
    model: Any, image: Tensor, sample: Any, tiling: TileGrid, test_step: Callable[..., list[Any]]
) -> Any:
    """Set `sample.pred_instances` for `image` (C, H, W), by calling `test_step` on each tile."""
    size = (image.shape[1], image.shape[2])
    detections_by_tile, has_masks, progress = {}, False, tiling.create_progress_bar(*size)
    for (top, bottom), (left, right) in itertools.product(*map(tiling.compute_spans, size)):
        shape = (bottom - top, right - left)
        tile_sample = type(sample)(
            metainfo={"img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
        )
        batch = {"inputs": [image[:, top:bottom, left:right]], "data_samples": [tile_sample]}
        detections = test_step(batch)[0].pred_instances.cpu()
        has_masks |= "masks" in detections
        masks = to_masks(detections.masks) if "masks" in detections else [None] * len(detections)
        tile = (left, top, right, bottom)
        boxes = detections.bboxes.float().numpy() + np.array([left, top] * 2, np.float32)
        columns = zip(
            boxes, detections.scores.tolist(), detections.labels.tolist(), masks, strict=True
        )
        detections_by_tile[tile] = [_TileDetection(tile, *values) for values in columns]
        progress.update()
    progress.close()

    # An object is not cut at the image's border.
    tiles = np.array(list(detections_by_tile), float)
    interiors = tiles + _EDGE_PIXELS * np.array([1, 1, -1, -1])
    interiors[:, :2][tiles[:, :2] == 0], interiors[:, 2:][tiles[:, 2:] == size[::-1]] = (
        -np.inf,
        np.inf,
    )
    objects = [
        _merge_group(group, list(detections_by_tile), interiors, size)
        for group in _group_detections(detections_by_tile)
    ]
    kept = sorted(filter(None, objects), key=lambda row: -row[1])
    sample.pred_instances = InstanceData(
        bboxes=torch.from_numpy(np.array([row[0] for row in kept], np.float32).reshape(-1, 4)),
        scores=torch.tensor([row[1] for row in kept]),
        labels=torch.tensor([row[2] for row in kept], dtype=torch.long),
    )
    if has_masks:
        sample.pred_instances.masks = PackedMasks([row[3] for row in kept], size)
    sample.pred_instances = _suppress_duplicates(
        sample.pred_instances, getattr(model, "test_cfg", None) or {}
    )
    return sample


def _suppress_duplicates(objects: InstanceData, settings: Any) -> InstanceData:
    """Apply the model's NMS to duplicates that come from different tiles."""
    nms = settings.get("rcnn", settings).get("nms") or {}
    if nms.get("type") != "nms":
        return objects
    return objects[
        batched_nms(objects.bboxes, objects.scores, objects.labels, nms["iou_threshold"])
    ]


def _group_detections(
    detections_by_tile: dict[Any, list[_TileDetection]],
) -> list[list[_TileDetection]]:
    """Group by object: the most confident matches first, and never within one tile."""
    groups = {
        detection: [detection]
        for detections in detections_by_tile.values()
        for detection in detections
    }
    tiles = np.array(list(detections_by_tile))
    matches: list[tuple[float, _TileDetection, _TileDetection]] = []
    for index, tile in enumerate(tiles):
        overlap = np.c_[np.maximum(tiles[:, :2], tile[:2]), np.minimum(tiles[:, 2:], tile[2:])]
        for other in np.flatnonzero((overlap[:index, 2:] > overlap[:index, :2]).all(axis=1)):
            matches += _match_detections(
                detections_by_tile[tuple(tile)],
                detections_by_tile[tuple(tiles[other])],
                overlap[other],
            )
    for _, first, second in sorted(matches, key=lambda match: match[0], reverse=True):
        target, source = groups[first], groups[second]
        if {detection.tile for detection in target}.isdisjoint(
            detection.tile for detection in source
        ):
            target += source
            groups.update(dict.fromkeys(source, target))
    return list({id(group): group for group in groups.values()}.values())


def _match_detections(
    first_detections: list[_TileDetection],
    second_detections: list[_TileDetection],
    overlap: np.ndarray,
) -> Iterator[tuple[float, _TileDetection, _TileDetection]]:
    if not (first_detections and second_detections):
        return
    low, high = np.tile(overlap[:2], 2), np.tile(overlap[2:], 2)
    boxes = [
        np.clip([detection.box for detection in side], low, high)
        for side in (first_detections, second_detections)
    ]
    ious = box_iou(*map(torch.from_numpy, boxes)).numpy()
    for row, column in np.argwhere(ious > 0):
        first, second, iou = first_detections[row], second_detections[column], ious[row, column]
        if first.label != second.label:
            continue
        # A long, slanted object has boxes that differ even where its masks agree.
        if iou < _SAME_OBJECT_IOU and first.mask and second.mask:
            region = _enclose_in_pixels([boxes[0][row], boxes[1][column]])
            a, b = first.crop_mask(region), second.crop_mask(region)
            iou = (a & b).sum() / max((a | b).sum(), 1)
        if iou >= _SAME_OBJECT_IOU:
            yield iou * min(first.score, second.score), first, second


def _merge_group(
    group: list[_TileDetection], tiles: list[Any], interiors: np.ndarray, size: tuple[int, int]
) -> Any:
    """Return (box, score, label, mask), or None if a tile contains the object but missed it."""
    box = _enclose_boxes([detection.box for detection in group])
    contains_box = ((interiors[:, :2] <= box[:2]) & (interiors[:, 2:] >= box[2:])).all(axis=1)
    containing = {tiles[index] for index in np.flatnonzero(contains_box)}
    if uncut := [detection for detection in group if detection.tile in containing]:
        group = [max(uncut, key=lambda detection: detection.score)]
        box = group[0].box
    elif containing:
        return None
    mask = None
    if group[0].mask:
        region = (_enclose_in_pixels([box]) + np.array([-1, -1, 1, 1])).clip(0, size[::-1] * 2)
        pixels = group[0].crop_mask(region)
        for detection in group[1:]:
            pixels |= detection.crop_mask(region)
        mask = Mask.from_crop(pixels, size, region[0], region[1])
    return box, max(detection.score for detection in group), group[0].label, mask


def _enclose_boxes(boxes: list[np.ndarray]) -> np.ndarray:
    return np.r_[np.min(boxes, axis=0)[:2], np.max(boxes, axis=0)[2:]]


def _enclose_in_pixels(boxes: list[np.ndarray]) -> np.ndarray:
    """Return the smallest integer box that contains `boxes`."""
    box = _enclose_boxes(boxes)
    return np.r_[np.floor(box[:2]), np.ceil(box[2:])].astype(int)

"""Paints objects' polygons and RLE masks as a label map, so that they can train a segmenter."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from pycocotools import mask as rle

from ..errors import InputError
from .index import IGNORE_CLASS_NAME, IGNORE_INDEX, DatasetIndex, Instance, Sample
from .labels import normalize_class_name
from .validation.instances import (
    box_to_polygon,
    check_geometry,
    compute_thickness,
    crop_mask,
    encode_rle,
)


def check_polygons(dataset: DatasetIndex) -> None:
    """Validate a dataset of objects, and convert it to one of label maps with a background."""
    check_geometry(dataset)
    if not dataset.has_masks:
        raise InputError(f"{dataset.root} has boxes only, which cannot train a segmenter.")
    background = next(
        (n for n in dataset.classes if normalize_class_name(n) == "background"), "background"
    )
    dataset.classes = [background, *(name for name in dataset.classes if name != background)]
    ids = dataset.category_ids
    keeps_ids = (
        ids and len(ids) + 1 == len(dataset.classes) and 0 < min(ids) <= max(ids) < IGNORE_INDEX
    )
    values = [0, *ids] if ids and keeps_ids else range(len(dataset.classes))
    dataset.value_to_class = dict(zip(values, dataset.classes, strict=True))
    dataset.content, dataset.unit, dataset.category_ids = "objects' outlines", "pixels", None
    for sample in dataset.samples:
        for instance in sample.instances:
            instance.name = background if instance.name == "_background_" else instance.name
            # Which pixels of a box belong to its object is unknown.
            lacks_mask = instance.mask_is_box and not dataset.boxes_are_regions
            instance.ignored |= instance.crowd or lacks_mask
        sample.thicknesses = list(map(compute_thickness, sample.instances))
        sample.polygons, sample.instances = sample.instances, []
        _sort_and_count(sample, background)


def rasterize_polygons(sample: Sample, labels: Mapping[str, int], background: int) -> np.ndarray:
    """Return the (H, W) uint8 label map of `sample`, in which later polygons cover earlier ones.

    Args:
        sample: has `polygons`.
        labels: the label of each class name.
        background: the label of the pixels outside all polygons.
    """
    label_map = np.full((sample.height, sample.width), background, np.uint8)
    for instance in sample.polygons or ():
        window, pixels = _decode_window(instance, sample)
        label_map[window][pixels] = IGNORE_INDEX if _is_ignored(instance) else labels[instance.name]
    return label_map


def _sort_and_count(sample: Sample, background: str) -> None:
    """Put ignored objects at the bottom, and objects that would be wholly covered at the top."""
    polygons = sorted(sample.polygons or [], key=lambda instance: not instance.ignored)
    areas = _compute_visible_areas(polygons, sample)
    is_hidden = [not (area or p.ignored) for p, area in zip(polygons, areas, strict=True)]
    if any(is_hidden):
        keys = [(hidden, -p.area * hidden) for p, hidden in zip(polygons, is_hidden, strict=True)]
        polygons = [polygons[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
        areas = _compute_visible_areas(polygons, sample)
    sample.polygons = polygons
    sample.counts = Counter({background: sample.width * sample.height - sum(areas)})
    for instance, area in zip(polygons, areas, strict=True):
        if not _is_ignored(instance):
            sample.counts[instance.name] += area


def _compute_visible_areas(polygons: list[Instance], sample: Sample) -> list[int]:
    covered, areas = np.zeros((sample.height, sample.width), bool), []
    for instance in reversed(polygons):
        window, pixels = _decode_window(instance, sample)
        areas.append(int(np.count_nonzero(pixels > covered[window])))
        covered[window] |= pixels
    return areas[::-1]


def _decode_window(instance: Instance, sample: Sample) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the rows and columns around an object, and its boolean mask within them only."""
    mask: Any = instance.mask or box_to_polygon(instance.box)
    if isinstance(mask, list):
        points = np.concatenate(mask).reshape(-1, 2)
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
    else:
        left, top, width, height = rle.toBbox(encode_rle(mask, sample.height, sample.width))
        right, bottom = left + width, top + height
    rows, columns = (
        slice(
            first := min(max(math.floor(low), 0), size - 1),
            min(max(int(high) + 2, first + 1), size),
        )
        for low, high, size in ((top, bottom, sample.height), (left, right, sample.width))
    )
    return (rows, columns), rle.decode(crop_mask(mask, rows, columns)).view(bool)


def _is_ignored(instance: Instance) -> bool:
    return instance.ignored or instance.name == IGNORE_CLASS_NAME

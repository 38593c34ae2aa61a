"""Validates boxes and instance masks, for every format."""

import math
import os
from array import array
from collections import defaultdict
from typing import Any

import numpy as np
from pycocotools import mask as rle

from ...errors import InputError, format_truncated_list
from ..index import DatasetIndex, Instance, Sample
from .images import check_images

# Rounding puts many correct boxes this far over the edge.
_EDGE_TOLERANCE = 1.0
_MAX_NAMED_FILES = 3
# The ids of the affected objects, by label file and finding.
_Findings = dict[tuple[str, str], list[Any]]


def check_instances(dataset: DatasetIndex) -> None:
    """Validate a detection dataset, and drop the shapes that are not objects."""
    known, regions = set(dataset.classes), []
    for sample in dataset.samples:
        regions += [sample.labels for instance in sample.instances if instance.name not in known]
        sample.instances = [instance for instance in sample.instances if instance.name in known]
    total = len(regions) + sum(len(sample.instances) for sample in dataset.samples)
    dataset.warn_unused(regions, total, "shapes mark the background or pixels to ignore")
    check_geometry(dataset)


def check_geometry(dataset: DatasetIndex) -> None:
    """Validate the images, convert boxes and masks to pixels, and clip them to the image."""
    check_images(dataset)
    findings: _Findings = defaultdict(list)
    total = sum(len(sample.instances) for sample in dataset.samples)
    for sample in dataset.samples if dataset.has_normalized_coordinates else ():
        _scale_to_pixels(sample)
    for samples in dataset.splits.values():
        _check_convention(samples, findings)
        has_objects = any(sample.instances for sample in samples)
        for sample in samples:
            sample.instances = [
                instance
                for instance in sample.instances
                if _sanitize_instance(instance, sample, findings)
            ]
        if has_objects:
            _check_usable(samples, findings)
        if empty := [
            os.path.basename(instance.image) for instance in samples if not instance.instances
        ]:
            dataset.warnings.append(
                f"{os.path.relpath(_get_label_source(samples), dataset.root)}: {len(empty)} of "
                f"{len(samples)} images have no objects, and count as pure background. Remove any "
                f"that are only unlabeled: {format_truncated_list(empty)}."
            )
    resolve_mask_usage(dataset, findings)
    files_by_finding = defaultdict(list)
    for (file, finding), ids in findings.items():
        files_by_finding[finding].append((os.path.relpath(file, dataset.root), ids))
    for finding, files in files_by_finding.items():
        if len(files) > _MAX_NAMED_FILES:
            files = [
                (
                    "Several files",
                    [f"{file} ({instance})" for file, ids in files for instance in ids],
                )
            ]
        dataset.warnings += [
            f"{file}: {len(ids)} of the dataset's {total} objects {finding}: "
            f"{format_truncated_list(ids)}."
            for file, ids in files
        ]


def resolve_mask_usage(dataset: DatasetIndex, findings: _Findings | None) -> None:
    """Masks are trained if at least half of the objects have one."""
    objects = [(instance, sample) for sample in dataset.samples for instance in sample.instances]
    maskless = [
        (instance, sample)
        for instance, sample in objects
        if instance.mask is None or instance.mask_is_box
    ]
    trained = [instance for s in dataset.splits.get("train", ()) for instance in s.instances]
    trained = trained or [instance for instance, _ in objects]
    dataset.has_masks = 2 * sum(o.mask is None or o.mask_is_box for o in trained) <= len(trained)
    dataset.content = "boxes and masks" if dataset.has_masks else "boxes only"
    dataset.unit = "instances"
    outcome = "they are left out of the mask score and of the shipped models' mask loss"
    if dataset.task == "segmentation":
        outcome = "their boxes are " + ("filled" if dataset.boxes_are_regions else "ignored pixels")
    finding = (
        f"have no usable mask, so {outcome if dataset.has_masks else 'only boxes are trained'}"
    )
    if not 0 < len(maskless) < len(objects):
        return
    if findings is None:
        dataset.warnings.append(f"{len(maskless)} of {len(objects)} objects {finding}.")
    for instance, sample in maskless:
        if findings is not None:
            findings[sample.labels, finding].append(instance.id)
        if dataset.has_masks:
            instance.mask, instance.mask_is_box = box_to_polygon(instance.box), True


def _scale_to_pixels(sample: Sample) -> None:
    """Round to a hundredth of a pixel, which undoes the rounding of the fractions."""
    sides = sample.width, sample.height
    for instance in sample.instances:
        for numbers in filter(None, [instance.box, *(instance.mask or ())]):
            numbers[:] = array("d", (round(n * sides[i % 2], 2) for i, n in enumerate(numbers)))


def _get_label_source(samples: list[Sample]) -> str:
    """Return the split's label file, or the directory of its label files."""
    return os.path.commonpath({sample.labels or sample.image for sample in samples})


def _check_convention(samples: list[Sample], findings: _Findings) -> None:
    """Boxes and polygons in another convention are valid numbers, so they are compared."""
    with_boxes = [
        (o, s) for s in samples for o in s.instances if isinstance(o.box, array) and len(o.box) == 4
    ]
    with_polygons = [
        (instance, s)
        for instance, s in with_boxes
        if isinstance(instance.mask, list) and any(instance.mask)
    ]
    mismatched = [
        (instance, sample)
        for instance, sample in with_polygons
        if _is_box_mismatched(instance, sample)
    ]
    # Corners lie inside the image, where as a width and height they often would not.
    fit_as_corners = all(
        instance.box[0] < instance.box[2] <= s.width + 1
        and instance.box[1] < instance.box[3] <= s.height + 1
        for instance, s in with_boxes
    )
    too_large = sum(
        o.box[0] + o.box[2] > s.width + 2 or o.box[1] + o.box[3] > s.height + 2
        for o, s in with_boxes
    )
    is_corners = (
        fit_as_corners
        and too_large > max(2, len(with_boxes) / 10)
        and (mismatched or not with_polygons)
    )
    if is_corners or 2 * len(mismatched) > len(with_polygons):
        instance, sample = (mismatched or with_boxes)[0]
        symptom = (
            f"{len(mismatched)} of {len(with_polygons)} boxes do not match their polygons"
            if mismatched
            else "its boxes look like two corners"
        )
        raise InputError(
            f"{sample.labels}: {symptom}, as annotation {instance.id}'s {list(instance.box)}. "
            "A box is [x, y, width, height] and a polygon [x1, y1, x2, y2, ...], in pixels and not "
            "fractions."
        )
    for instance, sample in mismatched:
        findings[sample.labels, "have a box that does not match their polygon"].append(instance.id)


def _is_box_mismatched(instance: Instance, sample: Sample) -> bool:
    """Return whether a side of the box is far from the polygons', inside the image."""
    polygons: Any = [polygon for polygon in instance.mask or () if len(polygon) >= 6]
    for axis, limit in enumerate((sample.width, sample.height)) if polygons else ():
        start, length = instance.box[axis::2]
        low, high = (end(end(polygon[axis::2]) for polygon in polygons) for end in (min, max))
        errors = max(low, 0) - max(start, 0), min(high, limit) - min(start + length, limit)
        if max(map(abs, errors)) > max(3, min(length, high - low) / 3):
            return True
    return False


def _sanitize_instance(instance: Instance, sample: Sample, findings: _Findings) -> bool:
    """Clip the box to the image and validate the mask. Return False if the box is empty."""
    instance.mask = mask = _sanitize_mask(instance, sample, findings)
    box = instance.box
    if not box and isinstance(mask, dict):
        box = array("d", rle.toBbox(encode_rle(mask, sample.height, sample.width)))
    elif not box and mask:
        xs, ys = ([n for polygon in mask for n in polygon[axis::2]] for axis in (0, 1))
        box = array("d", (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)))
    if not isinstance(box, array) or len(box) != 4 or not math.isfinite(sum(box)):
        raise InputError(
            f"{sample.labels}: annotation {instance.id} has the bbox "
            f"{list(box) if isinstance(box, array) else box}; expected four numbers: x, y, width, "
            "height."
        )
    x, y, width, height = box
    overshoot = max(-x, -y, x + width - sample.width, y + height - sample.height)
    if overshoot > 0:
        width = min(x + width, sample.width) - max(x, 0)
        height = min(y + height, sample.height) - max(y, 0)
        x, y = max(x, 0), max(y, 0)
    if width < 1 or height < 1:
        findings[sample.labels, "are dropped, with under a pixel in the image"].append(instance.id)
        return False
    if overshoot > _EDGE_TOLERANCE:
        findings[sample.labels, "have their box cut to the image"].append(instance.id)
    if instance.ignored:
        findings[sample.labels, "are marked ignore, and are not trained on"].append(instance.id)
    instance.box = x, y, width, height
    if mask and not instance.area > 0:
        instance.area = float(rle.area(encode_rle(mask, sample.height, sample.width)))
    instance.area = instance.area if instance.area > 0 else width * height
    return True


def _sanitize_mask(instance: Instance, sample: Sample, findings: _Findings) -> Any:
    mask, size = instance.mask, [sample.height, sample.width]
    if isinstance(mask, dict) and mask:
        # pycocotools reads past its buffer when the runs do not add up.
        if (
            mask.get("size") != size
            or sum(decode_rle_counts(mask.get("counts"))) != size[0] * size[1]
        ):
            raise InputError(
                f"{sample.labels}: the RLE mask of annotation {instance.id} (size "
                f"{mask.get('size')}) does not cover {sample.image} (size {size}). Export it again."
            )
        return mask
    if not isinstance(mask, list):
        return None
    # pycocotools walks along each edge, so a huge coordinate would exhaust the memory.
    max_distance = 10 * max(size)
    polygons = [
        polygon
        for polygon in mask
        if len(polygon) >= 6
        and len(polygon) % 2 == 0
        and math.hypot(*polygon) < max_distance * math.sqrt(len(polygon))
    ]
    if len(polygons) < sum(map(bool, mask)):
        finding = "lose a polygon that has under three points or is far outside"
        findings[sample.labels, finding].append(instance.id)
    return polygons or None


def _check_usable(samples: list[Sample], findings: _Findings) -> None:
    file, instances = (
        _get_label_source(samples),
        [instance for sample in samples for instance in sample.instances],
    )
    if not instances:
        raise InputError(
            f"{file}: has no usable objects. Boxes are [x, y, width, height] in pixels, not "
            "fractions."
        )
    crowds = [instance.id for instance in instances if instance.crowd]
    advice = (
        "which training ignores. If they are not (CVAT marks RLE masks so), set iscrowd to 0, or "
        "in VOC's files, difficult"
    )
    if len(crowds) == len(instances):
        raise InputError(f"{file}: marks all objects as crowds, {advice}.")
    if crowds:
        is_many = len(crowds) > len(instances) / 10
        findings[file, f"are crowds, {advice if is_many else 'which training ignores'}"] = crowds


def compute_thickness(instance: Instance) -> float:
    """Return the object's shorter side, or less if it is thin and slanted."""
    width, height = instance.box[2:]
    return min(width, height, 2 * instance.area / math.hypot(width, height))


def compute_enclosing_box(box: Any, degrees: float) -> Any:
    """Return the upright box around a box that is rotated about its center."""
    if not (degrees and isinstance(box, array) and len(box) == 4):
        return box
    x, y, width, height = box
    cos, sin = (round(abs(f(math.radians(degrees))), 12) for f in (math.cos, math.sin))
    new_width, new_height = width * cos + height * sin, width * sin + height * cos
    return array(
        "d", (x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height)
    )


def box_to_polygon(box: tuple[float, ...]) -> list[Any]:
    """Return the box (x, y, width, height) as a list of one polygon."""
    x, y, width, height = box
    return [array("d", (x, y, x + width, y, x + width, y + height, x, y + height))]


def encode_rle(mask: list[Any] | dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Return polygons or either kind of RLE as compressed RLE of `height` x `width`."""
    if isinstance(mask, list):
        return rle.merge(rle.frPyObjects([list(polygon) for polygon in mask], height, width))
    return rle.frPyObjects(mask, height, width) if isinstance(mask["counts"], list) else dict(mask)


def crop_mask(mask: Any, rows: slice, columns: slice) -> dict[str, Any]:
    """Return a window of polygons or RLE as compressed RLE, without decoding the whole image."""
    if isinstance(mask, list):
        shifted = [(np.reshape(p, (-1, 2)) - (columns.start, rows.start)).ravel() for p in mask]
        return encode_rle(shifted, rows.stop - rows.start, columns.stop - columns.start)
    edges = np.cumsum(decode_rle_counts(mask["counts"]))
    indices = np.r_[columns][:, None] * mask["size"][0] + np.r_[rows]
    return rle.encode((edges.searchsorted(indices, "right") % 2).astype(np.uint8).T)


def decode_rle_counts(counts: Any) -> list[int]:
    """Return the run lengths of either kind of RLE, or an empty list if they are invalid."""
    if isinstance(counts, str):
        runs: list[int] = []
        value = shift = 0
        for code in counts.encode():
            # Five bits a character, then a flag for more; each run is relative to the last but one.
            value |= ((code - 48) & 31) << shift
            shift += 5
            if not (code - 48) & 32:
                value -= (1 << shift) if (code - 48) & 16 else 0
                runs.append(value + (runs[-2] if len(runs) > 2 else 0))
                value = shift = 0
        counts = runs
    if isinstance(counts, list) and all(isinstance(run, int) and run >= 0 for run in counts):
        return counts
    return []

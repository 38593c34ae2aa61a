"""Validates the PNG files of a panoptic dataset against their listed segments."""

import os
from collections import Counter, defaultdict

import numpy as np

from ...errors import InputError, format_truncated_list
from ...structures.segments import VOID_ID, measure_segments
from ..image_io import decode_image
from ..index import IGNORE_INDEX, DatasetIndex, Sample
from ..labels import pack_colors
from .images import check_images
from .scan import scan_files

MAX_SEGMENTS_PER_IMAGE = 20_000


def read_segment_ids(path: str) -> np.ndarray:
    """Return the ids (H, W) in the PNG file `path`: red + 256 * green + 256**2 * blue."""
    pixels = decode_image(path)
    if pixels.dtype != np.uint8 or pixels.shape[2] < 3:
        raise InputError(
            f"{path} has {pixels.shape[2]} bands of {pixels.dtype}; expected 8-bit RGB, with each "
            "segment's id as red + 256 * green + 65536 * blue."
        )
    return pack_colors(pixels[..., 2::-1])


def check_segments(dataset: DatasetIndex) -> None:
    """Validate the images and their PNG files, and set the box and the area of each segment."""
    dataset.content, dataset.unit, dataset.has_masks = "things and stuff", "segments", True
    check_images(dataset)
    paths = [sample.labels for sample in dataset.samples]
    tables = scan_files(dataset.root, paths, _inspect_png, "panoptic maps")
    findings = defaultdict(list)
    for sample in dataset.samples:
        for finding in _match_segments(sample, tables[sample.labels], dataset.stuff_classes):
            findings[finding].append(os.path.relpath(sample.labels, dataset.root))
    dataset.warnings += [
        f"{len(names)} of {len(paths)} PNG files {finding}: {format_truncated_list(names)}."
        for finding, names in findings.items()
    ]


def check_panoptic_class_count(class_count: int, source: object) -> None:
    """Raise `InputError` if a label would collide with `IGNORE_INDEX` in mmdet's label maps."""
    if class_count > IGNORE_INDEX:
        raise InputError(
            f"{source} has {class_count} classes. Panoptic models take up to {IGNORE_INDEX}."
        )


def _inspect_png(path: str) -> list[list[int]]:
    rows = measure_segments(read_segment_ids(path))
    if len(rows) > MAX_SEGMENTS_PER_IMAGE:
        raise InputError(
            f"{path} has {len(rows):,} segment ids, over the limit of {MAX_SEGMENTS_PER_IMAGE:,}. "
            "It may be a photo, or may have been resized with interpolation."
        )
    return rows.tolist()


def _match_segments(sample: Sample, rows: list[list[int]], stuff_classes: set[str]) -> list[str]:
    """Copy each segment's row of `measure_segments` into it. Return descriptions of mismatches."""
    width, height = (max(row[column] for row in rows) for column in (4, 5))
    if (width, height) != (sample.width, sample.height):
        raise InputError(
            f"{sample.labels} is {width}x{height}, but {sample.image} is {sample.width}x"
            f"{sample.height}. Use the image that was labeled."
        )
    measured = {row[0]: row[1:] for row in rows if row[0] != VOID_ID}
    listed, findings = sample.instances, []
    sample.instances = [segment for segment in listed if segment.id in measured]
    if listed and not sample.instances:
        raise InputError(
            f"{sample.labels} has the segment ids {format_truncated_list(list(measured)) or 'none'}"
            f", but its annotation lists {format_truncated_list([s.id for s in listed])}. An id is "
            "red + 256 * green + 65536 * blue."
        )
    for segment in sample.instances:
        segment.area, left, top, right, bottom = measured[segment.id]
        segment.box = left, top, right - left, bottom - top
    if len(sample.instances) < len(listed):
        findings.append("lack a listed segment, which is dropped")
    if len(sample.instances) < len(measured):
        findings.append("have ids that are not listed, whose pixels belong to no segment")
    stuff = Counter(s.name for s in sample.instances if s.name in stuff_classes and not s.crowd)
    if max(stuff.values(), default=0) > 1:
        findings.append("have several segments of a stuff class, of which a model predicts one")
    return findings

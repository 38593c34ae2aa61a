"""Joins datasets, matching their classes by name."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError, format_truncated_list
from .image_io import ImageFormat
from .index import DatasetIndex, LabelEncoding
from .labels import normalize_class_name
from .layout import SPLITS
from .validation.instances import resolve_mask_usage


def check_merge_roots(roots: Sequence[Path]) -> None:
    """Raise InputError if one of `roots` contains another."""
    for inner, outer in itertools.permutations(roots, 2):
        if inner.is_relative_to(outer):
            raise InputError(f"--data {inner} is already part of --data {outer}. Keep one.")


def merge_datasets(parts: Sequence[DatasetIndex], are_splits: bool) -> DatasetIndex:
    """Return one dataset with the samples of all `parts`.

    Args:
        parts: datasets of one task.
        are_splits: whether they are splits of one dataset, whose unnamed labels correspond.
    """
    first = parts[0]
    unnamed = [part.root for part in parts if not part.has_class_names]
    # A model that is trained on unnamed labels writes their values as its class names.
    has_only_values = all(name.isdecimal() for part in parts for name in part.classes)
    is_joinable = len(unnamed) == 1 and has_only_values and first.unit == "pixels"
    if unnamed and not (is_joinable or (are_splits and len(unnamed) == len(parts))):
        raise InputError(
            f"{unnamed[0]} does not name its classes, so it cannot be joined. Add classes.txt."
        )
    root = Path(os.path.commonpath([part.root for part in parts]))
    merged = DatasetIndex(root, {}, task=first.task, content=first.content, unit=first.unit)
    merged.merged_roots, merged.image_format = [p.root for p in parts], _merge_image_formats(parts)
    merged.format_name = ", ".join(dict.fromkeys(part.format_name for part in parts))
    merged.held_out, merged.has_class_names = any(p.held_out for p in parts), not unnamed
    if first.unit == "pixels":
        _unify_background_names(parts)
    merged.classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    if unnamed:
        merged.classes.sort(key=int)
    for split in SPLITS:
        if samples := [sample for part in parts for sample in part.splits.get(split, ())]:
            merged.splits[split] = samples
    for part in parts:
        merged.warnings += [f"{part.root}: {text}" for text in part.warnings]
        merged.skipped |= part.skipped
        merged.declarations |= part.declarations
        missing = [name for name in merged.classes if name not in part.classes]
        if missing and part.classes and not are_splits:
            merged.warnings.append(
                f"{part.root} has no class {format_truncated_list(missing)}. If its images show "
                "any, they are learned as something else."
            )
        # A point's label is the index of its class.
        if first.unit == "points" and merged.classes[: len(part.classes) or None] != part.classes:
            raise InputError(f"{part.root} and {first.root} have different classes or targets.")
    if first.unit == "instances":
        merged.category_ids = _merge_category_ids(parts, merged.classes)
        resolve_mask_usage(merged, findings=None)
    elif first.unit == "segments":
        merged.has_masks, merged.category_ids = True, _merge_category_ids(parts, merged.classes)
        merged.set_stuff_classes({name for part in parts for name in part.stuff_classes})
        for part in parts:
            for name in sorted(
                merged.stuff_classes.intersection(part.classes) - part.stuff_classes
            ):
                raise InputError(f"{name} is a thing in {part.root}, and stuff in another dataset.")
    elif first.unit == "pixels":
        values = {value: name for part in parts for value, name in part.value_to_class.items()}
        is_consistent = all(
            part.by_color == first.by_color and part.value_to_class.items() <= values.items()
            for part in parts
        )
        if first.classes == merged.classes:
            values, is_consistent = first.value_to_class, True
        merged.value_to_class = values if is_consistent else dict(enumerate(merged.classes))
        merged.by_color = is_consistent and first.by_color
    merged.clear_repeated_ids()
    return merged


def _unify_background_names(parts: Sequence[DatasetIndex]) -> None:
    """Use the first spelling of the background, and give each sample its dataset's encoding."""
    names = (name for part in parts for name in part.classes)
    spellings = [name for name in names if normalize_class_name(name) == "background"]

    def rename(name: str) -> str:
        return spellings[0] if name in spellings else name

    for part in parts:
        part.classes = list(map(rename, part.classes))
        part.value_to_class = {value: rename(name) for value, name in part.value_to_class.items()}
        default = LabelEncoding(part.value_to_class, part.by_color)
        for sample in part.samples:
            if sample.encoding:
                renamed = {v: rename(name) for v, name in sample.encoding.value_to_class.items()}
                sample.encoding = sample.encoding._replace(value_to_class=renamed)
            sample.encoding = sample.encoding or default
            sample.counts = Counter({rename(name): count for name, count in sample.counts.items()})
            for instance in sample.polygons or ():
                instance.name = rename(instance.name)


def _merge_category_ids(parts: Sequence[DatasetIndex], classes: list[str]) -> list[int] | None:
    pairs = {pair for p in parts for pair in zip(p.classes, p.category_ids or (), strict=False)}
    ids = dict(pairs)
    is_consistent = len(pairs) == len(set(ids.values())) == len(ids) == len(classes)
    if is_consistent:
        return [ids[name] for name in classes]
    return parts[0].category_ids if parts[0].classes == classes else None


def _merge_image_formats(parts: Sequence[DatasetIndex]) -> ImageFormat:
    formats, ranges = [part.image_format for part in parts], {}
    for dtype in {dtype for image_format in formats for dtype in image_format.ranges}:
        lows, highs = zip(*(f.ranges[dtype] for f in formats if dtype in f.ranges), strict=True)
        ranges[dtype] = min(lows), max(highs)
    has_band_tiffs = any(image_format.has_band_tiffs for image_format in formats)
    merged = dataclasses.replace(formats[0], ranges=ranges, has_band_tiffs=has_band_tiffs)
    for part in parts:
        merged.check_compatible(part.image_format, part.root)
    return merged

"""One label mask per image: in a parallel directory, or beside it as NAME_mask.png."""

import posixpath
import re

from ...errors import InputError
from ..data_config import DataConfig
from ..declarations import read_class_table
from ..file_index import FileIndex, normalize_path
from ..index import UNASSIGNED, DatasetIndex, Sample
from ..layout import (
    IMAGE_DIRECTORIES,
    MASK_DIRECTORIES,
    Pairing,
    find_first_split,
    get_components,
    get_stem,
    pair_files,
)
from .base import Claim, check_pairing

LAYOUT_DESCRIPTION = "images/ beside masks/ or annotations/, or NAME_mask.png beside each image"
_MASK_SUFFIX = re.compile(r"[_.-](mask|labels?|gt|seg|segmentation|l)$")


def claim_files(files: FileIndex, config: DataConfig | None) -> Claim | None:
    """Claim the images that have a mask."""
    # A data.yaml without mask keys describes the YOLO labels, if there are any.
    if config and not config.has_masks:
        config = None if any("labels/" in n for n in files.filter_by_suffix(".txt")) else config
    declared = get_components(str(config.values.get("masks_dir", ""))) if config else ()
    directories = set(declared[-1:]) or MASK_DIRECTORIES

    def count_mask_directories(name: str) -> int:
        return sum(part in directories for part in get_components(posixpath.dirname(name)))

    def is_mask_of(mask: str, image: str) -> bool:
        return count_mask_directories(mask) > count_mask_directories(image)

    candidates = list(filter(count_mask_directories, files.images))
    exact = pair_files(candidates, files.images, is_match=is_mask_of)
    paired = {*exact.labels, *exact.labels.values()}
    unpaired = [name for name in files.images if name not in paired]
    suffixed = [name for name in unpaired if _MASK_SUFFIX.search(get_stem(name))]
    by_suffix = pair_files(suffixed, unpaired, lambda name: _MASK_SUFFIX.sub("", get_stem(name)))
    pairing = Pairing(exact.labels | by_suffix.labels, exact.conflicts + by_suffix.conflicts)
    if not (pairing.labels or (config and config.has_masks)):
        return None
    mask_directories = set(map(posixpath.dirname, exact.labels.values()))
    masks = {*suffixed, *(n for n in candidates if posixpath.dirname(n) in mask_directories)}
    has_lists = any("imagesets/segmentation/" in normalize_path(n) for n in files.other_files)

    def read() -> DatasetIndex:
        if config and not pairing.labels:
            raise InputError(f"{config.path}: no image has a mask in `masks_dir`.")
        dataset = build_mask_index(files, check_pairing(pairing, files), masks, has_lists)
        table = read_class_table(files, dataset, config.read_class_table() if config else None)
        dataset.class_table = config.complete_class_table(table) if config else table
        if config:
            config.assign_splits(dataset)
        return dataset

    return Claim(pairing.labels, read, has_lists or bool(config and config.has_masks), masks)


def build_mask_index(
    files: FileIndex, labels: dict[str, str], masks: set[str], is_subset: bool = False
) -> DatasetIndex:
    """Index the images of `labels`, and without labels those that should have a mask too.

    Args:
        files: the files of the dataset directory.
        labels: the mask of each image.
        masks: all files that are masks.
        is_subset: whether only some images are expected to have masks, as in VOC.
    """
    directories = set(map(posixpath.dirname, labels))

    def needs_mask(name: str) -> bool:
        parts = get_components(directory := posixpath.dirname(name))
        is_split = find_first_split(parts[-2:]) in ("train", "val")
        return directory in directories or (is_split and bool(IMAGE_DIRECTORIES & {*parts[-2:]}))

    masks = masks.union(labels.values())
    samples = [
        Sample(files.get_path(name), files.get_path(labels[name]) if name in labels else "")
        for name in files.images
        if name in labels or not (is_subset or name in masks or not needs_mask(name))
    ]
    return DatasetIndex(files.root, {UNASSIGNED: samples})

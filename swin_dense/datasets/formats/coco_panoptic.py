"""COCO panoptic: for each split, a JSON file and a directory of PNG files of segment ids."""

import dataclasses
import os
import posixpath
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, format_truncated_list
from ...utils.files import PREDICTIONS_DESCRIPTION
from ..data_config import DataConfig
from ..declarations import clean_class_name
from ..file_index import FileIndex, normalize_path
from ..index import DatasetIndex
from ..layout import IMAGE_DIRECTORIES, get_components
from . import coco
from .base import Claim

LAYOUT_DESCRIPTION = (
    "a COCO panoptic JSON file beside a directory of the same name with its PNG files (such as "
    "annotations/panoptic_train2017.json and annotations/panoptic_train2017/), with its images"
)
_MAX_SEGMENT_ID = 2**24 - 1


class PanopticFile(NamedTuple):
    """The contents of one JSON file. Its ids are normalized to text, except those of segments."""

    images: dict[str, dict[str, Any]]
    categories: dict[str, dict[str, Any]]
    png_names: dict[str, str]  # by image id
    segments: list[coco.RawAnnotation]  # the `id` of each is its image's id and its own


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim the panoptic files without parsing them, since most readers want another task."""
    names = [name for name in files.filter_by_suffix(".json") if _is_panoptic_file(files, name)]
    if not names:
        return None
    directories = tuple(f"{posixpath.splitext(name)[0]}/" for name in names)
    pngs = [name for name in files.images if name.startswith(directories)]
    return Claim({name: name for name in names}, lambda: _read_dataset(files, names), True, pngs)


def parse_panoptic_file(path: str) -> PanopticFile:
    """Read the JSON file `path`, and raise `InputError` if it is malformed."""
    content = coco.load_json(Path(path))
    for key in ("images", "categories", "annotations"):
        if not _is_dict_list(content.get(key) if isinstance(content, dict) else None):
            raise InputError(f"{path} is not a COCO panoptic file: it needs a list of {key}.")
    images = coco.index_by_id(content["images"], "image", "file_name", path)
    categories = coco.index_by_id(content["categories"], "category", "name", path)
    for category in categories.values():
        if category.get("isthing") not in (0, 1, "0", "1"):
            raise InputError(
                f"{path}: the category {category['name']} has isthing={category.get('isthing')!r}; "
                "expected 1 for countable objects, or 0 for stuff."
            )
        category["isthing"] = bool(int(category["isthing"]))
    file = PanopticFile(images, categories, {}, [])
    for annotation in content["annotations"]:
        image_id, name = coco.normalize_id(annotation.get("image_id")), annotation.get("file_name")
        if not (name and isinstance(name, str) and _is_dict_list(annotation.get("segments_info"))):
            raise InputError(
                f"{path}: the annotation of image {image_id} needs a file_name and a list of "
                "segments_info."
            )
        if image_id not in images or image_id in file.png_names:
            problem = "has two annotations" if image_id in images else "is not among its images"
            raise InputError(f"{path}: the image_id {image_id} {problem}.")
        file.png_names[image_id] = name.replace("\\", "/")
        file.segments.extend(_parse_segments(annotation["segments_info"], image_id, file, path))
    return file


def _parse_segments(
    records: list[dict[str, Any]], image_id: str, file: PanopticFile, path: str
) -> list[coco.RawAnnotation]:
    segments = {}
    for record in records:
        text, category_id = (coco.normalize_id(record.get(key)) for key in ("id", "category_id"))
        segment_id = int(text) if text.isdecimal() and len(text) < 10 else 0
        location = f"{path}: segment {text:.20} of {file.png_names[image_id]}"
        if not 0 < segment_id <= _MAX_SEGMENT_ID or segment_id in segments:
            raise InputError(
                f"{location} needs an id from 1 to {_MAX_SEGMENT_ID} that is unique in its image. "
                "0 marks the pixels without a label."
            )
        if category_id not in file.categories:
            raise InputError(f"{location} has the category_id {category_id}, which is not listed.")
        # The box and the area are measured in the PNG file.
        fields = dict.fromkeys(coco.RawAnnotation._fields) | {
            "id": (image_id, segment_id),
            "image_id": image_id,
            "category_id": category_id,
            "iscrowd": bool(coco.parse_number(record.get("iscrowd"))),
            "score": record.get("score"),
        }
        segments[segment_id] = coco.RawAnnotation(**fields)
    return list(segments.values())


def _is_dict_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_panoptic_file(files: FileIndex, name: str) -> bool:
    # Recognized by its name, an empty or truncated file is an error and not a missing split.
    stem = posixpath.splitext(name)[0]
    if posixpath.basename(stem).startswith("panoptic_") and os.path.isdir(files.get_path(stem)):
        return True
    if not coco.is_candidate_file(files, name):
        return False
    size = os.path.getsize(path) if os.path.isfile(path := files.get_path(name)) else 0
    content = files.read_head(name, min(size, coco.MAX_FILE_BYTES))
    return b'"segments_info"' in content and PREDICTIONS_DESCRIPTION.encode() not in content


def _read_dataset(files: FileIndex, names: list[str]) -> DatasetIndex:
    coco_files, warnings, png_directories = [], [], set[str]()
    is_thing: dict[str, bool] = {}
    for name in names:
        file = parse_panoptic_file(path := files.get_path(name))
        for category in file.categories.values():
            class_name = clean_class_name(category["name"])
            if is_thing.setdefault(class_name, category["isthing"]) != category["isthing"]:
                raise InputError(f"{path}: the category {class_name} is both a thing and stuff.")
        images = [file.images[image_id] for image_id in file.png_names]
        for listed in (file.png_names.values(), [str(image["file_name"]) for image in images]):
            if repeated := [item for item, count in Counter(listed).items() if count > 1]:
                raise InputError(f"{path} lists {repeated[0]} for two image ids. Keep one.")
        if unlabeled := [i["file_name"] for k, i in file.images.items() if k not in file.png_names]:
            warnings.append(
                f"{name}: {len(unlabeled)} of {len(file.images)} images have no annotation, and "
                f"are not used: {format_truncated_list(unlabeled)}."
            )
        pngs = _find_png_files(files, name, file.png_names)
        png_directories.update(map(posixpath.dirname, pngs.values()))
        paths = {image_id: files.get_path(png) for image_id, png in pngs.items()}
        categories = list(file.categories.values())
        coco_files.append(coco.CocoFile(name, images, categories, file.segments, paths))
    # A PNG file of ids often has the name of its image.
    photos = [name for name in files.images if posixpath.dirname(name) not in png_directories]
    dataset = coco.build_index(dataclasses.replace(files, images=photos), coco_files, {})
    dataset.warnings += warnings
    dataset.declarations.update(set(map(files.get_path, names)) - set(dataset.skipped))
    for sample in dataset.samples:
        for segment in sample.instances:
            _, segment.id = segment.id
    dataset.set_stuff_classes({name for name in dataset.classes if not is_thing[name]})
    return dataset


def _find_png_files(files: FileIndex, json_name: str, png_names: dict[str, str]) -> dict[str, str]:
    """Return the relative path of each of `png_names`, which all lie in one directory."""
    known = {normalize_path(name): name for name in files.images}

    def find_png(directory: str, name: str) -> str | None:
        return known.get(normalize_path(posixpath.normpath(posixpath.join(directory, name))))

    default = posixpath.splitext(json_name)[0]
    directories = [default]
    if not any(find_png(default, name) for name in png_names.values()):
        parents = {*map(posixpath.dirname, files.images), posixpath.dirname(json_name), ""}
        directories = [
            directory
            for directory in sorted(parents)
            if IMAGE_DIRECTORIES.isdisjoint(get_components(directory))
            and all(find_png(directory, name) for name in png_names.values())
        ]
    if png_names and len(directories) != 1:
        problem = (
            f"could be in {format_truncated_list(directories)}" if directories else "are missing"
        )
        raise InputError(
            f"{files.get_path(json_name)}: its PNG files, such as {min(png_names.values())}, "
            f"{problem}. Put them in {files.get_path(default)}/."
        )
    pngs = {key: find_png(directories[0], name) for key, name in png_names.items()}
    if missing := [png_names[key] for key, png in pngs.items() if png is None]:
        raise InputError(
            f"{files.get_path(json_name)} lists {format_truncated_list(missing)}, which "
            f"{files.get_path(directories[0])} lacks. Add the files, or remove their annotations."
        )
    return {key: png for key, png in pngs.items() if png}

"""COCO JSON: one file for each split."""

import json
import posixpath
import re
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ..data_config import DataConfig
from ..declarations import clean_class_name
from ..file_index import FileIndex, normalize_path
from ..index import UNASSIGNED, DatasetIndex, ExifConvention, Instance, Sample
from ..layout import SPLITS, get_stem, infer_directory_splits, parse_split
from ..validation.instances import compute_enclosing_box
from .base import Claim, check_ground_truth, is_prediction_score
from .image_finder import ImageFinder

LAYOUT_DESCRIPTION = (
    "a COCO JSON file (such as annotations/instances_train2017.json or "
    "train/_annotations.coco.json) with its images"
)
MAX_FILE_BYTES = 4 * 2**30
_HEAD_BYTES = 2**16
# COCO's own download has these beside the instance files.
_OTHER_TASKS = re.compile(r"(captions|person_keypoints|panoptic|stuff|image_info)_")
_COCO_KEY = re.compile(rb'"(images|annotations|categories|licenses|info)"\s*:')
_LAYOUT_WORDS = {"instances", "annotations", "annotation", "coco", "labels", "result"}


class RawAnnotation(NamedTuple):
    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    iscrowd: Any
    ignore: Any
    segmentation: Any
    score: Any
    rotation: Any  # CVAT's, in degrees about the box's center


class CocoFile(NamedTuple):
    name: str  # relative to the dataset's root
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]]
    annotations: list[RawAnnotation]
    label_paths: Mapping[str, str] = {}  # by image id, where pixels are labeled in other files


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim the images whose file names a COCO file lists."""
    parsed, errors, skipped = [], {}, {}
    for name in files.filter_by_suffix(".json"):
        try:
            if _OTHER_TASKS.match(posixpath.basename(name)):
                skipped[name] = "COCO files are for another task"
            elif file := _parse_file(files, name):
                parsed.append(file)
        except InputError as error:
            errors[name] = error
    predictions = [
        file
        for file in parsed
        if not _get_name_split(file.name)
        and any(is_prediction_score(a.score) for a in file.annotations)
    ]
    skipped |= {file.name: "files contain predictions with scores" for file in predictions}
    parsed = [file for file in parsed if file.name not in skipped]
    existing = {posixpath.basename(normalize_path(name)) for name in files.images}
    labels = {
        f"{file.name}:{name}": file.name
        for file in parsed
        for name in (str(image.get("file_name")) for image in file.images)
        if posixpath.basename(normalize_path(name)) in existing
    }

    def read() -> DatasetIndex:
        for error in errors.values():
            raise error
        # Without other files, reading the predictions raises the error that explains them.
        return build_index(files, parsed or predictions, skipped)

    orphans = [file.name for file in parsed]
    return Claim(labels, read, orphans=orphans) if parsed or errors or predictions else None


def build_index(files: FileIndex, parsed: list[CocoFile], skipped: dict[str, str]) -> DatasetIndex:
    """Index the files `parsed`. `skipped` has the reason for each unused file."""
    dataset, finder = DatasetIndex(files.root, {}), ImageFinder(files)
    splits = _assign_file_splits([file.name for file in parsed])
    if "train" in splits.values():
        # A file of all images is often kept beside the splits that were cut from it.
        reason = "COCO files have no train, val or test in their name"
        skipped |= {name: reason for name, split in splits.items() if not split}
        parsed = [file for file in parsed if splits[file.name]]
    dataset.skipped = {files.get_path(name): reason for name, reason in skipped.items()}
    # Label Studio scales rectangles as displayed, whatever size it states, but not polygons.
    if all(
        posixpath.basename(file.name) == "result.json"
        and not any(annotation.segmentation for annotation in file.annotations)
        for file in parsed
    ):
        dataset.exif_convention = ExifConvention.DISPLAYED_WITH_STORED_SIZE
    class_ids: dict[str, str] = {}
    sources: dict[tuple[str, str], str] = {}
    for file in sorted(parsed, key=lambda file: SPLITS.index(splits[file.name] or "train")):
        split = splits[file.name]
        samples, classes = _read_file(file, split, finder, dataset.warnings)
        class_ids = {name: class_ids.get(name) or classes[name] for name in class_ids | classes}
        dataset.splits.setdefault(split, []).extend(samples)
        for sample in samples:
            if (other := sources.setdefault((split, sample.image), file.name)) != file.name:
                raise InputError(
                    f"{files.root}: {other} and {file.name} both label {sample.image}. Keep one "
                    "file per split, with 'train' or 'val' in its name."
                )
    if len(dataset.splits) > 1:
        dataset.split_source = Path(files.get_path(next(iter(sources.values()))))
        if samples := dataset.splits.get(UNASSIGNED, []):
            assigned = {image for split, image in sources if split}
            samples[:] = [sample for sample in samples if sample.image not in assigned]
    dataset.clear_repeated_ids()
    dataset.classes, ids = list(class_ids), list(class_ids.values())
    if all(map(str.isdecimal, ids)) and len(set(ids)) == len(ids):
        dataset.category_ids = list(map(int, ids))
    return dataset


def _assign_file_splits(names: list[str]) -> dict[str, str]:
    """Return each file's split: from the directories if they differ in it, or from its name."""
    by_directory = infer_directory_splits(names)
    has_split_directories = len(set(by_directory.values()) - {None}) > 1
    splits = {}
    for name in names:
        directory_split, name_split = by_directory[posixpath.dirname(name)], _get_name_split(name)
        # A single load_test.json is a whole dataset. Only its siblings make a word a split.
        if len(names) == 1 and sum(word not in _LAYOUT_WORDS for word in _split_words(name)) > 1:
            name_split = None
        preferred = directory_split if has_split_directories else name_split
        splits[name] = preferred or name_split or directory_split or UNASSIGNED
    return splits


def _split_words(name: str) -> list[str]:
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", stem)]


def _get_name_split(name: str) -> str | None:
    return next(filter(None, map(parse_split, reversed(_split_words(name)))), None)


def _read_file(
    file: CocoFile, split: str, finder: ImageFinder, warnings: list[str]
) -> tuple[list[Sample], dict[str, str]]:
    """Return the samples, and the id of each class in the order of the ids."""
    path = finder.files.get_path(file.name)
    categories = index_by_id(file.categories, "category", "name", path)
    names = {key: clean_class_name(item["name"]) for key, item in categories.items()}
    by_path: dict[str, Sample] = {}
    samples, used = {}, set()
    for key, item in index_by_id(file.images, "image", "file_name", path).items():
        image = finder.find_image(str(item["file_name"]), file.name, split)
        size: Any = [parse_number(item.get(side)) for side in ("width", "height")]
        sample = Sample(image, file.label_paths.get(key, path), *size)
        samples[key] = by_path.setdefault(image, sample)
        samples[key].id = int(key) if key.isdecimal() else key
    if not samples:
        raise InputError(f"{path}: lists no images.")
    if repeated_count := len(samples) - len(by_path):
        warnings.append(
            f"{file.name}: {repeated_count} images are listed twice. Their objects are joined."
        )
    if len({normalize_id(raw.id) for raw in file.annotations}) < len(file.annotations):
        warnings.append(f"{file.name}: annotation ids are missing or repeated, and are replaced.")
    # Consumed as they are read, so that a large file is never in memory twice.
    file.annotations.reverse()
    while file.annotations:
        raw = file.annotations.pop()
        check_ground_truth(raw.score, path)
        for key, known in (("image_id", samples), ("category_id", names)):
            if normalize_id(value := getattr(raw, key)) not in known:
                raise InputError(
                    f"{path}: annotation {raw.id} has {key} {value}, which the file does not "
                    "list. List it, or remove the annotation."
                )
        used.add(category := normalize_id(raw.category_id))
        box = compute_enclosing_box(raw.bbox, parse_number(raw.rotation))
        flags = bool(parse_number(raw.iscrowd)), raw.segmentation, bool(parse_number(raw.ignore))
        instance = Instance(raw.id, names[category], box, parse_number(raw.area), *flags)
        samples[normalize_id(raw.image_id)].instances.append(instance)
    # Exporters add unused parents and a background, which are no classes.
    parents = [
        (clean_class_name(item.get("supercategory")), names[key])
        for key, item in categories.items()
    ]
    placeholders = {parent for parent, child in parents if parent != child} | {"_background_"}
    kept = [
        key
        for key in sorted(names, key=parse_number)
        if key in used or names[key] not in placeholders
    ]
    return list(by_path.values()), {names[k]: k for k in kept} | {
        names[k]: k for k in kept if k in used
    }


def index_by_id(
    items: list[dict[str, Any]], item_type: str, label: str, path: str
) -> dict[str, Any]:
    """Return `items` by normalized id. Each needs an id and the key `label`."""
    indexed: dict[str, Any] = {}
    for item in items:
        if item.get("id") is None or item.get(label) is None or not str(item[label]).strip():
            raise InputError(f"{path}: each {item_type} needs an id and a {label}; found {item}.")
        if (first := indexed.setdefault(normalize_id(item["id"]), item))[label] != item[label]:
            raise InputError(
                f"{path}: the {item_type} id {item['id']} is both {first[label]} and "
                f"{item[label]}. Give each its own id."
            )
    return indexed


def is_candidate_file(files: FileIndex, name: str) -> bool:
    """Return whether the name or the first bytes of a JSON file are those of a COCO file."""
    head = files.read_head(name, _HEAD_BYTES)
    return b'"shapes"' not in head and bool(_has_coco_name(name) or _COCO_KEY.search(head))


def load_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse the file `path`, or raise InputError if it is too large or malformed."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GB.")
    try:
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Export it again, as UTF-8, or move it out of "
            "the dataset."
        ) from None


def _has_coco_name(name: str) -> bool:
    words = _split_words(name)
    return bool(words) and all(word in _LAYOUT_WORDS or parse_split(word) for word in words)


def _parse_file(files: FileIndex, name: str) -> CocoFile | None:
    """Return None for a JSON file of another kind, and raise InputError for a malformed one."""
    if not is_candidate_file(files, name):
        return None
    path, keys = Path(files.get_path(name)), ("images", "categories", "annotations")
    content, has_coco_name = load_json(path, _compact_annotation), _has_coco_name(name)
    if not isinstance(content, dict) or sum(key in content for key in keys) < 2 - has_coco_name:
        return None
    match content.get("annotations"):
        case [{"segments_info": _}, *_]:
            return None
    directory_split = parse_split(get_stem(posixpath.dirname(name)))
    # An image list without the key is unlabeled, whereas an empty list declares negatives.
    if "annotations" not in content and (_get_name_split(name) or directory_split) in (
        "test",
        None,
    ):
        return None
    for key in keys:
        item_type, items = RawAnnotation if key == "annotations" else dict, content.get(key)
        if not isinstance(items, list) or not all(isinstance(item, item_type) for item in items):
            detail = ", each with image_id and category_id" if key == "annotations" else ""
            raise InputError(f"{path} is not a COCO file: it needs a list of {key}{detail}.")
    return CocoFile(name, content["images"], content["categories"], content["annotations"])


def _compact_annotation(record: dict[str, Any]) -> Any:
    """Shrink each annotation as it is parsed: as dicts and floats, COCO's would take 3 GB."""
    if "image_id" not in record or "category_id" not in record:
        return record
    polygons = record.get("segmentation")
    if isinstance(polygons, list) and polygons:
        # One polygon may stand alone, as numbers or as points.
        is_alone = not isinstance(polygons[0], list) or (
            len(polygons) > 2 and _are_points(polygons)
        )
        nested = [polygons] if is_alone else polygons
        nested = [[n for point in p for n in point] if _are_points(p) else p for p in nested]
        record["segmentation"] = [_parse_coordinates(polygon) for polygon in nested]
    if isinstance(record.get("bbox"), list) and record["bbox"]:
        record["bbox"] = _parse_coordinates(record["bbox"]) or record["bbox"]
    if isinstance(record.get("attributes"), dict):
        record["rotation"] = record["attributes"].get("rotation")
    return RawAnnotation(*map(record.get, RawAnnotation._fields))


def _are_points(values: Any) -> bool:
    return isinstance(values, list) and all(
        isinstance(point, list) and len(point) == 2 and not isinstance(point[0], list)
        for point in values
    )


def _parse_coordinates(values: Any) -> "array[float]":
    """Return an empty array if `values` are not numbers."""
    try:
        return array("d", list(map(float, values)))
    except (TypeError, ValueError):
        return array("d")


def normalize_id(identifier: Any) -> str:
    """Return the same key for 7, 7.0 and "7"."""
    is_integer_float = isinstance(identifier, float) and identifier.is_integer()
    return str(int(identifier) if is_integer_float else identifier)


def parse_number(value: Any) -> float:
    """Return a number or a flag, which may be text, as a float."""
    try:
        return float(value or 0)
    except (TypeError, ValueError):
        return float(value == "true")

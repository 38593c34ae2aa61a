"""YOLO text: a line per object, with coordinates as fractions of the image size."""

import posixpath
import re
from array import array
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..data_config import DataConfig
from ..declarations import check_table_offset, read_class_table, read_lines
from ..file_index import FileIndex
from ..index import UNASSIGNED, DatasetIndex, ExifConvention, Instance, Sample
from ..layout import IMAGE_DIRECTORIES, find_first_split, get_components, get_stem, pair_files
from .base import Claim, check_ground_truth, check_pairing

LAYOUT_DESCRIPTION = "YOLO's labels/ beside images/, with data.yaml or classes.txt"
# Tools let an object extend slightly past the image. Pixel coordinates would be far outside.
_MIN_COORDINATE, _MAX_COORDINATE = -0.5, 1.5
_LABEL_START = re.compile(rb"\W*(\d[\d.]*[^\w\r\n]+\d|$)")


def claim_files(files: FileIndex, config: DataConfig | None) -> Claim | None:
    """Claim the images that have a text file of numbers, or an empty one."""
    config = None if config and config.has_masks else config
    texts = files.filter_by_suffix(".txt")
    heads = {name: _LABEL_START.match(files.read_head(name, 64)) for name in texts}
    numeric = [name for name, match in heads.items() if match]
    pairing = pair_files(numeric, files.images)
    # Empty files alone are no evidence against another format.
    has_objects = any((match := heads[name]) and match[1] for name in pairing.labels.values())
    evidence = pairing.labels if has_objects else {}
    # A malformed file among label files is an error to report, and not a file of another kind.
    directories = set(map(posixpath.dirname, pairing.labels.values()))
    if malformed := {n for n in texts if posixpath.dirname(n) in directories}.difference(numeric):
        pairing = pair_files([*numeric, *sorted(malformed)], files.images)
    if not (pairing.labels or (config and config.splits)):
        return None
    orphans = set(numeric).difference(pairing.labels.values())

    def read() -> DatasetIndex:
        return _read_dataset(files, config, check_pairing(pairing, files), orphans)

    return Claim(evidence, read, bool(config and evidence), numeric)


def _read_dataset(
    files: FileIndex, config: DataConfig | None, labels: dict[str, str], orphans: set[str]
) -> DatasetIndex:
    directories = set(map(posixpath.dirname, labels))

    def is_background(image: str) -> bool:
        # By YOLO's convention, an image of the dataset that has no label file has no objects.
        parts = get_components(directory := posixpath.dirname(image))
        is_in_split = find_first_split(parts) in ("train", "val") and IMAGE_DIRECTORIES & {*parts}
        return bool(directory in directories or is_in_split or (config and config.splits))

    samples = [
        Sample(files.get_path(image), files.get_path(labels[image]) if image in labels else "")
        for image in files.images
        if image in labels or is_background(image)
    ]
    dataset = DatasetIndex(files.root, {UNASSIGNED: samples}, has_normalized_coordinates=True)
    table = read_class_table(files, dataset, config.read_class_table() if config else None)
    if config:
        table = config.complete_class_table(table)
        config.assign_splits(dataset)
        # Ultralytics applies the EXIF orientation, and Darknet does not.
        if config.path.suffix != ".data":
            dataset.exif_convention = ExifConvention.DISPLAYED
    test = dataset.splits.get("test", [])
    if not any(sample.labels for sample in test):
        dataset.skip_samples(
            dataset.splits.pop("test", []), len(test), "test images have no labels"
        )
    _check_label_directories(dataset, files, labels, orphans)
    names = table.names if table else {}
    dataset.classes = list(dict.fromkeys(names.values()))
    ids = {name: index for index, name in reversed(names.items())}
    dataset.category_ids = [ids[name] for name in dataset.classes]
    if has_keypoints := bool(config and "kpt_shape" in config.values):
        dataset.warnings.append("Not used: the keypoints of `kpt_shape`. Only the boxes are.")
    for sample in dataset.samples:
        if sample.labels:
            sample.instances = _parse_objects(Path(sample.labels), names, has_keypoints)
    # A tracker's box, confidence and id 0 or 1 would each pass for a triangle.
    masks: list[Any] = [
        instance.mask for sample in dataset.samples for instance in sample.instances
    ]
    if len(masks) > 1 and all(m and len(m[0]) == 6 and m[0][5] in (0, 1) for m in masks):
        check_ground_truth(next(filter(None, masks))[0][4], files.root)
    if table:
        used = {ids[instance.name] for sample in dataset.samples for instance in sample.instances}
        check_table_offset(table, used, names.get(0) == "_background_" and 0 in used)
    return dataset


def _check_label_directories(
    dataset: DatasetIndex, files: FileIndex, labels: dict[str, str], orphans: set[str]
) -> None:
    """Images must not become background because their label directory has a different name."""
    paired = set(map(posixpath.dirname, [*labels, *labels.values()]))
    unpaired = {get_stem(n): n for n in sorted(orphans) if posixpath.dirname(n) not in paired}
    for sample in dataset.samples if unpaired else ():
        image = files.get_name(sample.image)
        label = unpaired.get(get_stem(image))
        if label and posixpath.dirname(image) not in paired:
            raise InputError(
                f"{sample.image} has no label file, and {label} has no image. If they belong "
                "together, give their directories the same name. If not, add an empty label file."
            )


def _parse_objects(path: Path, names: dict[int, str], has_keypoints: bool) -> list[Instance]:
    objects = []
    # A repeated line is one object, as in Ultralytics.
    lines: dict[str, int] = {}
    for number, line in enumerate(read_lines(path), start=1):
        if lines.setdefault(line, number) != number:
            continue
        if not (columns := line.split()[: 5 if has_keypoints else None]):
            continue
        # Coordinates come in pairs, so an odd one out is a track id or a confidence.
        extra = columns.pop() if len(columns) > 5 and len(columns) % 2 == 0 else "0"
        try:
            label, *values, _ = map(float, [*columns, extra])
        except ValueError:
            label, values = 0, []
        if len(values) < 4 or not all(_MIN_COORDINATE <= n <= _MAX_COORDINATE for n in values):
            raise InputError(
                f"{path}: line {number} is {line!r:.80}. Expected a class index, and then a box's "
                "center, width and height, or a polygon's points, as fractions from 0 to 1."
            )
        if not extra.lstrip("-").isdecimal():
            check_ground_truth(extra, f"{path}: line {number}")
        if not names:
            raise InputError(f"{path} has YOLO labels, but no data.yaml or classes.txt names them.")
        if label not in names:
            raise InputError(
                f"{path}: line {number} has the class {label:g}, but the {len(names)} names are "
                f"numbered from {min(names)} to {max(names)}."
            )
        box, mask = None, None
        if len(values) == 4:
            x, y, width, height = values
            box = array("d", (x - width / 2, y - height / 2, width, height))
        else:
            mask = [array("d", values)]
        objects.append(Instance(f"line {number}", names[int(label)], box, 0, False, mask))
    return objects

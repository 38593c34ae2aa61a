"""Pascal VOC XML, as VOC, labelImg, CVAT, Label Studio and Roboflow write it."""

import math
import re
from array import array
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from ...errors import InputError
from ..data_config import DataConfig
from ..declarations import check_file_size, parse_class_name
from ..file_index import FileIndex
from ..index import DatasetIndex, Instance, Sample
from ..validation.instances import compute_enclosing_box
from .base import (
    Claim,
    build_detection_index,
    check_ground_truth,
    check_pairing,
    pair_by_stated_name,
)

LAYOUT_DESCRIPTION = "Pascal VOC's XML files with their images"
_CORNERS = "xmin", "ymin", "xmax", "ymax"


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim the images that have an XML file with an <annotation> root, or a malformed instance."""
    stated_names = {}
    for name in files.filter_by_suffix(".xml"):
        try:
            if (tree := _parse_xml(Path(files.get_path(name)))).tag == "annotation":
                stated_names[name] = (tree.findtext("filename") or "").strip()
        except (InputError, OSError):
            stated_names[name] = ""
    pairing = pair_by_stated_name(stated_names, files)

    def read() -> DatasetIndex:
        return _read_dataset(files, check_pairing(pairing, files))

    return Claim(pairing.labels, read, orphans=stated_names) if pairing.labels else None


def _read_dataset(files: FileIndex, labels: dict[str, str]) -> DatasetIndex:
    samples, has_parts, is_one_based = [], False, True
    for image, name in sorted(labels.items()):
        tree = _parse_xml(path := Path(files.get_path(name)))
        size: Any = [_parse_number(tree, f"size/{side}", path, 0) for side in ("width", "height")]
        items = [
            item for item in tree.iterfind("object") if not _parse_number(item, "deleted", path, 0)
        ]
        objects = [_parse_object(item, number, path) for number, item in enumerate(items, start=1)]
        samples.append(Sample(files.get_path(image), str(path), size[0], size[1], objects))
        has_parts |= tree.find("object/part") is not None
        boxes = tree.iterfind("object/bndbox")
        corners = (_parse_number(box, corner, path) for box in boxes for corner in _CORNERS)
        is_one_based = is_one_based and all(value >= 1 and value % 1 == 0 for value in corners)
    dataset = build_detection_index(files, samples)
    objects = [instance for sample in samples for instance in sample.instances]
    # VOC numbers pixels from 1, and includes both ends. A zero or a fraction shows a tool that
    # writes plain coordinates.
    for instance in objects if is_one_based else ():
        if instance.box and not instance.mask:
            x, y, width, height = instance.box
            instance.box = array("d", (x - 1, y - 1, width + 1, height + 1))
    if difficult := sum(instance.crowd for instance in objects):
        dataset.warnings.append(
            f"{difficult} of {len(objects)} objects are marked difficult. As in VOC, they are "
            "neither trained on nor scored."
        )
    if has_parts:
        dataset.warnings.append("Not used: the boxes of objects' parts, such as heads and hands.")
    return dataset


def _parse_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(check_file_size(path).read_bytes())
    except InputError:
        raise
    except (SyntaxError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not plain, valid XML: {error}. Export it again, as UTF-8, or move it out "
            "of the dataset."
        ) from None


def _parse_object(item: Element, number: int, path: Path) -> Instance:
    for tag in ("score", "confidence"):
        check_ground_truth((item.findtext(tag) or "").strip(), path)
    box = None
    polygons = [
        array(
            "d",
            (
                _parse_number(n, ".", path)
                for n in polygon.iter()
                if re.fullmatch(r"[xy]\d*", n.tag)
            ),
        )
        for polygon in item.iterfind("polygon")
    ]
    if (rotated_box := item.find("robndbox")) is not None:
        x, y, width, height, angle = (
            _parse_number(rotated_box, n, path) for n in ("cx", "cy", "w", "h", "angle")
        )
        box = compute_enclosing_box(
            array("d", (x - width / 2, y - height / 2, width, height)), math.degrees(angle)
        )
    elif (corners := item.find("bndbox")) is not None:
        left, top, right, bottom = (_parse_number(corners, name, path) for name in _CORNERS)
        rotation = _parse_number(item, "attributes/attribute[name='rotation']/value", path, 0)
        box = compute_enclosing_box(array("d", (left, top, right - left, bottom - top)), rotation)
    elif not polygons:
        raise InputError(f"{path}: object {number} has no bndbox, robndbox or polygon.")
    name, is_difficult = (
        parse_class_name(item.findtext("name"), path),
        _parse_number(item, "difficult", path, 0),
    )
    return Instance(number, name, box, 0, bool(is_difficult), polygons or None)


def _parse_number(parent: Element, name: str, path: Path, default: float | None = None) -> float:
    text = (parent.findtext(name) or "").strip()
    if default is not None and text.lower() in ("", "unspecified", "false", "true"):
        return default + (text.lower() == "true")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{path}: {parent.tag}'s {name} is {text!r:.40}, not a number.") from None

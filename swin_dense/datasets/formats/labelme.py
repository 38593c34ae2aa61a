"""labelme's own JSON files."""

import base64
import hashlib
import io
import itertools
import json
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...errors import InputError
from ...utils.cache import get_cache_dir
from ...utils.files import atomic_write
from ..data_config import DataConfig
from ..declarations import check_file_size, parse_class_name
from ..file_index import FileIndex
from ..image_io import check_image_size
from ..index import DatasetIndex, ExifConvention, Instance, Sample
from .base import (
    Claim,
    build_detection_index,
    check_ground_truth,
    check_pairing,
    pair_by_stated_name,
)

LAYOUT_DESCRIPTION = "labelme's JSON files with their images"
# As labelme's own converters draw them, in pixels.
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_LINE_TYPES = "line", "linestrip", "point"
_HEAD_BYTES = 4096
_FIRST_KEYS = b'"shapes"', b'"flags"', b'"imageData"', b'"imagePath"'
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim the images that have a JSON file with `shapes`, and those embedded in such a file."""
    stated_names, embedding = {}, []
    for name in files.filter_by_suffix(".json"):
        # Looking for the keys first avoids parsing a large COCO file.
        head = files.read_head(name, _HEAD_BYTES)
        if head.strip() and not any(key in head for key in _FIRST_KEYS):
            continue
        try:
            content = _parse_json(Path(files.get_path(name)))
        except (InputError, OSError):
            content = {"shapes": None}
        if isinstance(content, dict) and "shapes" in content:
            stated_names[name] = str(content.get("imagePath") or "")
            embedding += [name] if content.get("imageData") else []
    pairing = pair_by_stated_name(stated_names, files)
    paired = set(pairing.labels.values())
    pairing.labels.update({name: name for name in embedding if name not in paired})

    def read() -> DatasetIndex:
        return _read_dataset(files, check_pairing(pairing, files))

    return Claim(pairing.labels, read, orphans=stated_names) if pairing.labels else None


def _read_dataset(files: FileIndex, labels: dict[str, str]) -> DatasetIndex:
    samples, line_count = [], 0
    for image, name in sorted(labels.items()):
        content = _parse_json(path := Path(files.get_path(name)))
        sample = Sample(files.get_path(image), str(path), is_embedded=image == name)
        try:
            size = [int(content.get(side) or 0) for side in ("imageWidth", "imageHeight")]
            sample.width, sample.height = size
            sample.instances = _parse_shapes(content["shapes"], size, path)
            if sample.is_embedded:
                sample.image = _extract_image(content["imageData"], path)
        except InputError:
            raise
        except (TypeError, ValueError, KeyError, AttributeError, OSError, OverflowError) as error:
            raise InputError(
                f"{path} has a shape or imageData that cannot be read: {error!r:.200}."
            ) from None
        samples.append(sample)
        line_count += sum(shape.get("shape_type") in _LINE_TYPES for shape in content["shapes"])
    dataset = build_detection_index(files, samples)
    dataset.exif_convention, dataset.boxes_are_regions = ExifConvention.DISPLAYED, True
    if line_count:
        dataset.warnings.append(
            f"{line_count} lines and points are {_LINE_WIDTH} pixels wide, as in labelme."
        )
    return dataset


def _parse_json(path: Path) -> Any:
    content = check_file_size(path).read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Save it again, as UTF-8.") from None


def _extract_image(image_data: str, path: Path) -> str:
    """Write the base64 `image_data` of the label file `path` to the cache, and return its path."""
    content = base64.b64decode(image_data)
    with Image.open(io.BytesIO(content)) as image:
        name = f"{path.stem}.{str(image.format).lower()}"
    target = get_cache_dir() / "images" / hashlib.sha256(content).hexdigest()[:24] / name
    if not target.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target, durable=False) as temp_path:
            temp_path.write_bytes(content)
    return str(target)


def _parse_shapes(shapes: list[Any], size: list[int], path: Path) -> list[Instance]:
    """Shapes that share a label and a group are one object."""
    groups: dict[Any, list[Any]] = {}
    for number, shape in enumerate(shapes, start=1):
        check_ground_truth(shape.get("score"), path)
        name, group = parse_class_name(shape["label"], path), shape.get("group_id")
        groups.setdefault((name, -number if group is None else str(group)), []).append(shape)
    objects = []
    for number, ((name, _), members) in enumerate(groups.items(), start=1):
        shape_types = [shape.get("shape_type") or "polygon" for shape in members]
        box, mask = None, None
        if "mask" in shape_types:
            if len(members) > 1:
                raise InputError(f"{path}: {name} groups a mask with other shapes. Ungroup them.")
            mask = _decode_mask(members[0], size, path)
        else:
            polygons = [
                polygon
                for shape_type, shape in zip(shape_types, members, strict=True)
                for polygon in _convert_to_polygons(shape_type, shape["points"], path)
            ]
            mask = [array("d", np.c_[points.real, points.imag].ravel()) for points in polygons]
            corners = np.concatenate(mask).reshape(-1, 2)
            box = array("d", (*corners.min(axis=0), *np.ptp(corners, axis=0)))
        objects.append(
            Instance(number, name, box, 0, False, None if shape_types == ["rectangle"] else mask)
        )
    return objects


def _convert_to_polygons(shape_type: str, pairs: list[Any], path: Path) -> list[np.ndarray]:
    """Return the polygons of one shape, with points as complex numbers."""
    points = np.array([complex(float(x), float(y)) for x, y in pairs])
    if shape_type == "rectangle" and len(points) == 2:
        first, last = points
        return [
            np.array([first, complex(last.real, first.imag), last, complex(first.real, last.imag)])
        ]
    if shape_type in ("polygon", "rectangle", "oriented_rectangle", "rotation") and len(points):
        return [points]
    if shape_type == "circle" and len(points) == 2:
        return [points[0] + abs(points[1] - points[0]) * _CIRCLE]
    if shape_type == "point" and len(points) == 1:
        return [points[0] + _POINT_RADIUS * _CIRCLE]
    if shape_type in ("line", "linestrip") and len(set(points)) > 1:
        segments = [(a, b) for a, b in itertools.pairwise(points) if a != b]
        offsets = [0.5j * _LINE_WIDTH * (b - a) / abs(b - a) for a, b in segments]
        return [
            np.array([a + s, b + s, b - s, a - s])
            for (a, b), s in zip(segments, offsets, strict=True)
        ]
    raise InputError(
        f"{path} has the shape {shape_type!r:.40} with {len(points)} points: not a region."
    )


def _decode_mask(shape: dict[str, Any], size: list[int], path: Path) -> Any:
    """Return the RLE of a mask shape, which is a PNG with its origin at the first point."""
    (width, height), (left, top) = size, map(int, shape["points"][0])
    check_image_size(str(path), height, width)
    if not (width and height):
        raise InputError(f"{path} has a mask, but no imageWidth and imageHeight.")
    with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
        pixels = np.asarray(patch.convert("L")) > 0
    pixels = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    # Imported on demand, because it imports PyTorch.
    from ...structures.masks import Mask

    return Mask.from_crop(pixels, (height, width), max(left, 0), max(top, 0)).rle()

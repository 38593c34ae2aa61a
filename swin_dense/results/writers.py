"""Predictions as files that other tools read."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..errors import InputError
from ..structures.masks import Mask
from ..utils.files import (
    LABELS_TAG,
    PREDICTIONS_DESCRIPTION,
    atomic_write,
    has_tag,
    open_csv_writer,
)
from ..visualization.drawing import save_image
from . import geotiff
from .prediction import Detection, Prediction

_MAX_JPEG_SIDE = 65_500
_CSV_HEADER = "file", "frame", "class", "score", "left", "top", "right", "bottom", "area"


class OutputLabels(NamedTuple):
    """How the files of the training data encode each label."""

    classes: list[str]
    values: list[int]  # in its masks; packed colors if `by_color`
    by_color: bool
    category_ids: list[int]  # in its annotation file
    stuff_count: int = 0  # a panoptic model's last classes are stuff


@dataclass
class ImageWriter:
    """Writes an overlay for each image.

    Attributes:
        names: each input's output name, relative to a subdirectory of `output_directory`.
        min_score: the lowest score drawn.
        band_count: the number of bands that the model takes.
    """

    output_labels: OutputLabels
    output_directory: Path
    names: dict[Path, str]
    min_score: float
    band_count: int

    def get_output_paths(self) -> list[Path]:
        """Return the paths of all files that will be written."""
        return [self._get_path("overlays", path, ".jpg") for path in self.names]

    def open(self) -> contextlib.AbstractContextManager[None]:
        """Return the context within which `write` may be called."""
        return contextlib.nullcontext()

    def write(self, path: Path, prediction: Prediction) -> None:
        """Write the results of the input `path`."""
        overlay = prediction.draw(self.min_score)
        overlay.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
        save_image(overlay, self._get_path("overlays", path, ".jpg"))

    def write_object_rows(self, name: str, frame: int | None, objects: Iterable[Any]) -> None:
        """Add the object records of an image or a video frame to the table, if there is one."""

    def _get_path(self, subdirectory: str, path: Path, suffix: str) -> Path:
        return self.output_directory / subdirectory / f"{self.names[path]}{suffix}"


class LabelWriter(ImageWriter):
    """Also writes a PNG of the dataset's label values, and a GeoTIFF for a GeoTIFF."""

    def get_output_paths(self) -> list[Path]:
        return [*self._label_paths, *super().get_output_paths()]

    def open(self) -> contextlib.AbstractContextManager[None]:
        check_label_paths(self._label_paths)
        return super().open()

    def write(self, path: Path, prediction: Prediction) -> None:
        labels, no_data_label = np.asarray(prediction.labels), len(self.output_labels.values)
        if (is_no_data := geotiff.read_no_data_mask(path, self.band_count)) is not None:
            labels = np.where(is_no_data, no_data_label, labels)
        pixels = self._label_table[labels]
        save_image(Image.fromarray(pixels), self._get_path("labels", path, ".png"))
        if tags := geotiff.read_geotiff_tags(path):
            target = self._get_path("labels", path, ".tif")
            if self.output_labels.by_color:
                geotiff.save_geotiff(labels, no_data_label, tags, target, self._label_table)
            else:
                geotiff.save_geotiff(pixels, int(self._label_table[-1]), tags, target)
        super().write(path, prediction)

    @functools.cached_property
    def _label_table(self) -> np.ndarray:
        """Each label's value or RGB color, followed by the highest unused one for no data."""
        values, by_color = self.output_labels.values, self.output_labels.by_color
        fits_byte = max(values) < 2**8 and len(values) < 2**8
        limit = 2**24 if by_color else 2**8 if fits_byte else 2**16
        table = np.array([*values, max(set(range(limit - len(values) - 1, limit)) - set(values))])
        if by_color:
            table = (table[:, None] >> [16, 8, 0]) & 255
        return table.astype(np.uint8 if table.max() < 256 else np.uint16)

    @functools.cached_property
    def _label_paths(self) -> list[Path]:
        return [
            self._get_path("labels", path, suffix)
            for path in self.names
            for suffix in ((".png", ".tif") if geotiff.read_geotiff_tags(path) else (".png",))
        ]


class CocoWriter(ImageWriter):
    """Also writes one COCO file for all the images, and a table of the objects."""

    def get_output_paths(self) -> list[Path]:
        names = "predictions.json", "objects.csv"
        return [*(self.output_directory / name for name in names), *super().get_output_paths()]

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Stream to disk. An interrupted file is marked as incomplete, and replaces no other."""
        self.images: list[dict[str, Any]] = []
        self.annotation_count, interruption = 0, None
        categories = json.dumps(self.list_categories())
        coco_path, table_path = self.get_output_paths()[:2]
        partial_coco_path = coco_path.with_suffix(".partial.json")
        partial_table_path = table_path.with_suffix(".partial.csv")
        with (
            atomic_write(partial_coco_path) as temp_path,
            temp_path.open("w") as self.coco_file,
            open_csv_writer(partial_table_path) as self.write_row,
        ):
            self.write_row(_CSV_HEADER)
            self.coco_file.write(f'{{"categories": {categories},\n"annotations": [')
            try:
                yield
            except BaseException as error:
                interruption = error
            info = {"description": PREDICTIONS_DESCRIPTION, "complete": not interruption}
            self.coco_file.write(
                f'\n],\n"images": {json.dumps(self.images)},\n"info": {json.dumps(info)}}}\n'
            )
        if not (interruption and coco_path.exists()):
            partial_coco_path.replace(coco_path)
            partial_table_path.replace(table_path)
        if interruption:
            raise interruption

    def write_object_rows(self, name: str, frame: int | None, objects: Iterable[Any]) -> None:
        for record in objects:
            geometry = (round(value, 1) for value in (*record["box"], record["area"]))
            score = round(record["score"], 4) if "score" in record else None
            self.write_row([name, frame, record["name"], score, *geometry])

    def list_categories(self) -> list[dict[str, Any]]:
        """Return the `categories` of the COCO file."""
        pairs = zip(self.output_labels.category_ids, self.output_labels.classes, strict=True)
        return [{"id": number, "name": name} for number, name in pairs]

    def write(self, path: Path, prediction: Prediction) -> None:
        # The overlay can fail for one image, which must then be absent from the shared files.
        super().write(path, prediction)
        records = list(map(_build_object_record, prediction.objects))
        image_id = self.add_image(path, prediction, records)
        for detection, record in zip(prediction.objects, records, strict=True):
            annotation = {
                "id": self.annotation_count + 1,
                "image_id": image_id,
                "category_id": self.output_labels.category_ids[detection.label],
                "score": detection.score,
                "bbox": to_coco_box(detection.box),
                "area": record["area"],
                "iscrowd": 0,
                **({"segmentation": record["mask"]} if detection.mask else {}),
            }
            self.add_annotation(annotation)

    def add_image(self, path: Path, prediction: Prediction, records: list[dict[str, Any]]) -> int:
        """List the input `path`, add its object `records` to the table, and return its id."""
        height, width = prediction.image.shape[:2]
        name, image_id = Path(self.names[path]).with_name(path.name), len(self.images) + 1
        self.images.append(
            {"id": image_id, "file_name": name.as_posix(), "width": width, "height": height}
        )
        self.write_object_rows(name.as_posix(), None, records)
        return image_id

    def add_annotation(self, annotation: dict[str, Any]) -> None:
        """Append `annotation` to the COCO file."""
        self.coco_file.write((",\n" if self.annotation_count else "\n") + json.dumps(annotation))
        self.annotation_count += 1


def check_label_paths(paths: Iterable[Path]) -> None:
    """Raise `InputError` if one of `paths` is a file other than a predicted label map."""
    for path in paths:
        if path.exists() and not has_tag(path, LABELS_TAG):
            raise InputError(
                f"{path} is not marked as a prediction, and may be ground truth. Choose "
                "another --out, or remove it."
            )


def to_coco_box(box: Sequence[float]) -> list[float]:
    """Convert left, top, right and bottom to left, top, width and height."""
    left, top, right, bottom = box
    return [left, top, right - left, bottom - top]


def build_frame_record(prediction: Prediction) -> dict[str, Any]:
    """Return the prediction of a video frame as JSON data."""
    record = {"frame": prediction.frame, "seconds": round(prediction.seconds or 0, 6)}
    if prediction.segments is not None:
        segments = prediction.segments
        return record | {"objects": [s.to_record() | {"mask": s.mask.rle()} for s in segments]}
    if (labels := prediction.labels) is None:
        return record | {"objects": list(map(_build_object_record, prediction.objects))}
    masks = {n: Mask.from_crop(labels == n, labels.shape) for n in np.unique(labels).tolist()}
    regions = [
        {"name": prediction.classes[label], "area": mask.area, "mask": mask.rle()}
        for label, mask in masks.items()
    ]
    return record | {"regions": regions}


def _build_object_record(detection: Detection) -> dict[str, Any]:
    record = {name: getattr(detection, name) for name in ("name", "score", "box", "area")}
    return record | ({"mask": detection.mask.rle()} if detection.mask else {})

"""The label files of each `--save-labels` format, in the layout that its own tools read."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import yaml
from PIL import Image

from ..datasets.declarations import parse_class_list
from ..datasets.index import IGNORE_INDEX
from ..visualization.drawing import get_label_color
from .objects import LabeledObject

IMAGE_DIRECTORY = "images"
_MASK_DIRECTORY = "SegmentationClass"
_DESCRIPTION = "model-labeled by swin_dense"


class LabeledImage(NamedTuple):
    """An image with its `objects`, or with its `label_map` (H, W) of class indices."""

    path: Path  # relative to the dataset's root
    height: int
    width: int
    objects: Sequence[LabeledObject] = ()
    label_map: np.ndarray | None = None


@dataclass
class FormatWriter(ABC):
    """Writes the label files of one dataset into `root`."""

    root: Path
    classes: list[str]
    category_ids: list[int]
    joins_parts: ClassVar[bool] = False  # whether an object must be a single polygon

    @abstractmethod
    def write_image_labels(self, image: LabeledImage) -> None:
        """Write or collect the labels of one image."""

    @abstractmethod
    def write_shared_files(self, paths: Sequence[Path]) -> None:
        """Write the files that describe all of the images `paths`."""

    def _write_lines(self, name: str | Path, lines: Iterable[str]) -> None:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)

    def _write_class_list(self) -> None:
        self._write_lines("classes.txt", self.classes)
        # Names such as "1 euro" and "2 euro" would be read as numbered lines.
        table = parse_class_list(self.root / "classes.txt")
        if not table or list(table.names.values()) != self.classes:
            self._write_lines("classes.txt", (f"{n}: {x}" for n, x in enumerate(self.classes)))

    def _write_data_config(self, **values: Any) -> None:
        values = {"train": IMAGE_DIRECTORY, "names": dict(enumerate(self.classes)), **values}
        lines = [
            f"# The images are {_DESCRIPTION}. To train with Ultralytics, set val to other images.",
            "val:",
            yaml.safe_dump(values, allow_unicode=True, sort_keys=False).rstrip(),
        ]
        self._write_lines("data.yaml", lines)


@dataclass
class CocoFormatWriter(FormatWriter):
    """CVAT's layout. Masks are polygons, because Label Studio imports no RLE."""

    images: dict[Path, LabeledImage] = field(default_factory=dict)

    def write_image_labels(self, image: LabeledImage) -> None:
        self.images[image.path] = image

    def write_shared_files(self, paths: Sequence[Path]) -> None:
        images = dict(enumerate((self.images[path] for path in paths), start=1))
        pairs = ((number, item) for number, image in images.items() for item in image.objects)
        categories = zip(self.category_ids, self.classes, strict=True)
        content = {
            "info": {"description": _DESCRIPTION},
            "licenses": [],
            "categories": [{"id": number, "name": name} for number, name in categories],
            "images": [
                {"id": number, "file_name": path.name, "width": width, "height": height}
                for number, (path, height, width, *_) in images.items()
            ],
            "annotations": [
                {"id": number, "image_id": image_id, **self._build_annotation(item)}
                for number, (image_id, item) in enumerate(pairs, start=1)
            ],
        }
        self._write_lines("annotations/instances_default.json", [json.dumps(content)])

    def _build_annotation(self, item: LabeledObject) -> dict[str, Any]:
        left, top, right, bottom = item.box
        return {
            "category_id": self.category_ids[item.label],
            "bbox": [left, top, round(right - left, 2), round(bottom - top, 2)],
            "area": item.area,
            "iscrowd": 0,
            "segmentation": [polygon.ravel().tolist() for polygon in item.polygons],
        }


class YoloFormatWriter(FormatWriter):
    """Ultralytics' layout, with the class list that Label Studio reads."""

    joins_parts = True

    def write_image_labels(self, image: LabeledImage) -> None:
        lines = []
        for item in image.objects:
            start, end = np.reshape(item.box, (2, 2))
            points = item.polygons[0] if item.polygons else [(start + end) / 2, end - start]
            fractions = np.divide(points, (image.width, image.height)).ravel()
            lines.append(" ".join([str(item.label), *(f"{value:.7f}" for value in fractions)]))
        self._write_lines(f"labels/{image.path.stem}.txt", lines)

    def write_shared_files(self, paths: Sequence[Path]) -> None:
        self._write_data_config()
        self._write_class_list()


class LabelmeFormatWriter(FormatWriter):
    """A JSON file beside each image. The parts of one object share a `group_id`."""

    def write_image_labels(self, image: LabeledImage) -> None:
        shapes = [
            {
                "label": self.classes[item.label],
                "points": points.tolist(),
                "group_id": number if len(item.polygons) > 1 else None,
                "description": _DESCRIPTION + (f", score {item.score:.2f}" if item.score else ""),
                "shape_type": "polygon" if item.polygons else "rectangle",
                "flags": {},
            }
            for number, item in enumerate(image.objects, start=1)
            for points in item.polygons or [np.reshape(item.box, (2, 2))]
        ]
        content: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.path.name,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        self._write_lines(image.path.with_suffix(".json"), [json.dumps(content)])

    def write_shared_files(self, paths: Sequence[Path]) -> None:
        self._write_class_list()


class MaskFormatWriter(FormatWriter):
    """Gray PNGs of class indices, with the declarations of both CVAT and Ultralytics."""

    has_ignored_pixels = False

    def write_image_labels(self, image: LabeledImage) -> None:
        label_map = np.asarray(image.label_map, np.uint8)
        if label_map.max() == IGNORE_INDEX:
            self.has_ignored_pixels = True
        (self.root / _MASK_DIRECTORY).mkdir(exist_ok=True)
        path = self.root / _MASK_DIRECTORY / f"{image.path.stem}.png"
        Image.fromarray(label_map).save(path, compress_level=3)

    def write_shared_files(self, paths: Sequence[Path]) -> None:
        # Undeclared, 255 would be the foreground of masks that contain only 0 and 255.
        ignored = {"label_mapping": {IGNORE_INDEX: "ignore_label"}}
        self._write_data_config(
            masks_dir=_MASK_DIRECTORY, **(ignored if self.has_ignored_pixels else {})
        )
        colors = (",".join(map(str, get_label_color(n))) for n in range(len(self.classes)))
        self._write_lines("labelmap.txt", map("{}:{}::".format, self.classes, colors))
        self._write_lines("ImageSets/Segmentation/train.txt", (path.stem for path in paths))


FORMAT_WRITERS: dict[str, type[FormatWriter]] = {
    "coco": CocoFormatWriter,
    "yolo": YoloFormatWriter,
    "labelme": LabelmeFormatWriter,
    "masks": MaskFormatWriter,
}

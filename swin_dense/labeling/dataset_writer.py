"""Writes `dataset/` and `uncertainty.csv` in addition to the other results of `predict`."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..datasets.declarations import clean_class_name
from ..datasets.file_index import IMAGE_SUFFIXES, normalize_path
from ..datasets.image_io import decode_image
from ..datasets.index import IGNORE_INDEX
from ..datasets.labels import normalize_class_name
from ..datasets.model_labeled import MODEL_LABELED_FILENAME, write_model_labeled_list
from ..datasets.validation.images import read_exif_orientation
from ..errors import InputError, format_truncated_list
from ..evaluation.uncertainty import compute_detection_uncertainty
from ..results.geotiff import read_no_data_mask
from ..results.prediction import Prediction
from ..results.writers import ImageWriter
from ..utils.files import open_csv_writer
from .formats import FORMAT_WRITERS, IMAGE_DIRECTORY, LabeledImage
from .objects import convert_detection, iter_regions

_MAX_STEM_BYTES = 200
# These would hide a file, or have a meaning in a list of file names or on another system.
_UNSAFE_CHARACTERS = re.compile(r'^[.\s]|\s$|[^\S ]|[\x00-\x1f\ud800-\udfff\\:*?"<>|#,]')


class _ImageRecord(NamedTuple):
    path: Path  # relative to the dataset's root
    uncertainty: float | None
    object_count: int | None
    empty_object_count: int


class DatasetWriter(ImageWriter):
    """Extends the results of `writer` with a model-labeled dataset.

    Args:
        format_name: a key of `FORMAT_WRITERS`.
        task_name: the model's task.
        print_message: receives the summary.
    """

    def __init__(
        self,
        writer: ImageWriter,
        format_name: str,
        task_name: str,
        print_message: Callable[[str], None],
    ) -> None:
        arguments = writer.output_labels, writer.output_directory, writer.names
        super().__init__(*arguments, writer.min_score, writer.band_count)
        self.writer, self.format_name, self.print_message = writer, format_name, print_message
        self.root = self.output_directory / "dataset"
        self.ranking_path = self.output_directory / "uncertainty.csv"
        self.classes = list(map(clean_class_name, self.output_labels.classes))
        self.stems = _assign_stems(self.names)
        self.records: dict[Path, _ImageRecord] = {}
        _check_format(format_name, task_name, self.classes)
        if not self.names:
            raise InputError("--save-labels takes images, and every input is a video.")
        if os.path.lexists(self.root):
            raise InputError(
                f"{self.root} exists. It may contain corrected labels, so not even --overwrite "
                "replaces it. Choose another --out, or remove it."
            )

    def get_output_paths(self) -> list[Path]:
        return [*self.writer.get_output_paths(), self.ranking_path]

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Build the dataset in a hidden directory, so that it is never read without its list."""
        temp_directory = tempfile.TemporaryDirectory(".partial", ".dataset.", self.output_directory)
        with temp_directory as temp_path, self.writer.open():
            self.format_writer = FORMAT_WRITERS[self.format_name](
                Path(temp_path, "dataset"), self.classes, self.output_labels.category_ids
            )
            (self.format_writer.root / IMAGE_DIRECTORY).mkdir(parents=True)
            yield
            if self.records:
                self._finish_dataset()

    def write(self, path: Path, prediction: Prediction) -> None:
        self.writer.write(path, prediction)
        size, label_map, uncertainty = prediction.image.shape[:2], None, prediction.uncertainty
        objects: list[Any] = []
        if prediction.labels is None:
            scores = [detection.score for detection in prediction.objects]
            uncertainty = compute_detection_uncertainty(scores, self.min_score)
            objects = [
                convert_detection(detection, size, self.format_writer.joins_parts)
                for detection in prediction.objects
                if detection.score >= self.min_score
            ]
        elif self.format_name == "masks":
            label_map = self._fill_no_data(path, prediction.labels, IGNORE_INDEX)
        else:
            background = list(map(normalize_class_name, self.classes)).index("background")
            labels = self._fill_no_data(path, prediction.labels, background)
            objects = list(iter_regions(labels, background))
        kept = list(filter(None, objects))
        name = _copy_image(path, self.format_writer.root, self.stems[path])
        self.format_writer.write_image_labels(LabeledImage(name, size[0], size[1], kept, label_map))
        count = len(kept) if label_map is None else None
        self.records[path] = _ImageRecord(name, uncertainty, count, len(objects) - len(kept))

    def write_object_rows(self, name: str, frame: int | None, objects: Iterable[Any]) -> None:
        self.writer.write_object_rows(name, frame, objects)

    def _fill_no_data(self, path: Path, labels: np.ndarray, label: int) -> np.ndarray:
        is_no_data = read_no_data_mask(path, self.band_count)
        return labels if is_no_data is None else np.where(is_no_data, label, labels)

    def _finish_dataset(self) -> None:
        records = {path: self.records[path] for path in self.names if path in self.records}
        ranking = sorted(records.items(), key=lambda pair: -(pair[1].uncertainty or 0))
        self.format_writer.write_shared_files([record.path for record in records.values()])
        write_model_labeled_list(self.format_writer.root, [record.path for _, record in ranking])
        with open_csv_writer(self.ranking_path) as write_row:
            write_row(["rank", "file", "uncertainty", "objects", "source"])
            for rank, (source, (path, uncertainty, count, _)) in enumerate(ranking, start=1):
                rounded = uncertainty and round(uncertainty, 4)
                write_row([rank, path.as_posix(), rounded, count, str(source)])
        self.format_writer.root.rename(self.root)
        if names := [r.path.name for r in records.values() for _ in range(r.empty_object_count)]:
            self.print_message(
                f"Warning: {len(names)} objects with an empty mask, or a box under one pixel, are "
                f"not in the dataset: {format_truncated_list(list(dict.fromkeys(names)))}."
            )
        if any(record.uncertainty is None for record in records.values()):
            self.print_message("Warning: the model gives no logits, so the images are not ranked.")
        self.print_message(
            f"{self.root} has {len(records)} model-labeled images. Correct them in the order of "
            f"{self.ranking_path}, and delete their lines from {MODEL_LABELED_FILENAME}."
        )


def _check_format(format_name: str, task_name: str, classes: list[str]) -> None:
    """Raise `InputError` unless the format can store the labels that the model trains on."""
    flag = f"--save-labels {format_name}"
    if task_name not in ("detection", "segmentation"):
        raise InputError(f"{flag} is for detectors and segmenters, not the task {task_name!r}.")
    if format_name == "masks" and task_name == "detection":
        raise InputError(f"{flag} cannot store a detector's objects. Use coco, yolo or labelme.")
    if format_name == "masks" and len(classes) > IGNORE_INDEX:
        raise InputError(f"{flag} takes {IGNORE_INDEX} classes, and the model has {len(classes)}.")
    has_background = "background" in map(normalize_class_name, classes)
    if format_name != "masks" and task_name == "segmentation" and not has_background:
        raise InputError(
            f"{flag} stores polygons over a background, and this segmenter has no class named "
            "'background'. Use --save-labels masks."
        )
    invalid = [name for name in classes if len(name.splitlines()) != 1 or classes.count(name) > 1]
    if invalid and format_name != "coco":
        raise InputError(
            f"{flag} lists one class per line, and the name {invalid[0]!r} is empty, repeated or "
            "has a line break."
        )


def _assign_stems(names: dict[Path, str]) -> dict[Path, str]:
    """Return distinct stems without directories, which could be read as splits or masks."""
    stems, used_counts = {}, dict[str, int]()
    for path, name in names.items():
        flat = name.replace("/", "__").encode(errors="surrogateescape")[-_MAX_STEM_BYTES:]
        stem = base = _UNSAFE_CHARACTERS.sub("_", flat.decode(errors="ignore")) or "_"
        while normalize_path(stem) in used_counts:
            used_counts[normalize_path(base)] += 1
            stem = f"{base}_{used_counts[normalize_path(base)]}"
        stems[path], used_counts[normalize_path(stem)] = stem, 1
    return stems


def _copy_image(source: Path, root: Path, stem: str) -> Path:
    """Copy `source` into the dataset at `root`, and return the path relative to `root`."""
    suffix = source.suffix.lower().replace(".jfif", ".jpg")
    if suffix in IMAGE_SUFFIXES and read_exif_orientation(str(source)) == 1:
        shutil.copyfile(source, root / (name := Path(IMAGE_DIRECTORY, stem + suffix)))
        return name
    # Tools disagree on EXIF rotation. A lossless copy is still recognized as the same image.
    pixels = decode_image(str(source))
    pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.shape[2] > 1 else pixels
    cv2.imencode(".png", pixels)[1].tofile(root / (name := Path(IMAGE_DIRECTORY, f"{stem}.png")))
    return name

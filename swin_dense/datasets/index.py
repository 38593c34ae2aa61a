"""The result of reading a dataset, which both training and the metrics use."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import format_truncated_list
from .image_io import ImageFormat

IGNORE_INDEX = 255
IGNORE_CLASS_NAME = "__ignore__"  # labelme's name for a shape whose pixels have no label
UNASSIGNED = ""  # the key in `splits` of samples whose format declares no split
# mmengine collects all garbage when it serializes a dataset, which only a large one repays.
MIN_SERIALIZED_SAMPLES = 2000
WORST_IMAGE_COUNT = 8  # the number of images that `test` draws
COCO_MAX_DETECTIONS = 100  # per image


@dataclass(slots=True)
class Instance:
    """One annotated object."""

    id: Any  # in its file, for messages
    name: str
    box: Any  # x, y, width, height; four floats inside the image after validation
    area: float
    crowd: bool
    mask: list[Any] | dict[str, Any] | None  # polygons or RLE
    ignored: bool = False  # not trained on, but scored
    mask_is_box: bool = False  # `mask` is only the box, so it is left out of the mask metric


class LabelEncoding(NamedTuple):
    """The class of each value in a mask file, or of each packed color."""

    value_to_class: dict[int, str]
    by_color: bool = False


@dataclass(slots=True)
class Sample:
    """A format sets the paths, objects and any stated size. Validation sets the other fields."""

    image: str  # the path of the image or the point cloud
    labels: str  # the path of the file with its labels; empty if there is none
    width: int = 0
    height: int = 0
    instances: list[Instance] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # pixels or points per class
    fingerprint: int = 0  # of the content, to recognize copies
    id: Any = field(default=None, repr=False)  # in its annotation file
    # Segmentation: an encoding that differs from the dataset's, or polygons in place of a mask.
    encoding: LabelEncoding | None = field(default=None, repr=False)
    polygons: list[Instance] | None = field(default=None, repr=False)
    thicknesses: list[float] = field(default_factory=list, repr=False)  # of the classes' regions
    is_embedded: bool = False  # `image` was extracted from `labels` into the cache
    is_model_labeled: bool = field(default=False, repr=False)  # trained on, but never scored


class DataSpec(NamedTuple):
    """The properties of a dataset that determine the model's input and output."""

    classes: list[str]
    image_format: ImageFormat = ImageFormat()
    masks: bool = True  # False if objects have boxes only
    stuff_count: int | None = None  # panoptic: the last classes are stuff; None if unknown


class ExifConvention(Enum):
    """How a format's tools treat the EXIF orientation."""

    UNKNOWN = auto()
    DISPLAYED = auto()  # labels refer to the rotated image
    DISPLAYED_WITH_STORED_SIZE = auto()  # the same, but the stated size is that before rotation


@dataclass
class DatasetIndex:
    """The samples and classes of a dataset, and the disposition of its other files."""

    root: Path
    splits: dict[str, list[Sample]]
    classes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    task: str = ""
    format_name: str = ""
    content: str = ""  # a description of the labels
    unit: str = ""  # what is counted per class
    image_format: ImageFormat = field(default_factory=ImageFormat)
    has_masks: bool = False
    # Detection: each class's id in the annotation file, if they are distinct integers.
    category_ids: list[int] | None = None
    # Segmentation: the class of each mask value (a packed RGB color if `by_color`).
    value_to_class: dict[int, str] = field(default_factory=dict)
    by_color: bool = False
    stuff_classes: set[str] = field(default_factory=set)  # panoptic: the uncountable classes
    has_class_names: bool = True
    held_out: bool = False
    merged_roots: list[Path] = field(default_factory=list)  # `root` is then their common parent
    source: Any = None  # the `root` argument with which a config reads this dataset again
    declarations: set[str] = field(default_factory=set)  # paths of class tables and split lists
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by path
    # Set by the format, for validation.
    split_source: Path | None = None  # a file that declares `splits`
    class_table: Any = None  # the ClassTable of the mask values
    exif_convention: ExifConvention = ExifConvention.UNKNOWN
    has_normalized_coordinates: bool = False  # fractions of the image size, until validation
    boxes_are_regions: bool = False  # a box without a polygon is a filled rectangle

    @property
    def spec(self) -> DataSpec:
        return DataSpec(self.classes, self.image_format, self.has_masks, len(self.stuff_classes))

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.splits.values() for sample in samples]

    def set_stuff_classes(self, names: set[str]) -> None:
        """Move the classes `names` behind the things, as panoptic models require."""
        order = sorted(range(len(self.classes)), key=lambda label: self.classes[label] in names)
        self.stuff_classes, self.classes = names, [self.classes[label] for label in order]
        if ids := self.category_ids:
            self.category_ids = [ids[label] for label in order]

    def count_split(self, split: str) -> dict[str, Any]:
        """Return the number of images, and of trainable labels per class, in `split`."""
        samples = self.splits[split]
        total: Counter[str] = Counter()
        for sample in samples:
            total.update(sample.counts)
            total.update(i.name for i in sample.instances if not (i.crowd or i.ignored))
        counts = {"images": len(samples), self.unit: {name: total[name] for name in self.classes}}
        if self.unit not in ("instances", "segments"):
            size = sum(sample.width * sample.height for sample in samples)
            counts[f"ignored_{self.unit}"] = size - total.total()
        return counts

    def warn_unused(self, paths: Sequence[str], total: int | None, reason: str) -> None:
        """Add a warning that `paths`, out of `total` items, are not used."""
        if paths:
            count = f"{len(paths)} of {total}" if total else len(paths)
            names = [path.removeprefix(f"{self.root}/") for path in paths]
            self.warnings.append(f"Not used: {count} {reason}: {format_truncated_list(names)}.")

    def skip_samples(self, samples: Sequence[Sample], total: int, reason: str) -> None:
        """Record that the files of `samples`, out of `total` samples, are not used."""
        self.warn_unused([sample.image for sample in samples], total, reason)
        self.skipped |= {path: reason for s in samples for path in (s.image, s.labels) if path}

    def clear_repeated_ids(self) -> None:
        """Clear the sample ids of each split in which they are not unique."""
        for samples in self.splits.values():
            if len({sample.id for sample in samples}) < len(samples):
                for sample in samples:
                    sample.id = None

    def get_used_files(self) -> set[str]:
        """Return the paths of the files that are used as an image, labels or a declaration."""
        return self.declarations.union(*((s.image, s.labels) for s in self.samples))

    def get_value_to_label(self, classes: list[str]) -> dict[int, int]:
        """Return the label of each mask value, for a model with `classes`."""
        return {value: classes.index(name) for value, name in self.value_to_class.items()}

    def group_skipped_files(self) -> dict[str, list[str]]:
        """Return the paths of the unused files, relative to `root`, by reason."""
        used, groups = self.get_used_files(), defaultdict(list)
        for path, reason in self.skipped.items():
            if path not in used:
                groups[reason].append(os.path.relpath(path, self.root))
        return dict(groups)

    def build_report(self) -> dict[str, Any]:
        """Return the result of `check_data`."""
        return {
            "task": self.task,
            "format": self.format_name,
            "classes": self.classes,
            "warnings": self.warnings,
            "splits": {split: self.count_split(split) for split in self.splits},
            "skipped": self.group_skipped_files(),
        }

    def get_log_messages(self) -> list[str]:
        """Return the summary, the warnings, and the skipped files that no warning names."""
        lines = [self.format_summary(), *(f"Warning: {text}" for text in self.warnings)]
        for reason, names in self.group_skipped_files().items():
            if not any(reason in text for text in self.warnings):
                lines.append(f"Skipped: {len(names)} {reason}: {format_truncated_list(names)}.")
        # A file name need not be UTF-8.
        return [line.encode(errors="backslashreplace").decode() for line in lines]

    def format_summary(self) -> str:
        """Return one line with the task, the class count and the split sizes."""
        sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in self.splits.items())
        name = " and ".join(map(str, self.merged_roots or [self.root]))
        return f"{name}: {self.task} ({self.content}), {len(self.classes)} classes; {sizes}."

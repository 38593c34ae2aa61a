"""The output of `labelme_export_json`: a directory per image, with its own label values."""

import posixpath
from pathlib import Path

from ...errors import InputError
from ..data_config import DataConfig
from ..declarations import read_class_list
from ..file_index import FileIndex
from ..index import IGNORE_CLASS_NAME, UNASSIGNED, DatasetIndex, LabelEncoding, Sample
from .base import Claim

LAYOUT_DESCRIPTION = "labelme's directories of img.png, label.png and label_names.txt"


def claim_files(files: FileIndex, _: DataConfig | None) -> Claim | None:
    """Claim each img.png that has a label.png and a label_names.txt."""
    images, labels = set(files.images), {}
    for name in files.other_files:
        if posixpath.basename(name) == "label_names.txt":
            image, mask = (
                name.removesuffix("label_names.txt") + n for n in ("img.png", "label.png")
            )
            if image in images:
                labels[image] = mask

    def read() -> DatasetIndex:
        samples, classes = [], set()
        dataset = DatasetIndex(files.root, {})
        for image, mask in labels.items():
            if mask not in images:
                raise InputError(f"{files.get_path(image)} has no label.png beside it.")
            table = Path(files.get_path(image)).with_name("label_names.txt")
            names = read_class_list(table)
            classes.update(names)
            dataset.declarations.add(str(table))
            encoding = LabelEncoding(dict(enumerate(names)))
            samples.append(Sample(files.get_path(image), files.get_path(mask), encoding=encoding))
        classes.discard(IGNORE_CLASS_NAME)
        dataset.classes = sorted(classes, key=lambda name: (name != "_background_", name))
        dataset.splits[UNASSIGNED], dataset.value_to_class = (
            samples,
            dict(enumerate(dataset.classes)),
        )
        return dataset

    return Claim(labels, read) if labels else None

"""The interface of a format, and the logic that formats with per-image label files share."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, format_truncated_list
from ..declarations import HEADER_LINE, read_class_table
from ..file_index import FileIndex
from ..index import IGNORE_CLASS_NAME, UNASSIGNED, DatasetIndex, Sample
from ..layout import Pairing, get_stem, pair_files


class Claim(NamedTuple):
    """The files that a format accounts for. Errors in their contents are raised only by `read`."""

    labels: dict[str, str]  # the label file of each image; a COCO image is keyed by its entry
    read: Callable[[], DatasetIndex]
    is_declared: bool = False  # a declaration selects this format, whatever its share of the files
    orphans: Collection[str] = ()  # label files in this format that have no image


def check_pairing(pairing: Pairing, files: FileIndex) -> dict[str, str]:
    """Return the label file of each image, or raise InputError if a match is ambiguous."""
    if pairing.conflicts:
        raise InputError(f"{files.root}: {pairing.conflicts[0]}. Remove or rename one.")
    return pairing.labels


def pair_by_stated_name(stated_names: dict[str, str], files: FileIndex) -> Pairing:
    """Pair label files by their own stem, and else by the image name that they state.

    The stated name comes second because renaming the files leaves it stale.
    """

    def is_stated_or_unique(label: str, image: str) -> bool:
        # Between 1.jpg and 1.png, the stated name decides.
        stated = stated_names[label].replace("\\", "/").rpartition("/")[2]
        sibling = image.removesuffix(image.rpartition("/")[2]) + stated
        return sibling == image or get_stem(stated) != get_stem(image) or sibling not in images

    images = set(files.images)
    pairing = pair_files(stated_names, files.images, is_match=is_stated_or_unique)
    paired = set(pairing.labels.values())
    renamed = pair_files(
        [label for label in stated_names if label not in paired],
        [image for image in files.images if image not in pairing.labels],
        lambda label: get_stem(stated_names[label]),
    )
    return Pairing(pairing.labels | renamed.labels, pairing.conflicts + renamed.conflicts)


def check_ground_truth(score: Any, location: str | Path) -> None:
    """Raise InputError if an object at `location` has a confidence score, as predictions do."""
    if is_prediction_score(score):
        raise InputError(
            f"{location} has an object with the score {score}, so it contains predictions and not "
            "ground truth. To train on them, correct the objects and remove their scores, or write "
            "them with predict --save-labels."
        )


def is_prediction_score(score: Any) -> bool:
    """Return whether `score` is a confidence. Some tools give manual labels the score 1."""
    return score not in (None, "", 1, "1", "1.0")


def build_detection_index(files: FileIndex, samples: Sequence[Sample]) -> DatasetIndex:
    """Index objects that name their class. A class table orders the classes, or else the names."""
    dataset = DatasetIndex(files.root, {UNASSIGNED: list(samples)})
    sources = {instance.name: sample.labels for sample in samples for instance in sample.instances}
    table = read_class_table(files, dataset)
    names = [
        name
        for name in dict.fromkeys(table.names.values() if table else ())
        if name in sources or not (name == "background" or HEADER_LINE.fullmatch(name))
    ]
    special = IGNORE_CLASS_NAME, "_background_"
    unlisted = sorted(set(sources) - {*names, *special})
    dataset.classes = [name for name in names if name not in special] + unlisted
    if table and unlisted:
        dataset.warnings.append(
            f"{table.source.name} lacks {format_truncated_list(unlisted)}, as in "
            f"{sources[unlisted[0]]}. They are added to the classes."
        )
    return dataset

"""Directory structure: the split of a path, and the image of a per-image label file.

Only whole path components have a meaning. `test tubes` and `train_station` are ordinary names.
"""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .file_index import normalize_path

SPLITS = "train", "val", "test"
IMAGE_DIRECTORIES = {"images", "image", "img", "imgs", "img_dir", "jpegimages"}
MASK_DIRECTORIES = {
    *("annotations", "annotation", "annot", "ann_dir", "masks", "mask", "labels", "label"),
    *("segmentationclass", "segmentationclasspng"),
}
_LABEL_DIRECTORIES = {*MASK_DIRECTORIES, "ann", "anns", "xml", "xmls", "json", "jsons", "txt"}
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT = rf"(?:{'|'.join(_SPLIT_ALIASES)})(?:[_-]?(?:19|20)\d\d)?"
_ROLE = "|".join(IMAGE_DIRECTORIES | MASK_DIRECTORIES)
# One component for a split and a role: CamVid's trainannot, images_val, CVAT's obj_train_data.
_COMPOUND = re.compile(rf"({_SPLIT})[_-]?({_ROLE})|({_ROLE})[_-]({_SPLIT})|obj_({_SPLIT})_data")

type Components = tuple[str, ...]


def parse_split(name: str) -> str | None:
    """Return the split that the whole of `name` denotes, such as "val" for `Valid` or `val2017`."""
    name = name.lower()
    return _SPLIT_ALIASES[name.rstrip("0123456789_-")] if re.fullmatch(_SPLIT, name) else None


@lru_cache(maxsize=4096)
def get_components(directory: str) -> Components:
    """Return the normalized components of `directory`, with `trainannot` as `train`, `annot`."""
    components: list[str] = []
    for name in filter(None, normalize_path(directory).split("/")):
        match = _COMPOUND.fullmatch(name)
        components += filter(None, match.groups()) if match else [name]
    return tuple(components)


def find_first_split(components: Iterable[str]) -> str | None:
    """Return the split of the first component that denotes one."""
    return next(filter(None, map(parse_split, components)), None)


def infer_directory_splits(names: Iterable[str]) -> dict[str, str | None]:
    """Return the split of each directory that contains one of the files `names`.

    Splits are at the outermost level where the paths diverge, so neither a directory around the
    dataset nor a directory inside a split changes the result.
    """
    components = {path: get_components(path) for path in set(map(posixpath.dirname, names))}
    prefix = _get_common_prefix(components.values())
    splits = {path: find_first_split(parts[len(prefix) :]) for path, parts in components.items()}
    common_split = find_first_split(reversed(prefix))
    return (
        dict.fromkeys(splits, common_split) if common_split and None in splits.values() else splits
    )


def count_common_components(name: str, other: str) -> int:
    """Return the number of leading path components that two relative paths share."""
    return len(_get_common_prefix([name.split("/"), other.split("/")]))


def _get_common_prefix(paths: Iterable[Sequence[str]]) -> list[str]:
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in levels]


def get_stem(name: str) -> str:
    """Return the normalized file name without its directory and suffix."""
    return posixpath.splitext(posixpath.basename(normalize_path(name)))[0]


class Pairing(NamedTuple):
    """The label file of each image, and descriptions of the matches that are ambiguous."""

    labels: dict[str, str]
    conflicts: list[str]


def pair_files(
    labels: Iterable[str],
    images: Iterable[str],
    get_label_stem: Callable[[str], str] = get_stem,
    is_match: Callable[[str, str], bool] = str.__ne__,
) -> Pairing:
    """Pair label files with the images of the same stem, from the closest relation to the loosest.

    Args:
        labels, images: relative paths. A file is in at most one pair.
        get_label_stem: returns the stem of a label file's image.
        is_match: given a label file and an image, returns whether they may be paired.
    """
    pairing = Pairing({}, [])
    labels = list(labels)
    stems = {name: get_label_stem(name) for name in labels}
    label_stems = set(stems.values())
    image_stems = {name: stem for name in images if (stem := get_stem(name)) in label_stems}
    images = list(image_stems)
    for relation in (_get_parallel_keys, _get_same_keys, _get_roleless_keys, _get_renamed_keys):
        paired = {*pairing.labels, *pairing.labels.values()}
        # A directory that already has a counterpart is not matched with an arbitrary other one.
        closed = set(map(posixpath.dirname, paired)) if relation is _get_renamed_keys else ()
        labels, images = (
            [name for name in names if name not in paired and posixpath.dirname(name) not in closed]
            for names in (labels, images)
        )
        index = defaultdict(list)
        for image in images:
            for key in relation(get_components(posixpath.dirname(image)), IMAGE_DIRECTORIES):
                index[key, image_stems[image]].append(image)
        for label in labels:
            keys = relation(get_components(posixpath.dirname(label)), _LABEL_DIRECTORIES)
            matches = {image for key in keys for image in index.get((key, stems[label]), ())}
            candidates = sorted(image for image in matches if is_match(label, image))
            if len(candidates) > 1:
                pairing.conflicts.append(f"{label} could label {' or '.join(candidates[:3])}")
            for image in candidates[:1]:
                if (other := pairing.labels.setdefault(image, label)) != label:
                    pairing.conflicts.append(f"{other} and {label} both label {image}")
    return pairing


def _get_parallel_keys(components: Components, roles: set[str]) -> Iterator[Any]:
    """images/train matches labels/train."""
    for index, name in enumerate(components):
        if name in roles:
            yield components[:index], components[index + 1 :]


def _get_same_keys(components: Components, _: set[str]) -> Iterator[Any]:
    yield components


def _get_roleless_keys(components: Components, _: set[str]) -> Iterator[Any]:
    """images/val matches valid/ann, and train matches trainannot."""
    names = (n for n in components if n not in IMAGE_DIRECTORIES and n not in _LABEL_DIRECTORIES)
    yield tuple(sorted(parse_split(name) or name for name in names))


def _get_renamed_keys(components: Components, _: set[str]) -> Iterator[Any]:
    """photos/train matches boxes/train."""
    return _get_parallel_keys(components, {name for name in components if not parse_split(name)})

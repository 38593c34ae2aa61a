"""Assigns samples to splits: by a declaration, or else by a whole path component."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError, format_truncated_list
from .declarations import read_csv_rows, read_lines
from .file_index import IMAGE_SUFFIXES, FileIndex, normalize_path
from .index import UNASSIGNED, DatasetIndex
from .layout import SPLITS, count_common_components, get_stem, infer_directory_splits, parse_split
from .point_cloud_io import POINT_CLOUD_SUFFIXES

_LIST_SUFFIX = re.compile(r"[_-]?(list|files|images|ids|set|split)$")
_DATA_SUFFIXES = *IMAGE_SUFFIXES, *POINT_CLOUD_SUFFIXES


def assign_splits(dataset: DatasetIndex, files: FileIndex) -> None:
    """Distribute the samples of `dataset` over train, val and test, and skip those in no split."""
    samples = dataset.samples
    # An embedded image is extracted outside the dataset, so its label file gives its location.
    names = [files.get_name(s.labels if s.is_embedded else s.image) for s in samples]
    by_directory = infer_directory_splits(names)
    splits = [split for split, members in dataset.splits.items() for _ in members]
    if len(dataset.splits) == 1 and dataset.split_source is None:
        splits = [
            s or by_directory[posixpath.dirname(n)] or UNASSIGNED
            for s, n in zip(splits, names, strict=True)
        ]
    listed, listed_splits = _read_split_lists(dataset, files, names, splits)
    if dataset.split_source and len(dataset.splits) > 1:
        for index, (split, path) in listed.items():
            if split != splits[index]:
                raise InputError(
                    f"{path} assigns {names[index]} to {split}, but {dataset.split_source} and "
                    f"its splits assign it to {splits[index]}. Correct or remove one."
                )
        listed_splits = set()
    elif listed_splits - {"test"} and not {"train"} < set(splits) - {UNASSIGNED}:
        # Beside split lists, directories count only if they form splits of their own.
        splits = [UNASSIGNED] * len(samples)
    has_train = "train" in splits or "train" in listed_splits
    groups = defaultdict(list)
    for index, (sample, split) in enumerate(zip(samples, splits, strict=True)):
        split = split or (UNASSIGNED if has_train else "train")
        default = UNASSIGNED if split in listed_splits else split
        groups[listed[index][0] if index in listed else default].append(sample)
    dataset.splits = {split: groups[split] for split in SPLITS if groups[split]}
    if "val" not in dataset.splits:
        _check_split_like_directories(by_directory, dataset.root)
    reason = "in no split's list" if listed_splits else "outside the split directories"
    dataset.skip_samples(groups[UNASSIGNED], len(samples), f"files are {reason}")


def _check_split_like_directories(directories: Iterable[str], root: Path) -> None:
    """Directories such as train_data and val_data are not splits, but must not be pooled either."""
    names = {name for directory in directories for name in directory.split("/")}
    train_names = {re.sub("(?i)train(ing)?", "*", n): n for n in names if not parse_split(n)}
    for name in sorted(names):
        pattern = re.sub("(?i)val(id(ation)?)?", "*", name)
        if pattern != name and pattern in train_names:
            raise InputError(
                f"{root}: {train_names[pattern]} and {name} may be splits. If so, rename them to "
                "train and val, or pass them as --data and --val-data. If not, rename one."
            )


def _read_split_lists(
    dataset: DatasetIndex, files: FileIndex, names: list[str], splits: list[str]
) -> tuple[dict[int, tuple[str, Path]], set[str]]:
    """Return the split and list file of each listed sample index, and the splits with a list."""
    lists = _find_split_lists(dataset, files)
    index = _index_by_suffix(names) if lists else {}
    unlabeled = _index_by_suffix(files.images) if lists else {}
    listed: dict[int, tuple[str, Path]] = {}
    listed_splits: set[str] = set()
    for name, split in lists.items():
        path = Path(files.get_path(name))
        matches = dict(_match_entries(path, index))
        missing = [e for e, found in matches.items() if not (found or _look_up(e, unlabeled))]
        # A file such as test.txt may be a note. VOC lists test images that it does not include.
        is_note = len(missing) == len(matches) and not any(map(_is_file_name, missing))
        is_note &= not listed_splits - {"test"} or path.suffix == ".csv"
        if missing and split != "test" and not is_note:
            raise InputError(
                f"{path} lists {format_truncated_list(missing)}, which does not exist."
            )
        if len(missing) == len(matches):
            continue
        dataset.declarations.add(str(path))
        listed_splits.add(split)
        for entry, candidates in matches.items():
            ranks = [
                (count_common_components(name, names[i]), splits[i] == split) for i in candidates
            ]
            best_rank = max(ranks, default=None)
            best = [i for i, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
            if len({names[i] for i in best}) > 1:
                shown = format_truncated_list([names[i] for i in best])
                raise InputError(f"{path} lists {entry}, which could be {shown}.")
            for position in best:
                other_split, other = listed.setdefault(position, (split, path))
                if other_split != split and (get_stem(name), other_split) != ("trainval", "val"):
                    raise InputError(f"{entry} is in both {other} and {path}.")
    return listed, listed_splits


def _find_split_lists(dataset: DatasetIndex, files: FileIndex) -> dict[str, str]:
    used = {*dataset.declarations, *(sample.labels for sample in dataset.samples)}
    lists = {
        name: split
        for name in files.filter_by_suffix(".txt", ".lst", ".list", ".csv")
        if (split := parse_split(_LIST_SUFFIX.sub("", get_stem(name))))
        and files.get_path(name) not in used
    }
    # VOC has one set of lists per task.
    task = "segmentation" if dataset.task == "segmentation" else "main"
    lists = {n: s for n, s in lists.items() if f"imagesets/{task}/" in normalize_path(n)} or lists
    # trainval is the union of two lists, so it counts last, and only without a train list.
    unions = [name for name in lists if get_stem(name) == "trainval"]
    lists = {name: split for name, split in lists.items() if name not in unions}
    dataset.declarations.update(map(files.get_path, unions))
    return lists if "train" in lists.values() else lists | dict.fromkeys(unions, "train")


def _index_by_suffix(names: list[str]) -> dict[str, list[int]]:
    """Index each path under its trailing components, and a mesh also under its directory."""
    index = defaultdict(list)
    for position, name in enumerate(names):
        parts = posixpath.splitext(normalize_path(name))[0].split("/")
        directory = parts[-2:-1] if name.endswith(POINT_CLOUD_SUFFIXES) else []
        for key in {*("/".join(parts[n:]) for n in range(len(parts))), *directory}:
            index[key].append(position)
    return index


def _match_entries(path: Path, index: dict[str, list[int]]) -> Iterator[tuple[str, list[int]]]:
    """A line is one name, an image and its mask, or names between commas."""
    if path.suffix.lower() == ".csv":
        # The name is in the first column that has one. A first row without one is a header.
        for number, row in enumerate(read_csv_rows(path)):
            entry = next((cell for cell in row if _is_file_name(cell)), row[0]).strip()
            if entry and (number or _look_up(entry, index)):
                yield entry, _look_up(entry, index)
        return
    for line in filter(None, read_lines(path)):
        if columns := re.match(r"(.+?\.\w{3,4})[\s,]+(.+)", line):
            is_pair = _is_file_name(columns[1]) and not _look_up(line.replace("/", " "), index)
            line = columns[1] if is_pair and line.count(",") < 2 else line
        entries = [line] if _look_up(line, index) else map(str.strip, line.split(","))
        yield from ((e, _look_up(e, index)) for e in entries if e and not e.startswith("#"))


def _look_up(entry: str, index: dict[str, list[int]]) -> list[int]:
    parts = posixpath.normpath(normalize_path(entry)).lstrip("/").split("/")
    stems = [parts[-1], *([posixpath.splitext(parts[-1])[0]] if _is_file_name(entry) else [])]
    keys = ("/".join([*parts[n:-1], stem]) for n in range(len(parts)) for stem in stems)
    return next((index[key] for key in keys if key in index), [])


def _is_file_name(entry: str) -> bool:
    return entry.lower().endswith(_DATA_SUFFIXES)

"""Ultralytics' data.yaml and Darknet's obj.data, which declare classes and splits."""

import copy
import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import InputError
from .declarations import (
    ClassTable,
    check_file_size,
    parse_class_list,
    parse_class_name,
    read_lines,
)
from .file_index import IMAGE_SUFFIXES, FileIndex, normalize_path
from .index import IGNORE_INDEX, DatasetIndex
from .layout import parse_split

_CLASS_KEY = re.compile(rb"""(?m)(^\W*|["'])(names|nc|classes)["']?\s*[:=]""")
_NULL = "", "null", "~", "None"
_MAX_CLASSES = 100_000


class DataConfig(NamedTuple):
    """The contents of one data.yaml or obj.data, with every scalar as text."""

    path: Path
    values: dict[str, Any]
    # The directories and image files of each split, as absolute paths.
    splits: dict[str, list[Path]]
    referenced_files: set[str]
    warnings: list[str]

    @property
    def has_masks(self) -> bool:
        return "masks_dir" in self.values or "label_mapping" in self.values

    def read_class_table(self) -> ClassTable | None:
        """Return the table of `names`, or None if only the class count is declared."""
        names = self.values.get("names")
        if names is None:
            return None
        if isinstance(names, Path):
            return parse_class_list(names)
        names = {str(n): name for n, name in enumerate(names)} if isinstance(names, list) else names
        if not (isinstance(names, dict) and names and all(map(str.isdecimal, names))):
            raise InputError(f"{self.path} needs `names`: a list, or a name for each number.")
        indices = sorted(names, key=int)
        return ClassTable(
            self.path, {int(n): parse_class_name(names[n], self.path) for n in indices}
        )

    def complete_class_table(self, table: ClassTable | None) -> ClassTable:
        """Check `table` against the declared class count, and apply `label_mapping`."""
        key = "classes" if self.path.suffix == ".data" else "nc"
        count = str(self.values.get(key, len(table.names) if table else ""))
        if not count.isdecimal() or not 0 < int(count) <= _MAX_CLASSES:
            raise InputError(f"{self.path}: `{key}` is {count!r:.40}; expected the class count.")
        table = table or ClassTable(self.path, {n: f"class_{n}" for n in range(int(count))})
        if len(table.names) != int(count):
            raise InputError(
                f"{table.source} has {len(table.names)} names, but {self.path.name} has another "
                f"count: `{key}` is {count}."
            )
        mapping = self.values.get("label_mapping") or {}
        if mapping in _NULL:
            return table
        names, ignored = dict(table.names), []
        try:
            for value, target in mapping.items():
                if target in ("ignore_label", str(IGNORE_INDEX), "-1"):
                    names.pop(int(value), None)
                    ignored.append(int(value))
                else:
                    names[int(value)] = table.names[int(target)]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path}: `label_mapping` must map mask values to indices of `names` or to "
                f"ignore_label ({error})."
            ) from None
        order = list(table.names.values())
        names = dict(sorted(names.items(), key=lambda item: order.index(item[1])))
        return table._replace(names=names, ignored_values=ignored)

    def assign_splits(self, dataset: DatasetIndex) -> None:
        """Move the samples of `dataset` into the declared splits, and skip the other samples."""
        dataset.declarations.update([str(self.path), *self.referenced_files])
        dataset.warnings += self.warnings
        if not self.splits:
            return
        samples, used = dataset.samples, set[str]()
        dataset.splits, dataset.split_source = {}, self.path
        for split, paths in self.splits.items():
            listed = set(map(str, paths))
            directories = tuple(f"{path}/" for path in paths if not _is_image(path))
            selected = [s for s in samples if s.image in listed or s.image.startswith(directories)]
            if selected:
                # Validation edits a sample in place, so two splits must not share one.
                dataset.splits[split] = [
                    copy.deepcopy(s) if s.image in used else s for s in selected
                ]
                used.update(sample.image for sample in selected)
            elif split != "test":
                raise InputError(f"{self.path}: the {split} split has no images with labels.")
        unlisted = [sample for sample in samples if sample.image not in used]
        dataset.skip_samples(unlisted, len(samples), f"images are in no split of {self.path.name}")


def read_data_config(files: FileIndex) -> DataConfig | None:
    """Read the dataset's data.yaml or obj.data, and list the external directories that it names.

    Raises:
        InputError: if two such files disagree, or a declared path does not exist.
    """
    configs = []
    for name in sorted(
        files.filter_by_suffix(".yaml", ".yml", ".data"), key=lambda n: n.count("/")
    ):
        if values := _parse_values(path := Path(files.get_path(name))):
            configs.append(DataConfig(path, values, {}, set(), []))
            # The file of the parent directory declares only the classes of a single split.
            if not name.startswith("../"):
                _resolve_splits(configs[-1], files)
    if not configs:
        return None
    config, *others = configs
    for other in others:
        tables = [getattr(c.read_class_table(), "names", None) for c in (config, other)]
        if tables[0] != tables[1] or (config.splits and other.splits not in ({}, config.splits)):
            raise InputError(
                f"{config.path} and {other.path} declare different classes or splits. Remove one, "
                "or give each dataset its own --data."
            )
        config = config if config.splits else other
    config.referenced_files.update(str(other.path) for other in configs)
    paths = (path for paths in config.splits.values() for path in paths)
    for directory in sorted({path.parent if _is_image(path) else path for path in paths}):
        if not directory.is_relative_to(files.root):
            config.warnings.append(
                f"{config.path.name} also uses {directory}, outside {files.root}."
            )
            head, found, tail = f"{directory}/".rpartition("/images/")
            files.add_directory(directory)
            label_directory = config.values.get(
                "masks_dir", "masks" if config.has_masks else "labels"
            )
            if found:
                files.add_directory(Path(head, str(label_directory), tail))
    return config


def _parse_values(path: Path) -> dict[str, Any] | None:
    if path.suffix == ".data":
        with path.open("rb") as file:
            if not _CLASS_KEY.search(file.read(4096)):
                return None
        pairs = (line.partition("=") for line in read_lines(path))
        return {key.strip(): value.strip() for key, _, value in pairs}
    content = check_file_size(path).read_bytes()
    try:
        # This loader builds only text, lists and dicts, so a class named "no" stays a string.
        values = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if not (_CLASS_KEY.search(content) or path.stem in ("data", "dataset")):
            return None
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    # A YOLO model definition also has `nc`.
    is_dataset = isinstance(values, dict) and {"names", "nc"} & set(values) and "head" not in values
    return values if is_dataset else None


def _resolve_splits(config: DataConfig, files: FileIndex) -> None:
    # Paths that were written on Windows may differ in letter case.
    listed = [Path(files.get_path(name)) for name in files.images + files.other_files]
    directories = {
        p for parent in {path.parent for path in listed} for p in (parent, *parent.parents)
    }
    known = {normalize_path(str(path)): path for path in (*listed, *directories)}
    if config.path.suffix == ".data" and (name := config.values.get("names")):
        if (path := _resolve_paths([name], [config.path.parent], config.path, known)[0]) is None:
            raise InputError(f"{config.path}: the names file {name} does not exist.")
        config.values["names"] = path
        config.referenced_files.add(str(path))
    entries = [
        (split, entry)
        for key, value in config.values.items()
        if (split := parse_split(key)) and key != "eval"
        for entry in (value if isinstance(value, list) else [value])
        if entry not in _NULL
    ]
    base = config.values.get("path", "")
    if not all(isinstance(entry, str) for _, entry in [*entries, ("", base)]):
        raise InputError(f"{config.path}: `path`, `train`, `val` and `test` must be paths.")
    base = os.path.expanduser(base.replace("\\", "/"))
    # If `path` does not exist, the dataset has moved together with this file.
    bases = [(config.path.parent / base).resolve()]
    if not bases[0].is_dir() or not base:
        bases = [config.path.parent / posixpath.basename(base), config.path.parent, files.root]
    paths = _resolve_paths([entry for _, entry in entries], bases, config.path, known)
    for (split, entry), path in zip(entries, paths, strict=True):
        written = normalize_path(posixpath.normpath(entry.replace("\\", "/"))).removeprefix("../")
        if (
            path
            and written[:1] not in ".~"
            and not normalize_path(str(path)).endswith(written)
            and config.path.suffix != ".data"
        ):
            config.warnings.append(f"{config.path.name}: {entry} does not exist. {path} is used.")
        # Roboflow lists all three splits, whichever it exported.
        if path is None and (split == "test" or entry == "../valid/images"):
            config.warnings.append(f"{config.path.name}: the {split} path {entry} does not exist.")
        elif path is None:
            raise InputError(f"{config.path}: the {split} path {entry} does not exist.")
        elif path.is_dir() or _is_image(path):
            config.splits.setdefault(split, []).append(path)
        else:
            config.referenced_files.add(str(path))
            lines = list(filter(None, read_lines(path)))
            images = _resolve_paths(lines, [path.parent, *bases], path, known)
            if None in images and split != "test":
                raise InputError(f"{path} lists {lines[images.index(None)]}, which does not exist.")
            config.splits.setdefault(split, []).extend(filter(None, images))


def _resolve_paths(
    entries: list[str], bases: list[Path], source: Path, known: dict[str, Path]
) -> list[Path | None]:
    """Return the existing path of each entry, or None.

    Entries of a dataset that has moved resolve without their leading directories, provided that
    all entries lose the same ones: otherwise a local directory would replace a different one.
    """

    def find_existing(entry: str) -> Path | None:
        for base in dict.fromkeys(bases):
            path = os.path.normpath(os.path.join(base, entry))
            if found := Path(path) if os.path.exists(path) else known.get(normalize_path(path)):
                return found
        return None

    paths: list[Path | None] = []
    prefixes: list[list[str]] = []
    for entry in entries:
        entry = posixpath.normpath(os.path.expanduser(entry.replace("\\", "/")))
        parts = entry.split("/")
        path = find_existing(entry)
        if parts[0] == ".." and (local := find_existing(entry[3:])):
            # Roboflow writes ../train/images for a directory beside data.yaml.
            if path and path != local:
                raise InputError(f"{source}: {entry} could be {path} or {local}. Write it in full.")
            path = local
        elif path is None:
            suffixes = ((n, "/".join(parts[n:])) for n in range(1, len(parts)))
            moved = ((n, found) for n, name in suffixes if (found := find_existing(name)))
            length, path = next(moved, (0, None))
            prefixes += [parts[:length]] if path else []
        else:
            prefixes.append([])
        if prefixes and prefixes[-1] != prefixes[0]:
            missing = "/".join(prefixes[-1] or prefixes[0])
            raise InputError(f"{source} refers to {missing or '/'}, which does not exist.")
        paths.append(path)
    return paths


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES

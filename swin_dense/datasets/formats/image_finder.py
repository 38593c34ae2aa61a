"""Finds the image that a COCO `file_name` refers to, which may be a path on another computer."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

from ...errors import InputError, format_truncated_list
from ..file_index import FileIndex, normalize_path
from ..layout import (
    IMAGE_DIRECTORIES,
    MASK_DIRECTORIES,
    count_common_components,
    find_first_split,
    get_components,
    parse_split,
)


class ImageFinder:
    """Looks up the images of `files` by the longest matching suffix of their path."""

    def __init__(self, files: FileIndex) -> None:
        self.files = files
        self.by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in files.images:
            parts = normalize_path(name).split("/")
            for start in range(len(parts)):
                self.by_suffix["/".join(parts[start:])].append(name)
        self.directories = set(map(posixpath.dirname, files.images))
        self.stated_directories: dict[str, list[str]] = {}
        self.locations: dict[str, dict[str, tuple[str | None, bool]]] = {}

    def find_image(self, file_name: str, json_name: str, split: str) -> str:
        """Return the absolute path of `file_name`, as listed in the file `json_name` of `split`."""
        stated, source = normalize_path(file_name).split("/"), self.files.get_path(json_name)
        if json_name not in self.locations:
            self.locations[json_name] = self._locate_directories(json_name, split)
        locations = self.locations[json_name]

        def is_eligible(name: str) -> bool:
            other_split, is_mask_directory = locations[posixpath.dirname(name)]
            is_mask = is_mask_directory and name.lower().endswith(".png")
            is_stated_split = other_split is None or other_split in map(parse_split, stated[:-1])
            return is_stated_split and not (is_mask and MASK_DIRECTORIES.isdisjoint(stated))

        def rank(name: str) -> tuple[int, bool, bool]:
            parts = get_components(posixpath.dirname(name))[
                count_common_components(name, json_name) :
            ]
            is_in_split = find_first_split(parts) == (split or None)
            return count_common_components(name, json_name), is_in_split, name.endswith(file_name)

        for start in range(len(stated)):
            if names := list(filter(is_eligible, self.by_suffix.get("/".join(stated[start:]), ()))):
                break
        else:
            raise InputError(
                f"{source} lists the image {file_name}, which is not among this split's files. "
                "Add it, or remove it from the list."
            )
        best = max(map(rank, names)) if len(names) > 1 else None
        name, *others = (name for name in names if best is None or rank(name) == best)
        if others:
            raise InputError(
                f"{source} lists the image {file_name}, which could be "
                f"{format_truncated_list([name, *others])}. Give its directory in file_name, or "
                "remove the other copies."
            )
        # Each camera's or batch's directory may have its own 0001.jpg.
        matched_count, json_parts = len(stated) - start, normalize_path(json_name).split("/")
        actual, expected = (
            _drop_generic_names(parts[:-matched_count], json_parts)
            for parts in (normalize_path(name).split("/"), stated)
        )
        first = self.stated_directories.setdefault(name, expected)
        if expected and (
            (actual and actual[-1] not in expected) or first[-1:] not in ([], expected[-1:])
        ):
            raise InputError(
                f"{source} lists the image {file_name}, which is missing. {name} has that name, "
                "but is in another directory. Add the image, or if that is the one, correct "
                "file_name or rename its directory to images/."
            )
        return self.files.get_path(name)

    def _locate_directories(self, json_name: str, split: str) -> dict[str, tuple[str | None, bool]]:
        """Return each directory's split if that is another one, and whether it contains masks.

        Splits and masks reuse the names of images, and must not replace a missing image.
        """
        locations = {}
        for directory in self.directories:
            parts = directory.split("/")[count_common_components(directory, json_name) :]
            components = get_components("/".join(parts))
            role = next((c for c in components if c in IMAGE_DIRECTORIES | MASK_DIRECTORIES), None)
            locations[directory] = find_first_split(components), role in MASK_DIRECTORIES
        is_split_on_disk = bool(split) and (
            split in (found for found, _ in locations.values())
            or posixpath.dirname(json_name) in self.directories - {""}
        )
        return {
            directory: (found if is_split_on_disk and found != split else None, is_mask)
            for directory, (found, is_mask) in locations.items()
        }


def _drop_generic_names(parts: Sequence[str], json_parts: Sequence[str]) -> list[str]:
    """Return the directory names that identify a group of images."""
    generic = {"", ".", "..", "data", "default", *IMAGE_DIRECTORIES, *json_parts}
    return [p for p in parts if p not in generic and not find_first_split(get_components(p))]

"""Lists the files of a dataset directory."""

import contextlib
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError
from ..utils.files import LABELS_TAG, VISUALIZATION_TAG, has_tag

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp"),
    *(".tif", ".tiff", ".webp", ".pgm", ".ppm"),
)
MAX_FILES = 5_000_000
_SYSTEM_NAMES = "__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "lost+found"


@dataclass
class FileIndex:
    """Paths relative to `root`, with forward slashes, in a stable order.

    A path starts with `..` if a declaration refers to a file outside `root`.
    """

    root: Path
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # written by swin_dense, and not data

    def get_path(self, name: str) -> str:
        """Return the absolute path of the relative path `name`."""
        return os.path.normpath(f"{self.root}/{name}")

    def get_name(self, path: str | Path) -> str:
        """Return the absolute `path` relative to `root`."""
        name = str(path).removeprefix(f"{self.root}/")
        return os.path.relpath(name, self.root) if os.path.isabs(name) else name

    def filter_by_suffix(self, *suffixes: str) -> list[str]:
        """Return the non-image files that end in one of `suffixes`, in any letter case."""
        return [name for name in self.other_files if name.lower().endswith(suffixes)]

    def read_head(self, name: str, byte_count: int) -> bytes:
        """Return the start of a file, to identify its format. An unreadable file appears empty."""
        with contextlib.suppress(OSError), open(self.get_path(name), "rb") as file:
            return file.read(byte_count).replace(b"\0", b"")
        return b""

    def add_directory(self, directory: Path) -> None:
        """Also list the files of `directory`, if it exists outside `root`."""
        if directory.is_dir() and not directory.is_relative_to(self.root):
            external = list_files(directory)
            for names, added in (
                (self.images, external.images),
                (
                    self.other_files,
                    external.other_files,
                ),
            ):
                names[:] = dict.fromkeys([*names, *(self.get_name(directory / n) for n in added)])


def list_files(root: Path, errors: dict[Path, InputError] | None = None) -> FileIndex:
    """List `root` recursively, without hidden and operating system files.

    Args:
        errors: receives the error of each directory that cannot be listed, instead of raising it.
    """

    def handle_error(cause: OSError) -> None:
        error = InputError(f"{cause.filename} cannot be listed: {cause.strerror}.")
        if errors is None:
            raise error
        errors[Path(cause.filename)] = error

    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise InputError(
            f"{root} {problem}. Give the directory that contains the images and annotations."
        )
    files = FileIndex(root)
    for path, subdirectories, names in os.walk(root, onerror=handle_error, followlinks=True):
        directory = Path(path)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not (_is_system_file(name) or _is_symlink_cycle(directory / name))
        )
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        names = sorted(name for name in names if not _is_system_file(name))
        outputs = _find_outputs(directory, names) if directory != root else set()
        for name in names:
            group = files.images if name.lower().endswith(IMAGE_SUFFIXES) else files.other_files
            (files.outputs if name in outputs else group).append(prefix + name)
        if len(files.images) + len(files.other_files) > MAX_FILES:
            raise InputError(
                f"{root} contains over {MAX_FILES:,} files. Give the dataset's own directory."
            )
    return files


def normalize_path(path: str) -> str:
    """Return `path` in a form that compares equal across operating systems."""
    return unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()


def prepare_show_dir(path: Path, data: Sequence[str | os.PathLike[str]]) -> None:
    """Create the `--show-dir` directory, unless it contains images of a dataset in `data`."""
    path.mkdir(parents=True, exist_ok=True)
    if any(path.resolve().is_relative_to(Path(root).expanduser().resolve()) for root in data):
        images = (file for file in path.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES)
        if not all(has_tag(file, VISUALIZATION_TAG) for file in images):
            raise InputError(
                f"--show-dir {path} contains the dataset's images. Choose a new directory."
            )


def _find_outputs(directory: Path, names: list[str]) -> set[str]:
    """Predicted label maps count as data once the user has moved them away from the overlays."""
    label_directories = (path for path in (directory, *directory.parents) if path.name == "labels")
    has_overlays = any(path.with_name("overlays").is_dir() for path in label_directories)
    tag = LABELS_TAG if has_overlays else VISUALIZATION_TAG
    images = [name for name in names if name.endswith((".jpg", ".png", ".tif"))]
    # Sampling two files avoids opening every image of a dataset.
    if not any(has_tag(directory / name, tag) for name in images[:1] + images[-1:]):
        return set()
    outputs = {name for name in images if has_tag(directory / name, tag)}
    return outputs | {f"{name.removesuffix('.png')}.ply" for name in outputs}


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def _is_symlink_cycle(directory: Path) -> bool:
    return directory.is_symlink() and directory.resolve() in map(Path.resolve, directory.parents)

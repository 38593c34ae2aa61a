"""Finding the input files, for `Predictor` and the command alike, and naming their outputs."""

import collections
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..datasets.file_index import IMAGE_SUFFIXES, list_files, normalize_path
from ..errors import InputError, format_error, format_truncated_list
from ..utils.files import DISK_FULL_ERRNOS, VISUALIZATION_TAG, has_tag

_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".ogv", ".mxf"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
}
_OUTPUT_SUFFIXES = ".jpg", ".png", ".tif", ".ply", ".mp4", ".jsonl"
# A file name has at most 255 bytes, including the suffixes of an output and its temporary file.
_MAX_NAME_BYTES = 220


@dataclass
class InputFiles:
    """The result of `find_inputs`. Paths are absolute."""

    paths: list[Path] = field(default_factory=list)
    unsupported: list[Path] = field(default_factory=list)  # of other types, in the directories
    errors: dict[Path, InputError] = field(default_factory=dict)  # the inputs that cannot be opened
    root: Path = Path()  # the deepest directory that contains all usable sources


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def find_inputs(
    sources: Sequence[Path], is_input: Callable[[Path], bool], output_directory: Path | None = None
) -> InputFiles:
    """List the files among `sources`, and those in their directories that satisfy `is_input`.

    Results of earlier runs, and the contents of `output_directory`, are not inputs. Raise
    `InputError` if there is no input.
    """
    inputs, roots = InputFiles(), []
    excluded = output_directory and Path(os.path.abspath(output_directory))
    for source in (Path(os.path.abspath(source.expanduser())) for source in sources):
        try:
            source.stat()
            file_index = list_files(source, inputs.errors) if source.is_dir() else None
        except (InputError, OSError) as error:
            inputs.errors[source] = to_input_error(source, error)
        if source in inputs.errors:
            continue
        roots.append(source if file_index else source.parent)
        if not file_index:
            inputs.paths.append(source)
            continue
        for name in sorted(file_index.images + file_index.other_files):
            path = source / name
            is_output = excluded in path.parents and source in Path(excluded or "").parents
            if not (is_output or _is_overlay_video(path)):
                (inputs.paths if is_input(Path(name)) else inputs.unsupported).append(path)
    # Opening a named pipe would block.
    for path in filter(Path.is_fifo, inputs.paths):
        inputs.errors[path] = InputError(f"{path} is a named pipe, not a regular file.")
    inputs.paths = [path for path in dict.fromkeys(inputs.paths) if path not in inputs.errors]
    if not inputs.paths:
        raise InputError(
            " ".join(map(str, inputs.errors.values()))
            or f"The directory {format_truncated_list(sources)} has no files of a supported type."
        )
    inputs.root = Path(os.path.commonpath(roots))
    return inputs


def assign_output_names(paths: Iterable[Path], root: Path) -> dict[Path, str]:
    """Return each path relative to `root`, without its suffix unless that distinguishes it.

    The names are distinct on a case-insensitive file system too.
    """
    stems = {path: normalize_path(str(path.with_suffix(""))) for path in paths}
    stem_counts, names, used_names = collections.Counter(stems.values()), {}, set()
    # An output file must not have the name of an output directory.
    for directory in {parent for path in stems for parent in path.relative_to(root).parents}:
        if directory.suffix.lower() in _OUTPUT_SUFFIXES:
            used_names.add(normalize_path(str(directory.with_suffix(""))))
    for path, stem in stems.items():
        name = path.stem if stem_counts[stem] == 1 else path.name
        if len(encoded := os.fsencode(name)) > _MAX_NAME_BYTES:
            prefix = encoded[: _MAX_NAME_BYTES - 9].decode(errors="ignore")
            name = f"{prefix}_{zlib.crc32(encoded):08x}"
        name = (path.parent.relative_to(root) / name).as_posix()
        while normalize_path(name) in used_names:
            name += "_"
        used_names.add(normalize_path(name))
        names[path] = name
    return names


def to_input_error(name: object, error: Exception) -> InputError:
    """Return `error` as the failure of the input `name`. Raise it if the disk is full."""
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        raise error
    if isinstance(error, InputError):
        return error
    input_error = InputError(f"{name} cannot be processed: {format_error(error)}.")
    input_error.__cause__ = error
    return input_error


def _is_overlay_video(path: Path) -> bool:
    return is_video(path) and path.is_file() and has_tag(path, VISUALIZATION_TAG)

"""Class tables: the files that declare the class of each label value or color."""

import csv
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .file_index import FileIndex
from .index import IGNORE_CLASS_NAME, DatasetIndex
from .layout import count_common_components

MAX_LABEL_FILE_BYTES = 2**29
BACKGROUND_NAME = re.compile(r"_*(back ?ground|bg|none|void|other|unlabell?ed)_*", re.I)
HEADER_LINE = re.compile(r"#.*|(class|label|name|category)(e?s)?([ _]?names?)?:?", re.I)
_NUMBERED_LINE = re.compile(r"(\d+)(?:\s*[:,;]\s*|\s+)(\S.*)")


class ClassTable(NamedTuple):
    """The classes that one file declares."""

    source: Path
    names: dict[int, str]  # by label value
    colors: dict[int, str] | None = None  # by packed RGB color
    is_numbered: bool = True  # False if the values are only the line indices
    ignored_values: Collection[int] = ()


def read_class_table(
    files: FileIndex, dataset: DatasetIndex, declared: ClassTable | None = None
) -> ClassTable | None:
    """Read the class tables that apply to `dataset`, and raise InputError if two disagree.

    Tables in or above the samples' directories apply. Other tables apply only if there is none.

    Args:
        files: the files of the dataset directory.
        dataset: its samples. The tables are added to its `declarations`.
        declared: a table from another declaration, such as data.yaml.
    """
    names = [name for name in files.other_files if _get_parser(name)]
    directories = {
        posixpath.dirname(path) for s in dataset.samples for path in (s.image, s.labels) if names
    }
    used = {sample.labels for sample in dataset.samples}
    paths = [Path(path) for path in map(files.get_path, names) if path not in used]
    enclosing = [
        path
        for path in paths
        if any(count_common_components(str(path), d) >= len(path.parts) - 1 for d in directories)
    ]
    paths = enclosing or ([] if declared else paths)
    dataset.declarations.update(map(str, paths))
    tables = list(filter(None, [declared, *(_get_parser(path.name)(path) for path in paths)]))
    for table in tables:
        first = tables[0]
        if not table.names:
            raise InputError(f"{table.source} lists no classes. Complete or remove it.")
        has_other_colors = table.colors and first.colors and table.colors != first.colors
        if has_other_colors or _list_foreground(table) != _list_foreground(first):
            raise InputError(
                f"{first.source} and {table.source} list different classes. Correct or remove one."
            )
    colors = next((table.colors for table in tables if table.colors), None)
    return tables[0]._replace(colors=colors) if tables else None


def check_table_offset(table: ClassTable, values: Collection[int], is_shifted: bool) -> None:
    """Raise InputError if the first line of `table` is not a class, which shifts all names.

    Args:
        table: the class table.
        values: the label values that occur in the data.
        is_shifted: whether the caller has other evidence of an extra first line.
    """
    if table.is_numbered or max(table.names) in values or not values:
        return
    if is_shifted or HEADER_LINE.fullmatch(table.names[0]):
        raise InputError(
            f"{table.source}: the first line, {table.names[0]!r}, would name the label 0, and no "
            f"label has the last line's value, {max(table.names)}. If the line is a header or a "
            "comment, remove it. If it is a class, start each line with its value, as in '0: cat'."
        )


def clean_class_name(name: Any) -> str:
    """Return `name` as NFC text without surrounding whitespace."""
    return unicodedata.normalize("NFC", str(name)).strip()


def parse_class_name(text: Any, path: Path) -> str:
    """Return the cleaned class name `text` of the file `path`, which must not be empty."""
    if not isinstance(text, str | int) or not str(text).strip():
        raise InputError(f"{path} has an object without a class name.")
    return clean_class_name(text)


def check_file_size(path: Path) -> Path:
    """Return `path`, or raise InputError if it exceeds MAX_LABEL_FILE_BYTES."""
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_LABEL_FILE_BYTES // 2**20} MB.")
    return path


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of a UTF-8 file, without trailing blank lines."""
    try:
        text = check_file_size(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it again with that encoding.")
    return [line.strip() for line in text.rstrip().splitlines()]


def read_csv_rows(path: Path) -> list[list[str]]:
    """Return the non-empty rows of a CSV file, which a spreadsheet may have saved."""
    lines = read_lines(path)
    delimiter = next((mark for mark in "".join(lines) if mark in ",;\t"), ",")
    return list(filter(any, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))


def read_class_list(path: Path) -> list[str]:
    """Return the class names of a file with one distinct name per line."""
    names = list(map(clean_class_name, read_lines(path)))
    first_line: dict[str, int] = {}
    for number, name in enumerate(names, start=1):
        if not name or first_line.setdefault(name, number) != number:
            problem = f"repeats {name!r}" if name else "is blank"
            raise InputError(f"{path}: line {number} {problem}. Each line names one label, from 0.")
    return names


def parse_class_list(path: Path) -> ClassTable | None:
    """Parse one name per line, or `value: name` lines. Return None for an empty file."""
    names = read_class_list(path)
    matches = [match for name in names if (match := _NUMBERED_LINE.fullmatch(name))]
    numbered = {int(match[1]): match[2] for match in matches}
    # Names such as "10 euro" also start with a number, but do not count from 0 or 1.
    first = 0 if 0 in numbered else 1
    if len(names) > 1 and list(numbered) == list(range(first, first + len(names))):
        return ClassTable(path, numbered)
    # labelme's list starts with its label -1.
    names = names[1:] if names[:1] == [IGNORE_CLASS_NAME] else names
    return ClassTable(path, dict(enumerate(names)), is_numbered=False) if names else None


def _parse_color_table(path: Path, pattern: str, example: str) -> ClassTable:
    names: list[str] = []
    colors: dict[int, str] = {}
    for number, line in enumerate(read_lines(path), start=1):
        if not line or line.startswith("#"):
            continue
        match = re.fullmatch(pattern, line)
        rgb = list(map(int, re.findall(r"\d+", match["rgb"]))) if match else []
        if match is None or max(rgb) > 255:
            raise InputError(f"{path}: line {number} is {line!r:.80}; expected {example!r}.")
        names.append(clean_class_name(match["name"]))
        # A color of several classes has no name, so that a mask with that color is refused.
        color = int.from_bytes(bytes(rgb))
        colors[color] = names[-1] if colors.get(color, names[-1]) == names[-1] else ""
    return ClassTable(path, dict(enumerate(names)), colors)


def _parse_labelmap(path: Path) -> ClassTable:
    pattern = r"(?P<name>.+?)\s*:\s*(?P<rgb>\d+\s*,\s*\d+\s*,\s*\d+)\s*(:.*)?"
    return _parse_color_table(path, pattern, "name:r,g,b::")


def _parse_label_colors(path: Path) -> ClassTable:
    return _parse_color_table(path, r"(?P<rgb>\d+\s+\d+\s+\d+)\s+(?P<name>.+)", "r g b name")


def _parse_roboflow_table(path: Path) -> ClassTable:
    rows = read_csv_rows(path)
    has_header = bool(rows) and rows[0][0].lower().startswith("pixel") and len(rows[0]) > 1
    names: dict[int, str] = {}
    for row in rows[has_header:]:
        # Roboflow does not quote a name with a comma, so only a header shows further columns.
        end = 2 if has_header and any(rows[0][2:]) else None
        value, name = row[0].strip(), ",".join(row[1:end]).rstrip(", ")
        if not (value.isdecimal() and name) or int(value) in names:
            raise InputError(
                f"{path} has the row {','.join(row)!r:.80}. Expected a new pixel value, a comma "
                "and a class name."
            )
        names[int(value)] = clean_class_name(name)
    return ClassTable(path, dict(sorted(names.items())))


def _parse_ade20k_table(path: Path) -> ClassTable:
    from mmseg.utils.class_names import ade_classes

    return ClassTable(path, dict(enumerate(ade_classes(), start=1)), ignored_values=[0])


_PARSERS = {
    **dict.fromkeys(("classes.txt", "class_names.txt", "labels.txt"), parse_class_list),
    **dict.fromkeys(("obj.names", "classes.names", "_darknet.labels"), parse_class_list),
    "labelmap.txt": _parse_labelmap,
    "label_colors.txt": _parse_label_colors,
    "_classes.csv": _parse_roboflow_table,
    "objectinfo150.txt": _parse_ade20k_table,
}


def is_declaration(name: str) -> bool:
    """Return whether the file `name` is a class table or a data.yaml, judging by its name."""
    return bool(_get_parser(name)) or posixpath.basename(name) in ("data.yaml", "dataset.yaml")


def _get_parser(name: str) -> Any:
    return _PARSERS.get(posixpath.basename(name).lower())


def _list_foreground(table: ClassTable) -> list[tuple[int, str]]:
    """Tools spell the background differently, so only its value is compared."""
    pairs: Iterable[tuple[int, str]] = table.names.items()
    return [(value, name) for value, name in pairs if not BACKGROUND_NAME.fullmatch(name)]

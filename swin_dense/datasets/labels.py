"""Determines the class of each value in a dataset's masks, for every format."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, format_truncated_list
from .declarations import BACKGROUND_NAME, ClassTable, check_table_offset
from .index import IGNORE_INDEX

_UINT16_IGNORE_INDEX = 2**16 - 1


class LabelMapping(NamedTuple):
    """The class of each mask value or packed color. Other values are ignored."""

    value_to_class: dict[int, str]
    by_color: bool = False
    has_class_names: bool = True


def normalize_class_name(name: str) -> str:
    """Return the key by which classes are matched. Tools spell the background differently."""
    return "background" if name.strip(" _").lower() == "background" else name.strip()


def pack_colors(rgb: np.ndarray) -> np.ndarray:
    """Pack (..., 3 or 4) color channels into (...) integers."""
    red, green, blue = (rgb[..., band].astype(np.int32) for band in range(3))
    return red << 16 | green << 8 | blue


def is_ignore_value(value: int) -> bool:
    """Return whether an undeclared mask value means "ignore" by convention."""
    return value < 0 or value in (IGNORE_INDEX, _UINT16_IGNORE_INDEX)


def check_class_count(class_count: int, source: str) -> None:
    """Raise InputError unless a segmenter can have `class_count` classes."""
    if not 2 <= class_count <= IGNORE_INDEX:
        raise InputError(
            f"{source}: found {class_count} classes. Segmentation takes 2 to {IGNORE_INDEX}, "
            "background included."
        )


def resolve_label_mapping(
    table: ClassTable | None, masks: Mapping[str, Any], warnings: list[str]
) -> LabelMapping:
    """Match the values that occur in `masks` with the classes of `table`.

    Args:
        table: the declared classes. Without it, each value is a class.
        masks: by path, the histogram that `inspect_mask` returns.
        warnings: receives a message for each value that is ignored or reinterpreted.
    """
    # Gray masks contain line indices, unless the table lists their levels as colors.
    if table and table.colors and all(_has_colors(mask, table.colors) for mask in masks.values()):
        return _map_colors(table, table.colors, masks)
    examples: dict[int, str] = {}
    pixels: Counter[int] = Counter()
    for path, mask in masks.items():
        if mask["values"] is None:
            raise InputError(
                f"{path} is a color mask. Add labelmap.txt to the dataset, with a line "
                "'name:r,g,b::' for each class, and save every mask in color; or save them all "
                "as label values."
            )
        for value, count in zip(mask["values"], mask["counts"], strict=True):
            if not (table and value in table.ignored_values):
                examples.setdefault(value, path)
                pixels[value] += count
    names = dict(table.names) if table else {}
    if table and table.is_numbered and list(names) == [0]:
        # One declared class is the foreground of a binary mask, as in Ultralytics.
        names = {0: "background", 1: names[0]}
    if sorted(names) in ([], [0, 1]) and _is_binary(masks, examples, bool(names)):
        warnings.append(
            f"The masks contain only 0 and 255 ({examples[IGNORE_INDEX]}), so 255 is the second "
            "class instead of being ignored."
        )
        binary = {0: names.get(0, "0"), IGNORE_INDEX: names.get(1, "255")}
        return LabelMapping(binary, has_class_names=bool(names))
    for value in sorted(filter(is_ignore_value, set(pixels) - set(names))):
        share = _format_share(pixels, value)
        warnings.append(f"The value {value} is ignored: {share}, as in {examples[value]}.")
    if table is None:
        return _map_unnamed_values(pixels, examples)
    _check_declared_values(table._replace(names=names), pixels, examples, warnings)
    return LabelMapping(names)


def _has_colors(mask: Any, colors: dict[int, str]) -> bool:
    return mask["colors"] is not None and not (mask["gray"] and set(mask["colors"]) - set(colors))


def _is_binary(masks: Mapping[str, Any], examples: dict[int, str], has_two_classes: bool) -> bool:
    """Return whether 255 is the foreground."""
    if has_two_classes and set(examples) == {0, 1, IGNORE_INDEX}:
        value_sets = {frozenset(mask["values"]): path for path, mask in masks.items()}
        path = value_sets.get(frozenset([0, IGNORE_INDEX]))
        if path and not any({1, IGNORE_INDEX} <= values for values in value_sets):
            raise InputError(
                f"{path} contains 0 and 255, but {examples[1]} contains 1, so 255 may be the "
                "second class or may mean 'ignore'. Save the second class with one value."
            )
    return set(examples) == {0, IGNORE_INDEX}


def _map_unnamed_values(pixels: Counter[int], examples: dict[int, str]) -> LabelMapping:
    values = sorted(value for value in pixels if not is_ignore_value(value))
    if re.search(r"/VOC20(07|1[012])/SegmentationClass/", examples.get(0, "")):
        from mmseg.utils.class_names import voc_classes

        # Users also put their own data under these directory names.
        if values == list(range(len(voc_classes()))):
            return LabelMapping(dict(enumerate(voc_classes())))
    if values and IGNORE_INDEX in pixels and _are_gray_levels(values, pixels):
        raise InputError(
            f"{examples[values[-1]]} contains the value {values[-1]}, and "
            f"{_format_share(pixels, IGNORE_INDEX)} are 255, which may be a class or may mean "
            "'ignore'. If 255 is a class, give each gray level a line 'name:255,255,255::' in "
            "labelmap.txt, or save the masks again without stray values. If it means 'ignore', "
            "add classes.txt."
        )
    return LabelMapping({value: str(value) for value in values}, has_class_names=False)


def _check_declared_values(
    table: ClassTable, pixels: Counter[int], examples: dict[int, str], warnings: list[str]
) -> None:
    names, source = table.names, table.source
    # CamVid and others mark unlabeled pixels with the class count.
    void = len(names) if list(names) == list(range(len(names))) else None
    undeclared = [v for v in pixels if v not in names and not is_ignore_value(v)]
    if unknown := sorted(set(undeclared) - {void}):
        raise InputError(
            f"{examples[unknown[-1]]} contains the label {unknown[-1]}, but {source} names only "
            f"{format_truncated_list(sorted(names), 20)}. Add the class, or write pixels to ignore "
            f"as {IGNORE_INDEX}."
        )
    if undeclared and void:
        if 0 not in pixels:
            raise InputError(
                f"{examples[void]} contains the value {void} and no mask contains 0, so the labels "
                f"may count from 1, but {source} counts from 0. Add a first class, or write "
                f"ignored pixels as {IGNORE_INDEX}."
            )
        # A value that outweighs all others is a background, unless the table names one.
        if 2 * pixels[0] > pixels.total() and not any(
            map(BACKGROUND_NAME.fullmatch, names.values())
        ):
            raise InputError(
                f"{examples[void]} contains the value {void}, one past the last class in {source}, "
                f"and {names[0]!r} would be {_format_share(pixels, 0)}. If 0 is the background, "
                f"add it as the first class. If {void} means 'ignore', write it as {IGNORE_INDEX}."
            )
        warnings.append(
            f"{examples[void]} contains the value {void}, one past the last class in "
            f"{source.name}, so it is ignored: {_format_share(pixels, void)}."
        )
    backgrounds = [bool(BACKGROUND_NAME.fullmatch(name)) for name in list(names.values())[:2]]
    check_table_offset(table, pixels, backgrounds == [False, True])
    present = {names.get(value) for value in pixels}
    if absent := [name for name in dict.fromkeys(names.values()) if name not in present]:
        warnings.append(f"{source.name}: no mask contains {format_truncated_list(absent)}.")


def _are_gray_levels(values: list[int], pixels: Counter[int]) -> bool:
    """Return whether 255 could be the brightest class, and not a marker beside the classes."""
    highest, foreground = values[-1], sum(pixels[value] for value in values if value)
    is_spread = 64 <= highest < IGNORE_INDEX and (len(values) < highest / 8 or highest > 240)
    return is_spread or pixels[IGNORE_INDEX] > foreground > 0


def _map_colors(
    table: ClassTable, colors: dict[int, str], masks: Mapping[str, Any]
) -> LabelMapping:
    if "" in colors.values():
        shared = [name for name in table.names.values() if name not in colors.values()]
        raise InputError(f"{table.source} gives {format_truncated_list(shared)} the same color.")
    for path, mask in masks.items():
        if unknown := [color for color in mask["colors"] if color not in colors]:
            shown = format_truncated_list([tuple(color.to_bytes(3)) for color in unknown])
            raise InputError(
                f"{path} has the color {shown}, which the color table lacks. Add a line for it to "
                "labelmap.txt."
            )
    return LabelMapping(colors, by_color=True)


def _format_share(pixels: Counter[int], value: int) -> str:
    return f"{100 * pixels[value] / pixels.total():.3g}% of the pixels"

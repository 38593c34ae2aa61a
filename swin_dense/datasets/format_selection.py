"""Chooses the format of a directory from the files that each format claims."""

from ..errors import InputError, format_suggestion, format_truncated_list
from .data_config import DataConfig
from .file_index import FileIndex
from .formats import FORMATS
from .formats.base import Claim

# A format with one file, or with a smaller fraction of the best format's images, is a stray.
_MIN_FRACTION = 0.1


def collect_claims(
    files: FileIndex, config: DataConfig | None, format_name: str | None
) -> dict[str, Claim]:
    """Return the claim of every format that has one, or only that of `format_name`."""
    if format_name and format_name not in FORMATS:
        raise InputError(
            f"Unknown --format {format_name}. {format_suggestion(format_name, FORMATS)}"
        )
    names = [format_name] if format_name else FORMATS
    return {n: claim for n in names if (claim := FORMATS[n].module.claim_files(files, config))}


def select_format(
    files: FileIndex, claims: dict[str, Claim], task: str | None, format_name: str | None
) -> str:
    """Return the name of the one format that accounts for the directory.

    Formats of different tasks do not compete: without `task`, objects precede masks, and a
    segmenter takes masks if there are any, and otherwise polygons.

    Raises:
        InputError: if no format, or more than one, accounts for a real share of the images.
    """
    # An image that has labels of its own is not a mask, even in a directory named "masks".
    labeled = {image for name, claim in claims.items() if name != "masks" for image in claim.labels}
    sizes = {
        name: sum(label == image or label not in labeled for image, label in claim.labels.items())
        for name, claim in claims.items()
        if task in (None, *FORMATS[name].tasks)
    }
    if not sizes:
        raise _make_unknown_format_error(files, claims, task, format_name)
    largest = max(sizes.values())
    candidates = [
        name
        for name, size in sizes.items()
        if size == largest or claims[name].is_declared or size >= max(2, _MIN_FRACTION * largest)
    ]
    native_tasks = [FORMATS[name].tasks[0] for name in candidates]
    native_task = task if task in native_tasks else native_tasks[0]
    name, *rivals = (name for name in candidates if FORMATS[name].tasks[0] == native_task)
    if rivals and largest:
        shares = [
            f"{n} for {sizes[n]} images "
            f"({format_truncated_list(list(dict.fromkeys(claims[n].labels.values())), 2)})"
            for n in (name, *rivals)
        ]
        raise InputError(
            f"{files.root} has labels in several formats: {'; '.join(shares)}. Choose one with "
            f"{' or '.join(f'--format {n}' for n in (name, *rivals))}."
        )
    return name


def _make_unknown_format_error(
    files: FileIndex, claims: dict[str, Claim], task: str | None, format_name: str | None
) -> InputError:
    expected = "; or ".join(
        dataset_format.module.LAYOUT_DESCRIPTION
        for name, dataset_format in FORMATS.items()
        if name == format_name or (not format_name and task in (None, *dataset_format.tasks))
    )
    other_tasks = [FORMATS[name].tasks[0] for name in claims]
    hint = f" It holds {other_tasks[0]} data, which needs a config for that task." if claims else ""
    kind = " ".join(filter(None, [format_name, task])) or "known"
    return InputError(f"{files.root} is not a {kind} dataset: expected {expected}.{hint}")

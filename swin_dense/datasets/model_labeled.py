"""The list of a dataset's images whose labels come from a model. They are never scored."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError, format_truncated_list
from .declarations import read_lines
from .file_index import FileIndex, normalize_path
from .index import DatasetIndex, Sample
from .layout import get_stem

MODEL_LABELED_FILENAME = "model_labeled.txt"
_HEADER = (
    "# These images are model-labeled, the most uncertain first. They are trained on, and never",
    "# scored. Delete the line of each image that you have corrected, or this file for all.",
)


def write_model_labeled_list(root: Path, paths: Iterable[Path]) -> None:
    """Mark the images `paths`, which are relative to `root`, as model-labeled."""
    lines = (*_HEADER, *(path.as_posix() for path in paths))
    (root / MODEL_LABELED_FILENAME).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def mark_model_labeled(dataset: DatasetIndex, files: FileIndex) -> None:
    """Set `is_model_labeled` for the samples that a list in a directory above them names.

    A line that is no sample's path is compared by its stem, so that a list still applies after a
    conversion to another format.
    """
    by_directory, by_list = defaultdict(list), defaultdict[Path, list[Sample]](list)
    for sample in dataset.samples:
        by_directory[os.path.dirname(_get_named_file(sample))].append(sample)
    for directory, samples in by_directory.items():
        for parent in (Path(directory), *Path(directory).parents):
            by_list[parent / MODEL_LABELED_FILENAME] += samples
    for path in filter(os.path.isfile, by_list):
        lines = [line.strip('"') for line in read_lines(path) if line and not line.startswith("#")]
        entries = {get_stem(line): line for line in lines}
        stems = [get_stem(_get_named_file(sample)) for sample in by_list[path]]
        missing = entries.keys() - {*stems, *map(get_stem, files.images)}
        if missing and not entries.keys() >= set(stems):
            raise InputError(
                f"{path} lists {format_truncated_list([entries[s] for s in sorted(missing)])}, "
                "which the dataset lacks. If an image was renamed, correct its line, so that it "
                "stays model-labeled. If it was removed, delete its line."
            )
        listed = _select_listed_samples(by_list[path], lines, path.parent)
        for sample in listed:
            sample.is_model_labeled = True
        dataset.declarations.add(str(path))
        if count := len(listed):
            dataset.warnings.append(
                f"{count} of {len(stems)} images are model-labeled, and are only trained on. Once "
                f"they are corrected, delete their lines from {path}."
            )


def exclude_model_labeled(parts: Sequence[DatasetIndex], is_scored: bool) -> None:
    """Skip the model-labeled samples that would be scored, or that have other labels too.

    Args:
        parts: the datasets that are joined.
        is_scored: whether the train split is scored as well.
    """
    labeled = {s.fingerprint for part in parts for s in part.samples if not s.is_model_labeled}
    for part in parts:
        for split, samples in list(part.splits.items()):
            is_trained = split == "train" and not is_scored
            reason = "have ordinary labels too" if is_trained else "cannot be scored"
            kept, skipped = list[Sample](), list[Sample]()
            for sample in samples:
                is_usable = is_trained and sample.fingerprint not in labeled
                (skipped if sample.is_model_labeled and not is_usable else kept).append(sample)
            part.skip_samples(skipped, len(samples), f"model-labeled images {reason}")
            part.splits[split] = kept
            if not kept:
                del part.splits[split]


def _select_listed_samples(samples: list[Sample], lines: list[str], root: Path) -> list[Sample]:
    files = [normalize_path(_get_named_file(sample)) for sample in samples]
    paths = {normalize_path(str(root / line)) for line in lines}
    stems = set(map(get_stem, paths.difference(files)))
    pairs = zip(samples, files, strict=True)
    return [sample for sample, file in pairs if file in paths or get_stem(file) in stems]


def _get_named_file(sample: Sample) -> str:
    return sample.labels if sample.is_embedded else sample.image

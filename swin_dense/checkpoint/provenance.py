"""Determines which of a dataset's files a checkpoint has trained on, so that none is scored."""

import os
from pathlib import Path

from ..datasets.index import DatasetIndex, Sample
from ..errors import InputError
from ..utils.containers import iter_dicts
from ..weights.load import Checkpoint
from .metadata import CheckpointMetadata

HELD_OUT_FILENAME = "held_out.txt"


def get_train_fingerprints(
    checkpoint: Checkpoint | None, metadata: CheckpointMetadata, data: DatasetIndex
) -> frozenset[int]:
    """Return the fingerprints of the samples that `checkpoint` has trained on.

    Args:
        checkpoint, metadata: a checkpoint without stored fingerprints is matched to `data` by its
            metadata and by the held-out list in its directory.
        data: a dataset with its splits as written.
    """
    if metadata.train_fingerprints is not None or checkpoint is None:
        return metadata.train_fingerprints or frozenset()
    samples = data.splits.get("train", [])
    if not (samples and _may_have_trained_on(checkpoint, metadata, data)):
        return frozenset()
    # Point models without a val split used to validate on the test split.
    uses_all = "val" in data.splits or (
        data.task == "points" and metadata.train_sample_count == len(samples)
    )
    held_out = set() if uses_all else {s.image for s in _read_held_out_list(checkpoint, data)}
    return frozenset(sample.fingerprint for sample in samples if sample.image not in held_out)


def _may_have_trained_on(
    checkpoint: Checkpoint, metadata: CheckpointMetadata, data: DatasetIndex
) -> bool:
    """After --data, compare class names, because the directory may have moved. Else paths."""
    if not metadata.config:
        if "val" not in data.splits:
            data.warnings.append(
                f"{checkpoint.name} does not record its training files. If they are in this "
                "dataset, the metrics are too high."
            )
        return False
    if metadata.flags["data"]:
        return not data.has_class_names or set(data.classes) <= set(metadata.classes)
    configs = iter_dicts(metadata.config.get("train_dataloader"))
    paths = [c[key] for c in configs for key in ("root", "data_root", "ann_file") if c.get(key)]
    return any(Path(os.path.abspath(str(path))).is_relative_to(data.root) for path in paths)


def _read_held_out_list(checkpoint: Checkpoint, data: DatasetIndex) -> list[Sample]:
    path = (checkpoint.file or Path(checkpoint.name)).with_name(HELD_OUT_FILENAME)
    if path.is_file():
        samples = data.splits["train"]
        names = set(path.read_text("utf-8", "surrogateescape").splitlines())
        by_path = [s for s in samples if s.image.removeprefix(f"{data.root}/") in names]
        base_names = {Path(name).name for name in names}
        by_name = [sample for sample in samples if Path(sample.image).name in base_names]
        for matches in (by_path, by_name):
            if len(matches) == len(names):
                return matches
    raise InputError(
        f"{data.root} has no val split, and {checkpoint.name} does not record which of its files "
        f"it trained on. Put the run's {HELD_OUT_FILENAME} beside the checkpoint, or move files "
        "that it never trained on to a val split."
    )

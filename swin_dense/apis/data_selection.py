"""Selecting the dataset of `train` and `test` from the flags and the checkpoint."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmengine import Config

from ..checkpoint.loading import LoadedCheckpoint
from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.provenance import HELD_OUT_FILENAME, get_train_fingerprints
from ..config.loading import get_leaf_dataset
from ..config.options import EvaluateOptions, TrainOptions
from ..datasets.index import DatasetIndex
from ..datasets.reader import read_dataset, to_directory_list
from ..errors import InputError
from ..tasks import Task
from ..weights.load import Checkpoint


@dataclass(frozen=True)
class TrainData:
    """The dataset of a training run."""

    index: DatasetIndex
    directories: list[str]  # every directory that is read
    flags: dict[str, Any]  # the data flags as the checkpoint stores them, with absolute paths
    train_fingerprints: frozenset[int]  # of this run's training files and of its ancestors'

    def write_held_out_list(self, work_dir: Path) -> None:
        """Write the paths of the validation files, if they were held out of the training split."""
        if self.index.held_out:
            samples = self.index.splits["val"]
            lines = (f"{os.path.relpath(sample.image, self.index.root)}\n" for sample in samples)
            (work_dir / HELD_OUT_FILENAME).write_text("".join(lines), "utf-8", "surrogateescape")


@dataclass(frozen=True)
class EvaluationData:
    """The dataset that `test` scores."""

    index: DatasetIndex
    directories: list[str]
    split: str  # a key of `index.splits`


def select_train_data(
    options: TrainOptions,
    config: Config,
    task: Task,
    checkpoint: Checkpoint | None,
    metadata: CheckpointMetadata,
    index: DatasetIndex | None = None,
) -> TrainData | None:
    """Read the dataset for `train`. Return None if the config's own dataset classes read it.

    Args:
        options: with the saved flags of a resumed run restored.
        checkpoint, metadata: what the run resumes or fine-tunes. `metadata` is empty without one.
        index: `options.data`, if the caller has read it and no other data was trained on.
    """
    if not (root := options.data or _get_configured_root(config, task)):
        if options.val_data or options.format:
            raise InputError("--val-data and --format apply to --data, which was not given.")
        return None
    fingerprints: set[int] = set()

    def collect_fingerprints(index: DatasetIndex) -> set[int]:
        fingerprints.update(get_train_fingerprints(checkpoint, metadata, index))
        return fingerprints

    index = index or read_dataset(
        root, task.name, collect_fingerprints, format_name=options.format, val_root=options.val_data
    )
    if "train" not in index.splits:
        raise InputError(f"{index.root} has no training split, only {', '.join(index.splits)}.")
    has_labels = any(index.count_split("train")[index.unit].values())
    if not has_labels and (index.classes or index.unit != "points"):
        raise InputError(f"{index.root}: the training split has no labels.")
    fingerprints.update(sample.fingerprint for sample in index.splits["train"])
    flags = {
        "data": _resolve_directories(options.data),
        "val_data": _resolve_directories(options.val_data),
    }
    return TrainData(index, list(to_directory_list(index.source)), flags, frozenset(fingerprints))


def select_test_data(options: EvaluateOptions, loaded: LoadedCheckpoint) -> EvaluationData | None:
    """Read the dataset for `test`. Return None if the config's own dataset classes read it."""
    loader = loaded.config.test_dataloader
    if not (root := options.data or loaded.task.get_data_root(loader)):
        if options.split not in (None, "val") or options.format:
            raise InputError("--split and --format apply to --data, which was not given.")
        return None
    configured_split = None if options.data else get_leaf_dataset(loader).get("split")
    split = options.split or configured_split or "val"
    # The train split needs only the stored fingerprints, so that none of its files is held out.
    checkpoint = None if split == "train" else loaded.checkpoint
    index = read_dataset(
        root,
        loaded.task.name,
        partial(get_train_fingerprints, checkpoint, loaded.metadata),
        format_name=options.format,
        scored_split=split,
    )
    if not options.split and list(index.splits) == ["test"]:
        split = "test"
    if split not in index.splits:
        raise InputError(
            f"{index.root} has no {split} split to score. Its other splits: "
            f"{', '.join(index.splits) or 'none'}. " + " ".join(index.warnings)
        )
    return EvaluationData(index, list(to_directory_list(index.source)), split)


def _resolve_directories(root: Any) -> str | list[str] | None:
    paths = [str(Path(path).expanduser().resolve()) for path in to_directory_list(root)]
    return paths if len(paths) > 1 else next(iter(paths), None)


def _get_configured_root(config: Config, task: Task) -> Any:
    """Return the root that a saved config, or one for point clouds, gives the dataset reader."""
    root, val_loader = task.get_data_root(config.train_dataloader), config.get("val_dataloader")
    if root and val_loader and task.get_data_root(val_loader) != root:
        raise InputError(
            f"{config.filename} trains on {root}, and validates on another dataset. Put both "
            "splits in one directory."
        )
    return root

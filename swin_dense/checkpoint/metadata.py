"""The metadata that a run stores in its checkpoints."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

from ..config.migration import FORMAT_VERSION, migrate_metadata
from ..config.options import TrainOptions
from ..datasets.image_io import ImageFormat
from ..datasets.index import DataSpec
from ..errors import InputError
from ..ops.cpu.autotune import CpuAlgorithms
from ..utils.containers import iter_dicts
from ..weights.load import Checkpoint


@dataclass(frozen=True)
class CheckpointMetadata:
    """Training writes it. Resuming, testing, predicting and exporting read it."""

    config: dict[str, Any] = field(default_factory=dict)  # as it ran; empty for another tool's file
    classes: list[str] = field(default_factory=list)
    category_ids: list[int] | None = None
    image_format: ImageFormat = field(default_factory=ImageFormat)
    masks: bool = True
    flags: dict[str, Any] = field(default_factory=dict)  # the saved flags, such as image_size
    cfg_options: list[str] = field(default_factory=list)  # the keys that were overridden
    train_sample_count: int | None = None
    effective_batch_size: int | None = None
    # Of every file that this run and its ancestors trained on, if the dataset reader read them.
    train_fingerprints: frozenset[int] | None = None
    cpu_algorithms: dict[str, list[bool]] = field(default_factory=dict)
    best_metric: float | None = None  # in best.pth
    threshold: float | None = None  # in a detector's best.pth: the score with the best F1
    validation_digest: str | None = None  # a digest of the validation labels and settings

    @property
    def spec(self) -> DataSpec:
        counts = (head.get("num_stuff_classes") for head in iter_dicts(self.config.get("model")))
        stuff_count = next((count for count in counts if isinstance(count, int)), None)
        return DataSpec(self.classes, self.image_format, self.masks, stuff_count)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "CheckpointMetadata":
        """Read and migrate the metadata. It is empty for another tool's checkpoint."""
        try:
            saved = dict(checkpoint.meta.get("swin_dense", {}))
            if (version := saved.get("format_version", 0)) <= FORMAT_VERSION:
                return cls._from_dict(migrate_metadata(saved), checkpoint)
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The metadata in {checkpoint.name} is damaged: {error}") from None
        raise InputError(
            f"{checkpoint.name} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade swin_dense."
        )

    @classmethod
    def _from_dict(cls, saved: dict[str, Any], checkpoint: Checkpoint) -> "CheckpointMetadata":
        """Convert every value to its declared type, since the file is untrusted."""
        flags = saved.get("flags", {}) | ({"seed": checkpoint.meta.get("seed")} if saved else {})
        converters: dict[str, Any] = {
            "config": dict,
            "category_ids": lambda ids: list(map(int, ids)),
            "image_format": lambda fields: ImageFormat(**fields),
            "masks": bool,
            "cfg_options": lambda keys: list(map(str, keys)),
            "train_sample_count": int,
            "effective_batch_size": int,
            "train_fingerprints": lambda numbers: frozenset(map(int, numbers.tolist())),
            "cpu_algorithms": lambda algorithms: {
                str(k): list(map(bool, v))[: len(CpuAlgorithms._fields)]
                for k, v in algorithms.items()
            },
            "best_metric": float,
            "threshold": float,
            "validation_digest": str,
        }
        return cls(
            classes=list(map(str, checkpoint.classes or ())),
            flags=TrainOptions("", **flags).get_saved_flags(),
            **{
                k: convert(saved[k])
                for k, convert in converters.items()
                if saved.get(k) is not None
            },
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `meta["swin_dense"]`. mmengine's `dataset_meta` has the classes."""
        content = {**vars(self), "image_format": dataclasses.asdict(self.image_format)}
        if self.train_fingerprints is not None:
            content["train_fingerprints"] = torch.tensor(
                sorted(self.train_fingerprints), dtype=torch.int64
            )
        del content["classes"]
        return {"format_version": FORMAT_VERSION, **content}

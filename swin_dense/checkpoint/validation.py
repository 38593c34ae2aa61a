"""Whether a stored validation metric can be compared with the current run's."""

from dataclasses import dataclass, replace
from typing import Any

from ..config.loading import get_leaf_dataset
from ..config.migration import revert_config
from ..datasets.index import DatasetIndex
from ..utils.cache import compute_digest
from ..utils.containers import to_builtin_types
from .loading import remove_load_transforms
from .metadata import CheckpointMetadata


@dataclass(frozen=True)
class ValidationSetup:
    """The labels and settings that a validation metric depends on."""

    labels: list[str]
    dataset: dict[str, Any]  # spelled as in format 1, so that a rename changes no digest
    save_best: Any
    rule: Any

    @classmethod
    def from_config(cls, config: Any, data: DatasetIndex | None) -> "ValidationSetup":
        """`data` is None if the config's own dataset classes read the files."""
        labels = [
            (
                sample.fingerprint,
                sample.counts,
                [(i.name, i.box, i.crowd) for i in sample.instances],
            )
            for sample in (data.splits.get("val", []) if data else [])
        ]
        return cls(sorted(map(repr, labels)), **_get_settings(config))

    def compute_digest(self) -> str:
        """Return the digest that checkpoints store. Changing it invalidates every `best.pth`."""
        return compute_digest([self.labels, repr(self.dataset), self.save_best, self.rule])

    def is_comparable(self, metadata: CheckpointMetadata) -> bool:
        """Return whether the checkpoint was validated in this way, or does not say how."""
        if metadata.validation_digest in (None, self.compute_digest()):
            return True
        # The digest depends on the order of keys, which a saved config file does not keep.
        stored = replace(self, **_get_settings(metadata.config))
        return stored == self and stored.compute_digest() == metadata.validation_digest


def _get_settings(config: Any) -> dict[str, Any]:
    loader = config.get("val_dataloader")
    dataset = to_builtin_types(dict(get_leaf_dataset(loader), root=None) if loader else {})
    dataset["pipeline"] = remove_load_transforms(dataset.get("pipeline", []))
    revert_config(dataset)
    hook = config.get("default_hooks", {}).get("checkpoint", {})
    return {"dataset": dataset, "save_best": hook.get("save_best"), "rule": hook.get("rule")}

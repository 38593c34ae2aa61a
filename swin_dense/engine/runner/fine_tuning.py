"""Fine-tuning a whole model on other classes."""

import copy
from collections.abc import Sequence

import torch
from mmengine import Config
from mmengine.registry import MODELS
from torch import nn

from ...datasets.index import DataSpec
from ...datasets.labels import normalize_class_name
from ...errors import format_truncated_list
from ...tasks import get_task
from ...utils.logging import suppress_logging
from ...weights.class_mapping import ClassMapping


def match_classes(
    config: Config, model: nn.Module, source_classes: Sequence[str] | None, classes: Sequence[str]
) -> tuple[ClassMapping | None, str]:
    """Match `classes` to the checkpoint's `source_classes` by name.

    Returns:
        The mapping for the class layers of `model`, or None if they need none, and a log message.
    """
    if not (source_classes and classes):
        return None, "The checkpoint names no classes. Class layers of the same size are kept."
    exact_labels = {normalize_class_name(name): label for label, name in enumerate(source_classes)}
    casefolded_labels = {name.casefold(): label for name, label in exact_labels.items()}
    sources = [
        exact_labels.get(name, casefolded_labels.get(name.casefold()))
        for name in map(normalize_class_name, classes)
    ]
    kept = [name for name, source in zip(classes, sources, strict=True) if source is not None]
    groups = {
        "kept from the checkpoint": kept,
        "new": [name for name in classes if name not in kept],
        "dropped": [name for label, name in enumerate(source_classes) if label not in sources],
    }
    summary = "; ".join(
        f"{group}: {format_truncated_list(names, 20) or 'none'}" for group, names in groups.items()
    )
    is_same = sources == list(range(len(source_classes)))
    mapping = (
        None
        if is_same
        else ClassMapping(
            sources, len(source_classes), _count_rows_per_class(config, model, classes)
        )
    )
    return mapping, f"Classes {summary}."


def _count_rows_per_class(
    config: Config, model: nn.Module, classes: Sequence[str]
) -> dict[str, int]:
    """Find the class layers by building the model with one more class."""
    larger = copy.deepcopy(config)
    get_task(larger).configure_model(larger, DataSpec([*classes, ""], stuff_count=0))
    with suppress_logging(), torch.random.fork_rng(()):
        grown = MODELS.build(larger.model).state_dict()
    sizes = (
        (key, len(grown[key]) - len(tensor))
        for key, tensor in model.state_dict().items()
        if tensor.dim()
    )
    return {key: growth for key, growth in sizes if growth > 0}

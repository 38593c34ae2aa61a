"""Loading a checkpoint for inference."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from mmengine import Config
from mmengine.logging import print_log
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS
from torch import nn
from torch.overrides import TorchFunctionMode

from ..checkpoint.loading import LoadedCheckpoint, remove_load_transforms
from ..checkpoint.metadata import CheckpointMetadata
from ..config.checks import check_class_counts
from ..config.initial_weights import clear_init_cfg, configure_initial_weights
from ..config.loading import get_leaf_dataset, translate_build_errors, use_default_scope
from ..config.options import PathLike
from ..datasets.image_io import ImageFormat
from ..results.writers import OutputLabels
from ..tasks import Task
from ..utils.containers import iter_dicts
from ..weights.load import load_model, load_weights

_RANDOM_INITIALIZERS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)
_COCO_STUFF_IDS = (
    *(92, 93, 95, 100, 107, 109, 112, 118, 119, 122, 125, 128, 130, 133, 138, 141, 144, 145, 147),
    *(148, 149, 151, 154, 155, 156, 159, 161, 166, 168, 171, 175, 176, 177, 178, 180, 181),
    *range(184, 201),
)


@dataclass
class TrainedModel:
    """A model in evaluation mode on the CPU, with what its inputs and outputs need."""

    model: Any  # mmengine's BaseModel, with the modules that its config declares
    config: Config
    task: Task
    output_labels: OutputLabels
    image_format: ImageFormat
    pipeline: list[dict[str, Any]]  # the test pipeline, without the steps that load files
    metadata: CheckpointMetadata

    @property
    def is_exported(self) -> bool:
        """Whether `model` is an ONNX file in a `ServedModel`."""
        return not isinstance(self.model, nn.Module)

    @classmethod
    def from_checkpoint(
        cls,
        source: "PathLike | TrainedModel",
        config_name: PathLike | None,
        needs_heads: bool = True,
    ) -> "TrainedModel":
        """Load `source`. `config_name` replaces the config that the checkpoint stores.

        With `needs_heads=False`, `source` may have only a backbone. The heads then stay random.
        """
        if isinstance(source, TrainedModel):
            return source
        loaded = LoadedCheckpoint.open(source, config_name)
        config, metadata, task = loaded.config, loaded.metadata, loaded.task
        if (config_name or not metadata.config) and metadata.classes:
            task.configure_model(config, metadata.spec)
        for message in loaded.log_messages:
            print_log(message, logger="current")
        dataset = get_leaf_dataset(config.test_dataloader)
        is_backbone_only = not (needs_heads or loaded.checkpoint.has_heads)
        if is_backbone_only:
            # As for `train --pretrained`, this checks that the normalization suits the weights.
            configure_initial_weights(config, os.fspath(source), None)
            clear_init_cfg(config)
        initialization = (
            contextlib.nullcontext() if is_backbone_only else _SkipRandomInitialization()
        )
        with use_default_scope(config), translate_build_errors(config), initialization:
            model = revert_sync_batchnorm(MODELS.build(config.model))
            classes = metadata.classes or _get_dataset_classes(dataset)
        task.check_class_names(classes)
        check_class_counts(config, classes)
        if is_backbone_only:
            load_weights(model.backbone, source)
        else:
            load_model(model, loaded.checkpoint)
        model.eval()
        # The training data determines the values in the label files.
        trained_dataset = get_leaf_dataset(
            metadata.config.get("test_dataloader") or config.test_dataloader
        )
        output_labels = OutputLabels(
            classes,
            _get_label_values(trained_dataset, len(classes)),
            bool(trained_dataset.get("by_color")),
            metadata.category_ids or _get_default_category_ids(classes),
            getattr(model, "num_stuff_classes", 0),
        )
        steps = remove_load_transforms(dataset.pipeline)
        return cls(
            model.requires_grad_(False),
            config,
            task,
            output_labels,
            metadata.image_format,
            steps,
            metadata,
        )


class _SkipRandomInitialization(TorchFunctionMode):
    """Leaves new parameters uninitialized, because strict loading overwrites every one."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_INITIALIZERS and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **kwargs)


def _get_dataset_classes(dataset: Any) -> list[str]:
    dataset_type = dataset.get("type")
    with DATASETS.switch_scope_and_registry(None) as registry:
        dataset_type = registry.get(dataset_type) if isinstance(dataset_type, str) else dataset_type
    names = (dataset.get("metainfo") or {}).get("classes") or getattr(
        dataset_type, "METAINFO", {}
    ).get("classes")
    return list(map(str, names or ()))


def _get_label_values(dataset: Any, count: int) -> list[int]:
    if pairs := dataset.get("label_of_value"):
        # A label that several values share is written as the lowest of them.
        label_to_value = {label: value for value, label in sorted(pairs, reverse=True)}
        return [int(label_to_value[label]) for label in range(count)]
    skips_zero = any(sub_config.get("reduce_zero_label") for sub_config in iter_dicts(dataset))
    return list(range(skips_zero, count + skips_zero))


def _get_default_category_ids(classes: list[str]) -> list[int]:
    """Return ids from 1, with COCO's gaps if `classes` are its 80 or its 133 classes."""
    if len(classes) == 133 and classes[-1] == "rug-merged":
        return [*_get_default_category_ids(classes[:80]), *_COCO_STUFF_IDS]
    is_coco = len(classes) == 80 and (classes[0], classes[-1]) == ("person", "toothbrush")
    unused = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83) if is_coco else ()
    return [number for number in range(1, len(classes) + len(unused) + 1) if number not in unused]

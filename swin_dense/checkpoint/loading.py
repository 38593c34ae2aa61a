"""Loading a checkpoint together with the config of its model."""

import copy
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from mmengine import Config

from ..config.initial_weights import clear_init_cfg
from ..config.loading import apply_overrides, get_leaf_dataset, list_packaged_configs, load_config
from ..config.options import PathLike
from ..config.overrides import UserOverrides
from ..config.registry import is_load_transform
from ..errors import InputError
from ..heads import get_upstream_type
from ..tasks import Task, get_task
from ..utils.containers import flatten_config, iter_dicts, to_builtin_types
from ..weights.load import Checkpoint
from .allowlist import check_config_allowed
from .metadata import CheckpointMetadata

# Keys that matter only before training, or that name the user's storage.
_UNUSED_KEYS = ("init_cfg", "pretrained", "backend_args", "train_cfg", "batch_augments")
_NO_EFFECT_ON_PREDICTIONS = re.compile(
    rf"\.({'|'.join(_UNUSED_KEYS)}|_scope_|with_cp|frozen_stages|non_blocking|requires_grad|norm_eval"
    r"|backbone\.backend|data_preprocessor\.size|point_head\.(mean|std)|sampler|ignore_index|seg_pad_val"
    r"|instance_on|num_\w*classes|\w*drop\w*|loss_\w+(?!.*use_sigmoid))(\.|$)"
)
_DATA_DEPENDENT_KEY = re.compile(
    r"(max_per_img|nms_pre|anchor_generator\.(scales|octave_base_scale))$"
)
_LABEL_ENCODING_KEYS = ("label_of_value", "by_color", "reduce_zero_label")


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint, and the config to build its model from."""

    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    config: Config
    task: Task
    user_overrides: UserOverrides
    log_messages: list[str]

    @classmethod
    def open(
        cls,
        source: PathLike,
        config_name: PathLike | None = None,
        overrides: Mapping[str, Any] | None = None,
        loads_files: bool = False,
        tta: bool = False,
    ) -> "LoadedCheckpoint":
        """Open `source`, and resolve the config of its model.

        Args:
            config_name: a config to use instead of the stored one. The overrides of the training
                run are reapplied to it.
            overrides: the values of `--cfg-options`.
            loads_files, tta: keep the stored config's load transforms, or its TTA settings.
        """
        overrides = overrides or {}
        config = load_config(os.fspath(config_name), overrides) if config_name else None
        checkpoint = Checkpoint.open(source)
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        if config is None and checkpoint.packaged_config:
            config = load_config(
                str(list_packaged_configs()[checkpoint.packaged_config]), overrides
            )
        if config is None:
            config = load_stored_config(metadata, checkpoint.name, loads_files, tta)
            apply_overrides(config, overrides)
            # Detection limits that training adjusted to its data count as set by the user.
            user_keys = [*overrides, *["model"] * (metadata.train_fingerprints is not None)]
            return cls(
                checkpoint,
                metadata,
                config,
                get_task(config),
                UserOverrides(frozenset(user_keys)),
                [],
            )
        user_overrides = UserOverrides.from_config(config, overrides)
        if not config.setdefault("test_dataloader", config.get("val_dataloader")):
            raise InputError(f"{config.filename} needs a test_dataloader, for its pipeline.")
        clear_init_cfg(config)
        task, messages = get_task(config), []
        size = metadata.flags["image_size"]
        if size and not any("pipeline" in key for key in overrides):
            task.require_image_task("--image-size").set_image_size(config, *size)
            messages.append(f"The image size is {size[0]} {size[1]}, as in training.")
        if metadata.config.get("default_scope") == config.default_scope:
            if not metadata.config.get("model", {}).get("roi_head", {}).get("semantic_head"):
                messages += task.remove_unlabeled_branches(config, user_overrides)
            messages += _reapply_training_overrides(
                config, metadata, user_overrides, overrides, checkpoint.name
            )
            configured = copy.deepcopy(config)
            task.configure_model(configured, metadata.spec)
            messages += check_same_model(configured, metadata, checkpoint.name, overrides)
        return cls(checkpoint, metadata, config, task, user_overrides, messages)


def check_same_model(
    config: Config, metadata: CheckpointMetadata, name: str, overridden: Collection[str] = ()
) -> list[str]:
    """Raise `InputError` if `config.model` predicts differently from the checkpoint `name`.

    Weights may fit a model that computes something else, as with other anchors. Differences
    in `test_cfg` and in the `overridden` keys are allowed. Return one log message for each.
    """
    current, trained = (
        _get_prediction_settings(model) for model in (config.model, metadata.config.get("model"))
    )
    if current.get("model.backbone.type") != trained.get("model.backbone.type"):
        # Another implementation has other arguments. Strict loading compares the two.
        current, trained = (
            {k: v for k, v in s.items() if ".backbone." not in k} for s in (current, trained)
        )
    messages = []
    for key in (key for key in current | trained if current.get(key) != trained.get(key)):
        difference = (
            f"{key} is {current.get(key)!r:.80}, and was {trained.get(key)!r:.80} in training"
        )
        if ".test_cfg." not in key and not UserOverrides(frozenset(overridden)).is_overridden(key):
            raise InputError(
                f"{config.filename} is not the model in {name}: {difference}. Use the config that "
                "it was trained with; test and predict need none."
            )
        messages.append(f"{difference}.")
    return messages


def _get_prediction_settings(model: Any) -> dict[str, Any]:
    values = flatten_config(to_builtin_types(model), "model")
    return {
        key: "BN" if value == "SyncBN" else get_upstream_type(value)
        for key, value in values.items()
        if not _NO_EFFECT_ON_PREDICTIONS.search(key)
    }


def _reapply_training_overrides(
    config: Config,
    metadata: CheckpointMetadata,
    user_overrides: UserOverrides,
    overridden: Collection[str],
    name: str,
) -> list[str]:
    """Reapply to `config` the values that `--cfg-options` or the dataset set during training.

    The keys in `overridden` are left as they are. Return one log message per reapplied key.
    """
    training_overrides = UserOverrides(frozenset(metadata.cfg_options))
    sections = {key: metadata.config.get(key) for key in ("model", "test_dataloader")}
    current = flatten_config(config.to_dict())
    values = {
        key: value
        for key, value in flatten_config(sections).items()
        if (key.startswith("model.") or ".pipeline." in key)
        and not _NO_EFFECT_ON_PREDICTIONS.search(key)
        and current.get(key) != value
        and (
            training_overrides.is_overridden(key)
            or (_DATA_DEPENDENT_KEY.search(key) and not user_overrides.is_overridden(key))
        )
        and not UserOverrides(frozenset(overridden)).is_overridden(key)
    }
    for key, value in values.items():
        *path, last = (item for item in key.split(".") if not item.isdecimal())
        check_config_allowed(
            {"default_scope": config.default_scope, **dict.fromkeys(path), last: value}, name
        )
    apply_overrides(config, values)
    return [f"{key} is {value!r}, as in training." for key, value in values.items()]


def load_stored_config(
    metadata: CheckpointMetadata, name: str, loads_files: bool = False, tta: bool = False
) -> Config:
    """Return the sections of the stored config that prediction needs, checked by the allow-list.

    Args:
        name: of the checkpoint, for error messages.
        loads_files, tta: keep the load transforms, or the TTA settings.
    """
    if not (saved := metadata.config):
        raise InputError(
            f"{name} was not written by swin_dense, so it has no config that can be read "
            "safely. Name the config that it was trained with: --config CONFIG, or for test, "
            "CONFIG CHECKPOINT."
        )
    try:
        dataset = get_leaf_dataset(saved.get("test_dataloader") or saved["val_dataloader"])
        encoding = {key: dataset[key] for key in _LABEL_ENCODING_KEYS if key in dataset}
        pipeline = (
            dataset["pipeline"] if loads_files else remove_load_transforms(dataset["pipeline"])
        )
        loader = {"dataset": {"pipeline": pipeline, **encoding}}
        sections = {key: saved[key] for key in ("default_scope", "model")}
        sections |= {
            key: saved[key] for key in ("tta_model", "tta_pipeline") if tta and key in saved
        }
        sections = copy.deepcopy(
            sections | {"model": dict(saved["model"]), "test_dataloader": loader}
        )
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"The metadata in {name} is damaged: {error!r}.") from None
    for item in iter_dicts(sections):
        for key in _UNUSED_KEYS:
            item.pop(key, None)
    # A detector requires this, if only as None.
    sections["model"].update(dict.fromkeys({"train_cfg"}.intersection(saved["model"])))
    # Before mmengine reads it.
    check_config_allowed(sections, name)
    return Config(sections, "# From a checkpoint.", name)


def remove_load_transforms(pipeline: list[Any]) -> list[Any]:
    """Return the steps of `pipeline` that read no files."""
    return [transform for transform in pipeline if not is_load_transform(transform)]

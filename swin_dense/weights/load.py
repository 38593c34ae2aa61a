"""Strict loading: either every pretrained layer is loaded, or none is and an error is raised."""

import contextlib
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from torch import Tensor, nn

from ..backbones.attention import compute_log_spaced_coordinates
from ..backbones.spec import SwinV2Spec
from ..backbones.swin import Swin
from ..errors import InputError, format_truncated_list
from ..utils.download import redact_url
from . import adapt
from .baselines import MISMATCH_HINT, adapt_baseline_weights
from .class_mapping import ClassMapping
from .converters import convert_head_keys, convert_state_dict, is_v2
from .describe import describe_state_dict, describe_swin
from .model_zoo import PUBLISHED_MODELS, get_config_name
from .pretrained import get_default_weights
from .sources import (
    HUB_FILES,
    WeightsSource,
    extract_state_dict,
    read_checkpoint_file,
    resolve_weights_file,
)

_OUTPUT_NORM = re.compile(r"norm\d+\.")
_DERIVED_BUFFERS = ("relative_position_index", "relative_coords_table", "num_batches_tracked")
# Layers of OpenMMLab's heads whose first axis counts classes.
_CLASS_LAYER = re.compile(r"cls|class|label|fc_reg|conv_logits|conv_seg")
_OPTIONAL_HEADS = ("roi_head.mask_head.", "auxiliary_head.")
_PUBLISHED_STAGES = 4
# Removing it from a key leaves the layer name that a report shows.
_PARAMETER_SUFFIX = re.compile(
    r"\.(weight|bias)$|(?<=mask_head)\..*|(?<=auxiliary_head)\.conv\w*\.\d.*"
)


@dataclass
class Checkpoint:
    """The content of a weights source.

    Attributes:
        name: the source, for messages. A URL has no credentials here.
        content: the deserialized file.
        file: the local path, or None for a state dict.
        tensors: the state dict in `content`.
    """

    name: str
    content: Any
    file: Path | None = None

    def __post_init__(self) -> None:
        self.name = redact_url(self.name)
        self.tensors = convert_head_keys(extract_state_dict(self.content, self.name))

    @classmethod
    def open(cls, source: WeightsSource) -> "Checkpoint":
        """Read a path, URL, hub id, published model name or state dict."""
        if isinstance(source, Mapping):
            return cls("the state dict", source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(
                f"Weights come from a path, URL, hub id or state dict; got {type(source).__name__}."
            )
        file = resolve_weights_file(source)
        return cls(os.fspath(source), read_checkpoint_file(file), file)

    @property
    def meta(self) -> dict[str, Any]:
        return self.content.get("meta") or {}

    @property
    def classes(self) -> list[str] | None:
        """The class names, if the checkpoint or its publisher records them."""
        names = (self.meta.get("dataset_meta") or {}).get("classes") or self.meta.get("CLASSES")
        if not names and self.packaged_config:
            return PUBLISHED_MODELS[self.packaged_config].classes
        if not names and self.file and self.file.name in HUB_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                config = json.loads(self.file.with_name("config.json").read_bytes())
                names = [config["id2label"][str(n)] for n in range(len(config["id2label"]))]
        return [names] if isinstance(names, str) else list(names) if names else None

    @property
    def packaged_config(self) -> str | None:
        """The config name of a published model, else None."""
        return None if Path(self.name).is_file() else get_config_name(self.name)

    @property
    def has_heads(self) -> bool:
        """False for a bare backbone or a classifier, whose own head is just `head`."""
        return any(re.match(r"\w+_head\.", key) for key in self.tensors)

    def make_mismatch_error(self, target: str, problem: str, remedy: str) -> InputError:
        """Return the error for weights that do not match the model described by `target`."""
        return InputError(
            f"Cannot load {self.name} into {target}: {problem}. It seems to be "
            f"{describe_state_dict(self.tensors)}. {remedy}"
        )


@dataclass
class LoadReport:
    """The result of a load. `str` gives its log message."""

    source: str
    layout: str = "OpenMMLab"
    loaded: int = 0
    adapted: list[str] = field(default_factory=list)
    uninitialized: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        layers = list(dict.fromkeys(_PARAMETER_SUFFIX.sub("", key) for key in self.uninitialized))
        return (
            f"Loaded {self.loaded} tensors from {self.source} ({self.layout} layout); "
            f"adapted: {', '.join(dict.fromkeys(self.adapted)) or 'nothing'}; "
            f"left fresh: {format_truncated_list(layers, 8) or 'nothing'}."
        )


def load_weights(
    backbone: nn.Module, source: WeightsSource | bool, prefix: str | None = None
) -> LoadReport:
    """Load a checkpoint of any library into a swin_dense backbone, and log the report.

    Args:
        source: a path, URL, hub id or state dict; True for the architecture's ImageNet weights.
        prefix: selects a backbone if the checkpoint contains several.

    Raises:
        InputError: the source is unreadable or does not match. The backbone is then unchanged.
    """
    if not hasattr(backbone, "load_pretrained") and not isinstance(backbone, Swin):
        raise InputError(
            f"load_weights expects a swin_dense backbone, and got a {type(backbone).__name__}."
            " For a whole model, pass model.backbone."
        )
    checkpoint = Checkpoint.open(get_default_weights(backbone) if source is True else source)  # type: ignore[arg-type]
    report = LoadReport(checkpoint.name)
    if isinstance(backbone, Swin):
        state = adapt_backbone_weights(backbone, checkpoint, report, prefix)
    else:
        state = adapt_baseline_weights(backbone, checkpoint.tensors, checkpoint.name, prefix)
        report.layout = "native"
        report.loaded = len(_drop_derived(state))
    backbone.load_state_dict(state)
    print_log(str(report), logger="current")
    if checkpoint.has_heads:
        advice = "Only its backbone is used. To start from its heads too, use --load-from."
        print_log(f"{checkpoint.name} is a whole model. {advice}", logger="current")
    return report


def adapt_backbone_weights(
    backbone: Swin, checkpoint: Checkpoint, report: LoadReport, prefix: str | None = None
) -> dict[str, Tensor]:
    """Return a complete state dict for `backbone`, converted from `checkpoint`.

    Args:
        report: is updated with the layout and the adaptations.
        prefix: selects a backbone if the checkpoint contains several.
    """
    state = backbone.state_dict()

    def make_error(problem: str) -> InputError:
        return checkpoint.make_mismatch_error(describe_swin(state), problem, MISMATCH_HINT)

    converted = convert_state_dict(checkpoint.tensors, prefix)
    if converted is None:
        raise make_error("it contains no Swin backbone" + (f" under {prefix!r}" if prefix else ""))
    if is_v2(converted.tensors) != is_v2(state):
        raise make_error("Swin and SwinV2 weights are incompatible")
    report.layout = converted.layout
    source, expected_keys = _drop_derived(converted.tensors), list(_drop_derived(state))

    absent_keys = [key for key in expected_keys if key not in source]
    if missing := [key for key in absent_keys if not _is_optional_key(key, source)]:
        raise make_error(f"{format_truncated_list(missing)} would stay random")
    if unused := [key for key in source if key not in state and not _OUTPUT_NORM.match(key)]:
        raise make_error(f"{format_truncated_list(unused)} would be dropped")
    for key in filter(source.__contains__, expected_keys):
        value = source[key]
        if value.shape != state[key].shape:
            value = _adapt_tensor(backbone, key, value, report)
        if value.shape != state[key].shape:
            raise make_error(
                f"{key} has shape {tuple(source[key].shape)}, not {tuple(state[key].shape)}"
            )
        state[key] = value
    if isinstance(backbone.spec, SwinV2Spec):
        recorded = adapt.infer_pretrained_window_sizes(converted.tensors, checkpoint.file)
        _set_pretrained_windows(backbone.spec, state, recorded, report)
    report.loaded += len(expected_keys) - len(absent_keys)
    report.uninitialized += absent_keys
    return state


def adapt_model_weights(
    model: nn.Module, checkpoint: Checkpoint, report: LoadReport
) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, with those of each Swin backbone adapted to `model`."""
    tensors = dict(checkpoint.tensors)
    for name, module in model.named_modules():
        if isinstance(module, Swin):
            prefix = f"{name}." if name else ""
            adapted = adapt_backbone_weights(module, checkpoint, report, prefix or None)
            tensors = {key: value for key, value in tensors.items() if not key.startswith(prefix)}
            tensors |= {prefix + key: value for key, value in adapted.items()}
    return tensors


def load_model(
    model: nn.Module,
    checkpoint: Checkpoint,
    fine_tune: bool = False,
    class_mapping: ClassMapping | None = None,
) -> LoadReport:
    """Load a whole detector or segmenter, or raise `InputError` and leave it unchanged.

    Args:
        fine_tune: class layers of another size and absent optional heads keep their initial values,
            and a backbone-only checkpoint is accepted.
        class_mapping: the rows of the class layers to keep.
    """
    state = model.state_dict()
    head_keys = [key for key in state if not key.startswith("backbone.")]
    report = LoadReport(checkpoint.name)

    def make_error(problem: str, remedy: str) -> InputError:
        return checkpoint.make_mismatch_error(f"this {type(model).__name__}", problem, remedy)

    if not checkpoint.has_heads:
        if not (fine_tune and isinstance(model.backbone, Swin)):
            raise make_error(
                "it lacks the heads", "Give a checkpoint that training with this config wrote."
            )
        tensors = adapt_backbone_weights(model.backbone, checkpoint, report)
        report.uninitialized += [key.split(".")[0] for key in head_keys]
        model.backbone.load_state_dict(tensors)
        print_log(str(report), logger="current")
        return report

    tensors = adapt_model_weights(model, checkpoint, report)
    missing = [] if fine_tune else [f"backbone.{key}" for key in report.uninitialized]
    if not any(".mask_head." in key for key in state):
        mask_keys = [key for key in tensors if key.startswith("roi_head.mask_")]
        tensors = {key: value for key, value in tensors.items() if key not in mask_keys}
        report.adapted += ["mask branch dropped"] if mask_keys else []
    for head_prefix in _OPTIONAL_HEADS if fine_tune else ():
        if not any(key.startswith(head_prefix) for key in tensors):
            initial = {key: value for key, value in state.items() if key.startswith(head_prefix)}
            tensors |= initial
            report.uninitialized += initial
    if class_mapping:
        for key in class_mapping.rows_per_class.keys() & tensors.keys() - {*report.uninitialized}:
            if (rows := class_mapping.remap_rows(key, tensors[key], state[key])) is not None:
                tensors[key] = rows
                report.adapted.append("class layers")
    for key in [key for key in tensors if key in state and tensors[key].shape != state[key].shape]:
        problem = f"{key} has shape {tuple(tensors[key].shape)}, not {tuple(state[key].shape)}"
        if not _CLASS_LAYER.search(key) or tensors[key].shape[1:] != state[key].shape[1:]:
            raise make_error(problem, "Use the config that it was trained with.")
        if not fine_tune:
            raise make_error(
                problem, "It was trained on other classes: pass that dataset as --data."
            )
        tensors[key] = state[key]
        report.uninitialized.append(key)

    missing += [key for key in _drop_derived(state) if key not in tensors]
    unused = [key for key in _drop_derived(tensors) if key not in state]
    if missing or unused:
        effect = "would stay random" if missing else "would be dropped"
        raise make_error(
            f"{format_truncated_list(missing or unused)} {effect}",
            "Use the config that it was trained with, or give it to --pretrained for its backbone.",
        )
    model.load_state_dict({key: tensors.get(key, value) for key, value in state.items()})
    report.loaded = len(_drop_derived(state)) - len(report.uninitialized)
    print_log(str(report), logger="current")
    return report


def _drop_derived(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if not key.endswith(_DERIVED_BUFFERS)}


def _is_optional_key(key: str, source: Mapping[str, Tensor]) -> bool:
    """Accept an absent position embedding, output norm, or stage after the pretrained four."""
    if key == "absolute_pos_embed":
        return True
    if _OUTPUT_NORM.match(key):
        return not any(other.startswith(key.split(".")[0] + ".") for other in source)
    if not (match := re.match(r"stages\.(\d+)\.(downsample)?", key)):
        return False
    stage = int(match[1]) + bool(match[2])
    return stage >= _PUBLISHED_STAGES and not any(k.startswith(f"stages.{stage}.") for k in source)


def _adapt_tensor(backbone: Swin, key: str, value: Tensor, report: LoadReport) -> Tensor:
    spec = backbone.spec
    if key.endswith("relative_position_bias_table") and math.sqrt(len(value)) % 2 == 1:
        report.adapted.append(f"window {(math.isqrt(len(value)) + 1) // 2} to {spec.window_size}")
        return adapt.resize_bias_table(value, spec.window_size)
    if key == "patch_embed.projection.weight":
        report.adapted.append(f"input channels {value.shape[1]} to {spec.in_channels}")
        return adapt.change_input_channels(value, spec.in_channels)
    if key == "absolute_pos_embed":
        report.adapted.append("position embedding resized")
        return adapt.resize_position_embedding(value, backbone.pos_grid)
    return value


def _set_pretrained_windows(
    spec: SwinV2Spec, state: dict[str, Tensor], recorded: list[int] | None, report: LoadReport
) -> None:
    stage_count = len(spec.depths)
    recorded = recorded and (recorded + [spec.window_size] * stage_count)[:stage_count]
    if spec.pretrained_window_sizes is not None:
        configured = [
            window or spec.window_size for window in spec.pretrained_window_sizes[:stage_count]
        ]
        if recorded and recorded != configured:
            report.adapted.append(
                f"pretrained windows {configured} as given, not the file's {recorded}"
            )
    elif not recorded:
        report.adapted.append(
            f"pretrained window not recorded, so taken as {spec.window_size} "
            "(pretrained_window_sizes sets it)"
        )
    else:
        for key in state:
            if key.endswith("relative_coords_table"):
                window = recorded[int(key.split(".")[1])]
                state[key] = compute_log_spaced_coordinates(spec.window_size, window)
        if set(recorded) != {spec.window_size}:
            report.adapted.append(f"pretrained windows {recorded} at window {spec.window_size}")

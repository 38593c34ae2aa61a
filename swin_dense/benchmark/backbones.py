"""`--backbones`: the config overrides that put another backbone into a recipe."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import timm
import torch
from mmengine import Config
from mmengine.registry import MODELS
from torch import nn

from ..config.initial_weights import (
    build_backbone_without_weights,
    get_backbone_source,
    get_expected_normalization,
)
from ..config.loading import load_config
from ..config.registry import is_subtype
from ..errors import InputError, format_suggestion
from ..ops.sizes import round_up
from ..tasks import get_task
from ..weights.pretrained import get_default_weights
from .weight_decay import adapt_decay_rules

_STAGE_STRIDES = (4, 8, 16, 32)
_SWIN_NAME = re.compile(r"swin(v2)?_([tsbl])(?:_w(\d+))?")
_SWIN_ARCHS = {"t": "tiny", "s": "small", "b": "base", "l": "large"}
_RESNET_TYPE = "swin_dense.models.resnet.ResNet"
# The packaged config that defines each baseline's architecture and weights.
BASELINE_CONFIGS = {
    "resnet50": "mask_rcnn_r50",
    "resnet50_v1c": "upernet_r50",
    "resnet101_v1c": "upernet_r101",
    "r50": "mask_rcnn_r50",
    "r101": "upernet_r101",
    "bit_r50": "retinanet_bit_r50",
    "pit_s": "retinanet_pit_s",
    "pvt_s": "retinanet_pvt_s",
    "pvtv2_b2": "retinanet_pvtv2_b2",
    "deit_s": "upernet_deit_s",
    "vit_b": "upernet_vit_b",
}
_ARCHITECTURE_KEYS = ("type", "network", "depth", "deep_stem", "img_size", "init_cfg")
# The backbone arguments that belong to the recipe, and pass to each backbone that has them.
_RECIPE_KEYS = ("drop_path_rate", "with_cp", "frozen_stages", "in_channels")
_HEAD_KEYS = ("decode_head", "auxiliary_head", "panoptic_head", "bbox_head")


class BackboneSwap:
    """Derives each backbone's overrides from the recipe `config`, loaded with `cfg_options`.

    `max_size` is the largest input's height and width, for a network that is built for one size.
    """

    def __init__(
        self, config: Config, cfg_options: Mapping[str, Any], max_size: tuple[int, int] | None
    ) -> None:
        self.config, self.cfg_options, self.max_size = config, cfg_options, max_size
        if config.get("load_from"):
            raise InputError(
                f"{config.filename} starts from the whole model load_from={config.load_from!r}, "
                "which fits one backbone only. Add --cfg-options load_from=None."
            )
        self.original = build_backbone_without_weights(config, config.model.backbone)
        self.consumers = dict(_iter_consumers(config.model))
        self.strides, self.layout_overrides = self._resolve_strides()
        self.shared_options = {
            key: value for key, value in config.model.backbone.items() if key in _RECIPE_KEYS
        }
        # Freezing the first stage is a convention of ResNet detectors, not a part of the recipe.
        is_inherited = "model.backbone.frozen_stages" not in cfg_options
        is_resnet = hasattr(self.original, "res_layers")
        if is_inherited and is_resnet and self.shared_options.get("frozen_stages") == 1:
            del self.shared_options["frozen_stages"]

    def create_overrides(self, argument: str) -> dict[str, Any]:
        """Return the `--cfg-options` for `argument`, which is NAME, NAME=SOURCE or NAME=none."""
        name, has_source, source = argument.partition("=")
        if has_source and not source:
            raise InputError(f"--backbones {argument} names no weights. Give NAME=SOURCE.")
        original_source = get_backbone_source(self.config)
        is_pretrained = source.lower() != "none" if source else bool(original_source)
        options = _get_architecture(name)
        default_source = options.pop("init_cfg", {}).get("checkpoint")
        options |= self._get_recipe_options(name, options, is_pretrained)
        backbone = build_backbone_without_weights(self.config, options)
        if getattr(backbone, "fixed_size", None):
            if not self.max_size:
                raise InputError(
                    f"timm's {name} is built for one size, so it cannot be in a --sweep."
                )
            options["img_size"] = tuple(round_up(n, _STAGE_STRIDES[-1]) for n in self.max_size)
        overrides = self.layout_overrides | self._get_channel_overrides(backbone.out_channels)
        overrides |= adapt_decay_rules(self.config, self.original, backbone, name)
        if is_pretrained:
            source = os.path.expanduser(source) or default_source or _get_weights(name, backbone)
            options["init_cfg"] = {"type": "Pretrained", "checkpoint": source}
            expected = get_expected_normalization(backbone, source)
            preprocessor = self.config.model.get("data_preprocessor", {})
            # Otherwise the config's values stay, since they may be the dataset's own statistics.
            if expected != get_expected_normalization(self.original, original_source) or (
                not preprocessor.get("bgr_to_rgb") and options.get("in_channels", 3) == 3
            ):
                values = expected._asdict() | {"bgr_to_rgb": True}
                overrides |= {f"model.data_preprocessor.{k}": v for k, v in values.items()}
        if self.config.model.get("pretrained"):
            overrides["model.pretrained"] = None
        return self._merge_user_options(overrides, {"_delete_": True, **options})

    def _merge_user_options(
        self, overrides: dict[str, Any], backbone: dict[str, Any]
    ) -> dict[str, Any]:
        allowed = [f"model.backbone.{key}" for key in _RECIPE_KEYS]
        user_options = {}
        for key, value in self.cfg_options.items():
            if key in allowed or (key == "model.backbone.init_cfg" and value is None):
                continue
            if key.startswith("model.backbone") or overrides.get(key, value) != value:
                raise InputError(
                    f"--cfg-options {key} conflicts with --backbones, which sets it for each "
                    f"backbone. The shared backbone arguments are {', '.join(_RECIPE_KEYS)}."
                )
            user_options[key] = value
        return user_options | overrides | {"model.backbone": backbone}

    def _resolve_strides(self) -> tuple[list[int], dict[str, Any]]:
        """Return the strides that the model reads, and the overrides for reading just those."""
        strides, overrides = _get_out_strides(self.original, self.config), dict[str, Any]()
        for key, neck in self.consumers.items():
            if is_subtype(
                self.config, neck, MODELS, "mmseg.models.necks.multilevel_neck.MultiLevelNeck"
            ):
                # Every backbone supplies the pyramid itself, so this neck has nothing to resize.
                scales = neck.get("scales", [0.5, 1, 2, 4])
                strides = [round(s / scale) for s, scale in zip(strides, scales, strict=False)]
                overrides[f"{key}.scales"] = [1] * len(strides)
            elif neck.get("start_level") and neck.get("end_level", -1) == -1:
                strides, overrides[f"{key}.start_level"] = strides[neck["start_level"] :], 0
        if strides != sorted(set(strides) & set(_STAGE_STRIDES)) or not self.consumers:
            raise InputError(
                f"--backbones needs a neck or head with in_channels, on increasing strides among "
                f"{_STAGE_STRIDES}, but {self.config.filename} reads the strides {strides}. Write "
                "one config for each backbone."
            )
        return strides, overrides

    def _get_recipe_options(
        self, name: str, architecture: Mapping[str, Any], is_pretrained: bool
    ) -> dict[str, Any]:
        options = dict(self.shared_options)
        # Detectors train on batches too small for batch norm statistics.
        is_detector = get_task(self.config).name != "segmentation"
        norm_eval = is_pretrained and self.config.model.backbone.get("norm_eval", is_detector)
        if architecture["type"] == "PyramidBackbone":
            if (frozen_stages := options.pop("frozen_stages", -1)) != -1:
                raise InputError(
                    f"{self.config.filename} sets frozen_stages={frozen_stages}, which "
                    f"{name} lacks. Add --cfg-options model.backbone.frozen_stages=-1."
                )
            options.pop("with_cp", None)
            if not _has_drop_path(architecture["network"]):
                options.pop("drop_path_rate", None)
            return options | {"strides": tuple(self.strides), "norm_eval": norm_eval}
        options["out_indices"] = tuple(map(_STAGE_STRIDES.index, self.strides))
        if architecture["type"] == _RESNET_TYPE:
            options.pop("drop_path_rate", None)
            options.setdefault("frozen_stages", 1 if norm_eval else -1)
            options |= {
                "norm_eval": norm_eval,
                "norm_cfg": {"type": "BN" if norm_eval else "SyncBN"},
            }
        return options

    def _get_channel_overrides(self, channels: Sequence[int]) -> dict[str, Any]:
        overrides: dict[str, Any] = {}
        for key, consumer in self.consumers.items():
            is_list = isinstance(consumer["in_channels"], Sequence)
            index = consumer.get("in_index", range(len(channels)) if is_list else -1)
            overrides[f"{key}.in_channels"] = (
                [channels[level] for level in index] if is_list else channels[index]
            )
        return overrides


def _get_architecture(name: str) -> dict[str, Any]:
    """Return the backbone config of `name`, without the arguments that depend on the recipe."""
    if match := _SWIN_NAME.fullmatch(name):
        window = {"window_size": int(match[3])} if match[3] else {}
        type_name = "SwinV2Backbone" if match[1] else "SwinBackbone"
        return {"type": type_name, "arch": _SWIN_ARCHS[match[2]], **window}
    if name in BASELINE_CONFIGS:
        options = load_config(BASELINE_CONFIGS[name], {}).model.backbone.to_dict()
        return {key: value for key, value in options.items() if key in _ARCHITECTURE_KEYS}
    architecture, has_tag, _ = name.partition(".")
    if timm.is_model(architecture):
        if has_tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
            raise InputError(f"timm has no weights {name!r}. {format_suggestion(name, tagged)}")
        return {"type": "PyramidBackbone", "network": name}
    names = [f"swin{version}_{size}" for version in ("", "v2") for size in _SWIN_ARCHS]
    names += BASELINE_CONFIGS
    hint = format_suggestion(name, [*names, *timm.list_models()])
    hint = hint if hint.startswith("Did") else f"Choose from {', '.join(names)}, or timm's names."
    raise InputError(f"Unknown backbone {name!r}. {hint}")


def _get_weights(name: str, backbone: nn.Module) -> str:
    try:
        return get_default_weights(backbone)
    except InputError:
        raise InputError(
            f"{name} has no published weights. Write --backbones {name}=FILE, or {name}=none to "
            "train it from scratch."
        ) from None


def _has_drop_path(network: str | Mapping[str, Any]) -> bool:
    if not isinstance(network, str):
        return True
    with torch.device("meta"):
        ancestors = type(timm.create_model(network)).mro()
    return any("drop_path_rate" in inspect.signature(cls).parameters for cls in ancestors)


def _get_out_strides(backbone: nn.Module, config: Config) -> list[int]:
    if hasattr(backbone, "out_strides"):
        return list(backbone.out_strides)  # type: ignore[arg-type]
    side = 2 * _STAGE_STRIDES[-1]
    backbone.eval()
    with torch.no_grad():
        maps = backbone(torch.zeros(1, config.model.backbone.get("in_channels", 3), side, side))
    return [round(side / level.shape[-1]) for level in maps]


def _iter_consumers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the config of each module that reads the backbone's maps."""
    for name in ("neck",) if model.get("neck") else filter(model.get, _HEAD_KEYS):
        modules = {f"model.{name}": model[name]}
        if isinstance(model[name], list):
            # Only the first of several necks reads the backbone.
            items = model[name][:1] if name == "neck" else model[name]
            modules = {f"model.{name}.{index}": item for index, item in enumerate(items)}
        yield from ((key, item) for key, item in modules.items() if "in_channels" in item)

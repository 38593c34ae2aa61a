"""Selecting, fetching and clearing the weights that a config starts from."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import MODELS

from ..backbones.swin import Swin
from ..errors import InputError
from ..models.backbones import PretrainedMixin
from ..utils.containers import iter_dicts
from ..utils.download import redact_url
from ..weights.load import Checkpoint
from ..weights.pretrained import get_default_weights
from ..weights.sources import resolve_weights_file
from .checks import IMAGENET_NORMALIZATION, Normalization, check_normalization
from .loading import translate_build_errors, use_default_scope
from .registry import is_subtype


def configure_initial_weights(
    config: Config, pretrained: str | None, checkpoint: Checkpoint | None
) -> None:
    """Select and fetch the backbone's weights, and check that the input normalization suits them.

    Args:
        pretrained: the value of `--pretrained`: a weights source, or "none".
        checkpoint: the whole model to resume or fine-tune, which replaces all initial weights.
    """
    if pretrained or checkpoint:
        clear_init_cfg(config)
    if pretrained and pretrained.lower() != "none" and not checkpoint:
        config.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": pretrained}
    backbone = config.model.get("backbone") or {}
    if config.model.get("pretrained") and (backbone.get("init_cfg") or backbone.get("pretrained")):
        raise InputError(
            f"{config.filename} names initial weights both in model.pretrained and in "
            "model.backbone. Set model.pretrained=None, or remove the backbone's."
        )
    # mmengine writes these sources straight to the log file, so a signed URL becomes its download.
    for sub_config in iter_dicts(config.model):
        for key in ("checkpoint", "pretrained"):
            if isinstance(source := sub_config.get(key), str) and redact_url(source) != source:
                sub_config[key] = str(resolve_weights_file(source))
    if (normalization := check_backbone(config)) or (checkpoint and not checkpoint.has_heads):
        check_normalization(config, normalization or IMAGENET_NORMALIZATION)


def clear_init_cfg(config: Config) -> None:
    """Remove every source of pretrained weights from `config.model`, so nothing is downloaded."""
    for item in iter_dicts(config.model):
        if any(
            initializer.get("type") == "Pretrained"
            for initializer in iter_dicts(item.get("init_cfg"))
        ):
            item["init_cfg"] = None
        if item.get("pretrained"):
            item["pretrained"] = None


def check_backbone(config: Config) -> Normalization | None:
    """Check the arguments of a backbone of this package, and fetch its weights.

    Returns:
        The normalization that its weights expect. None for another backbone, or random weights.
    """
    options = config.model.get("backbone") or {}
    if not is_subtype(config, options, MODELS, PretrainedMixin):
        return None
    backbone = build_backbone_without_weights(config, options)
    _check_channels(config, list(backbone.out_channels))
    if not (source := get_backbone_source(config)):
        return None
    resolve_weights_file(get_default_weights(backbone) if source is True else source)
    return get_expected_normalization(backbone, source)


def get_backbone_source(config: Config) -> Any:
    """Return the source of the backbone's initial weights: True for its default, None for none."""
    options = config.model.backbone
    sources = [options.get("pretrained"), config.model.get("pretrained")]
    sources += [entry.get("checkpoint") for entry in iter_dicts(options.get("init_cfg"))]
    return next(filter(None, sources), None)


def build_backbone_without_weights(config: Config, options: Mapping[str, Any]) -> Any:
    """Build the backbone config `options` for inspection. A Swin is on the meta device."""
    # Other libraries' constructors read tensors, which the meta device cannot do.
    device = "meta" if is_subtype(config, options, MODELS, Swin) else "cpu"
    with torch.device(device), use_default_scope(config), translate_build_errors(config):
        return MODELS.build({key: value for key, value in options.items() if key != "pretrained"})


def get_expected_normalization(backbone: Any, source: Any) -> Normalization:
    """Return the input normalization of the weights `source` of `backbone`."""
    if not getattr(backbone, "timm_name", None):
        return IMAGENET_NORMALIZATION
    import timm

    # Weights of one architecture differ in this, so the hub id counts before the network's name.
    name = str(source).removeprefix("timm/")
    pretrained_cfg: Any = timm.get_pretrained_cfg(
        name if timm.is_model(name) else backbone.timm_name
    )
    return Normalization(
        *([round(255 * v, 3) for v in item] for item in (pretrained_cfg.mean, pretrained_cfg.std))
    )


def _check_channels(config: Config, channels: list[int]) -> None:
    name = "neck" if config.model.get("neck") else "decode_head"
    consumer = config.model.get(name)
    type_name = str(consumer.get("type")).rpartition(".")[2] if isinstance(consumer, dict) else None
    reads_every_map = type_name in ("FPN", "MultiLevelNeck") or (
        type_name == "UPerHead" and list(consumer.in_index) == list(range(len(channels)))
    )
    start_level = consumer.get("start_level", 0) if reads_every_map else 0
    if reads_every_map and list(consumer.in_channels)[start_level:] != channels[start_level:]:
        raise InputError(
            f"{config.filename}: the backbone gives maps of {channels} channels, but "
            f"model.{name}.in_channels is {list(consumer.in_channels)}. Make them agree."
        )

"""Translating a recipe's weight decay exemptions to the parameter names of another backbone."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config
from torch import nn

from ..backbones.swin import Swin
from ..errors import InputError

_POSITION_KEYS = ("pos_embed", "cls_token", "dist_token", "relative_position_bias_table", "rel_pos")
# SwinV2's authors never decay these.
_SWIN_V2_KEYS = ("cpb_mlp", "logit_scale")
_NORM_TYPES = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def adapt_decay_rules(
    config: Config, original: nn.Module, backbone: nn.Module, name: str
) -> dict[str, Any]:
    """Return the overrides that exempt the same kinds of parameters in `backbone` as in `original`.

    mmengine matches `custom_keys` against parameter names, so that "norm" misses ResNet's `bn1`.
    """
    wrapper = config.get("optim_wrapper") or {}
    settings = wrapper.get("paramwise_cfg") or {}
    rules = settings.get("custom_keys", {})
    original_rules = {
        key: _find_rule(rules, key) for key, _ in original.named_parameters("backbone")
    }
    lr_multipliers = {rule.get("lr_mult", 1) for rule in original_rules.values()}
    if ("decay_rate" in settings or len(lr_multipliers) > 1) and not (
        isinstance(original, Swin) and isinstance(backbone, Swin)
    ):
        raise InputError(
            f"{config.filename}: optim_wrapper.paramwise_cfg sets learning rates by backbone "
            f"layer, which do not apply to {name}. Use a config with one rate for the backbone."
        )
    keywords = list(_SWIN_V2_KEYS)
    for key, rule in rules.items():
        if rule.get("decay_mult") == 0 and any(word in key for word in _POSITION_KEYS):
            keywords += _POSITION_KEYS
    exempt = [k for k, _ in backbone.named_parameters("backbone") if any(w in k for w in keywords)]
    if any(
        original_rules[key].get(
            "decay_mult", 1 if original_rules[key] else settings.get("norm_decay_mult")
        )
        == 0
        for key in _list_norm_parameters(original)
    ):
        exempt += _list_norm_parameters(backbone)
    additions = {
        key: {**rule, "decay_mult": 0.0}
        for key in exempt
        if (rule := _find_rule(rules, key)).get("decay_mult") != 0
    }
    return {"optim_wrapper.paramwise_cfg.custom_keys": additions} if additions and wrapper else {}


def _find_rule(rules: Mapping[str, Any], parameter_name: str) -> Mapping[str, Any]:
    """Return the rule that mmengine applies: that of the longest key in `parameter_name`."""
    keys = sorted(key for key in rules if key in parameter_name)
    return rules[max(keys, key=len)] if keys else {}


def _list_norm_parameters(backbone: nn.Module) -> list[str]:
    return [
        key
        for prefix, module in backbone.named_modules(prefix="backbone")
        if isinstance(module, _NORM_TYPES)
        for key, _ in module.named_parameters(prefix, recurse=False)
    ]

"""Layer-wise learning-rate decay for Swin and SwinV2."""

import functools
from collections.abc import Callable
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from ...backbones.swin import Swin
from ...compat.patching import wrap_attribute
from ...errors import InputError

_NO_WEIGHT_DECAY = ("absolute_pos_embed", "relative_position_bias_table", "cpb_mlp", "logit_scale")


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class SwinLayerDecayConstructor(DefaultOptimWrapperConstructor):
    """mmengine's constructor, which also takes `decay_rate` and `decay_type` in `paramwise_cfg`."""

    def add_params(
        self, params: list[Any], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if not prefix:
            _scale_learning_rates(params, module, self.paramwise_cfg, self.base_lr)


def wrap_upstream_add_params(add_params: Callable[..., None]) -> Callable[..., None]:
    """Extend an upstream constructor's `add_params`, which knows only ConvNeXt and ViT."""

    @functools.wraps(add_params)
    def add_swin_params(self: Any, params: list[Any], module: Any, **options: Any) -> None:
        if not isinstance(module.backbone, Swin):
            return add_params(self, params, module, **options)
        for name, parameter in module.named_parameters():
            has_no_decay = parameter.dim() == 1 or any(word in name for word in _NO_WEIGHT_DECAY)
            if parameter.requires_grad:
                params.append(
                    {"params": [parameter], "weight_decay": 0 if has_no_decay else self.base_wd}
                )
        return _scale_learning_rates(params, module, self.paramwise_cfg, self.base_lr)

    return add_swin_params


def _scale_learning_rates(groups: list[Any], model: Any, settings: Any, base_lr: float) -> None:
    """The heads keep the full rate. Each layer below them takes `decay_rate` of the next one's."""
    backbone, rate = getattr(model, "backbone", model), settings.get("decay_rate")
    decay_type = settings.get("decay_type", "layer_wise").removesuffix("_vit")
    if not (
        isinstance(backbone, Swin)
        and rate is not None
        and decay_type in ("layer_wise", "stage_wise")
    ):
        raise InputError(
            "Layer-wise decay needs a Swin or SwinV2 backbone, and in paramwise_cfg a decay_rate, "
            "and a decay_type of 'layer_wise' or 'stage_wise'."
        )
    if not (isinstance(rate, int | float) and 0 < rate <= 1):
        raise InputError(f"paramwise_cfg.decay_rate is {rate!r}, expected a number in (0, 1].")
    # As its authors number them: the embedding is 0, and a merging goes with the block before it.
    layers = [[backbone.patch_embed]]
    for stage in backbone.stages:
        layers += (
            [[block] for block in stage.blocks]
            if decay_type == "layer_wise"
            else [list(stage.blocks)]
        )
        layers[-1] += filter(None, [stage.downsample])
    if (
        decay_type == "layer_wise"
        and settings.get("num_layers", len(layers) - 1) != len(layers) - 1
    ):
        raise InputError(
            f"paramwise_cfg.num_layers is {settings['num_layers']}, but the backbone has "
            f"{len(layers) - 1} blocks. Correct it, or remove it."
        )
    depths = {
        p: n for n, modules in enumerate(layers) for module in modules for p in module.parameters()
    }
    depths |= dict.fromkeys(backbone.parameters(recurse=False), 0)
    for group in groups:
        depth = depths.get(group["params"][0], len(layers))
        group["lr"] = group.get("lr", base_lr) * rate ** (len(layers) - depth)


for _package in ("mmdet", "mmseg"):
    wrap_attribute(
        f"{_package}.engine.optimizers.layer_decay_optimizer_constructor",
        "LearningRateDecayOptimizerConstructor.add_params",
        wrap_upstream_add_params,
    )

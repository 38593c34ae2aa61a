"""The registered backbones: plain modules with `pretrained` and `init_cfg` arguments."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.model import initialize
from mmengine.registry import MODELS
from torch import nn

from ..backbones.backends.selector import BackendChoice
from ..backbones.feature_pyramid import FeaturePyramid
from ..backbones.swin import Swin, SwinV2
from ..errors import InputError
from ..utils.containers import iter_dicts
from ..utils.logging import log_once
from ..weights.load import load_weights
from ..weights.sources import WeightsSource

InitConfig = Mapping[str, Any] | list[Mapping[str, Any]] | None


class PretrainedMixin(nn.Module):
    """Loads `pretrained` at construction and `init_cfg` in `init_weights()`, both strictly."""

    init_cfg: Any
    is_init: bool

    def load_pretrained(
        self, pretrained: WeightsSource | bool | None, init_cfg: InitConfig
    ) -> None:
        """Load `pretrained` if it is given, and store `init_cfg` for `init_weights()`."""
        self.init_cfg = copy.deepcopy(init_cfg)
        self.is_init = False
        if pretrained is not None and pretrained is not False:
            load_weights(self, pretrained)
            self.is_init = True

    def has_pretrained_cfg(self) -> bool:
        """Return whether `init_cfg` has a "Pretrained" entry."""
        return any(entry.get("type") == "Pretrained" for entry in iter_dicts(self.init_cfg))

    def init_weights(self) -> None:
        """Apply `init_cfg`, once. Weights that came from `pretrained` stay."""
        if self.is_init:
            return
        entries = [self.init_cfg] if isinstance(self.init_cfg, Mapping) else self.init_cfg or []
        initialize(self, [entry for entry in entries if entry.get("type") != "Pretrained"])
        for entry in entries:
            if entry.get("type") == "Pretrained":
                if entry.get("checkpoint") is None:
                    raise InputError(
                        f"The backbone's init_cfg {dict(entry)} names no checkpoint. Give "
                        "checkpoint=SOURCE, or init_cfg=None to train from scratch."
                    )
                load_weights(self, entry["checkpoint"], prefix=entry.get("prefix"))
        self.is_init = True


class _RegisteredSwin(PretrainedMixin, Swin):
    def __init__(
        self,
        arch: str = "tiny",
        *,
        pretrained: WeightsSource | bool | None = None,
        init_cfg: InitConfig = None,
        convert_weights: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(arch, **options)
        self.load_pretrained(pretrained, init_cfg)

    def report_backend(self, choice: BackendChoice) -> None:
        if not torch.compiler.is_compiling():
            log_once(f"{type(self).__name__} runs on {choice}.")


@MODELS.register_module()
class SwinBackbone(_RegisteredSwin):
    """Swin as a feature pyramid: images (B, 3, H, W) to NCHW maps at strides 4, 8, 16 and 32.

    Args:
        arch: "tiny", "small", "base" or "large".
        pretrained: True for the architecture's ImageNet weights, or a path, URL, hub id or state
            dict. Loads now, and takes precedence over `init_cfg`.
        init_cfg: `dict(type="Pretrained", checkpoint=...)`. Loads in `init_weights()`.
        convert_weights: has no effect, since checkpoints are recognized by their keys.
        backend: "auto", "reference", "sdpa" or "triton".
        **options: the arguments of mmdet's Swin (see `SwinSpec`), which override `arch`.
    """


@MODELS.register_module()
class SwinV2Backbone(_RegisteredSwin, SwinV2):
    """SwinV2, with the arguments of `SwinBackbone` and `pretrained_window_sizes`.

    `arch` may also be "huge" or "giant", which have no ImageNet classifier weights.
    """


@MODELS.register_module()
class PyramidBackbone(PretrainedMixin, FeaturePyramid):
    """Any timm network by name, as a `FeaturePyramid` that loads weights as `SwinBackbone` does."""

    def __init__(
        self,
        network: str | Mapping[str, Any],
        *,
        pretrained: WeightsSource | bool | None = None,
        init_cfg: InitConfig = None,
        **options: Any,
    ) -> None:
        super().__init__(network, **options)
        self.load_pretrained(pretrained, init_cfg)

    def init_weights(self) -> None:
        if not (self.is_init or self.has_pretrained_cfg() or self.timm_name):
            self.network.init_weights()
        super().init_weights()

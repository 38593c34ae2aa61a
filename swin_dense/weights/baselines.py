"""Strict loading for the baseline backbones: ResNet, PVT and timm's networks."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..backbones.feature_pyramid import FeaturePyramid
from ..errors import InputError, format_truncated_list
from ..utils.logging import suppress_logging
from .adapt import change_input_channels

# timm's names for a stem of three convolutions, and OpenMMLab's.
_DEEP_STEM = ((r"^conv1\.(\d)\.", r"stem.\1."), (r"^bn1\.", "stem.7."))
MISMATCH_HINT = "Give the weights of this architecture, or change the backbone to match the file."


def adapt_baseline_weights(
    backbone: nn.Module, tensors: Mapping[str, Tensor], name: str, prefix: str | None
) -> dict[str, Tensor]:
    """Return a complete state dict for `backbone`, from its library's or mmengine's layout.

    Args:
        name: the source of `tensors`, for error messages.
        prefix: the backbone's key prefix in a whole model; "backbone" by default.
    """
    prefix = (prefix or "backbone").removesuffix(".") + "."
    prefixed = {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}
    source = prefixed or dict(tensors)
    if not isinstance(backbone, FeaturePyramid):
        source = _convert_resnet(source)
    elif not any(key.startswith("network.") for key in source):
        source = (
            _convert_timm(backbone, source, name) if backbone.timm_name else _convert_pvt(source)
        )
        source = {f"network.{key}": value for key, value in source.items()}

    state = backbone.state_dict()
    stem = next(key for key, value in state.items() if value.dim() == 4)
    if stem in source and source[stem].dim() == 4 and source[stem].shape[1] != state[stem].shape[1]:
        source[stem] = change_input_channels(source[stem], state[stem].shape[1])
    mismatches = {
        "would stay random": [k for k in state if k not in source and "num_batches" not in k],
        "would be dropped": [key for key in source if key not in state],
        "would change shape": [
            k for k in state if k in source and source[k].shape != state[k].shape
        ],
    }
    for problem, keys in mismatches.items():
        if keys:
            raise InputError(
                f"Cannot load {name} into this {type(backbone).__name__}: "
                f"{format_truncated_list(keys)} {problem}. " + MISMATCH_HINT
            )
    return state | source


def _convert_resnet(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for old, new in _DEEP_STEM if "conv1.0.weight" in tensors else ():
        tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
    return {key: value for key, value in tensors.items() if not key.startswith("fc.")}


def _convert_pvt(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from mmdet.models.backbones.pvt import pvt_convert

    is_original = any(key.startswith("patch_embed1.") for key in tensors)
    return pvt_convert(tensors) if is_original else tensors


def _convert_timm(
    backbone: FeaturePyramid, tensors: dict[str, Tensor], name: str
) -> dict[str, Tensor]:
    # timm loads strictly only with a classifier layer, so add a placeholder for it.
    with torch.device("meta"):
        classifier = backbone.create_timm()
    layers = classifier.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{layer}." for layer in ([layers] if isinstance(layers, str) else layers))
    tensors = {key: value for key, value in tensors.items() if not key.startswith(prefixes)}
    tensors |= {
        k: torch.zeros(v.shape)
        for k, v in classifier.state_dict().items()
        if k.startswith(prefixes)
    }
    try:
        backbone.create_timm(tensors)
    except (RuntimeError, KeyError, AssertionError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot load {name} into timm's {backbone.timm_name}: {cause}... {MISMATCH_HINT}"
        ) from None
    options = {
        "num_classes": 0,
        "out_indices": backbone.feature_indices,
        **backbone.extractor_options,
    }
    with suppress_logging():
        return backbone.create_timm(tensors, **options).state_dict()

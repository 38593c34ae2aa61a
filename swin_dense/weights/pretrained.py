"""The ImageNet weights on the Hugging Face hub. Swin's expect RGB with ImageNet's mean and std."""

from typing import Any

from ..backbones.spec import SwinSpec, SwinV2Spec
from ..errors import InputError

# Architecture, then window, to the repository under timm/.
_SWIN = {
    "tiny": {7: "swin_tiny_patch4_window7_224.ms_in1k"},
    "small": {7: "swin_small_patch4_window7_224.ms_in1k"},
    "base": {
        7: "swin_base_patch4_window7_224.ms_in1k",
        12: "swin_base_patch4_window12_384.ms_in1k",
    },
    "large": {
        7: "swin_large_patch4_window7_224.ms_in22k",
        12: "swin_large_patch4_window12_384.ms_in22k",
    },
}
_SWIN_V2 = {
    "tiny": {8: "swinv2_tiny_window8_256.ms_in1k", 16: "swinv2_tiny_window16_256.ms_in1k"},
    "small": {8: "swinv2_small_window8_256.ms_in1k", 16: "swinv2_small_window16_256.ms_in1k"},
    "base": {
        8: "swinv2_base_window8_256.ms_in1k",
        12: "swinv2_base_window12_192.ms_in22k",
        16: "swinv2_base_window16_256.ms_in1k",
        24: "swinv2_base_window12to24_192to384.ms_in22k_ft_in1k",
    },
    "large": {
        12: "swinv2_large_window12_192.ms_in22k",
        16: "swinv2_large_window12to16_192to256.ms_in22k_ft_in1k",
        24: "swinv2_large_window12to24_192to384.ms_in22k_ft_in1k",
    },
}


def get_default_weights(backbone: Any) -> str:
    """Return the hub id that `pretrained=True` resolves to."""
    if hasattr(backbone, "spec"):
        return get_imagenet_weights(backbone.spec)
    pretrained_cfg = getattr(getattr(backbone, "network", None), "pretrained_cfg", {})
    if not pretrained_cfg.get("hf_hub_id"):
        raise InputError("The hub has no weights for this network. Give a checkpoint of your own.")
    return pretrained_cfg["hf_hub_id"]


def get_imagenet_weights(spec: SwinSpec) -> str:
    """Return the hub id of the weights with the size of `spec` and the closest window."""
    table = _SWIN_V2 if isinstance(spec, SwinV2Spec) else _SWIN
    if (arch := get_arch_name(spec.embed_dims, tuple(spec.depths[:4]))) not in table:
        raise InputError(
            f"No ImageNet weights are published for embed_dims={spec.embed_dims} and depths="
            f"{tuple(spec.depths)}. Use arch {', '.join(table)}, give a checkpoint of your own, "
            "or train from scratch with pretrained=None."
        )
    window = min(table[arch], key=lambda published: abs(published - spec.window_size))
    return f"timm/{table[arch][window]}"


def get_arch_name(width: int, depths: tuple[int, ...]) -> str | None:
    """Return the `arch` with this embedding width and these depths, or None."""
    for name, size in SwinV2Spec.architectures.items():
        if (size["embed_dims"], size["depths"]) == (width, depths):
            return name
    return None

"""Descriptions of a checkpoint's architecture, for error messages."""

import re
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from ..errors import format_truncated_list
from .converters import convert_state_dict, is_v2
from .pretrained import get_arch_name

_OTHER_NETWORKS = {
    "layer1.0.conv1.weight": "a ResNet",
    "cls_token": "a Vision Transformer",
    "patch_embed1.proj.weight": "a Pyramid Vision Transformer",
    "downsample_layers.0.0.weight": "a ConvNeXt",
}
_HEADS = {
    "roi_head.mask_head.": "a detector with masks",
    "bbox_head.": "a detector",
    "roi_head.": "a detector",
    "decode_head.": "a segmenter",
    "panoptic_head.": "a segmenter",
}


def describe_state_dict(tensors: Mapping[str, Tensor]) -> str:
    """Return a phrase that names the backbone and the task of `tensors`."""
    if converted := convert_state_dict(tensors):
        network = f"{describe_swin(converted.tensors)} in the {converted.layout} layout"
    else:
        names = (n for end, n in _OTHER_NETWORKS.items() if any(k.endswith(end) for k in tensors))
        network = next(names, f"another network (keys {format_truncated_list(list(tensors))})")
    for prefix, model in _HEADS.items():
        if any(key.startswith(prefix) for key in tensors):
            return f"{model} on {network}"
    return f"{network}, without detection or segmentation heads"


def describe_swin(tensors: Mapping[str, Tensor]) -> str:
    """Return the class and size of a backbone in mmdet's layout."""
    blocks = {
        m.groups() for key in tensors if (m := re.match(r"stages\.(\d+)\.blocks\.(\d+)", key))
    }
    depths = tuple(n for _, n in sorted(Counter(int(stage) for stage, _ in blocks).items()))
    width = len(tensors["patch_embed.projection.weight"])
    arch = get_arch_name(width, depths)
    size = f"arch={arch!r}" if arch else f"embed_dims={width}, depths={depths}"
    return f"{'SwinV2' if is_v2(tensors) else 'Swin'}Backbone({size})"

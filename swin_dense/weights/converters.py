"""Conversion of every library's Swin checkpoint to mmdet's key names and channel order."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, format_truncated_list

# The patch embedding's name identifies both the library and the backbone's prefix.
_STEMS = {
    "patch_embed.projection.weight": "OpenMMLab",
    "patch_embed.proj.weight": "official",
    "features.0.0.weight": "torchvision",
    "embeddings.patch_embeddings.projection.weight": "transformers",
}
# If a file contains several copies (MoBY's momentum encoder, an EMA), these mark the trained one.
_PREFERRED_PREFIXES = ("", "backbone.", "encoder.")

_OFFICIAL_RENAMES = (
    (r"^patch_embed\.proj\.", "patch_embed.projection."),
    (r"^layers[._]", "stages."),
    (r"\.attn\.", ".attn.w_msa."),
    (r"\.mlp\.(fc1|0)\.", ".ffn.layers.0.0."),
    (r"\.mlp\.(fc2|3)\.", ".ffn.layers.1."),
    (r"\.rpe_mlp\.", ".cpb_mlp."),
)
_TRANSFORMERS_RENAMES = (
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.position_embeddings$", "absolute_pos_embed"),
    (r"^embeddings\.mask_token$", "mask_token"),
    (r"^encoder\.", ""),
    (r"^(swin\.)?layernorm\.", "norm."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(self\.|relative_position_bias\.)?", ".attn."),
    (r"\.attn\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.continuous_position_bias_mlp\.", ".cpb_mlp."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
)
# Classifiers with their final norm, SimMIM's mask token, and derived buffers.
_DROPPED = re.compile(
    r"^(head|classifier|norm)\.|^mask_token$|\.(relative_position_index|attn_mask)$"
)


class ConvertedWeights(NamedTuple):
    tensors: dict[str, Tensor]
    layout: str
    prefix: str


def convert_state_dict(
    tensors: Mapping[str, Tensor], prefix: str | None = None
) -> ConvertedWeights | None:
    """Return the Swin backbone in `tensors` in mmdet's layout, or None if there is none.

    Args:
        prefix: consider only backbones whose keys start with it.
    """
    stems = {
        key.removesuffix(stem): layout
        for key in tensors
        for stem, layout in _STEMS.items()
        if key == stem or key.endswith(f".{stem}")
    }
    if prefix is not None:
        stems = {root: layout for root, layout in stems.items() if root.startswith(prefix)}
    if not stems:
        return None
    prefixes = [root for root in stems if root in _PREFERRED_PREFIXES] or list(stems)
    if len(prefixes) > 1:
        raise InputError(
            f"The checkpoint contains several backbones ({format_truncated_list(prefixes)}). "
            "Choose one with prefix=, in init_cfg or load_weights."
        )
    prefix, layout = prefixes[0], stems[prefixes[0]]
    state = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    if layout == "torchvision":
        state = {_rename_torchvision_key(key): value for key, value in state.items()}
    elif layout == "transformers":
        state = _join_qkv(_rename_keys(state, _TRANSFORMERS_RENAMES))
        state = {key: value for key, value in state.items() if "hidden_states_norms" not in key}
        state |= _extract_output_norms(tensors)
    if layout != "OpenMMLab":
        state = _rename_keys(state, _OFFICIAL_RENAMES)
    merging_keys = [key for key in state if ".downsample." in key]
    if merging_keys and not any("s.0.downsample." in key for key in merging_keys):
        state = {_renumber_downsample_key(key): value for key, value in state.items()}
        layout = "timm" if layout == "official" else layout
    state = {key: value for key, value in state.items() if not _DROPPED.search(key)}
    if not any(re.match(r"stages\..*\.attn\.w_msa\.", key) for key in state):
        return None
    if layout != "OpenMMLab":
        state = _to_unfold_order(state)
    return ConvertedWeights(_split_v2_bias(state) if is_v2(state) else state, layout, prefix)


def convert_head_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the head keys of transformers' UPerNet to mmsegmentation's."""
    if "decode_head.classifier.weight" not in tensors:
        return tensors
    return _rename_keys(
        tensors, ((r"_head\.classifier\.", "_head.conv_seg."), (r"\.batch_norm\.", ".bn."))
    )


def is_v2(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether `tensors` are SwinV2 weights."""
    return any(key.endswith(".logit_scale") for key in tensors)


def _rename_keys(
    tensors: Mapping[str, Tensor], rules: tuple[tuple[str, str], ...]
) -> dict[str, Tensor]:
    renamed = {}
    for key, value in tensors.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    return renamed


def _rename_torchvision_key(key: str) -> str:
    """`features` alternates: the embedding, a stage, its merging, the next stage."""
    if not (match := re.fullmatch(r"features\.(\d+)\.(.*)", key)):
        return key
    index, rest = int(match[1]), match[2]
    if index == 0:
        return "patch_embed." + re.sub(r"^2\.", "norm.", re.sub(r"^0\.", "proj.", rest))
    return f"layers.{(index - 1) // 2}.{'blocks' if index % 2 else 'downsample'}.{rest}"


def _extract_output_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers numbers them from 1, and may store them outside the backbone's prefix."""
    matches = ((re.search(r"hidden_states_norms\.stage(\d)\.(\w+)$", key), key) for key in tensors)
    return {f"norm{int(match[1]) - 1}.{match[2]}": tensors[key] for match, key in matches if match}


def _join_qkv(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    joined = dict(tensors)
    for key in tensors:
        if match := re.fullmatch(r"(.*\.attn)\.q\.(weight|bias)", key):
            q, k, v = (f"{match[1]}.{projection}.{match[2]}" for projection in "qkv")
            if match[2] == "bias" and f"{match[1]}.logit_scale" in tensors:
                joined[k] = torch.zeros_like(joined[q])
            if k in joined and v in joined:
                joined[f"{match[1]}.qkv.{match[2]}"] = torch.cat([joined.pop(x) for x in (q, k, v)])
    return joined


def _split_v2_bias(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """SwinV2's keys have no bias; torchvision stores one and ignores it."""
    split = dict(tensors)
    for key in tensors:
        if key.endswith(".qkv.bias"):
            layer = key.removesuffix("qkv.bias")
            split[f"{layer}q_bias"], _, split[f"{layer}v_bias"] = split.pop(key).chunk(3)
    return split


def _renumber_downsample_key(key: str) -> str:
    return re.sub(r"^stages\.(\d+)(?=\.downsample)", lambda m: f"stages.{int(m[1]) - 1}", key)


def _to_unfold_order(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reorder merging's inputs from (column, row, channel) to (channel, row, column)."""
    # SwinV2's merging norm comes after the reduction, so its channels keep their order.
    pattern = ".downsample.reduction." if is_v2(tensors) else ".downsample."
    return {
        key: value.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
        if pattern in key
        else value
        for key, value in tensors.items()
    }

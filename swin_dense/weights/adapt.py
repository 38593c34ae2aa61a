"""Adapting weights to another window size, image size or channel count."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.attention import compute_log_spaced_coordinates
from .sources import HUB_FILES


def resize_bias_table(table: Tensor, window: int) -> Tensor:
    """Resize ((2m - 1)², heads) to `window` bicubically, as the official code and mmdet do."""
    size = math.isqrt(len(table))
    image = table.float().t().reshape(1, -1, size, size)
    return F.interpolate(image, (2 * window - 1,) * 2, mode="bicubic")[0].flatten(1).t()


def resize_position_embedding(embedding: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Resize (1, n², C), or the official detectors' (1, C, H, W), to (1, tokens, C)."""
    if embedding.dim() == 3:
        embedding = embedding.mT.unflatten(2, (math.isqrt(embedding.shape[1]), -1))
    return F.interpolate(embedding.float(), grid, mode="bicubic").flatten(2).mT


def change_input_channels(weight: Tensor, channels: int) -> Tensor:
    """Repeat the filters, scaled so that an image with equal channels gives the same features."""
    source_channels = weight.shape[1]
    if channels < source_channels:
        return weight.float().sum(dim=1, keepdim=True).repeat(1, channels, 1, 1) / channels
    source_indices = torch.arange(channels) % source_channels
    return weight.float()[:, source_indices] / source_indices.bincount()[source_indices, None, None]


def infer_pretrained_window_sizes(
    tensors: Mapping[str, Tensor], file: Path | None
) -> list[int] | None:
    """Return each stage's SwinV2 pretraining window, from the buffers, config or file name."""
    keys = (f"stages.{n}.blocks.0.attn.w_msa.relative_coords_table" for n in range(len(tensors)))
    tables = [tensors[key] for key in keys if key in tensors]
    windows = [window for table in tables if (window := _infer_window_size(table))]
    if windows and len(windows) == len(tables):
        return windows
    if file is None:
        return None
    name = file.name
    if name in HUB_FILES:
        config_file = file.with_name("config.json")
        config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
        if "window_size" in config:
            default_windows = _get_classifier_windows(config["window_size"], config["image_size"])
            configured = config.get("pretrained_window_sizes") or [0] * 4
            return [
                window or fallback
                for window, fallback in zip(configured, default_windows, strict=False)
            ]
        name = config.get("architecture", file.parent.name)
    if match := re.search(r"(?:window|-w)(\d+)(?:to\d+)?[_-](\d{3})", name):
        return _get_classifier_windows(int(match[1]), int(match[2]))
    return None


def _get_classifier_windows(window: int, image_size: int) -> list[int]:
    """A classifier shrinks its window where the map is smaller."""
    return [min(window, image_size // 2 ** (stage + 2)) for stage in range(4)]


def _infer_window_size(table: Tensor) -> int | None:
    if table.dim() != 4 or not table.isfinite().all():
        return None
    window = (table.shape[1] + 1) // 2
    candidates = {size: compute_log_spaced_coordinates(window, size) for size in range(2, 65)}
    errors = {size: float((value - table.cpu()).abs().max()) for size, value in candidates.items()}
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < 0.01 else None

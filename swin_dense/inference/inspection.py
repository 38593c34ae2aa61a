"""The `inspect` command: a backbone's features, receptive fields and attention on one image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.logging import print_log
from torch import Tensor, nn

from ..backbones.attention_maps import compute_attention_distances, list_blocks
from ..backbones.swin import Swin
from ..config.options import InspectOptions
from ..errors import InputError
from ..ops.sizes import ceil_div
from ..utils.files import VISUALIZATION_TAG, atomic_write, has_tag
from ..visualization import inspection_plots as plots
from ..visualization.plots import save_figure
from .batch import check_output_paths
from .inputs import find_inputs, is_image
from .predictor import Predictor
from .trained_model import TrainedModel

# The backward pass stores the activations of the whole input.
_MAX_INPUT_PIXELS = 2048 * 2048
_PROBE_COUNT = 2
_ARRAYS_FILENAME = "arrays.npz"
_OUTPUT_PATTERNS = (
    *("features.png", "receptive_field.png", _ARRAYS_FILENAME),
    *("attention.png", "attention_distance.png", "attention_stage[0-9].png"),
)


def inspect_checkpoint(options: InspectOptions) -> list[str]:
    """Write the figures and their arrays to `options.out`. Return the file names."""
    output_directory, image_path = Path(options.out), Path(options.image)
    if image_path.is_dir():
        raise InputError(f"{image_path} is a directory. IMAGE must be one image file.")
    image_paths = find_inputs([image_path], is_image).paths
    existing = [path for pattern in _OUTPUT_PATTERNS for path in output_directory.glob(pattern)]
    check_output_paths(existing, image_paths, options.overwrite)
    trained = TrainedModel.from_checkpoint(options.checkpoint, options.config, needs_heads=False)
    trained.task.require_image_task("inspect")
    images, view = _prepare_input(trained, options)
    output_directory.mkdir(parents=True, exist_ok=True)
    figures, arrays = _analyze_backbone(trained.model.backbone, images, view)
    for name, figure in figures.items():
        save_figure(figure, output_directory / name)
    with atomic_write(output_directory / _ARRAYS_FILENAME, ending=".npz") as temp_path:
        np.savez_compressed(temp_path, image=view.image, point=view.point, **arrays)
    # An earlier model's attention figures must not remain beside this model's.
    for path in existing:
        if path.name not in figures and has_tag(path, VISUALIZATION_TAG):
            path.unlink()
    return [*figures, _ARRAYS_FILENAME]


def compute_receptive_field(
    images: Tensor, features: Tensor, row: int, column: int, probe_count: int = _PROBE_COUNT
) -> Tensor:
    """Estimate the norm of the Jacobian of `features[0, :, row, column]` at each pixel: (H, W).

    The squared gradient of a sum of channels with random signs is an unbiased estimate of the
    squared norm. The usual unsigned sum is constant after a LayerNorm, so its gradient vanishes.
    """
    vector, generator = features[0, :, row, column], torch.Generator().manual_seed(0)
    total = torch.zeros_like(images[0, 0])
    for signs in 2 * torch.randint(2, (probe_count, len(vector)), generator=generator) - 1:
        (gradient,) = torch.autograd.grad(vector, images, signs.to(vector), retain_graph=True)
        total += gradient[0].square().sum(0)
    return (total / probe_count).sqrt()


def compute_principal_colors(features: Tensor) -> np.ndarray:
    """Return the first three principal components of standardized (C, H, W) as RGB (H, W, 3)."""
    tokens = features.flatten(1).T.float().cpu()
    # Otherwise a transformer's few channels with very large activations would hide the others.
    tokens = (tokens - tokens.mean(0)) / tokens.std(0, correction=0).clamp(min=1e-6)
    _, components = torch.linalg.eigh(tokens.T @ tokens)
    colors = (tokens @ components.flip(1)[:, :3]).numpy()
    colors = np.pad(colors, ((0, 0), (0, 3 - colors.shape[1])))
    low, high = np.percentile(colors, (1, 99), axis=0)
    return ((colors - low) / (high - low).clip(1e-12)).clip(0, 1).reshape(*features.shape[1:], 3)


def _prepare_input(trained: TrainedModel, options: InspectOptions) -> tuple[Tensor, plots.View]:
    """Return the backbone's input (1, C, H, W), and its pixels with the point's position."""
    predictor = Predictor(trained, device=options.device, tile=options.tile, cuda_graphs=False)
    original, item = predictor.prepare(options.image)
    height, width = original.shape[:2]
    x, y = options.point or (width // 2, height // 2)
    if x >= width or y >= height:
        raise InputError(f"--point {x} {y} is outside {options.image}, which is {width}x{height}.")
    pixels, metainfo = item["inputs"], item["data_samples"].metainfo
    # The inverse of how each toolbox maps its predictions to the original image.
    scale_x, scale_y = metainfo.get("scale_factor", (1, 1))
    if trained.task.name == "segmentation":
        scale_x, scale_y = pixels.shape[2] / width, pixels.shape[1] / height
    border_top, _, border_left, _ = metainfo.get("border", (0, 0, 0, 0))
    row, column = int((y + 0.5) * scale_y + border_top), int((x + 0.5) * scale_x + border_left)

    crop_height, crop_width = _get_crop_size(trained, options.tile) or pixels.shape[1:]
    top = max(0, min(row - crop_height // 2, pixels.shape[1] - crop_height))
    left = max(0, min(column - crop_width // 2, pixels.shape[2] - crop_width))
    pixels = pixels[:, top : top + crop_height, left : left + crop_width]
    size = f"{pixels.shape[2]}x{pixels.shape[1]}"
    if pixels[0].numel() > _MAX_INPUT_PIXELS:
        raise InputError(
            f"The model's input for {options.image} is {size}, above the limit of "
            f"{_MAX_INPUT_PIXELS:,} pixels. Use --tile 1024 to inspect a crop around the point."
        )
    point = column - left, row - top
    print_log(f"The model's input is {size}. The point {x, y} is {point} in it.", logger="current")
    batch = trained.model.data_preprocessor(pseudo_collate([item | {"inputs": pixels}]), False)
    image = trained.image_format.to_rgb(pixels.permute(1, 2, 0).clamp(0, 255).contiguous().numpy())
    return batch["inputs"], plots.View(image, point)


def _get_crop_size(trained: TrainedModel, tile: int | None) -> Sequence[int] | None:
    """Return the height and width of the crops in which the model predicts, if it does."""
    if tile := tile or trained.metadata.flags["tile"]:
        return tile, tile
    test_cfg = trained.config.model.get("test_cfg")
    is_sliding = isinstance(test_cfg, dict) and test_cfg.get("mode") == "slide"
    return test_cfg["crop_size"] if is_sliding else None


def _analyze_backbone(
    backbone: nn.Module, images: Tensor, view: plots.View
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the figures by file name, and the arrays by name."""
    if isinstance(backbone, Swin):
        # Each stage needs several backward passes over one graph.
        backbone.backend = "sdpa"
    stages = _analyze_stages(backbone, images, view)
    figures = {
        "features.png": plots.plot_features(view, stages),
        "receptive_field.png": plots.plot_receptive_fields(view, stages),
    }
    arrays = {f"receptive_field_stage{item.stage}": item.receptive_field for item in stages}
    if not isinstance(backbone, Swin):
        message = "Attention is drawn only for SwinBackbone and SwinV2Backbone"
        print_log(f"{message}; this backbone is {type(backbone).__name__}.", logger="current")
        return figures, arrays
    maps = backbone.get_attention_maps(images, view.point)
    distances = compute_attention_distances(backbone, images)
    blocks = [
        plots.BlockResult(info, *(tensor[0].numpy(force=True) for tensor in tensors))
        for info, *tensors in zip(list_blocks(backbone), maps, distances, strict=True)
    ]
    figures["attention.png"] = plots.plot_mean_attention(view, blocks)
    figures["attention_distance.png"] = plots.plot_attention_distances(blocks)
    for stage in sorted({block.info.stage for block in blocks}):
        stage_blocks = [block for block in blocks if block.info.stage == stage]
        figures[f"attention_stage{stage}.png"] = plots.plot_head_attention(view, stage_blocks)
    for info, probabilities, head_distances in blocks:
        suffix = f"stage{info.stage}_block{info.block}"
        arrays |= {f"attention_{suffix}": probabilities, f"distance_{suffix}": head_distances}
    return figures, arrays


def _analyze_stages(backbone: Any, images: Tensor, view: plots.View) -> list[plots.StageResult]:
    images = images.detach().requires_grad_()
    outputs, (x, y), (height, width) = backbone(images), view.point, view.image.shape[:2]
    # Some backbones count blocks in `out_indices`, and not stages.
    indices = backbone.out_indices if isinstance(backbone, Swin) else range(len(outputs))
    strides = getattr(backbone, "out_strides", None) or [
        _estimate_stride(images.shape[3], features.shape[3]) for features in outputs
    ]
    results = []
    for stage, stride, features in zip(indices, strides, outputs, strict=True):
        if not features.isfinite().all():
            raise InputError(f"The backbone's features at stage {stage} are not finite.")
        row = min(int(y // stride), features.shape[2] - 1)
        column = min(int(x // stride), features.shape[3] - 1)
        field = compute_receptive_field(images, features, row, column)[:height, :width]
        unpadded = features[0, :, : math.ceil(height / stride), : math.ceil(width / stride)]
        colors = compute_principal_colors(unpadded.detach())
        results.append(plots.StageResult(stage, stride, colors, field.numpy(force=True)))
    return results


def _estimate_stride(image_length: int, map_length: int) -> float:
    """Return the power of two that gives `map_length` by rounding up, or else the exact ratio."""
    stride = 2 ** max(0, round(math.log2(image_length / map_length)))
    return stride if ceil_div(image_length, stride) == map_length else image_length / map_length

"""The attention probabilities of Swin's blocks, on the grids of their stages."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..ops.modes import promote_to_float32
from ..ops.reference import (
    compute_probabilities,
    compute_region_ids,
    partition_windows,
    split_heads,
)
from .attention import WindowAttention

if TYPE_CHECKING:
    from .swin import Swin

# The number of probabilities that `compute_attention_distances` computes at once, per image.
_CHUNK_SIZE = 2**22


class BlockInfo(NamedTuple):
    """The block `stages[stage].blocks[block]`. `stride` is in pixels, and the others in tokens."""

    stage: int
    block: int
    stride: int
    window: int
    shift: int


def list_blocks(backbone: "Swin") -> list[BlockInfo]:
    """Return the blocks that a forward pass runs, in order."""
    strides = backbone.spec.total_strides
    return [
        BlockInfo(stage, index, strides[stage], block.attention.window, block.attention.shift)
        for stage in range(backbone.out_indices[-1] + 1)
        for index, block in enumerate(backbone.stages[stage].blocks)
    ]


def compute_attention_maps(
    backbone: "Swin", images: Tensor, point: tuple[float, float]
) -> list[Tensor]:
    """Implement `Swin.get_attention_maps`."""
    image_height, image_width = images.shape[-2:]
    try:
        x, y = map(float, point)
    except (TypeError, ValueError):
        raise InputError(f"point must be two numbers (x, y), not {point!r}.") from None
    if not (0 <= x < image_width and 0 <= y < image_height):
        raise InputError(
            f"point=({x:g}, {y:g}) is outside the images: expected 0 <= x < {image_width} and "
            f"0 <= y < {image_height}."
        )

    def compute_map(info: BlockInfo, layer: WindowAttention, tokens: Tensor) -> Tensor:
        windows, (height, width) = _Windows(layer, tokens), tokens.shape[1:3]
        query = int(y // info.stride) * width + int(x // info.stride)
        window_index, offset = (windows.token_indices == query).nonzero()[0].tolist()
        selection = slice(window_index, window_index + 1)
        probabilities = windows.compute_probabilities(selection)[:, 0, :, offset]
        keys = windows.token_indices[window_index]
        result = probabilities.new_zeros(*probabilities.shape[:2], height * width)
        result[..., keys[keys >= 0]] = probabilities[..., keys >= 0]
        return result.unflatten(-1, (height, width))

    return _map_attention_inputs(backbone, images, compute_map)


def compute_attention_distances(backbone: "Swin", images: Tensor) -> list[Tensor]:
    """Return each block's mean attention distance (B, heads), in pixels of `images`.

    It is the mean distance between a query and a key, weighted by their attention probability,
    over all pairs in which neither token is padding.
    """

    def compute_distance(info: BlockInfo, layer: WindowAttention, tokens: Tensor) -> Tensor:
        windows, width = _Windows(layer, tokens), tokens.shape[2]
        step = max(1, _CHUNK_SIZE // (backbone.spec.num_heads[info.stage] * info.window**4))
        totals: Any = 0
        for start in range(0, len(windows.token_indices), step):
            indices = windows.token_indices[selection := slice(start, start + step)]
            rows, columns = (indices // width).float(), (indices % width).float()
            distances = torch.hypot(*(v[:, :, None] - v[:, None] for v in (rows, columns)))
            is_real = (indices[:, :, None] >= 0) & (indices[:, None] >= 0)
            weights = windows.compute_probabilities(selection) * is_real[:, None]
            sums = [values.sum((1, 3, 4)) for values in (weights * distances[:, None], weights)]
            totals = totals + torch.stack(sums)
        return info.stride * totals[0] / totals[1]

    return _map_attention_inputs(backbone, images, compute_distance)


class _Windows:
    """The windows of `layer` over its input `tokens` (B, H, W, C).

    Attributes:
        token_indices: (windows, M²), into the flattened H x W grid. Padding has the index -1.
    """

    def __init__(self, layer: WindowAttention, tokens: Tensor) -> None:
        self.layer, self.tokens = layer, tokens.flatten(1, 2)
        (height, width), grid = tokens.shape[1:3], (layer.window, layer.shift)
        indices = torch.arange(height * width, device=tokens.device).view(1, height, width, 1)
        self.token_indices = partition_windows(indices, *grid, fill=-1)[0, :, :, 0]
        self.regions = compute_region_ids(height, width, *grid, tokens.device)

    def compute_probabilities(self, selection: slice) -> Tensor:
        """Return (B, windows, heads, queries, keys) for the windows in `selection`."""
        indices = self.token_indices[selection]
        tokens = self.tokens[:, indices].masked_fill(indices[..., None] < 0, 0)
        qkv, terms = self.layer.project_tokens(tokens)
        q, k, _ = split_heads(qkv, terms.heads)
        probabilities = compute_probabilities(q, k, terms, self.regions[selection])
        return promote_to_float32(probabilities)


@torch.no_grad()
def _map_attention_inputs(
    backbone: "Swin",
    images: Tensor,
    function: Callable[[BlockInfo, WindowAttention, Tensor], Tensor],
) -> list[Tensor]:
    """Run `backbone` in evaluation mode. Return `function` of each attention layer's input."""
    results = []

    def record_result(info: BlockInfo, layer: WindowAttention, inputs: tuple[Tensor]) -> None:
        results.append(function(info, layer, *inputs))

    with contextlib.ExitStack() as stack:
        for module in backbone.modules():
            stack.callback(setattr, module, "training", module.training)
        # With hooks, every backend calls the attention layers as modules.
        for info in list_blocks(backbone):
            layer = backbone.stages[info.stage].blocks[info.block].attention
            hook = functools.partial(record_result, info)
            stack.enter_context(layer.register_forward_pre_hook(hook))
        backbone.eval().forward(images)
    return results

"""The Erwin backbone: a U-Net of ball attention."""

import math
from collections.abc import Sequence

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError
from . import ball_tree
from .layers import Block, Coarsening, Linear, MessagePassing, Refinement, Stage
from .neighbors import find_nearest_neighbors


@MODELS.register_module()
class Erwin(nn.Module):
    """Maps features (N, in_channels) and positions (N, 2 or 3) to (N, widths[0]), in that order.

    Args:
        widths, depths, heads, ball_sizes: for each level of the encoder, the bottleneck last.
        strides, decoder_depths: for each level but the last. A stride of 1 keeps the points.
        rotation: in degrees, of the tree that odd blocks use; 0 for none.
        message_rounds, neighbours: of the embedding, on the k-nearest-neighbor graph.
    """

    def __init__(
        self,
        in_channels: int,
        dimensions: int = 3,
        widths: Sequence[int] = (64, 64),
        depths: Sequence[int] = (6, 6),
        heads: Sequence[int] = (8, 8),
        ball_sizes: Sequence[int] = (256, 256),
        strides: Sequence[int] = (1,),
        decoder_depths: Sequence[int] = (6,),
        rotation: float = 45.0,
        message_rounds: int = 3,
        neighbours: int = 8,
        mlp_ratio: int = 4,
    ) -> None:
        super().__init__()
        _check_levels(dimensions, widths, depths, heads, ball_sizes, strides, decoder_depths)
        self.in_channels, self.dimensions, self.out_channels = in_channels, dimensions, widths[0]
        self.ball_sizes, self.strides = tuple(ball_sizes), tuple(strides)
        self.rotation, self.neighbours = rotation, neighbours
        self.min_size = max(ball * math.prod(strides[:n]) for n, ball in enumerate(ball_sizes))

        def build_stage(level: int, depth: int) -> Stage:
            sizes = widths[level], heads[level], ball_sizes[level], dimensions, mlp_ratio
            return Stage(Block(*sizes) for _ in range(depth))

        self.embed = Linear(in_channels, widths[0])
        self.rounds = nn.ModuleList(
            MessagePassing(widths[0], dimensions) for _ in range(message_rounds)
        )
        self.encoder = nn.ModuleList(build_stage(*pair) for pair in enumerate(depths))
        self.decoder = nn.ModuleList(build_stage(*pair) for pair in enumerate(decoder_depths))
        steps = {
            str(level): (widths[level], widths[level + 1], stride, dimensions)
            for level, stride in enumerate(strides)
            if stride > 1
        }
        self.coarsen = nn.ModuleDict({level: Coarsening(*s) for level, s in steps.items()})
        self.refine = nn.ModuleDict({level: Refinement(*s) for level, s in steps.items()})

    def forward(self, features: Tensor, positions: Tensor, batch: Tensor | None = None) -> Tensor:
        """`batch` (N,) is each point's cloud index, in any order. The default is one cloud."""
        self._check_inputs(features, positions, batch)
        positions = positions.detach().to(torch.promote_types(positions.dtype, torch.float32))
        if batch is None:
            batch = torch.zeros(len(positions), dtype=torch.long, device=positions.device)
        unique, inverse = ball_tree.find_unique_points(positions, batch)
        counts = batch[unique].unique_consecutive(return_counts=True)[1].tolist()
        positions = positions[unique]
        order, levels = self.build_levels(positions, counts)

        # Coincident points are processed as their mean, and each keeps its residual.
        embedded = self.embed(features).to(self.embed.weight.dtype)
        x = embedded.new_zeros(len(unique), self.out_channels).index_add_(0, inverse, embedded)
        x = x / inverse.bincount()[:, None]
        residual = embedded - x.index_select(0, inverse) if len(unique) < len(inverse) else 0
        if self.rounds:
            graph = find_nearest_neighbors(positions, counts, self.neighbours)
            for message_passing in self.rounds:
                x = message_passing(x, positions, graph)
        x = self._run_u_net(x.index_select(0, order), levels)
        slots = torch.arange(len(order), device=order.device)
        first_copy = torch.empty_like(unique).scatter_reduce_(
            0, order, slots, "amin", include_self=False
        )
        return x.index_select(0, first_copy[inverse]) + residual

    def build_levels(
        self, positions: Tensor, counts: Sequence[int]
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor | None]]]:
        """Return the tree order of the points, and each level's positions and rotated order."""
        order, sizes = ball_tree.build_trees(positions, counts, self.min_size)
        positions, levels = positions[order], []
        rotated, last_ball = None, None
        with torch.autocast(positions.device.type, enabled=False):
            for ball, stride in zip(self.ball_sizes, (1, *self.strides), strict=True):
                positions = positions.unflatten(0, (-1, stride)).mean(1)
                sizes = [size // stride for size in sizes]
                if self.rotation and (stride > 1 or ball != last_ball):
                    rotated = ball_tree.compute_rotated_order(positions, sizes, self.rotation, ball)
                    last_ball = ball
                levels.append((positions, rotated))
        return order, levels

    def _run_u_net(self, x: Tensor, levels: list[tuple[Tensor, Tensor | None]]) -> Tensor:
        skips = {}
        for level, (stage, (positions, rotated)) in enumerate(
            zip(self.encoder, levels, strict=True)
        ):
            x = stage(x, positions, rotated)
            if str(level) in self.coarsen:
                skips[level], x = x, self.coarsen[str(level)](x, positions)
        for level in reversed(range(len(self.decoder))):
            if level in skips:
                x = self.refine[str(level)](x, skips.pop(level), levels[level][0])
            x = self.decoder[level](x, *levels[level])
        return x

    def _check_inputs(self, features: Tensor, positions: Tensor, batch: Tensor | None) -> None:
        count = len(positions)
        shapes = tuple(features.shape), tuple(positions.shape)
        if shapes != ((count, self.in_channels), (count, self.dimensions)) or not count:
            raise InputError(
                f"Erwin expects features (N, {self.in_channels}) and positions (N, "
                f"{self.dimensions}) of at least one point, and got {shapes[0]} and {shapes[1]}."
            )
        if batch is not None and batch.shape != (count,):
            raise InputError(f"batch has the shape {tuple(batch.shape)}, for {count} points.")
        if not positions.isfinite().all():
            raise InputError("Some positions are NaN or infinite. Remove those points.")


def _check_levels(
    dimensions: int,
    widths: Sequence[int],
    depths: Sequence[int],
    heads: Sequence[int],
    ball_sizes: Sequence[int],
    strides: Sequence[int],
    decoder_depths: Sequence[int],
) -> None:
    lengths = {len(widths), len(depths), len(heads), len(ball_sizes)}
    if len(lengths | {len(strides) + 1, len(decoder_depths) + 1}) > 1:
        raise InputError(
            "Erwin needs as many widths, depths, heads and ball_sizes as it has levels, and one "
            "fewer of strides and decoder_depths."
        )
    if dimensions not in (2, 3):
        raise InputError(f"Erwin works in 2 or 3 dimensions, not {dimensions}.")
    if any(size < 1 or size != ball_tree.get_padded_size(size) for size in (*ball_sizes, *strides)):
        raise InputError(f"ball_sizes {ball_sizes} and strides {strides} must be powers of two.")
    if any(width % count for width, count in zip(widths, heads, strict=True)):
        raise InputError(f"The heads {heads} must divide the widths {widths}.")
    if any(stride == 1 and widths[n] != widths[n + 1] for n, stride in enumerate(strides)):
        raise InputError(f"The widths {widths} can change only where the stride is above 1.")

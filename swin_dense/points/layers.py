"""Erwin's layers. Features are (N, C) and positions (N, D), both in tree order."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.cpu.linear import linear

# Points per chunk: the cache size on a CPU, and enough to saturate a GPU.
_CPU_POINTS, _GPU_POINTS = 1024, 65536


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _get_chunk_size(x: Tensor, multiple: int = 1) -> int:
    return max(_CPU_POINTS if x.is_cpu else _GPU_POINTS, multiple)


def compute_group_offsets(positions: Tensor, length: int) -> Tensor:
    """Return each point's offset from the mean of its group: (N / length, length, D)."""
    groups = positions.unflatten(0, (-1, length))
    return groups - groups.mean(1, keepdim=True)


class BallAttention(nn.Module):
    """Attention within each ball, with the points' offsets added and a bias for distance."""

    def __init__(self, width: int, heads: int, ball_size: int, dimensions: int) -> None:
        super().__init__()
        self.heads, self.ball_size = heads, ball_size
        self.position = Linear(dimensions, width)
        self.qkv, self.proj = Linear(width, 3 * width), Linear(width, width)
        self.distance_weight = nn.Parameter(-1 + 0.01 * torch.randn(heads, 1, 1))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        offsets = compute_group_offsets(positions, self.ball_size).to(self.distance_weight.dtype)
        qkv = self.qkv(x.unflatten(0, (-1, self.ball_size)) + self.position(offsets))
        q, k, v = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self.distance_weight * _compute_distances(offsets)[:, None]
        output = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        return self.proj(output.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    """Ball attention and a SwiGLU, each a pre-norm residual branch."""

    def __init__(
        self, width: int, heads: int, ball_size: int, dimensions: int, mlp_ratio: int
    ) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.attention = BallAttention(width, heads, ball_size, dimensions)
        self.expand = Linear(width, 2 * mlp_ratio * width)
        self.shrink = Linear(mlp_ratio * width, width)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        step = _get_chunk_size(x, self.attention.ball_size)
        return torch.cat(list(map(self._forward_chunk, x.split(step), positions.split(step))))

    def _forward_chunk(self, x: Tensor, positions: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), positions)
        gate, value = self.expand(self.norm2(x)).chunk(2, dim=1)
        return x + self.shrink(F.silu(gate) * value)


class Stage(nn.ModuleList):
    """Blocks of one width. Odd ones attend within the balls of the rotated tree."""

    def forward(self, x: Tensor, positions: Tensor, rotated: Tensor | None) -> Tensor:
        for index, block in enumerate(self):
            if index % 2 and rotated is not None:
                moved = block(x.index_select(0, rotated), positions[rotated])
                x = torch.empty_like(moved).index_copy_(0, rotated, moved)
            else:
                x = block(x, positions)
        return x


class Coarsening(nn.Module):
    """Each run of `stride` points becomes one, from their features and offsets."""

    def __init__(self, width: int, coarse_width: int, stride: int, dimensions: int) -> None:
        super().__init__()
        self.stride = stride
        self.proj = Linear(stride * (width + dimensions), coarse_width)
        self.norm = nn.BatchNorm1d(coarse_width)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        offsets = compute_group_offsets(positions, self.stride).to(x.dtype)
        groups = torch.cat([x.unflatten(0, (-1, self.stride)), offsets], dim=2)
        return self.norm(self.proj(groups.flatten(1))).to(x.dtype)


class Refinement(nn.Module):
    """A parent gives each child a vector, which is added to its features from the encoder."""

    def __init__(self, width: int, coarse_width: int, stride: int, dimensions: int) -> None:
        super().__init__()
        self.stride = stride
        self.proj = Linear(coarse_width + stride * dimensions, stride * width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, parents: Tensor, children: Tensor, positions: Tensor) -> Tensor:
        offsets = compute_group_offsets(positions, self.stride).flatten(1).to(parents.dtype)
        updates = self.proj(torch.cat([parents, offsets], dim=1))
        return self.norm(children + updates.reshape(children.shape))


class MessagePassing(nn.Module):
    """One round: each point averages messages from its neighbors, and updates itself."""

    def __init__(self, width: int, dimensions: int) -> None:
        super().__init__()
        # One linear map of sender, receiver and offset, in parts so that a point is mapped once.
        self.sender, self.receiver = Linear(width, width), Linear(width, width, bias=False)
        self.offset = Linear(dimensions, width, bias=False)
        self.message_norm, self.update_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.update = Linear(2 * width, width)

    def forward(self, x: Tensor, positions: Tensor, neighbors: Tensor) -> Tensor:
        """`neighbors` is (N, k), with -1 where a cloud has too few points."""
        sent, outputs = self.sender(x), []
        for features, coordinates, indices in zip(
            *(t.split(_get_chunk_size(x)) for t in (x, positions, neighbors)), strict=True
        ):
            offsets = (positions[indices] - coordinates[:, None]).to(x.dtype)
            messages = _gather_rows(sent, indices) + self.receiver(features)[:, None]
            messages = messages + self.offset(offsets)
            is_real = (indices >= 0)[..., None]
            mean = (self.message_norm(F.gelu(messages)) * is_real).sum(1) / is_real.sum(1)
            outputs.append(features + self.update_norm(self.update(torch.cat([features, mean], 1))))
        return torch.cat(outputs)


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    # Unlike plain indexing, its backward pass on a CPU adds in a fixed order.
    return table.index_select(0, indices.clamp(min=0).flatten()).unflatten(0, indices.shape)


def _compute_distances(offsets: Tensor) -> Tensor:
    """(balls, m, D) to (balls, m, m). By differences, since products lose short distances."""
    squares = offsets.new_zeros(*offsets.shape[:2], offsets.shape[1])
    for axis in offsets.permute(2, 0, 1).contiguous():
        difference = axis[:, :, None] - axis[:, None, :]
        squares.addcmul_(difference, difference)
    return squares.sqrt_()

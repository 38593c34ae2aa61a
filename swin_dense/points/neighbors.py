"""Exact k-nearest-neighbor search."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from . import ball_tree

_MIN_LEAF_SIZE = 64
_MAX_CHUNK_DISTANCES = 2**25


def find_nearest_neighbors(positions: Tensor, counts: Sequence[int], k: int) -> Tensor:
    """Return (N, k) indices within each cloud, including the point itself, padded with -1.

    Args:
        positions: (N, D), the concatenated clouds.
        counts: the number of points in each cloud.
    """
    return (search_kd_tree if positions.is_cpu else search_ball_tree)(positions.detach(), counts, k)


def search_kd_tree(positions: Tensor, counts: Sequence[int], k: int) -> Tensor:
    """`find_nearest_neighbors` for a CPU, with SciPy's k-d tree."""
    neighbors, start = [], 0
    for cloud in positions.double().split(list(counts)):
        points, ranks = cloud.numpy(), list(range(1, k + 1))
        _, indices = KDTree(points).query(points, ranks, workers=torch.get_num_threads())
        neighbors.append(np.where(indices < len(points), indices + start, -1))
        start += len(points)
    return torch.from_numpy(np.concatenate(neighbors))


def search_ball_tree(positions: Tensor, counts: Sequence[int], k: int) -> Tensor:
    """For a GPU: brute force, between those leaves of a ball tree that are close enough."""
    columns = zip(*_iter_candidates(positions, counts, k), strict=True)
    point, other, distance = map(torch.cat, columns)
    order = distance.argsort(stable=True)
    point, by_point = point[order].sort(stable=True)
    rank = torch.arange(len(point), device=point.device) - torch.searchsorted(point, point)
    neighbors = point.new_full((len(positions), k + 1), -1)
    neighbors[point, rank.clamp(max=k)] = other[order[by_point]]
    return neighbors[:, :k]


def _iter_candidates(
    positions: Tensor, counts: Sequence[int], k: int
) -> Iterator[tuple[Tensor, ...]]:
    """Yield point indices, neighbor indices and squared distances within each point's radius.

    The radius is the distance to the k-th nearest point in the same leaf.
    """
    size = max(_MIN_LEAF_SIZE, 4 * ball_tree.get_padded_size(k))
    order, lengths = ball_tree.build_trees(positions, counts, size)
    # The tree fills its leaves by repeating points.
    is_copy = (order.diff(prepend=order[:1] - 1) == 0).view(-1, size)
    leaves, step = order.view(-1, size), max(1, _MAX_CHUNK_DISTANCES // size**2)
    points, leaf_indices = positions[leaves], torch.arange(len(leaves), device=order.device)
    cloud = torch.repeat_interleave(torch.tensor(lengths) // size).to(order.device)

    def compute_distances(first: Tensor, second: Tensor) -> Tensor:
        squares = (points[first][:, :, None] - points[second][:, None]).square_()
        return sum(squares.unbind(3)).masked_fill_(is_copy[second][:, None], torch.inf)  # type: ignore[union-attr]

    radius = torch.cat(
        [compute_distances(chunk, chunk).kthvalue(k).values for chunk in leaf_indices.split(step)]
    )
    radius = radius.clamp(max=torch.finfo(radius.dtype).max).masked_fill_(is_copy, -1)
    low, high = points.aminmax(dim=1)
    for chunk in leaf_indices.split(max(1, _MAX_CHUNK_DISTANCES // len(leaves))):
        gaps = torch.maximum(low[chunk, None] - high, low - high[chunk, None]).clamp_(min=0)
        is_close = sum(gaps.square_().unbind(2)) <= radius[chunk].amax(1, keepdim=True)
        for pairs in (is_close & (cloud[chunk, None] == cloud)).nonzero().split(step):
            first, second = chunk[pairs[:, 0]], pairs[:, 1]
            distances = compute_distances(first, second)
            pair, i, j = (distances <= radius[first][..., None]).nonzero(as_tuple=True)
            yield (leaves[first[pair], i], leaves[second[pair], j], distances[pair, i, j])

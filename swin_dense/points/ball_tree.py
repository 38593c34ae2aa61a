"""Ball trees as orderings: in tree order, every aligned run of 2^k points is a ball."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def find_unique_points(positions: Tensor, cloud_index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each distinct position in each cloud, and the inverse mapping (N,).

    The indices are sorted by cloud and coordinates, so the input order breaks no tie.
    """
    order = torch.arange(len(positions), device=positions.device)
    for key in (*positions.unbind(1), cloud_index):
        order = order[key[order].argsort(stable=True)]
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[1:] = positions[order].diff(dim=0).any(1) | (cloud_index[order].diff() != 0)
    inverse = torch.empty_like(order)
    inverse[order] = is_new.cumsum(0) - 1
    return order[is_new], inverse


def get_padded_size(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def build_trees(
    positions: Tensor, counts: Sequence[int], min_size: int
) -> tuple[Tensor, list[int]]:
    """Return the tree order of concatenated clouds (N, D), and each cloud's padded size.

    A leaf's single point is repeated, which pads a cloud to a power of two. A cloud that is still
    below `min_size` has all points repeated equally, which leaves attention and means unchanged.
    """

    def compute_order(starts: Tensor, counts: Tensor, size: int) -> Tensor:
        slots = torch.arange(size, device=starts.device)
        slots = starts[:, None] + slots.minimum(counts[:, None] - 1)
        order = _split_nodes(positions, slots, counts, 2)
        return order.repeat_interleave(max(min_size // size, 1), dim=1)

    sizes = [max(get_padded_size(count), min_size) for count in counts]
    return _order_by_padded_size(compute_order, counts, positions.device), sizes


def compute_rotated_order(
    positions: Tensor, sizes: Sequence[int], degrees: float, ball_size: int
) -> Tensor:
    """Return a second order of padded clouds, whose balls overlap those of the first."""
    rotated = positions @ build_rotation_matrix(positions.shape[1], degrees).to(positions)

    def compute_order(starts: Tensor, _: Tensor, size: int) -> Tensor:
        slots = starts[:, None] + torch.arange(size, device=starts.device)
        return _split_nodes(rotated, slots, None, ball_size)

    return _order_by_padded_size(compute_order, sizes, positions.device)


def build_rotation_matrix(dimensions: int, degrees: float) -> Tensor:
    """Return the (D, D) rotation by `degrees`, in 3D about each axis in turn."""
    total = torch.eye(dimensions, dtype=torch.float64)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    for a, b in ((0, 1), (1, 2), (2, 0))[: 1 if dimensions == 2 else 3]:
        step = torch.eye(dimensions, dtype=torch.float64)
        step[a, a], step[a, b], step[b, a], step[b, b] = (cos, sin, -sin, cos)
        total = total @ step
    return total


def _order_by_padded_size(
    compute_order: Callable[[Tensor, Tensor, int], Tensor],
    counts: Sequence[int],
    device: torch.device,
) -> Tensor:
    """Clouds of one padded size are ordered together."""
    lengths = torch.tensor(counts, device=device)
    starts, groups = lengths.cumsum(0) - lengths, defaultdict(list)
    for cloud_index, count in enumerate(counts):
        groups[get_padded_size(count)].append(cloud_index)
    orders: dict[int, Tensor] = {}
    for size, clouds in groups.items():
        orders.update(
            zip(clouds, compute_order(starts[clouds], lengths[clouds], size), strict=True)
        )
    return torch.cat([orders[cloud_index] for cloud_index in range(len(counts))])


def _split_nodes(positions: Tensor, slots: Tensor, counts: Tensor | None, leaf_size: int) -> Tensor:
    """Halve every node at the median of its longest axis, until it has `leaf_size` slots.

    Args:
        slots: (clouds, 2^k) indices. Past a node's `counts` points, they repeat its last one.
    """
    clouds, axes = len(slots), positions.T.contiguous()
    while (size := slots.shape[1]) > leaf_size:
        points = axes.index_select(1, slots.flatten()).view(-1, *slots.shape)
        longest = (points.amax(2) - points.amin(2)).max(0).indices
        keys = points.gather(0, longest[None, :, None].expand(1, -1, size))[0]
        if counts is None:
            slots = slots.gather(1, keys.argsort(stable=True))
        else:
            indices = torch.arange(size, device=slots.device)
            ranked = keys.masked_fill_(indices >= counts[:, None], torch.inf).argsort(stable=True)
            halves = torch.stack([counts - counts // 2, counts // 2], dim=1)
            rank = indices[: size // 2].minimum(halves[..., None] - 1)
            rank[:, 1] += halves[:, :1]
            slots, counts = slots.gather(1, ranked.gather(1, rank.flatten(1))), halves.flatten()
        slots = slots.view(-1, size // 2)
    return slots.view(clouds, -1)

"""The Erwin backbone and its trees."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

from swin_dense import InputError
from swin_dense.points import Erwin, ball_tree, layers, neighbors
from tests.helpers import assert_close, randomize_module

U_NET = dict(
    widths=(8, 16),
    depths=(2, 2),
    heads=(2, 2),
    ball_sizes=(8, 4),
    strides=(4,),
    decoder_depths=(2,),
)


def build_u_net(dimensions):
    return randomize_module(
        MODELS.build(dict(type="Erwin", in_channels=3, dimensions=dimensions, **U_NET))
    )


def make_degenerate_clouds(seed):
    """Sizes from one point up, on a grid, so that coordinates tie and points repeat."""
    random = np.random.default_rng(seed)
    counts = torch.tensor([1, 3, 64, 65, *random.integers(2, 300, 3)])
    positions = torch.from_numpy(random.integers(-4, 5, (counts.sum(), 2 + seed % 2))).float()
    return torch.randn(len(positions), 3), positions, 5 * torch.repeat_interleave(counts)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_ball_attention_matches_masked_dense_attention(dimensions):
    attention = randomize_module(layers.BallAttention(12, 3, 8, dimensions)).double()
    x, positions = torch.randn(40, 12).double(), torch.randn(40, dimensions).double()
    same_ball = (torch.arange(40)[:, None] // 8 == torch.arange(40) // 8).double()
    offsets = positions - same_ball @ positions / 8
    q, k, v = attention.qkv(x + attention.position(offsets)).view(40, 3, 3, 4).permute(1, 2, 0, 3)
    distances = (positions[:, None] - positions).norm(dim=2)
    logits = q @ k.mT / 2 + attention.distance_weight * distances + same_ball.log()
    expected = attention.proj((logits.softmax(2) @ v).transpose(0, 1).flatten(1))
    assert_close(attention(x, positions), expected, 1e-12)


def split_recursively(points, indices, slots):
    if slots <= 2:
        return [indices[0], indices[-1]][:slots]
    axis = np.ptp(points[indices], axis=0).argmax()
    ranked = sorted(indices, key=lambda index: points[index, axis])
    half = (len(ranked) + 1) // 2
    return [
        n
        for subset in (ranked[:half], ranked[half:])
        for n in split_recursively(points, subset, slots // 2)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_build_trees_matches_recursive_split_and_is_balanced(seed):
    random = np.random.default_rng(seed)
    counts = [1, 2, 3, 32, 33, *random.integers(1, 200, 5).tolist()]
    points = random.normal(size=(sum(counts), 2 + seed % 2))
    order, sizes = ball_tree.build_trees(torch.from_numpy(points), counts, min_size=1)
    for subset, count, end in zip(order.split(sizes), counts, np.cumsum(counts), strict=True):
        assert count <= len(subset) < 2 * count
        assert subset.tolist() == split_recursively(
            points, list(range(end - count, end)), len(subset)
        )
        for ball in (size for size in (2, 8, 32) if size <= len(subset)):
            distinct = [len(run.unique()) for run in subset.split(ball)]
            assert max(distinct) - min(distinct) <= 1 and sum(distinct) == count


def test_rotated_order_gives_compact_distinct_balls():
    points = torch.rand(4096, 3)
    order, sizes = ball_tree.build_trees(points, [4096], min_size=64)
    rotated = ball_tree.compute_rotated_order(points[order], sizes, 45, 64)
    assert sorted(rotated.tolist()) == list(range(4096))
    for ordered in (points[order], points[order][rotated]):
        # A cube with 1/64 of the volume has points at 0.12 from its center, on average.
        assert layers.compute_group_offsets(ordered, 64).norm(dim=2).mean() < 0.14
    assert min(len((run // 64).unique()) for run in rotated.split(64)) > 1


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_erwin_is_permutation_equivariant_and_separates_clouds(seed, monkeypatch):
    features, positions, batch = make_degenerate_clouds(seed)
    model = build_u_net(positions.shape[1])
    expected = model(features, positions, batch)
    assert expected.shape == (len(positions), 8) and len(expected.unique(dim=0)) == len(expected)
    monkeypatch.setattr(layers, "_CPU_POINTS", 32)
    shuffle = torch.randperm(len(positions))
    assert_close(model(features[shuffle], positions[shuffle], batch[shuffle]), expected[shuffle])
    for is_in_cloud in (batch == cloud for cloud in batch.unique()):
        assert_close(model(features[is_in_cloud], positions[is_in_cloud]), expected[is_in_cloud])


@pytest.mark.parametrize("amp", [False, True])
def test_erwin_gives_every_parameter_finite_gradient(amp):
    model = build_u_net(3).train()
    with torch.autocast("cpu", enabled=amp):
        output = model(*make_degenerate_clouds(1))
    (output * torch.randn_like(output)).sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("rotation", [0, 45])
def test_receptive_field_exceeds_ball_only_with_rotation(rotation, dimensions):
    levels = dict(widths=[8], depths=[2], heads=[2], ball_sizes=[16], strides=[], decoder_depths=[])
    model = Erwin(3, dimensions, **levels, rotation=rotation, message_rounds=0)
    features, positions = torch.randn(256, 3, requires_grad=True), torch.rand(256, dimensions)
    ball = ball_tree.build_trees(positions, [256], 16)[0][112:128]
    model(features, positions)[ball].square().sum().backward()
    reached = set(features.grad.any(1).nonzero()[:, 0].tolist())
    assert reached > set(ball.tolist()) if rotation else reached == set(ball.tolist())


def test_erwin_rejects_invalid_points_and_ball_sizes():
    for points, message in (
        (torch.zeros(0, 3), "at least one"),
        (torch.ones(2, 3) / 0, "infinite"),
    ):
        with pytest.raises(InputError, match=message):
            build_u_net(3)(torch.zeros(len(points), 3), points)
    with pytest.raises(InputError, match="powers of two"):
        Erwin(3, ball_sizes=(100, 100))


def test_image_apis_do_not_import_points():
    modules = "swin_dense.apis.training, swin_dense.apis.testing, swin_dense.inference.predictor"
    script = f"import sys, {modules}; assert 'swin_dense.points' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", range(6))
def test_search_ball_tree_matches_kd_tree(seed, monkeypatch):
    monkeypatch.setattr(neighbors, "_MAX_CHUNK_DISTANCES", (2**25, 5000)[seed % 2])
    torch.manual_seed(seed)
    counts, k = [1, 1500, 3, 65 + seed, 700][seed % 3 :], (8, 1, 40)[seed % 3]
    # Dense at the center and sparse far out, as a scan is.
    positions = torch.randn(sum(counts), 2 + seed % 2, dtype=torch.float64) ** 3
    actual = neighbors.search_ball_tree(positions, counts, k)
    assert torch.equal(actual, neighbors.search_kd_tree(positions, counts, k))

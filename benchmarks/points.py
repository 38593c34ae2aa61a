"""Erwin's time and memory from a thousand points to a million, and against full attention."""

import argparse
import copy
import functools
import os

# As the commands do.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from tables import print_table

from swin_dense.benchmark.measurement import get_device_name
from swin_dense.benchmark.memory import measure_peak_bytes
from swin_dense.config.loading import load_config
from swin_dense.points import ball_tree, layers
from swin_dense.points.neighbors import find_nearest_neighbors
from swin_dense.utils.timing import time_interleaved

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class FullAttention(torch.nn.Module):
    """Over all points, by PyTorch's fused kernel and without the cost of a distance bias."""

    def __init__(self, attention, points):
        super().__init__()
        self.inner, self.ball_size = attention, points

    def forward(self, x, positions):
        qkv = self.inner.qkv(x + self.inner.position(positions))
        q, k, v = qkv.view(1, len(x), 3, self.inner.heads, -1).permute(2, 0, 3, 1, 4).contiguous()
        return self.inner.proj(
            F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        )


def sample_cloud(model, count):
    """On a sphere's surface, at a density that does not depend on the count."""
    positions = F.normalize(torch.randn(count, 3, device=DEVICE)) * (count / 4000) ** 0.5
    return torch.randn(count, model.in_channels, device=DEVICE), positions


def build_trees(model, positions):
    unique, _ = ball_tree.find_unique_points(positions, positions.new_zeros(len(positions)).long())
    model.build_levels(positions[unique], [len(unique)])


def print_scaling(model, counts):
    rows = []
    for count in counts:
        features, positions = sample_cloud(model, count)
        steps = {
            "forward": functools.partial(model, features, positions),
            "trees": functools.partial(build_trees, model, positions),
            "graph": functools.partial(find_nearest_neighbors, positions, [count], 8),
        }
        peak = measure_peak_bytes(steps["forward"], DEVICE)
        forward, *components = time_interleaved(
            steps, 3 if count < 500_000 else 1, warm_up=0, seconds=2
        ).values()
        slots = ball_tree.get_padded_size(count)
        rows.append(
            [
                f"{count:,}",
                f"{1000 * forward.median:,.0f}",
                f"{1e6 * forward.median / slots:.0f}",
                f"{peak / 1e6:,.0f}",
            ]
        )
        rows[-1] += [f"{component.median / forward.median:.1%}" for component in components]
    print_table(
        ["points", "ms", "µs for each padded point", "peak MB", "trees", "neighbor graph"], rows
    )


def compare_full_attention(model, count=16_384):
    dense, inputs = copy.deepcopy(model), sample_cloud(model, count)
    for block in [module for module in dense.modules() if isinstance(module, layers.Block)]:
        block.attention = FullAttention(block.attention, count)
    steps = {"erwin": functools.partial(model, *inputs), "full": functools.partial(dense, *inputs)}
    erwin, full = time_interleaved(steps, 2, warm_up=0).values()
    gain = f"{full.median / erwin.median:.1f}x"
    print_table(
        ["points", "Erwin, ms", "full attention, ms", "gain"],
        [[f"{count:,}", str(erwin), str(full), gain]],
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="erwin_shapenet_car")
    parser.add_argument("--points", type=int, nargs="+", default=[10**n for n in range(3, 7)])
    parser.add_argument("--no-full-attention", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = MODELS.build(load_config(args.config, {}).model.backbone).to(DEVICE).eval()
    print(get_device_name(DEVICE), "\n")
    print_scaling(model, args.points)
    if not args.no_full_attention:
        compare_full_attention(model)


if __name__ == "__main__":
    main()

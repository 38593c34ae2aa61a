"""Time Swin-T and SwinV2-T against the installed peers on the CPU. Prints Markdown tables.

python benchmarks/backbone_cpu.py [--rounds N] [--size H W]
"""

import argparse
import functools
import multiprocessing
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from peers import MODES, get_constructors, run_step
from tables import print_table
from torch.utils.flop_counter import FlopCounterMode

from swin_dense import SwinBackbone, SwinV2Backbone
from swin_dense.ops.cpu.linear import linear
from swin_dense.utils.timing import Timing, time_interleaved

FAMILIES = {"Swin-T": (False, 7), "SwinV2-T": (True, 8)}
# Mode, precision, batch, height and width.
CASES = [
    ("inference", "fp32", 1, 800, 1344),
    ("inference", "fp32", 2, 608, 1020),
    ("inference", "fp32", 1, 224, 224),
    ("inference", "bf16", 1, 800, 1344),
    ("training", "fp32", 1, 800, 1344),
    ("training", "fp32", 2, 224, 224),
]


def estimate_min_seconds(v2: bool, images: torch.Tensor, mode: str, precision: str) -> float:
    """Return the time of the model's FLOPs at the speed of one cache-resident matrix product."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        (SwinV2Backbone if v2 else SwinBackbone)()(images.to("meta"))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    layer, rows = torch.nn.Linear(384, 1536).to(dtype), torch.randn(3072, 384, dtype=dtype)
    implementations = {
        "optimized": lambda: linear(rows, layer.weight, None),
        "plain": lambda: rows @ layer.weight.T,
    }
    with torch.no_grad():
        best = min(timing.median for timing in time_interleaved(implementations, 30).values())
    passes = 3 if mode == "training" else 1
    return passes * counter.get_total_flops() * best / (2 * 3072 * 384 * 1536)


def time_changing_sizes(v2: bool, window: int, mode: str, rounds: int) -> list[str]:
    """Time a new input size in every call, as in detection batches."""
    sizes = [(416 + 4 * n, 640 - 4 * n) for n in range(2 * rounds + 1)]

    def run_next_step(model: torch.nn.Module, remaining: Iterator[tuple[int, int]]) -> None:
        run_step(model, torch.randn(1, 3, *next(remaining)), mode, "fp32")

    models = {
        name: build() for name, build in get_constructors(v2, "tiny", window, sizes[0]).items()
    }
    steps = {name: functools.partial(run_next_step, m, iter(sizes)) for name, m in models.items()}
    return format_row(
        f"{mode}, fp32, changing, near 416x640", time_interleaved(steps, 2 * rounds), ""
    )


def format_row(label: str, times: dict[str, Timing], floor: str) -> list[str]:
    optimized, *peers = (timing.median for timing in times.values())
    return [label, *map(str, times.values()), floor, f"{min(peers) / optimized:.2f}x"]


def measure_peak_megabytes(family: str, name: str, shape: tuple[int, ...], options: dict) -> float:
    """Return the resident memory that two training steps add to a new process (Linux)."""

    def read_status_megabytes(field: str) -> float:
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    v2, window = FAMILIES[family]
    model = get_constructors(v2, "tiny", window, shape[2:])[name]()
    for stage in model.stages if options else ():
        stage.with_cp = options.get("with_cp", False)
    before = read_status_megabytes("VmRSS")
    for _ in range(2):
        run_step(model, torch.randn(shape), "training", options.get("precision", "fp32"))
    return read_status_megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, nargs=2, help="time this size in place of the usual")
    parser.add_argument("--no-bf16", action="store_true", help="where it is emulated, and slow")
    parser.add_argument("--no-memory", action="store_true")
    args = parser.parse_args()
    cases = [case for case in CASES if not (args.no_bf16 and "bf16" in case)]
    if args.size:
        cases = [(mode, "fp32", 1, *args.size) for mode in MODES]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; milliseconds\n")

    for family, (v2, window) in FAMILIES.items():
        rows = []
        for mode, precision, batch, *size in cases:
            images = torch.randn(batch, 3, *size)
            models = {
                name: build()
                for name, build in get_constructors(v2, "tiny", window, tuple(size)).items()
            }
            steps = {
                n: functools.partial(run_step, m, images, mode, precision)
                for n, m in models.items()
            }
            times = time_interleaved(steps, args.rounds * (5 if images.numel() < 10**6 else 1))
            floor = estimate_min_seconds(v2, images, mode, precision)
            label = f"{mode}, {precision}, {batch}x{size[0]}x{size[1]}"
            rows.append(format_row(label, times, f"{1000 * floor:.0f}"))
        if not args.size:
            rows += [time_changing_sizes(v2, window, mode, args.rounds) for mode in MODES]
        print_table([family, *models, "floor", "gain on the fastest peer"], rows)

    if args.no_memory:
        return
    shape = (1, 3, *(args.size or (800, 1344)))
    variants = [
        ("mmdet", {}),
        *(("swin_dense", o) for o in ({}, {"precision": "bf16"}, {"with_cp": True})),
    ]
    rows = []
    for name, options in variants:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(measure_peak_megabytes, ("Swin-T", name, shape, options))
        rows.append([", ".join([name, *(f"{k}={v}" for k, v in options.items())]), f"{peak:.0f}"])
    print_table([f"Swin-T training, 1x{shape[2]}x{shape[3]}", "peak MB"], rows)


if __name__ == "__main__":
    main()

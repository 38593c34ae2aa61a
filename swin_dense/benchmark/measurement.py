"""Measurement of complexity, speed and memory: one row for each config and size."""

import functools
import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config

from ..errors import InputError
from ..tasks import get_task
from ..utils.devices import disable_tf32, get_half_dtype
from ..utils.timing import time_interleaved
from .complexity import compute_complexity
from .memory import measure_peak_bytes
from .workload import Workload

ResultRow = dict[str, Any]
# Each of these also gets a `_ratio` to the first config's.
COMPARED = ("params", "gmacs", "images_per_s", "train_images_per_s", "peak_mb", "train_peak_mb")
_MIN_ROUNDS, _SECONDS_PER_CONFIG = 3, 5.0


@dataclass(frozen=True)
class MeasurementOptions:
    batch_size: int | None = None
    amp: bool = False
    backbone_only: bool = False
    training: bool = True
    rounds: int | None = None


def measure_configs(
    configs: Mapping[str, Config], size: tuple[int, int], options: MeasurementOptions
) -> list[ResultRow]:
    """Return one row for each of `configs` at `size` (height, width), with ratios to the first."""
    try:
        with disable_tf32():
            rows = _measure_rows(configs, size, options)
    except torch.OutOfMemoryError:
        raise InputError(
            f"The models do not fit in memory at {size[0]}x{size[1]}. Add --amp or --no-training, "
            "or give a smaller size or fewer configs."
        ) from None
    return [
        row | {f"{key}_ratio": row[key] / rows[0][key] for key in COMPARED if rows[0].get(key)}
        for row in rows
    ]


def _measure_rows(
    configs: Mapping[str, Config], size: tuple[int, int], options: MeasurementOptions
) -> list[ResultRow]:
    rows, workloads = {}, {}
    for name, config in configs.items():
        print(f"Counting {name} at {size[0]}x{size[1]}", file=sys.stderr)
        counts = compute_complexity(config, size, options.backbone_only)
        workloads[name] = workload = Workload(config, options.amp, options.backbone_only)
        rows[name] = {
            "config": name,
            "device": get_device_name(workload.device),
            "precision": str(get_half_dtype() if options.amp else torch.float32).split(".")[1],
            "backbone_only": options.backbone_only,
            "height": size[0],
            "width": size[1],
            **counts,
        }
        backbone = workload.model if options.backbone_only else workload.model.backbone
        if (fixed_size := getattr(backbone, "fixed_size", None)) and fixed_size != size:
            rows[name]["padded_size"] = "{}x{}".format(*fixed_size)
    tasks = [] if options.backbone_only else map(get_task, configs.values())
    min_batch_sizes = [
        task.require_image_task("The benchmark").min_train_batch_size for task in tasks
    ]
    batch_sizes = {"": options.batch_size or 1}
    if options.training:
        batch_sizes["train_"] = max([options.batch_size or 2, *min_batch_sizes])
    for prefix, batch_size in batch_sizes.items():
        print(f"Timing {'training' if prefix else 'inference'}", file=sys.stderr)
        steps = {}
        for name, workload in workloads.items():
            batch = workload.make_batch(size, batch_size)
            if not prefix:
                workload.fill_detections(batch)
            steps[name] = functools.partial(workload.train if prefix else workload.infer, batch)
            steps[name]()
            peak = measure_peak_bytes(steps[name], workload.device) + workload.get_resident_bytes()
            rows[name] |= {f"{prefix}batch": batch_size, f"{prefix}peak_mb": peak / 1e6}
            if workload.uses_graphs:
                # The third call checks the captured graph.
                steps[name]()
        seconds = 0 if options.rounds else _SECONDS_PER_CONFIG * len(steps)
        timings = time_interleaved(steps, options.rounds or _MIN_ROUNDS, warm_up=0, seconds=seconds)
        for name, (median, spread, _) in timings.items():
            rows[name][f"{prefix}images_per_s"] = batch_size / median
            if not prefix:
                rows[name]["latency_ms"] = 1000 * median
            if options.rounds != 1:
                rows[name][f"{prefix}images_per_s_spread"] = batch_size * spread / median**2
    return list(rows.values())


def get_device_name(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's name and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", info.read_text()) if info.is_file() else None
    return f"{match[1] if match else platform.machine()}, {torch.get_num_threads()} threads"

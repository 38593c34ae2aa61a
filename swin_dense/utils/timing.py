"""Interleaved timing, so that drift in machine speed affects every step equally."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch


class Timing(NamedTuple):
    median: float
    spread: float  # half the interquartile range
    best: float

    def __str__(self) -> str:
        return f"{1000 * self.median:.1f} ± {1000 * self.spread:.1f}"


def time_interleaved(
    steps: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1, seconds: float = 0
) -> dict[str, Timing]:
    """Return the timing of each of `steps` in seconds, calling them in rotation.

    Args:
        rounds: the minimum number of timed calls of each step.
        warm_up: the number of untimed rounds before those.
        seconds: the minimum total duration.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    round_index, deadline = -warm_up, time.perf_counter() + seconds
    while round_index < rounds or time.perf_counter() < deadline:
        for name, step in steps.items():
            _synchronize_device()
            start = time.perf_counter()
            step()
            _synchronize_device()
            times[name].append(time.perf_counter() - start)
        round_index += 1
    quartiles = {name: np.percentile(t[warm_up:], (25, 50, 75, 0)) for name, t in times.items()}
    return {
        name: Timing(float(q[1]), float(q[2] - q[0]) / 2, float(q[3]))
        for name, q in quartiles.items()
    }


def _synchronize_device() -> None:
    # A run on the CPU must not create a CUDA context.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()

"""The peak tensor memory of a step, counted in the same way on a CPU and a GPU."""

import itertools
import os
from collections.abc import Callable

import torch


def measure_peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Return the peak bytes that `step` allocates, excluding earlier allocations."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # Suppress the profiler's start-up messages.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))

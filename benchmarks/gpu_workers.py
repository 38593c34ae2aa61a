"""Interleaved timing of steps that live in several processes, so that they compile in parallel."""

import collections
import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence

import numpy as np
import torch

# The steps of one process, by table row and column.
Steps = dict[tuple[str, str], Callable[[], object]]
WARM_UP_CALLS, CALLS_PER_ROUND = 4, 4


def measure_steps(factories: Sequence[Callable[[], Steps]], rounds: int, timeout: float) -> dict:
    """Run each factory in its own process, and then time the steps of each row in turn.

    Returns:
        For each row and column: the median "ms", half the interquartile range "spread", the time
        that the GPU was "busy", the "peak_mb" that the step adds, and its costliest "kernels".
    """
    context, workers = multiprocessing.get_context("spawn"), []
    for factory in factories:
        connection, child_connection = context.Pipe()
        process = context.Process(target=_serve, args=(child_connection, factory))
        process.start()
        child_connection.close()
        workers.append((process, connection, factory))
    rows, deadline = collections.defaultdict(dict), time.monotonic() + timeout
    try:
        for process, connection, factory in workers:
            is_ready = connection.poll(max(deadline - time.monotonic(), 0))
            keys = connection.recv() if is_ready else f"not ready after {timeout} s"
            if isinstance(keys, str):
                print(f"{factory.func.__name__}{factory.args} failed: {keys}", flush=True)
                process.kill()
                continue
            for row, column in keys:
                rows[row][column] = connection
        return {row: _measure_row(row, columns, rounds) for row, columns in rows.items()}
    finally:
        for process, *_ in workers:
            process.kill()


def _measure_row(row: str, columns: dict, rounds: int) -> dict:
    def request(action: Callable, column: str) -> object:
        columns[column].send((action, (row, column)))
        return columns[column].recv()

    samples = {column: [] for column in columns}
    for _ in range(rounds):
        for column, values in samples.items():
            values.append(request(_time_step, column))
    results = {}
    for column, values in samples.items():
        details = request(_profile_step, column)
        if failure := next((x for x in (*values, details) if isinstance(x, str)), None):
            print(f"{row}, {column} failed: {failure}", flush=True)
            continue
        low, median, high = np.percentile(values, (25, 50, 75)).tolist()
        results[column] = {"ms": median, "spread": (high - low) / 2, **details}
    return results


def _serve(connection, factory: Callable[[], Steps]) -> None:
    def warm_up() -> list:
        steps.update(factory())
        for step in steps.values():
            for _ in range(WARM_UP_CALLS):
                step()
            _release_memory()
        return list(steps)

    def send_result(function: Callable, *arguments: object) -> None:
        try:
            connection.send(function(*arguments))
        except Exception:
            connection.send(traceback.format_exc()[-2000:])

    steps: Steps = {}
    send_result(warm_up)
    while True:
        action, key = connection.recv()
        send_result(action, steps[key])


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _release_memory() -> None:
    _synchronize()
    torch.cuda.empty_cache()


def _time_step(step: Callable) -> float:
    # Untimed, since the previous process has evicted this one's caches.
    step()
    _synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        step()
    _synchronize()
    return 1000 * (time.perf_counter() - start) / CALLS_PER_ROUND


def _profile_step(step: Callable) -> dict:
    if not torch.cuda.is_initialized():
        return {"busy": 0, "host": 0, "peak_mb": 0, "launches": 0, "kernels": []}
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    step()
    host = 1000 * (time.perf_counter() - start)
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    _synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        _release_memory()
    times = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name[:200]].append(event.device_time / 1000)
    kernels = sorted(([sum(t), len(t), name] for name, t in times.items()), reverse=True)
    busy, launches = (sum(kernel[index] for kernel in kernels) for index in (0, 1))
    return {"busy": busy, "host": host, "peak_mb": peak, "launches": launches, "kernels": kernels}

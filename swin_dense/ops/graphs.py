"""Running a function as a CUDA graph, with one graph for each input shape."""

import contextlib
import gc
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor

from .constants import retain_constants
from .sizes import BUFFER_ALIGNMENT, round_up
from .snapshots import Snapshot

MAX_GRAPH_COUNT = 128
# Eager steps allocate beside the graphs' pool, and must still fit.
MAX_MEMORY_FRACTION = 0.5
_MAX_SEEN_KEYS = 4096
# Atomic additions change a bfloat16 step's gradients by less than this between runs.
_STATE_TOLERANCE, _OUTPUT_TOLERANCE = 2e-2, 1e-3

Function = Callable[..., Sequence[Tensor]]
_caches: "weakref.WeakSet[GraphCache]" = weakref.WeakSet()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    constants: dict[int, Any]


class GraphCache:
    """Replays a function's kernels, in place of running its Python code.

    A shape runs eagerly twice, and is then captured. The first replay is compared with an eager
    call on new inputs. A failed capture, a mismatch or a lack of memory switches to eager calls.

    Args:
        name: of the function, for the log.
        open_ended: the only input is a byte buffer, whose length may vary within one graph.
    """

    is_snapshot_exempt = True

    def __init__(self, name: str, open_ended: bool = False) -> None:
        self.name, self.open_ended = name, open_ended
        self.max_count, self.replay_count = MAX_GRAPH_COUNT, 0
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._logged: set[str] = set()
        self.clear()
        _caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model has other addresses, so it starts without graphs."""
        return GraphCache, (self.name, self.open_ended)

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Release all graphs and their memory."""
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._snapshot: Snapshot | None = None
        self._arena: Tensor | None = None
        self._pool: Any = None
        self._stream: Any = None
        self._is_verified = False

    def disable(self, reason: str) -> None:
        """Run eagerly from now on."""
        if self.max_count:
            self._log(f"{self.name} runs without CUDA graphs: {reason}.", logging.WARNING)
        self.max_count = 0
        self.clear()

    def run(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        root: Any,
        key: Hashable = None,
        get_state: Callable[[], list[Tensor]] = list,
        reset: Callable[[], None] = lambda: None,
    ) -> Sequence[Tensor]:
        """Return `function(*inputs)`.

        Args:
            function: has fixed shapes, and does not synchronize.
            root: holds all settings and tensors that `function` reads. A change drops the graphs.
            key: any other value that `function` depends on.
            get_state: returns the tensors that `function` modifies in place.
            reset: restores the random generators, before `function` is repeated.
        """
        with self._lock:
            self._thread = self._thread or threading.current_thread()
            if self._thread is not threading.current_thread():
                # Threads would share the graphs' buffers, and disturb each other's captures.
                self.disable("several threads call it")
            if self.max_count or has_graphs():
                return self._run_locked(function, inputs, root, key, get_state, reset)
        return function(*inputs)

    def _run_locked(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        root: Any,
        key: Hashable,
        get_state: Callable[[], list[Tensor]],
        reset: Callable[[], None],
    ) -> Sequence[Tensor]:
        if self._snapshot is not None and not self._snapshot.is_current():
            self.clear()
        shapes = None if self.open_ended else tuple((x.shape, x.dtype) for x in inputs)
        key = key, shapes, _get_global_settings()
        size = sum(round_up(x.nbytes, BUFFER_ALIGNMENT) for x in inputs)
        if self._arena is not None and size > len(self._arena):
            self.clear()
        if self._is_verified and key in self._graphs:
            return self._replay(self._graphs[key], inputs)
        # Only a check or a retry needs the earlier state, and both need a graph.
        state = get_state() if has_graphs() else []
        saved = call_releasing_graphs(lambda: [tensor.detach().clone() for tensor in state])

        def restore() -> None:
            _copy_all(state, saved)
            reset()

        outputs = call_releasing_graphs(lambda: function(*inputs), restore)
        if key in self._graphs:
            self._verify(key, inputs, outputs, state, saved, restore)
        elif key in self._seen and len(self) < self.max_count:
            saved.clear()
            self._capture(key, function, inputs, root, size)
        elif len(self._seen) < _MAX_SEEN_KEYS:
            self._seen.add(key)
        return outputs

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for target, source in zip(graph.inputs, inputs, strict=True):
            (target[: len(source)] if self.open_ended else target).copy_(source)
        graph.graph.replay()
        self.replay_count += 1
        # The graphs share their memory, so the next replay may overwrite these.
        return [output.clone() for output in graph.outputs]

    def _capture(
        self, key: Hashable, function: Function, inputs: Sequence[Tensor], root: Any, size: int
    ) -> None:
        self._snapshot = self._snapshot or Snapshot(root)
        if reason := self._snapshot.unsupported_reason:
            self._log(f"{self.name} runs without CUDA graphs while {reason}.")
            return
        try:
            if self._arena is None:
                # Room to grow, since a larger arena would need new graphs.
                self._arena = inputs[0].new_empty(4 * size, dtype=torch.uint8)
                self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            views = self._place_inputs(self._arena, inputs)
            graph = torch.cuda.CUDAGraph()
            with retain_constants() as constants, _record(graph, self._pool, self._stream):
                outputs = function(*views)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            self.disable(f"capture failed with {type(error).__name__}: {cause}")
            return
        self._graphs[key] = _Graph(graph, views, outputs, constants)
        device = inputs[0].device
        total = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.memory_reserved(device) > MAX_MEMORY_FRACTION * total:
            if len(self) == 1:
                self.disable("one graph would leave too little memory")
            else:
                self.max_count = len(self) - 1
                self.clear()

    def _place_inputs(self, arena: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return copies of `inputs` in the arena, which all graphs read."""
        views, offset = [], 0
        for x in inputs:
            view = arena[offset : offset + x.nbytes].view(x.dtype).view(x.shape).copy_(x)
            views.append(arena if self.open_ended else view)
            offset += round_up(x.nbytes, BUFFER_ALIGNMENT)
        return views

    @torch.no_grad()
    def _verify(
        self,
        key: Hashable,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        state: list[Tensor],
        saved: list[Tensor],
        restore: Callable[[], None],
    ) -> None:
        """Compare a replay with the eager call that has just run, and keep that call's results."""
        try:
            expected = [tensor.clone() for tensor in state]
        except torch.OutOfMemoryError:
            self.disable("there is too little memory to check a graph")
            return
        restore()
        actual = self._replay(self._graphs[key], inputs)
        # State is compared by its change, since one update barely moves a weight.
        changes = [
            torch.stack([(after - eager).float().norm(), (before - eager).float().norm()])
            for after, before, eager in zip(state, saved, expected, strict=True)
        ]
        _copy_all(state, expected)
        errors, scales = torch.stack(changes).cpu().unbind(1) if changes else torch.zeros(2, 1)
        if not all(x.isfinite().all() for x in (scales, *outputs)):
            return
        if (errors <= _STATE_TOLERANCE * scales).all() and all(
            torch.allclose(a.double(), b.double(), _OUTPUT_TOLERANCE, _OUTPUT_TOLERANCE / 100)
            for a, b in zip(actual, outputs, strict=True)
        ):
            self._is_verified = True
            self._log(f"{self.name} runs as a CUDA graph, whose replay matches the eager step.")
        else:
            self.disable("a replay did not match the eager step")

    def _log(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._logged:
            self._logged.add(message)
            print_log(message, logger="current", level=level)


def has_graphs() -> bool:
    """Return whether any cache holds a graph."""
    return any(map(len, _caches))


def call_releasing_graphs[T](
    function: Callable[[], T], restore: Callable[[], None] = lambda: None
) -> T:
    """Call `function`. If memory runs out, release all graphs, call `restore`, and repeat it."""
    try:
        return function()
    except torch.OutOfMemoryError:
        if not has_graphs():
            raise
    for cache in list(_caches):
        cache.disable("the device ran out of memory")
    gc.collect()
    torch.cuda.empty_cache()
    restore()
    return function()


@contextlib.contextmanager
def _record(graph: torch.cuda.CUDAGraph, pool: Any, stream: Any) -> Iterator[None]:
    """Capture the block's kernels, in such a way that a failure leaves the device usable."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # `torch.cuda.graph` stays on its own stream if the capture fails.
        stack.enter_context(torch.cuda.stream(torch.cuda.current_stream()))
        # Casts that autocast made before the capture would be read after they are freed.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        # Freeing another graph during a capture would invalidate it.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        options: Any = {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
        stack.enter_context(torch.cuda.graph(graph, **options))
        # Raises before the driver sees a synchronization, after which the capture could not end.
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield


def _get_global_settings() -> Hashable:
    backends: Any = torch.backends
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.conv.fp32_precision,
    )


@torch.no_grad()
def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=False):
        target.copy_(source)

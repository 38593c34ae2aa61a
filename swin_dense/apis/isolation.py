"""Restoring the process's global state after a command, so that a script can run several."""

import contextlib
import gc
import multiprocessing
import random
import warnings
from collections.abc import Iterator
from typing import Any

from ..utils.garbage_collection import pause_garbage_collection

# These modules warn about their own deprecations and defaults, which users cannot change.
_NOISY_MODULES = (
    r"importlib|mmengine\.(utils|visualization)|torch\.functional"
    r"|mmseg\.(models\.(builder|losses|decode_heads\.decode_head)|datasets\.transforms\.loading)"
)


@contextlib.contextmanager
def suppress_library_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=_NOISY_MODULES)
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"mm\w+\.|torch\.")
        yield


@contextlib.contextmanager
def isolate_global_state() -> Iterator[None]:
    """Restore the random generators, PyTorch's flags and mmengine's singletons after the block."""
    with contextlib.ExitStack() as stack:
        with pause_garbage_collection():
            import numpy as np
            import torch

            stack.enter_context(_isolate_singletons())
        gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        stack.enter_context(torch.random.fork_rng(gpu_indices))
        stack.enter_context(torch.enable_grad())
        on_exit, cudnn = stack.callback, torch.backends.cudnn
        on_exit(random.setstate, random.getstate())
        on_exit(np.random.set_state, np.random.get_state())
        on_exit(gc.enable if gc.isenabled() else gc.disable)
        on_exit(
            multiprocessing.set_start_method, multiprocessing.get_start_method(True), force=True
        )
        on_exit(_restore_determinism, torch.are_deterministic_algorithms_enabled())
        for name in ("benchmark", "deterministic"):
            on_exit(setattr, cudnn, name, getattr(cudnn, name))
        for device in ("cpu", "cuda"):
            on_exit(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        yield


def _restore_determinism(is_enabled: bool) -> None:
    import torch

    # The setter imports the compiler, which takes a second.
    if torch.are_deterministic_algorithms_enabled() != is_enabled:
        torch.use_deterministic_algorithms(is_enabled)


@contextlib.contextmanager
def _isolate_singletons() -> Iterator[None]:
    """Give the block its own logger, message hub, visualizer and default scope.

    mmengine caches them by name for the whole process, and has no public reset. A second run would
    get those of the first, and write to its directory.
    """
    from mmengine.utils import ManagerMixin

    def swap_instances(instances: dict[type, Any]) -> dict[type, Any]:
        classes = ManagerMixin.__subclasses__()
        previous: dict[type, Any] = {}
        for cls in classes:
            classes += cls.__subclasses__()
            previous.setdefault(cls, dict(cls._instance_dict))
            cls._instance_dict.clear()
            cls._instance_dict.update(instances.get(cls, {}))
        return previous

    saved = swap_instances({})
    try:
        yield
    finally:
        for instance in {
            item for created in swap_instances(saved).values() for item in created.values()
        }:
            # A logger's files, and a visualizer's backends.
            for resource in getattr(instance, "handlers", [instance]):
                if hasattr(resource, "close"):
                    resource.close()

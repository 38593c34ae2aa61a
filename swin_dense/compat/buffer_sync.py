"""mmengine 0.10.7 passes DDP's `broadcast_buffers`, which torch 2.16 deprecates.

torch 2.11 does not have the replacement, `forward_sync_buffers`. The replacement also broadcasts
the buffers once at construction, as mmengine's runner does after `init_weights()`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from .patching import wrap_attribute


def apply_patch() -> None:
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        wrap_attribute(
            "mmengine.model.wrappers.distributed",
            "MMDistributedDataParallel.__init__",
            _rename_buffer_argument,
        )


def _rename_buffer_argument(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def initialize_wrapper(*args: Any, **kwargs: Any) -> None:
        if "broadcast_buffers" in kwargs:
            kwargs.setdefault("forward_sync_buffers", kwargs.pop("broadcast_buffers"))
        initialize(*args, **kwargs)

    return initialize_wrapper

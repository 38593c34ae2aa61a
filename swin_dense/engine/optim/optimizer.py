"""Making the optimizer's step quick, and a CPU's rounding repeatable."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import broadcast_object_list

from ...ops.cpu import autotune as cpu_autotune
from ...utils.cache import compute_digest


def enable_fused_optimizer(wrapper: Any) -> Any:
    """A copy of an `optim_wrapper` config in which Adam updates a tensor in one pass."""
    wrapper = copy.deepcopy(wrapper)
    optimizer = wrapper["optimizer"]
    is_adam = optimizer.get("type") in ("Adam", "AdamW") and "foreach" not in optimizer
    # Only a fused update can be captured. With dampening, SGD's first step is special.
    is_sgd = optimizer.get("type") == "SGD" and not optimizer.keys() & {"foreach", "dampening"}
    if (is_adam and get_device() == "cpu") or ((is_adam or is_sgd) and get_device() == "cuda"):
        optimizer.setdefault("fused", True)
    return wrapper


def is_fused(optimizer: torch.optim.Optimizer) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def merge_equal_param_groups(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """mmengine makes a group for each parameter, and a fused optimizer launches for each group.

    Between steps the groups stay separate, so schedulers and checkpoints see mmengine's layout.
    Returns the function that separates them again, for an interrupted step.
    """
    original_groups: list[dict[str, Any]] = []

    def merge_groups(*_: Any) -> None:
        original_groups[:] = optimizer.param_groups
        optimizer.param_groups[:] = merge_equal_groups(original_groups)
        # Momentum schedulers give Adam's groups a "momentum" key too.
        if isinstance(optimizer, torch.optim.SGD):
            _initialize_momentum_buffers(optimizer)

    def restore_groups(*_: Any) -> None:
        optimizer.param_groups[:] = original_groups or optimizer.param_groups
        original_groups.clear()

    if is_fused(optimizer):
        optimizer.register_step_pre_hook(merge_groups)
        optimizer.register_step_post_hook(restore_groups)
    return restore_groups


def _initialize_momentum_buffers(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD would leave them uninitialized if it skipped its first step."""
    for group in optimizer.param_groups:
        if group["momentum"] and not group["dampening"]:
            for parameter in (p for p in group["params"] if p.grad is not None):
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def merge_equal_groups(groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return new parameter groups, one for each distinct setting among `groups`."""
    distinct: list[dict[str, Any]] = []
    members: list[list[torch.Tensor]] = []
    for group in groups:
        # Dict methods, since a ConfigDict's overrides are slow.
        settings = dict(dict.items(group), params=None)
        # Comparing learning rates that are tensors would synchronize.
        if torch.is_tensor(settings["lr"]):
            return list(groups)
        if settings not in distinct:
            distinct.append(settings)
            members.append([])
        members[distinct.index(settings)] += dict.__getitem__(group, "params")
    return [
        settings | {"params": parameters}
        for settings, parameters in zip(distinct, members, strict=True)
    ]


@contextlib.contextmanager
def replace_groups(
    optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]
) -> Iterator[None]:
    """Give `optimizer` these parameter groups within the block."""
    original = list(optimizer.param_groups)
    optimizer.param_groups[:] = groups
    try:
        yield
    finally:
        optimizer.param_groups[:] = original


def pin_cpu_algorithms(earlier: dict[str, list[bool]]) -> dict[str, list[bool]]:
    """Choose the run's routes. Returns what a checkpoint records of that.

    A run resumed on the same kind of processor repeats its `earlier` choice, and so its rounding.
    """
    processor = compute_digest(cpu_autotune.get_processor_info())
    chosen = [earlier.get(processor) or cpu_autotune.autotune_cpu_algorithms()]
    broadcast_object_list(chosen)
    cpu_autotune.set_cpu_algorithms(cpu_autotune.CpuAlgorithms(*map(bool, chosen[0])))
    return {processor: list(cpu_autotune.get_cpu_algorithms())}

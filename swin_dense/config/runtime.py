"""Run settings that affect speed: precision and loader workers."""

import os

import torch
from mmengine import Config
from mmengine.device import get_device

from ..errors import InputError
from ..utils.devices import get_cpu_count, get_half_dtype
from .loading import get_dataloaders
from .migration import BFLOAT16_WRAPPER, is_amp_wrapper
from .overrides import UserOverrides


def is_amp_requested(config: Config) -> bool:
    """Resolve `config.amp`. "auto" excludes float16, and CPUs, many of which emulate bfloat16."""
    amp = config.get("amp", False)
    if amp not in (True, False, "auto"):
        raise InputError(f"{config.filename}: amp must be True, False or 'auto', not {amp!r}.")
    is_plain = config.optim_wrapper.get("type", "OptimWrapper") == "OptimWrapper"
    if amp == "auto" and is_plain:
        return get_device() == "cuda" and get_half_dtype() == torch.bfloat16
    return amp is True or is_amp_wrapper(config.optim_wrapper)


def set_precision(config: Config, use_amp: bool) -> None:
    """Set the type of `config.optim_wrapper` for mixed or full precision."""
    wrapper = config.optim_wrapper
    if use_amp and wrapper.get("type") == "AmpOptimWrapper" and get_device() == "cuda":
        return
    if not (is_amp_wrapper(wrapper) or wrapper.get("type", "OptimWrapper") == "OptimWrapper"):
        if use_amp:
            raise InputError(f"--amp would replace the config's {wrapper.type}. Omit it.")
        return
    for key in ("loss_scale", "dtype", "use_fsdp"):
        wrapper.pop(key, None)
    if use_amp and get_half_dtype() == torch.float16:
        wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    elif use_amp or is_amp_wrapper(wrapper):
        wrapper.type = BFLOAT16_WRAPPER if use_amp else "OptimWrapper"


def configure_workers(config: Config, user_overrides: UserOverrides) -> None:
    """Set inherited `num_workers` to `gpu_workers` on a GPU, at most this process's CPU count."""
    max_workers = max(1, get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    for name, loader in get_dataloaders(config).items():
        workers = loader.get("num_workers", 0)
        if not user_overrides.is_overridden(f"{name}_dataloader.num_workers"):
            gpu_workers = workers and get_device() != "cpu" and config.get("gpu_workers")
            loader["num_workers"] = min(gpu_workers or workers, max_workers)
        if not workers:
            loader["persistent_workers"] = False

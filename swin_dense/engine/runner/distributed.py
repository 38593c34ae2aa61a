"""Joining the process group, and waiting for ranks that start slowly."""

import contextlib
import datetime
from collections.abc import Iterator

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object, init_dist, is_distributed

from ...compat.distributed import init_cpu_process_group
from ...errors import InputError, format_error

_STARTUP_TIMEOUT = datetime.timedelta(days=1)


def join_process_group(config: Config) -> None:
    """Initialize the process group of `config.launcher`, unless it exists or is not needed."""
    if config.launcher == "none" or is_distributed():
        return
    env_cfg = config.get("env_cfg", {})
    # `init_dist` would otherwise set the start method to spawn, whatever the config says.
    if method := env_cfg.get("mp_cfg", {}).get("mp_start_method"):
        torch.multiprocessing.set_start_method(method, force=True)
    if get_device() != "cpu":
        init_dist(config.launcher, **env_cfg.get("dist_cfg", {}))
    elif config.launcher == "pytorch":
        init_cpu_process_group()
    else:
        raise InputError(f"--launcher {config.launcher} needs GPUs. On CPUs, use torchrun.")


@contextlib.contextmanager
def wait_for_all_ranks() -> Iterator[None]:
    """Leave the block on all ranks together, and fail on all ranks if it fails on one.

    Checking a dataset on a node with a cold cache can take longer than the default group's
    timeout, so the ranks wait in a group of their own. The block must not communicate.
    """
    if not is_distributed():
        yield
        return
    group = torch.distributed.new_group(timeout=_STARTUP_TIMEOUT)
    # NCCL connects on first use, under the default timeout.
    all_gather_object(None, group)
    try:
        yield
    except Exception as error:
        all_gather_object(format_error(error), group)
        raise
    errors = all_gather_object(None, group)
    torch.distributed.destroy_process_group(group)
    for rank, message in enumerate(errors):
        if message is not None:
            raise InputError(f"Rank {rank} failed to start: {message}.")

"""Distributed training on CPUs. mmengine's launchers and model wrapper assume GPUs."""

import atexit
import gc

import torch.distributed
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from torch import nn


def init_cpu_process_group() -> None:
    """Create the gloo group from torchrun's variables, before mmengine selects a GPU."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
        atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    """Stop gloo's threads, which abort the process if they free a tensor during shutdown."""
    # A wrapped model references the group, which keeps its threads alive.
    gc.unfreeze()
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def wrap_cpu_ddp(model: nn.Module, find_unused_parameters: bool) -> nn.Module:
    """Wrap `model` in DDP. SyncBN needs a GPU, so each process normalizes its own batch."""
    return MMDistributedDataParallel(
        module=revert_sync_batchnorm(model),
        broadcast_buffers=False,  # `buffer_sync` renames it for torch 2.16.
        find_unused_parameters=find_unused_parameters,
    )

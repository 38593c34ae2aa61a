"""Device selection, floating-point precision and the CPU count."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import mmengine.device.utils
import torch
from mmengine.logging import print_log

from ..errors import InputError

DeviceName = str | torch.device | None
# AMD GPUs before CDNA and RDNA 3. PyTorch reports bfloat16 support for every AMD GPU.
_AMD_ARCHS_WITHOUT_BFLOAT16 = ("gfx8", "gfx900", "gfx902", "gfx906", "gfx90c", "gfx10")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def resolve_device(name: DeviceName = None) -> torch.device:
    """Return the named device. The default is a usable GPU, or else the CPU."""
    if name is not None:
        return _probe_device(name)
    default_name = mmengine.device.get_device()
    try:
        # Apple's MPS lacks operators that the heads need, such as UPerNet's pooling.
        return _probe_device("cpu" if default_name == "mps" else default_name)
    except InputError as error:
        print_log(f"{error} Running on the CPU.", logger="current", level=logging.WARNING)
        return torch.device("cpu")


@contextlib.contextmanager
def use_device(name: DeviceName) -> Iterator[torch.device]:
    """Set the device to which mmengine moves models and data, and yield it."""
    device, previous_type = resolve_device(name), mmengine.device.get_device()
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            stack.enter_context(torch.cuda.device(device))
        # mmengine has no setting for this.
        stack.callback(setattr, mmengine.device.utils, "DEVICE", previous_type)
        mmengine.device.utils.DEVICE = device.type
        yield device


def get_half_dtype(name: DeviceName = None) -> torch.dtype:
    """Return bfloat16, which needs no loss scaling, or float16 on a GPU that emulates it."""
    device = torch.device(name or mmengine.device.get_device())
    if device.type != "cuda":
        return torch.bfloat16
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        is_native = not properties.gcnArchName.startswith(_AMD_ARCHS_WITHOUT_BFLOAT16)
    else:
        is_native = properties.major >= 8
    return torch.bfloat16 if is_native else torch.float16


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Run float32 convolutions and matrix products in full precision, whatever the caller set."""
    backends: Any = torch.backends
    # Parents precede the settings that inherit from them. An inherited value is then already
    # "ieee" and is not assigned, so it still follows its parent afterwards.
    settings = (
        backends,
        backends.cudnn,
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    )
    with contextlib.ExitStack() as stack:
        for setting in settings:
            if setting.fp32_precision != "ieee":
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def get_cpu_count() -> int:
    """Return the CPU count, limited by the process's affinity and the container's quota."""
    import joblib

    return joblib.cpu_count()


def _probe_device(name: str | torch.device) -> torch.device:
    """Run one operator, because a visible GPU may be unsupported by this PyTorch build."""
    try:
        device = torch.device(name)
        rank = next(filter(None, map(os.environ.get, _LOCAL_RANK_VARIABLES)), None)
        if device == torch.device("cuda") and rank and torch.cuda.device_count():
            device = torch.device("cuda", int(rank) % torch.cuda.device_count())
        probe = torch.ones(1, device=device) + 1
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"The device {name} cannot be used: {cause[:200]}.") from None
    return probe.device

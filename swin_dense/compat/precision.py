"""Mixed precision on devices that mmengine rejects."""

import contextlib
from collections.abc import Iterator

import torch
from mmengine.optim import OptimWrapper


class Bfloat16OptimWrapper(OptimWrapper):
    """Mixed precision without a loss scaler. mmengine's `AmpOptimWrapper` rejects a CPU."""

    @contextlib.contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        device = next(model.parameters()).device
        with super().optim_context(model), torch.autocast(device.type, torch.bfloat16):
            yield

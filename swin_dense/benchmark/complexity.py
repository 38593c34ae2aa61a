"""Parameters and multiply-adds of a model as it was published."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from mmengine import Config
from torch.utils.flop_counter import FlopCounterMode

from ..backbones.swin import Swin
from ..heads import use_upstream_modules
from .workload import Workload


def compute_complexity(
    config: Config, size: tuple[int, int], backbone_only: bool = False
) -> dict[str, float]:
    """Return the parameter count and the GMACs of one image of `size` (height, width).

    The count uses the reference backend, upstream heads and the maximum number of detections.
    """
    config = copy.deepcopy(config)
    type_name = config.model.get("type")
    use_upstream_modules(config.model)
    if type_name == "swin_dense.heads.DINO":
        # This subclass also accepts small images, and runs standard operators under a counter.
        config.model.type = type_name
    workload = Workload(config, backbone_only=backbone_only)
    model, batch = workload.model, workload.make_batch(size, images=1)
    for module in model.modules():
        if isinstance(module, Swin):
            module.backend = "reference"
    for test_cfg in workload.get_test_cfgs():
        test_cfg["score_thr"] = 0.0

    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
    counter = FlopCounterMode(display=False, custom_mapping=attention)
    flops = {"backbone": 0, "neck": 0}
    for name in flops:
        component = model if backbone_only and name == "backbone" else getattr(model, name, None)
        if isinstance(component, torch.nn.Module):

            def accumulate(sign: int, name: str = name) -> None:
                flops[name] += sign * counter.get_total_flops()

            component.register_forward_pre_hook(lambda *_, accumulate=accumulate: accumulate(-1))
            component.register_forward_hook(lambda *_, accumulate=accumulate: accumulate(1))
    # The counter's hooks would otherwise expect gradients.
    model.requires_grad_(False)
    with _disable_attention_fastpath(), counter:
        workload.infer(batch)
    total = counter.get_total_flops()
    totals = {"gmacs": total, **{f"{name}_gmacs": value for name, value in flops.items()}}
    totals["heads_gmacs"] = total - sum(flops.values())
    return {
        "params": sum(parameter.numel() for parameter in model.parameters()),
        **{name: value / 2e9 for name, value in totals.items()},
    }


def _count_attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@contextlib.contextmanager
def _disable_attention_fastpath() -> Iterator[None]:
    """`nn.MultiheadAttention` has a fused fast path, whose operations the counter misses."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)

"""Verification of the heads' kernels against their references, in the autotune worker."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...ops.head_operators import HeadOperators, TritonHeadOperators

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class HeadKernelChecker:
    """The interface of `AutotuneWorker`, untimed: only the kernels support CUDA graphs."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.device, self.dtype = torch.device(request["device"]), getattr(torch, request["dtype"])

    def find_error(self, name: str) -> str | None:
        return find_kernel_error(self.device, self.dtype)

    def measure_seconds(self, name: str) -> list[float]:
        return [0.0, 0.0]


def find_kernel_error(device: torch.device, dtype: torch.dtype, count: int = 300) -> str | None:
    """Describe the first result of `TritonHeadOperators` that differs from the reference's.

    Args:
        dtype: of the feature maps and logits.
        count: the number of boxes in each list.
    """
    results = []
    for operators in (TritonHeadOperators(), HeadOperators()):
        torch.manual_seed(0)
        results.append(dict(_run_operators(operators, device, dtype, count)))
    for name, expected in results[1].items():
        error = (results[0][name].double() - expected.double()).norm() / expected.double().norm()
        if not error <= (_TOLERANCES[dtype] if expected.is_floating_point() else 0):
            return f"is wrong by {error:.1e} in {name}"
    return None


def _run_operators(
    operators: HeadOperators, device: torch.device, dtype: torch.dtype, count: int
) -> Iterator[tuple[str, Tensor]]:
    def rand(*shape: int) -> Tensor:
        return torch.rand(shape).to(device)

    # Some boxes cross the border, and their sizes span all levels.
    corners = 150 * rand(2, count, 2) - 15
    boxes = torch.cat([corners, corners + 1 + 150 * rand(2, count, 2) ** 2], dim=2)
    maps = [rand(2, 256, 32 >> level, 40 >> level).to(dtype).requires_grad_() for level in range(4)]
    rois = torch.cat([rand(count, 1).round(), boxes[0]], dim=1)
    levels, pool = (4 * rand(count)).long(), operators.create_pool(maps)
    pooled = [pool(rois, levels, [1 / 4, 1 / 8, 1 / 16, 1 / 32], (n, n), 0) for n in (7, 14)]
    gradients = torch.autograd.grad(pooled, maps, [rand(*x.shape).to(x.dtype) for x in pooled])
    yield "RoIAlign", torch.cat([x.detach().flatten() for x in pooled])
    yield "RoIAlign's gradient", torch.cat([x.flatten() for x in gradients])

    pixels = (rand(7 + 90 * 110) > 0.5).to(torch.uint8)
    crops = torch.tensor([7, 20, 10, 110, 90], device=device).expand(count, -1)
    yield "mask targets", operators.pool_masks(pixels, crops, boxes[1], (28, 28))

    is_valid, labels = rand(2, count) > 0.1, (3 * rand(2, count)).long()
    yield "NMS", operators.suppress_boxes(boxes, is_valid, None, 0.3)
    yield "NMS by class", operators.suppress_boxes(boxes, is_valid, labels, 0.3)
    objects, counts = boxes[:, :9].flip(0) + 2, torch.tensor([9, 4], device=device)
    yield "assignment", operators.assign_boxes(boxes, is_valid, objects, counts, (0.5, 0.3, 0.1))

    logits, classes = ((8 * rand(2, 3, 5, 150)).to(dtype), (151 * rand(2, 11, 18)).to(torch.int16))
    results = operators.compute_cross_entropy(logits, classes, 150, False, 0.5)
    yield from zip(("cross-entropy", "pixel counts", "logit gradients"), results, strict=True)

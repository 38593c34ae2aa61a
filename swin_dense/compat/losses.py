"""mmsegmentation's cross-entropy indexes `class_weight` with the ignored label, and fails."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .patching import wrap_attribute


def apply_patch() -> None:
    wrap_attribute("mmseg.models.losses.cross_entropy_loss", "cross_entropy", _patch_avg_factor)


def _patch_avg_factor(cross_entropy: Callable[..., Tensor]) -> Callable[..., Tensor]:
    signature = inspect.signature(cross_entropy)

    @functools.wraps(cross_entropy)
    def compute_loss(*args: Any, **kwargs: Any) -> Tensor:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        bound = call.arguments
        weights, labels = bound["class_weight"], bound["label"]
        if weights is not None and bound["avg_factor"] is None and bound["reduction"] == "mean":
            # Where ignored pixels count for the average, they have the mean weight.
            clamped = labels.clamp(0, len(weights) - 1)
            pixel_weights = weights[clamped].where(clamped == labels, weights.mean())
            is_counted = labels != bound["ignore_index"] if bound["avg_non_ignore"] else 1
            bound["avg_factor"] = (pixel_weights * is_counted).float().sum()
        return cross_entropy(**bound)

    return compute_loss

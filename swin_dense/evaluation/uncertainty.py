"""How uncertain a model is about an image, without reference to any labels."""

import math
from typing import Any

import numpy as np
from torch import Tensor

_MAX_SAMPLED_PIXELS = 2**12


def rescale_scores(scores: Any, threshold: float) -> np.ndarray:
    """Map `scores` piecewise linearly onto 0 to 1, so that `threshold` becomes 0.5."""
    return np.interp(scores, [0, min(max(threshold, 1e-6), 1 - 1e-6), 1], [0, 0.5, 1])


def compute_detection_uncertainty(scores: Any, threshold: float) -> float:
    """Return the expected number of detections that are on the wrong side of `threshold`."""
    probabilities = rescale_scores(scores, threshold)
    return float(np.minimum(probabilities, 1 - probabilities).sum())


def compute_pixel_uncertainty(logits: Tensor) -> float:
    """Return the expected fraction of wrong pixels, estimated on a grid over `logits` (K, H, W).

    A single channel is the foreground's probability, as in mmseg.
    """
    step = math.ceil(math.sqrt(logits[0].numel() / _MAX_SAMPLED_PIXELS))
    sampled = logits[:, ::step, ::step].float()
    confidence = sampled.softmax(0).amax(0) if len(logits) > 1 else sampled.maximum(1 - sampled)
    return 1 - confidence.mean().item()

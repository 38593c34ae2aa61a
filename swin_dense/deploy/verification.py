"""Comparing a served file with the checkpoint's own prediction path.

Each function takes `images` (B, C, H, W) as a pipeline packs them, and raises `InputError` if the
file fails.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..structures.masks import to_masks
from .detector import get_test_cfg
from .serving import ServedModel

TOLERANCE = 1e-3
# Rounding may reorder proposals of nearly equal score, and so change a few detections.
_MIN_MATCH_FRACTION = 0.9
_BOX_TOLERANCE_PIXELS, _MASK_TOLERANCE_FRACTION = 0.1, 0.02


class StableSort(TorchFunctionMode):
    """Breaks ties in mmdet's `sort` by index, as ONNX and `find_top_k` do.

    Wherever a head's ReLUs are all zero, its logits equal its bias, so exact ties are common.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.sort, Tensor.sort) and len(args) == 1:
            kwargs = {**(kwargs or {}), "stable": True}
        return function(*args, **(kwargs or {}))


def make_export_error(images: Tensor, problem: str) -> InputError:
    """Return the error for a file that has `problem` on `images`."""
    shape = tuple(images.shape)
    return InputError(f"The export is discarded: at input shape {shape}, ONNX Runtime {problem}.")


def check_any_input(check: Callable[[Tensor], float], inputs: list[Tensor]) -> float:
    """Return `check(images)` for the first of `inputs` that passes, or raise the last error."""
    for images in inputs[:-1]:
        with contextlib.suppress(InputError):
            return check(images)
    return check(inputs[-1])


def compare_feature_maps(served: ServedModel, backbone: Any, images: Tensor) -> float:
    """Return the largest difference from `backbone`, relative to each map's largest value."""
    inputs = served.normalize_images(images)
    pairs = zip(served.run(inputs), backbone(inputs.to(images.device)), strict=True)
    return max(_compute_relative_error(actual, expected, images) for actual, expected in pairs)


def compare_logits(served: ServedModel, test_step: Callable[..., Any], images: Tensor) -> float:
    """Return the largest relative difference from the logits and labels of `test_step`."""
    from mmseg.structures import SegDataSample

    samples, errors = test_step(_make_batch(images, SegDataSample)), []
    for logits, sample in zip(served.run(served.normalize_images(images))[0], samples, strict=True):
        # Labels may differ only where two logits are equal within the tolerance.
        chosen = logits.gather(0, sample.pred_sem_seg.data.long().cpu())
        errors.append(_compute_relative_error(chosen, logits.amax(0, keepdim=True), images, logits))
        # Tiling returns no logits, and a one-channel head returns probabilities.
        if "seg_logits" in sample and sample.seg_logits.data.shape[0] > 1:
            errors.append(_compute_relative_error(logits, sample.seg_logits.data.cpu(), images))
    return max(errors)


def compare_detections(served: ServedModel, model: Any, images: Tensor) -> float:
    """Return the fraction of PyTorch's detections that the file reproduces with `score_thr=0`."""
    from mmdet.structures import DetDataSample

    limits, matches = get_test_cfg(model), []
    score_threshold, limits.score_thr = limits.get("score_thr"), 0.0
    with StableSort():
        samples = model.test_step(_make_batch(images, DetDataSample))
    limits.score_thr = score_threshold
    outputs = zip(*served.run(served.normalize_images(images), min_score=0), strict=True)
    for output, sample in zip(outputs, samples, strict=True):
        actual = served.to_instances(output, sample.ori_shape, sample.scale_factor)
        expected = sample.pred_instances.cpu()
        # Its padding has the score 0.
        cutoff = output[1].min()
        for index in range(len(expected)):
            is_tied = bool(abs(expected.scores[index] - cutoff) <= 1e-4 * cutoff + 1e-6)
            matches.append(is_tied or _has_match(expected[index], actual))
    if (fraction := sum(matches) / len(matches) if matches else 1.0) < _MIN_MATCH_FRACTION:
        raise make_export_error(images, f"reproduces {fraction:.0%} of PyTorch's detections")
    return fraction


def check_empty_results(served: ServedModel, images: Tensor) -> None:
    """Check a detector on a blank image, whose scores tie, and with nothing above `min_score`."""
    inputs = served.normalize_images(images)
    if not all(output.isfinite().all() for output in served.run(inputs * 0, min_score=0)):
        raise make_export_error(images, "returns non-finite values for a blank image")
    if any(output.any() for output in served.run(inputs, min_score=1)):
        raise make_export_error(images, "does not return zeros when nothing is detected")


def _make_batch(images: Tensor, sample_type: type) -> dict[str, Any]:
    size = tuple(images.shape[2:])
    metainfo = {"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
    return {
        "inputs": list(images),
        "data_samples": [sample_type(metainfo=metainfo) for _ in images],
    }


def _compute_relative_error(
    actual: Tensor, expected: Tensor, images: Tensor, reference: Tensor | None = None
) -> float:
    """The error is relative to the largest magnitude in `reference`, by default `expected`."""
    if actual.shape != expected.shape:
        shapes = f"{(*actual.shape,)}, not {(*expected.shape,)}"
        raise make_export_error(images, f"returns the shape {shapes}")
    magnitude = float((expected if reference is None else reference).abs().max())
    error = float((actual - expected.cpu()).abs().max()) / max(magnitude, 1e-30)
    if not error <= TOLERANCE:
        raise make_export_error(images, f"differs from PyTorch by {error:.1e}")
    return error


def _has_match(detection: Any, candidates: Any) -> bool:
    is_match = (candidates.bboxes - detection.bboxes).abs().amax(1) <= _BOX_TOLERANCE_PIXELS
    is_match &= candidates.labels == detection.labels
    is_match &= (candidates.scores - detection.scores).abs() <= TOLERANCE
    if not (is_match.any() and "masks" in detection):
        return bool(is_match.any())
    # Mask2Former can give several masks the same box and label, and nearly the same score.
    expected = to_masks(detection.masks)[0]
    pixels, limit = expected.array(), _MASK_TOLERANCE_FRACTION * expected.area + 2
    masks = to_masks(candidates.masks[is_match])
    return any((mask.array() != pixels).sum() <= limit for mask in masks)

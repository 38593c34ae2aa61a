"""Float32 for the box arithmetic that mmcv and mmdet run in the features' dtype.

bfloat16 coordinates above 1024 are eight pixels apart. NMS adds class offsets to them, which
collapses the boxes in bfloat16 and overflows float16.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .patching import wrap_attribute

_FLOAT32_FUNCTIONS = {
    "mmcv.ops.nms": "batched_nms",
    # Anchors take the dtype of the scores.
    "mmdet.models.dense_heads.base_dense_head": "BaseDenseHead.predict_by_feat",
    # RoIs take the dtype of the features.
    "mmdet.models.roi_heads.roi_extractors.single_level_roi_extractor": (
        "SingleRoIExtractor.forward"
    ),
    # NumPy has no bfloat16.
    "mmdet.evaluation.metrics.coco_metric": "CocoMetric.process",
}


def apply_patch() -> None:
    for module, attribute in _FLOAT32_FUNCTIONS.items():
        wrap_attribute(module, attribute, _cast_arguments)


def _cast_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_in_float32(*args: Any, **kwargs: Any) -> Any:
        return function(*_to_float32(args), **_to_float32(kwargs))

    return call_in_float32


def _to_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if type(value) in (list, tuple):
        return type(value)(map(_to_float32, value))
    if type(value) is dict:
        return {key: _to_float32(item) for key, item in value.items()}
    return value

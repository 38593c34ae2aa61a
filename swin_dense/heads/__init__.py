"""Faster equivalents of OpenMMLab's modules.

In a config, `type="swin_dense.heads.X"` replaces `type="X"`. Each is a subclass with the upstream
parameters and results, so checkpoints are interchangeable.
"""

import importlib
from typing import Any

from ..utils.containers import iter_dicts

# Imported on demand, so that a detector does not load mmsegmentation.
CLASS_MODULES = {
    "FasterRCNN": "detectors.fixed_shape_detectors",
    "MaskRCNN": "detectors.fixed_shape_detectors",
    "CascadeRCNN": "detectors.fixed_shape_detectors",
    "RetinaNet": "detectors.fixed_shape_detectors",
    "FPN": "necks.fpn",
    "RPNHead": "dense_heads.rpn_head",
    "MaxIoUAssigner": "task_modules.sampling",
    "RandomSampler": "task_modules.sampling",
    "SingleRoIExtractor": "roi_heads.roi_extractor",
    "ConvFCBBoxHead": "roi_heads.bbox_head",
    "Shared2FCBBoxHead": "roi_heads.bbox_head",
    "RetinaHead": "dense_heads.retina_head",
    "FocalLoss": "dense_heads.retina_head",
    "FCNMaskHead": "roi_heads.mask_head",
    "DINO": "detectors.dino",
    "Mask2FormerHead": "dense_heads.mask2former_head",
    "MSDeformAttnPixelDecoder": "detectors.deformable_attention",
    "EncoderDecoder": "decode_heads.segmentation",
    "UPerHead": "decode_heads.segmentation",
    "FCNHead": "decode_heads.segmentation",
    "FPNHead": "decode_heads.segmentation",
}


def __getattr__(name: str) -> type:
    if name not in CLASS_MODULES:
        raise AttributeError(f"{__name__} has no {name}. It has {', '.join(CLASS_MODULES)}.")
    return getattr(importlib.import_module(f".{CLASS_MODULES[name]}", __name__), name)


def get_upstream_type(type_name: Any) -> Any:
    """Return the upstream type for a `swin_dense.heads` type, and any other unchanged."""
    if not isinstance(type_name, str):
        return type_name
    name = type_name.removeprefix(f"{__name__}.")
    # mmsegmentation's configs use this class from mmdet.
    return f"mmdet.{name}" if name == "MSDeformAttnPixelDecoder" else name


def use_upstream_modules(model: Any) -> None:
    """Replace every `swin_dense.heads` type in a model config, in place."""
    for sub_config in iter_dicts(model):
        if "type" in sub_config:
            sub_config["type"] = get_upstream_type(sub_config["type"])

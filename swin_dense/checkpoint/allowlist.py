"""The allow-list for a checkpoint's stored config. Anything that it does not list is rejected.

mmengine imports any name that a registry lacks, mmcv evaluates the name of an NMS, and many
arguments name files. So each string must be a known type, or a known value for its key.
"""

import functools
import importlib
import importlib.util
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .. import heads
from ..backbones.backends.selector import BACKENDS
from ..errors import InputError

_SCOPES = ("mmdet", "mmseg", "mmengine")
_REGISTRIES = ("MODELS", "TASK_UTILS", "TRANSFORMS")
# Layers and arithmetic. Text encoders, trackers and wrappers of other libraries are excluded.
_SAFE_MODULES = re.compile(
    r"torch\.nn\.|mmcv\.(cnn|ops)\.|mmcv\.transforms\.processing|swin_dense\.models\.backbones"
    r"|mm(det|seg)\.models\.(backbones|necks|dense_heads|roi_heads|decode_heads|seg_heads|layers"
    r"|detectors|segmentors|losses|assigners|data_preprocessors?|task_modules\.(?!tracking))"
    r"|mm(det|seg)\.(structures|datasets\.transforms\.(transforms|formatting))"
)
_EXCLUDED_MODULES = {
    *("timm_backbone", "vpd", "vpd_depth_head", "d2_wrapper", "glip", "atss_vlfusion_head"),
    *("grounding_dino", "grounding_dino_head", "grounding_dino_layers"),
}
_EXCLUDED_CLASSES = {"Albu", "Corrupt"}
_FILE_ARGUMENTS = re.compile(r"config$|ckpt|_file|_path$|language|text_encoder|model_name")
_EXTRA_TYPES = {
    *(f"swin_dense.heads.{name}" for name in heads.CLASS_MODULES),
    *("swin_dense.models.resnet.ResNet", "swin_dense.datasets.transforms.loading.LoadImage"),
    *(f"swin_dense.points.{name}" for name in ("Erwin", "PointModel")),
    "LoadPanopticAnnotations",
    "swin_dense.datasets.transforms.panoptic.LoadPanopticAnnotations",
    "swin_dense.datasets.transforms.point_cloud.CenterPoints",
    *(f"swin_dense.points.{name}Head" for name in ("Regression", "Segmentation")),
    *("LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "TestTimeAug"),
    *("nms", "soft_nms", "RoIAlign", "SimpleRoIAlign", "RoIPool"),
    *("SyncBN", "deconv", "nearest", "bilinear", "carafe"),
}
_RESAMPLING = "nearest bilinear bicubic area lanczos"
_VALUE_TABLE = {
    "default_scope _scope_": " ".join(_SCOPES),
    "mode interpolation interpolate_mode": f"{_RESAMPLING} whole slide linear square log original "
    "embedded_gaussian dot_product concatenation gaussian",
    "backend imdecode_backend": " ".join([*BACKENDS, "cv2 pillow tifffile"]),
    "arch": "tiny small base large huge giant P5 P6 b0 b1 b2 b3",
    "add_extra_convs": "on_input on_lateral on_output",
    "aggregation reduction": "concat sum mean none",
    "anchor_type": "anchor_based anchor_free",
    "approximate": "none tanh",
    "attention_type": " ".join(f"{bits:04b}" for bits in range(16)),
    "block": "BASIC BOTTLENECK",
    "box_format": "xywh xyxy",
    "box_type": "hbox",
    "color_type": "color grayscale unchanged color_ignore_orientation",
    "direction": "horizontal vertical diagonal",
    "features": "fourier height",
    "input_transform": "multiple_select resize_concat",
    "iou_mode": "iou giou iof",
    "method kernel": "gaussian linear naive",
    "order": "conv norm act",
    "padding_mode": "constant zeros reflect replicate edge symmetric",
    "pool_mode": "avg max",
    "query_scale_type": "cond_elewise cond_scalar fix_elewise",
    "pooling_type fusion_types": "att avg channel_add channel_mul",
    "psa_type": "collect distribute bi-direction",
    "readout_type": "ignore add project",
    "paths": "bu",
    "refine_type": "conv non_local",
    "resize_type": "Resize",
    "style": "caffe pytorch",
    "transform_method": "minmax moment partial_minmax",
}
_ALLOWED_VALUES = {
    key: values.split() for keys, values in _VALUE_TABLE.items() for key in keys.split()
}
# These only name entries of a dict.
_NAME_KEYS = ("meta_keys", "keys", "loss_name")
_REGISTRY_KEYS = ("type", "padding_mode", "resize_type")


def check_config_allowed(config: Mapping[str, Any], name: str) -> None:
    """Raise `InputError` unless `config`, from the checkpoint `name`, is safe to build."""
    prefixes = {
        value.partition(".")[0] for _, value in _iter_leaves(config) if isinstance(value, str)
    }
    scopes = {"mmengine", *prefixes.intersection(_SCOPES)}
    safe_types = _EXTRA_TYPES.union(*map(_get_safe_types, sorted(scopes)))
    for key, value in _iter_leaves(config):
        if not _is_allowed(key, value, safe_types):
            raise InputError(
                f"The config in {name} has {key!s:.40}={value!r:.80}, which is not known to be "
                "safe, and building it could run code. If you trust the model, give the "
                "config that it was trained with: --config CONFIG, or for test, CONFIG CHECKPOINT."
            )


def _iter_leaves(value: Any, key: Any = "") -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        for child_key, item in value.items():
            yield child_key, None
            yield from _iter_leaves(item, child_key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_leaves(item, key)
    else:
        yield key, value


def _is_allowed(key: Any, value: Any, safe_types: set[str]) -> bool:
    # mmengine writes keys into Python files as they are.
    if not (isinstance(key, str) and key.isidentifier()) or key.startswith("__"):
        return False
    if not isinstance(value, str):
        return value is None or isinstance(value, bool | int | float)
    if key in _NAME_KEYS:
        return value.isidentifier()
    if key == "network":
        import timm

        return ":" not in value and timm.is_model(value)
    if value not in (safe_types if key == "type" else _ALLOWED_VALUES.get(key, ())):
        return False
    # Under the wrong key, even a known name misses its registry and would be imported.
    return not (key in _REGISTRY_KEYS and "." not in value and importlib.util.find_spec(value))


@functools.cache
def _get_safe_types(package: str) -> set[str]:
    safe_types = set()
    for registry_name in _REGISTRIES:
        registry = getattr(importlib.import_module(f"{package}.registry"), registry_name)
        registry.import_from_location()
        for name, cls in registry.module_dict.items():
            path = f"{cls.__module__}.{cls.__name__}"
            is_excluded = cls.__module__.rpartition(".")[2] in _EXCLUDED_MODULES
            if _SAFE_MODULES.match(path) and not (is_excluded or name in _EXCLUDED_CLASSES):
                names = inspect.signature(cls).parameters
                if not any(_FILE_ARGUMENTS.search(n) for n in names if n != "drop_path"):
                    scopes = _SCOPES if package == "mmengine" else [package]
                    safe_types |= {name, path, *(f"{scope}.{name}" for scope in scopes)}
    return safe_types

"""The names that earlier checkpoints and saved configs store, and their current equivalents.

To move a class that configs name, or to rename a stored key, add it to these tables.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..compat.patching import wrap_attribute

FORMAT_VERSION = 2
BFLOAT16_WRAPPER = "swin_dense.compat.precision.Bfloat16OptimWrapper"

_CROP_KEYS = {"crops.side": "crop_size", "crops.store": "cache_dir"}
# Path in format 1: (current path, renamed arguments). Paths are relative to `swin_dense`.
_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "data.detection.DetectionDataset": ("datasets.detection.DetectionDataset", _CROP_KEYS),
    "data.detection.DetectionMetric": ("evaluation.detection.DetectionMetric", {}),
    "data.segmentation.SegmentationDataset": (
        "datasets.segmentation.SegmentationDataset",
        {"by_colour": "by_color", **_CROP_KEYS},
    ),
    "data.segmentation.SegmentationMetric": ("evaluation.segmentation.SegmentationMetric", {}),
    "data.transforms.LoadImage": ("datasets.transforms.loading.LoadImage", {}),
    "engine.checkpoints.CheckpointHook": ("engine.hooks.checkpoint.CheckpointHook", {}),
    "engine.progress.ProgressHook": ("engine.hooks.logger.ProgressHook", {}),
    "points.Centre": ("datasets.transforms.point_cloud.CenterPoints", {}),
    "points.NearbyPoints": (
        "datasets.transforms.point_cloud.RandomSphereCrop",
        {"most": "max_points"},
    ),
    "points.TurnAndMirror": ("datasets.transforms.point_cloud.RandomRotateFlip", {}),
    "points.datasets.CloudDataset": ("datasets.point_cloud.PointCloudDataset", {}),
    "points.datasets.CloudMetric": ("evaluation.point_cloud.PointCloudMetric", {}),
    "registered.PyramidBackbone": ("models.backbones.PyramidBackbone", {}),
    "registered.SwinBackbone": ("models.backbones.SwinBackbone", {}),
    "registered.SwinV2Backbone": ("models.backbones.SwinV2Backbone", {}),
    "resnet.ResNet": ("models.resnet.ResNet", {}),
}
# Key of `meta["swin_dense"]` in format 1: current key.
_METADATA_KEYS = {
    "batch": "effective_batch_size",
    "cpu_routes": "cpu_algorithms",
    "images": "train_sample_count",
    "score": "best_metric",
    "scored_on": "validation_digest",
    "trained_on": "train_fingerprints",
}
_DETECTORS = ("CascadeRCNN", "FasterRCNN", "MaskRCNN", "RetinaNet")
_DENSE_HEADS = ("swin_dense.heads.RPNHead", "swin_dense.heads.RetinaHead")

_CURRENT_TYPES = {f"swin_dense.{old}": f"swin_dense.{new}" for old, (new, _) in _CLASSES.items()}
_FORMAT_1_TYPES = {new: old for old, new in _CURRENT_TYPES.items()}
_ARGUMENTS = {f"swin_dense.{new}": arguments for new, arguments in _CLASSES.values()}


def migrate_metadata(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `meta["swin_dense"]` in the current format.

    Its config is migrated in place.
    """
    if saved.get("format_version", 0) >= FORMAT_VERSION:
        return dict(saved)
    metadata = {_METADATA_KEYS.get(key, key): value for key, value in saved.items()}
    if config := saved.get("config"):
        migrate_config(config)
        _migrate_detector_type(config.get("model", {}))
        # The first release stored `amp` only if it was given as a flag.
        if is_amp_wrapper(config.get("optim_wrapper", {})):
            metadata["flags"] = {**saved.get("flags", {}), "amp": True}
    return metadata


def is_amp_wrapper(wrapper: Mapping[str, Any]) -> bool:
    """Return whether an `optim_wrapper` config trains in mixed precision."""
    return wrapper.get("type") in ("AmpOptimWrapper", BFLOAT16_WRAPPER)


def _migrate_detector_type(model: dict[str, Any]) -> None:
    """Format 1 had the optimized heads inside upstream detectors."""
    head = model.get("rpn_head") or model.get("bbox_head") or {}
    if model.get("type") in _DETECTORS and head.get("type") in _DENSE_HEADS:
        model["type"] = f"swin_dense.heads.{model['type']}"


def migrate_config(config: Any) -> None:
    """Replace class paths and argument names of format 1 in nested dicts and lists, in place."""
    for sub_config, type_name in _iter_typed_dicts(config):
        if type_name in _CURRENT_TYPES:
            sub_config["type"] = type_name = _CURRENT_TYPES[type_name]
        for path, new_key in _ARGUMENTS.get(type_name, {}).items():
            parent, _, old_key = path.rpartition(".")
            _rename_key(sub_config.get(parent) if parent else sub_config, old_key, new_key)


def revert_config(config: Any) -> None:
    """Undo `migrate_config`, in place. A stored digest of a config depends on its spelling."""
    for sub_config, type_name in _iter_typed_dicts(config):
        sub_config["type"] = _FORMAT_1_TYPES.get(type_name, type_name)
        for path, new_key in _ARGUMENTS.get(type_name, {}).items():
            parent, _, old_key = path.rpartition(".")
            _rename_key(sub_config.get(parent) if parent else sub_config, new_key, old_key)


def _iter_typed_dicts(value: Any) -> Iterator[tuple[dict[str, Any], str]]:
    # Through `dict`, because a ConfigDict's own methods import the objects of a lazy config.
    if isinstance(value, dict):
        if isinstance(type_name := dict.get(value, "type"), str):
            yield value, type_name
        value = list(dict.values(value))
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_typed_dicts(item)


def _rename_key(mapping: Any, old_key: str, new_key: str) -> None:
    """Keep the order of the keys, on which digests depend."""
    if isinstance(mapping, dict) and old_key in mapping:
        items = [(new_key if key == old_key else key, item) for key, item in dict.items(mapping)]
        dict.clear(mapping)
        dict.update(mapping, items)


def _wrap_config_init(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def initialize_and_migrate(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        migrate_config(self._cfg_dict)

    return initialize_and_migrate


# OpenMMLab's own tools read saved configs too. `Config.fromfile` cannot be the hook: it is already
# running when a config's `custom_imports` imports this package.
wrap_attribute("mmengine.config.config", "Config.__init__", _wrap_config_init)

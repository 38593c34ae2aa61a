"""Looking up the class that a `type` key names."""

from collections.abc import Mapping
from typing import Any

from mmcv.transforms import LoadAnnotations, LoadImageFromFile
from mmengine import Config, Registry

# Those of mmdet, mmseg and this package, whose modules may not be imported yet.
_LOAD_TRANSFORMS = (
    *("LoadImage", "LoadImageFromNDArray", "LoadMultiChannelImageFromFiles", "LoadProposals"),
    *("LoadEmptyAnnotations", "LoadPanopticAnnotations", "LoadDepthAnnotation"),
    *("LoadSingleRSImageFromFile", "LoadMultipleRSImageFromFile", "LoadBiomedicalData"),
    *("LoadBiomedicalImageFromFile", "LoadBiomedicalAnnotation"),
)


def resolve_type(config: Config, sub_config: Mapping[str, Any], registry: Registry) -> Any:
    """Return the class that `registry` would build for `sub_config`, or None if it has none.

    This imports dotted names, so a checkpoint's config must have passed the allow-list.
    """
    if not isinstance(type_name := sub_config.get("type"), str):
        return type_name
    scope = sub_config.get("_scope_", config.get("default_scope"))
    with registry.switch_scope_and_registry(scope) as scoped_registry:
        return scoped_registry.get(type_name)


def is_subtype(
    config: Config, sub_config: Mapping[str, Any], registry: Registry, *bases: type | str
) -> bool:
    """Return whether the class of `sub_config` derives from one of `bases`."""
    return has_base(resolve_type(config, sub_config, registry), *bases)


def has_base(cls: Any, *bases: type | str) -> bool:
    """Return whether `cls` is a class that derives from one of `bases`.

    Args:
        bases: classes, or their dotted paths where importing them would load another library.
    """
    ancestors = getattr(cls, "__mro__", ())
    return any(base in bases or f"{base.__module__}.{base.__name__}" in bases for base in ancestors)


def is_load_transform(transform: Mapping[str, Any]) -> bool:
    """Return whether a pipeline step reads an image or its labels. This imports no `type`."""
    classes, names = [LoadImageFromFile, LoadAnnotations], set(_LOAD_TRANSFORMS)
    for cls in classes:
        classes += cls.__subclasses__()
        names.add(cls.__name__)
    return getattr(transform["type"], "__name__", str(transform["type"])).split(".")[-1] in names

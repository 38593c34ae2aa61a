"""Swapping a built pipeline's transforms for faster ones that give the same samples."""

import importlib
import itertools
from collections.abc import Iterator
from typing import Any

# Upstream class: module and class of the replacement. Imported on demand, so that a detector does
# not load mmsegmentation.
_REPLACEMENTS = {
    "mmdet.datasets.transforms.loading.LoadAnnotations": ("lazy_masks", "LoadLazyAnnotations"),
    "mmdet.datasets.transforms.formatting.PackDetInputs": ("detection", "PackDetInputs"),
    **{
        f"mmseg.datasets.transforms.{module}.{name}": ("segmentation", name)
        for module, name in (
            ("loading", "LoadAnnotations"),
            ("transforms", "RandomCrop"),
            ("transforms", "PhotoMetricDistortion"),
            ("formatting", "PackSegInputs"),
        )
    },
}
_RESIZE_AND_CROP = (
    "mmcv.transforms.processing.RandomResize",
    "mmseg.datasets.transforms.transforms.Resize",
    "mmseg.datasets.transforms.transforms.RandomCrop",
)


def accelerate_pipeline(dataset: Any) -> None:
    """Edit the pipeline of `dataset` in place, and those of the datasets that it wraps."""
    for inner in filter(None, [vars(dataset).get("dataset"), *vars(dataset).get("datasets", ())]):
        accelerate_pipeline(inner)
    pipeline = vars(dataset).get("pipeline")
    for transform, successor in itertools.pairwise(getattr(pipeline, "transforms", ())):
        resize = getattr(transform, "resize", None)
        if tuple(map(_get_class_path, (transform, resize, successor))) == _RESIZE_AND_CROP:
            _replace_class(resize, "segmentation", "ResizeBeforeCrop")
    for transform in _iter_transforms(pipeline):
        replacement = _REPLACEMENTS.get(_get_class_path(transform))
        if replacement and getattr(transform, "poly2mask", True):
            _replace_class(transform, *replacement)


def _get_class_path(transform: Any) -> str:
    return f"{type(transform).__module__}.{type(transform).__name__}"


def _replace_class(transform: Any, module: str, name: str) -> None:
    transform.__class__ = getattr(importlib.import_module(f".{module}", __package__), name)


def _iter_transforms(transform: Any) -> Iterator[Any]:
    """Yield `transform`, and those inside it if it is a list, a `Compose` or a wrapper."""
    yield transform
    if isinstance(transform, list | tuple):
        for child in transform:
            yield from _iter_transforms(child)
    elif (children := getattr(transform, "transforms", None)) is not None:
        yield from _iter_transforms(children)

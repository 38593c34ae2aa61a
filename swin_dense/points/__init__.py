"""Erwin (arXiv 2502.17019): Swin's shifted windows for point clouds. Importing registers it."""

import importlib
from typing import Any

from .erwin import Erwin
from .models import PointModel, RegressionHead, SegmentationHead

__all__ = [
    "CloudPredictor",
    "Erwin",
    "PointModel",
    "RegressionHead",
    "SegmentationHead",
]


def __getattr__(name: str) -> Any:
    # `CloudPredictor` is public here, but is defined in a package that depends on this one.
    if name != "CloudPredictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("..inference.point_cloud", __name__), name)

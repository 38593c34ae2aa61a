"""Swin and SwinV2 backbones for OpenMMLab.

Importing this package registers the backbones and patches OpenMMLab. Both are deferred until
mmengine is imported, before or after this package, so that `--help` starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import compat
from .apis import check_data, evaluate, export, train
from .errors import InputError

if TYPE_CHECKING:
    from .inference.predictor import Predictor
    from .models.backbones import PyramidBackbone, SwinBackbone, SwinV2Backbone
    from .weights.load import load_weights

__version__ = "0.4.0"
__all__ = [
    "InputError",
    "Predictor",
    "PyramidBackbone",
    "SwinBackbone",
    "SwinV2Backbone",
    "check_data",
    "evaluate",
    "export",
    "load_weights",
    "train",
]


def _register_modules(_: object) -> None:
    for module in (".models.backbones", ".engine.optim.layer_decay", ".config.migration"):
        importlib.import_module(module, __name__)


compat.apply_patches()
compat.run_after_import("mmengine", _register_modules)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".inference.predictor" if name == "Predictor" else ".models.backbones"
    return getattr(importlib.import_module(module, __name__), name)

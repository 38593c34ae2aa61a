"""mmdet and mmsegmentation in one process.

Both register transforms under the same names, and their inference functions build them in
whichever scope was set last.
"""

import functools
from collections.abc import Callable
from typing import Any

from mmengine.registry import DefaultScope

from .patching import wrap_attribute


def apply_patch() -> None:
    wrap_attribute(
        "mmdet.apis.inference", "inference_detector", functools.partial(_bind_scope, "mmdet")
    )
    wrap_attribute(
        "mmseg.apis.inference", "inference_model", functools.partial(_bind_scope, "mmseg")
    )


def _bind_scope(scope: str, inference: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inference)
    def run_in_scope(model: Any, *args: Any, **kwargs: Any) -> Any:
        with DefaultScope.overwrite_default_scope(model.cfg.get("default_scope", scope)):
            return inference(model, *args, **kwargs)

    return run_in_scope

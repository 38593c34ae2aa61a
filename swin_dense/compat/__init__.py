"""Every patch of OpenMMLab.

Each is needed by mmengine 0.10.7, mmcv 2.1, mmdet 3.3 and mmsegmentation 1.2 on torch 2.11 or
later. It is applied when its target module is imported, before or after this package.
"""

from pathlib import Path
from types import ModuleType

from .patching import replace_function, run_after_import


def apply_patches() -> None:
    """Register every patch, to run when its target module is imported."""
    run_after_import("mmcv", _add_operator_path)
    run_after_import("mmengine", _patch_modules)


def _patch_modules(_: ModuleType) -> None:
    from . import boxes, buffer_sync, checkpoints, losses, removed_apis, scopes

    # The start-up hook does the same, but a plain checkout has none.
    for module_name, functions in removed_apis.REPLACEMENTS.items():
        for function_name, replacement in functions.items():
            replace_function(module_name, function_name, replacement)
    for module in (boxes, buffer_sync, checkpoints, losses, scopes):
        module.apply_patch()


def _add_operator_path(mmcv: ModuleType) -> None:
    """Make `mmcv._ext` importable from a plain checkout too, where no .pth file was installed."""
    # Last on the path, so that a compiled module takes precedence.
    mmcv.__path__.append(str(Path(__file__).with_name("operators")))

"""Replacements for the functions of mmengine 0.10.7 and mmcv 2.1 that call removed APIs.

Python 3.14 removed `pkgutil.find_loader`, and setuptools 82 removed `pkg_resources`.

mmengine resolves a config's `mmdet::` bases before it runs `custom_imports`, so these patches
cannot wait for `import swin_dense`. setup.py therefore also installs this file as a top-level
module for the start-up hook, and it must import only the standard library.
"""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


def has_mmcv_ops() -> bool:
    """Return whether `mmcv._ext` can be imported."""
    try:
        return importlib.util.find_spec("mmcv._ext") is not None
    except ImportError:
        return False


def is_installed(package: str) -> bool:
    """Return whether `package` names an importable module or an installed distribution."""
    return bool(_find_module_file(package)) or any(importlib.metadata.distributions(name=package))


def get_installed_path(package: str) -> str:
    """Return the directory of the module or distribution named `package`."""
    module_file = _find_module_file(package) or _find_module_file(get_module_name(package))
    if module_file is None:
        raise ModuleNotFoundError(f"The distribution {package!r} has no importable package.")
    return str(Path(module_file).parent)


def get_module_name(package: str) -> str:
    """Return the first top-level module of the distribution `package`."""
    module_names = (
        importlib.metadata.distribution(package).read_text("top_level.txt") or ""
    ).split()
    if not module_names:
        raise ValueError(f"The distribution {package!r} lists no module in top_level.txt.")
    return module_names[0]


def _find_module_file(module_name: str) -> str | None:
    """Return None for a namespace package, such as a clone in the working directory."""
    spec = importlib.util.find_spec(module_name)
    return spec.origin if spec else None


REPLACEMENTS: dict[str, dict[str, Callable[..., Any]]] = {
    "mmcv.utils.ext_loader": {"check_ops_exist": has_mmcv_ops},
    "mmengine.utils.dl_utils.misc": {"mmcv_full_available": has_mmcv_ops},
    "mmengine.utils.package_utils": {
        "is_installed": is_installed,
        "get_installed_path": get_installed_path,
        "package2module": get_module_name,
    },
}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(REPLACEMENTS[self.name])


def find_patched_spec(name: str, path: Sequence[str]) -> ModuleSpec | None:
    """Return a spec that loads the module `name` and then applies its `REPLACEMENTS`."""
    spec = PathFinder.find_spec(name, path)
    if spec and spec.origin:
        spec.loader = _PatchingLoader(name, spec.origin)
    return spec

"""Patching other packages' modules without importing them early."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], object]


def run_after_import(name: str, patch: Patch) -> None:
    """Run `patch(module)` now if the module is imported, and otherwise as soon as it is."""
    if module := sys.modules.get(name):
        patch(module)
    else:
        sys.meta_path.insert(0, _PatchFinder(name, patch))


def wrap_attribute(module: str, attribute: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace a module's function or `Class.method` with `wrapper(original)`."""

    def patch(owner: Any) -> None:
        *classes, name = attribute.split(".")
        for class_name in classes:
            owner = getattr(owner, class_name)
        original = getattr(owner, name)
        replacement = wrapper(original)
        setattr(owner, name, replacement)
        if not classes:
            # Modules that were imported earlier keep their own reference to the function.
            for imported_module in list(sys.modules.values()):
                if getattr(imported_module, "__dict__", {}).get(name) is original:
                    setattr(imported_module, name, replacement)

    run_after_import(module, patch)


def replace_function(module: str, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a module's function with one that does not call the original."""
    wrap_attribute(module, name, lambda _: replacement)


class _PatchFinder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Patch) -> None:
        self.name = name
        self.patch = patch
        self.is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

"""Starting without the libraries that OpenMMLab and torchvision import and inference never uses.

They take longer to import than everything else together.
"""

import builtins
import contextlib
import importlib.util
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

_IMPORTING_PACKAGES = ("mmengine", "mmcv", "mmdet", "mmseg", "torchvision")
# These packages use them only inside functions.
_DEFERRED_MODULES = (
    *("scipy", "matplotlib", "torch._dynamo.utils", "mmseg.utils.tokenizer"),
    "mmengine.model.wrappers.fully_sharded_distributed",
)
# These packages catch the ImportError. They then lack FSDP, two optimizers, and models that the
# allow-list excludes.
_OPTIONAL_MODULES = ("transformers", "timm", "torch.distributed.optim", "mmengine._strategy.fsdp")


@contextlib.contextmanager
def defer_unused_imports() -> Iterator[None]:
    """Change the imports of `_IMPORTING_PACKAGES` that run inside the block.

    The effect lasts for the process, so use it only where that process runs an allow-listed model.
    """
    original = builtins.__import__

    def import_module(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        package = globals.get("__package__") if globals else None
        if package and package.partition(".")[0] in _IMPORTING_PACKAGES:
            module = importlib.util.resolve_name("." * level + name, package)
            if _is_submodule(module, _OPTIONAL_MODULES):
                raise ImportError(f"{module} is not imported for inference.", name=module)
            if globals is locals and _is_submodule(module, _DEFERRED_MODULES):
                # `import a.b` binds `a`.
                return _DeferredObject(module if fromlist else module.partition(".")[0])
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = import_module
    try:
        yield
    finally:
        builtins.__import__ = original


def _is_submodule(module: str, parents: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{parent}.") for parent in parents)


class _DeferredObject:
    """A module, or an attribute of one, that is imported when it is called."""

    def __init__(self, dotted_name: str) -> None:
        self._dotted_name = dotted_name

    def __getattr__(self, name: str) -> "_DeferredObject":
        if name.startswith("_"):
            raise AttributeError(name)
        return _DeferredObject(f"{self._dotted_name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self._dotted_name)(*args, **kwargs)

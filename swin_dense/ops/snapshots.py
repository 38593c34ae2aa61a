"""Detecting any change to the Python state that a CUDA graph has frozen."""

from typing import Any

from torch import Tensor, nn

from .modes import HOOK_ATTRIBUTES, has_hooks

# Objects of these packages hold settings in their attributes, and have no hidden side effects.
_KNOWN_PACKAGES = ("mmcv", "mmdet", "mmengine", "mmseg", "swin_dense", "timm", "torch")


class Snapshot:
    """The attributes, containers and tensor addresses that are reachable from `root`.

    Attributes:
        unsupported_reason: why a replay could not repeat what the modules do, if it could not.
    """

    def __init__(self, root: Any) -> None:
        self.unsupported_reason: str | None = None
        self._dicts: list[Any] = []
        self._lists: list[Any] = []
        self._tensors: list[Tensor] = []
        self._empty: list[Any] = [
            getattr(nn.modules.module, f"_global{name}") for name in HOOK_ATTRIBUTES
        ]
        if any(self._empty):
            self.unsupported_reason, self._empty = "a hook is registered on all modules", []
        self._visit(root, set())
        self._saved_dicts = [dict(dict.items(value)) for value in self._dicts]
        self._saved_lists = list(map(list, self._lists))
        self._saved_tensors = self._describe_tensors()

    def is_current(self) -> bool:
        """Return whether nothing has changed. Each comparison runs in C, since every step asks."""
        try:
            return (
                not any(self._empty)
                and all(map(dict.__eq__, self._dicts, self._saved_dicts))
                and self._lists == self._saved_lists
                and self._describe_tensors() == self._saved_tensors
            )
        except (RuntimeError, ValueError):
            # An array was replaced, and comparing the two has no single truth value.
            return False

    def _describe_tensors(self) -> list[list[Any]]:
        tensors = self._tensors
        return [
            list(map(id, tensors)),
            list(map(Tensor.data_ptr, tensors)),
            [tensor.requires_grad for tensor in tensors],
        ]

    def _visit(self, value: Any, visited: set[int]) -> None:
        if id(value) in visited or isinstance(value, str | int | float | type | None):
            return
        visited.add(id(value))
        is_known = type(value).__module__.partition(".")[0] in _KNOWN_PACKAGES
        children: Any = ()
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, dict):
            (self._dicts if value else self._empty).append(value)
            children = dict.values(value)
        elif isinstance(value, list | tuple):
            self._lists += [value] if isinstance(value, list) else []
            children = value
        elif isinstance(value, nn.Module):
            if not is_known or "forward" in vars(value):
                self.unsupported_reason = f"{type(value).__name__} runs code of another package"
            elif has_hooks(value):
                self.unsupported_reason = f"{type(value).__name__} has a hook"
            self._dicts.append(vars(value))
            # State dict hooks do not affect a step.
            children = [v for key, v in vars(value).items() if "state_dict" not in key]
        elif is_known and hasattr(value, "__dict__") and not hasattr(value, "is_snapshot_exempt"):
            children = [vars(value)]
        for child in children:
            self._visit(child, visited)

"""Deferred computation of large results that most callers never read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """A tensor whose values are computed when they are first used."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    compute: Callable[[], Tensor] | None
    _result: Tensor

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> Any:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[attr-defined]
        self.compute = compute
        return self

    def materialize(self) -> Tensor:
        """Return the values as a plain tensor, computing them on the first call."""
        if self.compute is not None:
            # Compute only once, because the caller may modify the result in place.
            self._result, self.compute = self.compute().to(self.device).contiguous(), None
        return self._result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getitem__(self, index: Any) -> Tensor:
        return self.materialize()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.materialize()[index] = value

    def detach(self) -> Tensor:
        return self

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.materialize().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.materialize().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.materialize().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)})"

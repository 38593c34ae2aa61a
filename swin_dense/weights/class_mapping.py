"""Remapping a model's class layers to another list of classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ClassMapping(NamedTuple):
    """A mapping from a checkpoint's classes to a model's."""

    sources: Sequence[int | None]  # for each class of the model, its label in the checkpoint
    source_class_count: int  # the checkpoint's number of classes
    rows_per_class: Mapping[str, int]  # for each tensor whose first axis counts classes

    def remap_rows(self, key: str, source: Tensor, initial: Tensor) -> Tensor | None:
        """Return `initial` with known classes' rows from `source`, or None if layouts differ."""
        group_size, class_count = self.rows_per_class[key], len(self.sources)
        extra_rows = len(initial) - group_size * class_count
        if (
            extra_rows < 0
            or extra_rows % group_size
            or source.shape
            != (group_size * self.source_class_count + extra_rows, *initial.shape[1:])
        ):
            return None
        # Rows such as the background's follow the classes. YOLO's box and objectness come first.
        leading, trailing = (
            (extra_rows // group_size, 0) if "convs_pred" in key else (0, extra_rows // group_size)
        )
        pairs = [(n, n) for n in range(leading)]
        pairs += [(leading + n, leading + s) for n, s in enumerate(self.sources) if s is not None]
        pairs += [(class_count + n, self.source_class_count + n) for n in range(trailing)]
        target_rows, source_rows = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T

        def view_by_class(rows: Tensor) -> Tensor:
            """Regression rows are grouped by class, and a dense head's logits by anchor."""
            if "reg" in key.split(".")[-2]:
                return rows.unflatten(0, (-1, group_size))
            return rows.unflatten(0, (group_size, -1)).transpose(0, 1)

        result = initial.cpu().clone()
        view_by_class(result)[target_rows] = view_by_class(source)[source_rows].to(result.dtype)
        return result

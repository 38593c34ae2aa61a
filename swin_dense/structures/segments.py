"""Panoptic segmentations, as maps of segment ids."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

VOID_ID = 0  # of the pixels in no segment


class SegmentMap(NamedTuple):
    """One image's segments."""

    ids: np.ndarray  # (H, W)
    labels: dict[int, int]  # the class of each segment, by id
    crowd_ids: Collection[int] = ()

    @classmethod
    def from_mmdet(cls, values: np.ndarray, class_count: int) -> "SegmentMap":
        """Decode a prediction (H, W): the label plus a multiple of 1000 for each thing."""
        from mmdet.evaluation.functional import INSTANCE_OFFSET

        # A stuff class may have the label 0, which is no valid id.
        ids = np.where(values % INSTANCE_OFFSET < class_count, values + 1, VOID_ID)
        present = np.unique(ids).tolist()
        return cls(ids, {n: (n - 1) % INSTANCE_OFFSET for n in present if n != VOID_ID})


def measure_segments(ids: np.ndarray) -> np.ndarray:
    """Return a row for each id in `ids` (H, W): id, area, left, top, right and bottom."""
    is_run_start = np.ones(ids.shape, bool)
    is_run_start[:, 1:] = ids[:, 1:] != ids[:, :-1]
    starts = np.flatnonzero(is_run_start)
    run_ids, lengths = ids[is_run_start], np.diff(starts, append=ids.size)
    order = run_ids.argsort()
    values, offsets = np.unique(run_ids[order], return_index=True)
    (ys, xs), lengths = np.divmod(starts[order], ids.shape[1]), lengths[order]
    lows = (np.minimum.reduceat(side, offsets) for side in (xs, ys))
    highs = (np.maximum.reduceat(side, offsets) for side in (xs + lengths, ys + 1))
    return np.column_stack([values, np.add.reduceat(lengths, offsets), *lows, *highs])


def map_segment_ids(ids: np.ndarray, values: dict[int, int], default: int) -> np.ndarray:
    """Return `ids` (H, W) with each id replaced by its entry in `values`, or by `default`."""
    keys = np.array(sorted({VOID_ID, *values}))
    table = np.array([values.get(key, default) for key in keys.tolist()], np.int32)
    indices = keys.searchsorted(ids, "right") - 1
    return np.where(keys[indices] == ids, table[indices], default)

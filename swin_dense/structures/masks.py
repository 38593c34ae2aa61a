"""Object masks whose memory follows their outline and not the image's area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools import mask as coco_mask
from torch import Tensor

from .lazy_tensor import LazyTensor

_CPU_PIXELS_PER_CHUNK, _GPU_PIXELS_PER_CHUNK = 2**20, 2**28


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's pixels in an image of `size` (height, width).

    `edges` are the indices where the mask turns on and off, counting down each column in turn.
    """

    edges: np.ndarray
    size: tuple[int, int]

    @classmethod
    def from_crop(
        cls, pixels: np.ndarray, size: tuple[int, int], left: int = 0, top: int = 0
    ) -> "Mask":
        """From a boolean crop, and the position of its corner in the image."""
        return cls._from_edges([_find_edges(pixels.T, size[0], left, top)], size)

    @classmethod
    def from_runs(cls, runs: Sequence[int], size: Sequence[int]) -> "Mask":
        """From COCO's run lengths, which alternate between background and object."""
        return cls._from_edges(
            [np.cumsum(runs[: len(runs) // 2 * 2], dtype=int)], (size[0], size[1])
        )

    @classmethod
    def from_probabilities(
        cls, probabilities: Tensor, box: Sequence[float], size: tuple[int, int], threshold: float
    ) -> "Mask":
        """A grid of probabilities, stretched bilinearly over a box and thresholded."""
        if not all(map(math.isfinite, box)):
            return cls._from_edges([], size)
        top, down = _compute_axis_weights(box[1], box[3], probabilities.shape[0], size[0])
        left, across = _compute_axis_weights(box[0], box[2], probabilities.shape[1], size[1])
        columns = probabilities.T @ down.T
        step = max(1, _CPU_PIXELS_PER_CHUNK // max(len(down), 1))
        parts = [
            _find_edges(
                (across[x : x + step] @ columns).numpy() >= threshold, size[0], left + x, top
            )
            for x in range(0, len(across), step)
        ]
        return cls._from_edges(parts, size)

    @classmethod
    def _from_edges(cls, parts: list[np.ndarray], size: tuple[int, int]) -> "Mask":
        edges = np.concatenate([np.zeros(0, np.int64), *parts])
        # A run that ends a column goes on where another begins the next.
        boundaries = np.flatnonzero(edges[1:] == edges[:-1])
        return cls(np.delete(edges, np.r_[boundaries, boundaries + 1]).astype(np.int32), size)

    @property
    def area(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    def crop(self) -> tuple[np.ndarray, int, int]:
        """The smallest boolean array that holds the mask, and its left and top in the image."""
        if not len(self.edges):
            return np.zeros((0, 0), bool), 0, 0
        height = self.size[0]
        left, right = int(self.edges[0]) // height, (int(self.edges[-1]) - 1) // height + 1
        runs = np.diff(self.edges, prepend=left * height, append=right * height)
        columns = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height)
        rows = np.flatnonzero(columns.any(axis=0))
        return columns[:, rows[0] : rows[-1] + 1].T, left, int(rows[0])

    def array(self) -> np.ndarray:
        """Booleans of the image's size."""
        pixels, left, top = self.crop()
        image = np.zeros(self.size, bool)
        image[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return image

    def rle(self) -> dict[str, Any]:
        """COCO's compressed run-length encoding."""
        runs = np.diff(self.edges, prepend=0, append=self.size[0] * self.size[1])
        counts = (runs if runs[-1] else runs[:-1]).tolist()
        packed = coco_mask.frPyObjects({"size": self.size, "counts": counts}, *self.size)
        return {"size": list(self.size), "counts": packed["counts"].decode()}


class PackedMasks(LazyTensor):
    """A boolean tensor (N, H, W) that stays a list of `Mask` until its pixels are asked for."""

    _masks: list[Mask]

    def __new__(cls, masks: list[Mask], size: Sequence[int], device: Any = "cpu") -> Any:
        def decode_masks() -> Tensor:
            pixels = np.zeros((len(masks), *size), bool)
            for plane, mask in zip(pixels, masks, strict=True):
                plane[:] = mask.array()
            return torch.from_numpy(pixels)

        self = super().__new__(cls, decode_masks, (len(masks), *size), torch.bool, device)
        self._masks = masks
        return self

    @property
    def packed(self) -> list[Mask] | None:
        return self._masks if self.compute else None

    def __getitem__(self, index: Any) -> Tensor:
        if self.packed is None or not (isinstance(index, Tensor) and index.dim() == 1):
            return self.materialize()[index]
        selected = torch.arange(len(self))[index.cpu()].tolist()
        return PackedMasks([self.packed[n] for n in selected], self.shape[1:], self.device)

    def cpu(self, *_: Any) -> Tensor:  # type: ignore[override]
        if self.packed is None:
            return self.materialize().cpu()
        return self if self.is_cpu else PackedMasks(self.packed, self.shape[1:])


def paste_masks(
    probabilities: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float
) -> list[Mask]:
    """`Mask.from_probabilities` for grids (N, h, w) and boxes (N, 4), on their own device."""
    if not boxes.is_cpu:
        return paste_masks_batched(probabilities, boxes, size, threshold)
    pairs = zip(probabilities, boxes.tolist(), strict=True)
    return [Mask.from_probabilities(grid, box, size, threshold) for grid, box in pairs]


def paste_masks_batched(
    probabilities: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float
) -> list[Mask]:
    """Many at once, over the whole image. Only their edges go to the host."""
    centers = torch.arange(0.5, max(size), device=boxes.device)
    low, high = boxes.float()[:, :2, None], boxes.float()[:, 2:, None]
    fractions = ((centers - low) / (high - low)).where(high != low, 0.5)
    # Far outside the grid, every weight is zero.
    fractions = fractions.where((centers > low.floor() - 1) & (centers < high.ceil() + 1), -9)
    cells = torch.arange(max(probabilities.shape[1:]), device=boxes.device)
    across, down = (
        _compute_linear_weights(fractions[:, axis, :length], cells[: probabilities.shape[2 - axis]])
        for axis, length in enumerate(reversed(size))
    )
    step, masks = max(1, _GPU_PIXELS_PER_CHUNK // math.prod(size)), []
    for left, right in zip(across.split(step), (down @ probabilities).split(step), strict=True):
        pixels = F.pad((left @ right.mT >= threshold).flatten(1), (1, 1))
        mask_indices, edges = (pixels[:, 1:] != pixels[:, :-1]).nonzero().cpu().numpy().T
        runs = np.split(edges.astype(np.int32), mask_indices.searchsorted(range(1, len(left))))
        masks += [Mask(run, size) for run in runs[: len(left)]]
    return masks


def to_masks(masks: Tensor) -> list[Mask]:
    """From any model's prediction, (N, H, W)."""
    if isinstance(masks, PackedMasks) and masks.packed is not None:
        return masks.packed
    return [Mask.from_crop(plane, plane.shape) for plane in masks.bool().numpy(force=True)]


def _find_edges(columns: np.ndarray, height: int, left: int, top: int) -> np.ndarray:
    """Of a boolean crop given as (columns, rows)."""
    framed = np.zeros((len(columns), columns.shape[1] + 2), bool)
    framed[:, 1:-1] = columns
    x, y = np.divmod(np.flatnonzero(framed[:, 1:] != framed[:, :-1]), columns.shape[1] + 1)
    return (x + left) * height + y + top


def _compute_axis_weights(low: float, high: float, cells: int, length: int) -> tuple[int, Tensor]:
    """The first pixel that a box's side reaches, and each pixel's weights (pixels, cells)."""
    first, end = max(math.floor(low) - 1, 0), min(math.ceil(high) + 1, length)
    centers = np.arange(first, end) + 0.5
    fraction = (centers - low) / (high - low) if high > low else np.full(len(centers), 0.5)
    return first, torch.from_numpy(
        _compute_linear_weights(fraction, np.arange(cells)).astype(np.float32)
    )


def _compute_linear_weights(fractions: Any, cells: Any) -> Any:
    """Linear interpolation's weight for each cell, at these fractions of the way across them."""
    return (1 - abs((fractions * len(cells) - 0.5)[..., None] - cells)).clip(min=0)

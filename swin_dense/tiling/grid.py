"""The positions of the tiles."""

from dataclasses import dataclass

from ..errors import InputError
from ..ops.sizes import ceil_div, round_up
from ..utils.progress_bar import ProgressBar

# Tiles start on the finest feature map's grid, so that their logits line up.
TILE_ALIGNMENT = 4
_VALID_SIZES = range(64, 4097)


@dataclass(frozen=True)
class TileGrid:
    """Squares of `size` pixels, each overlapping its neighbors by at least a quarter."""

    size: int

    def __post_init__(self) -> None:
        if self.size not in _VALID_SIZES or self.size % 32:
            raise InputError(
                f"The tile size must be a multiple of 32 from {_VALID_SIZES[0]} to "
                f"{_VALID_SIZES[-1]}, not {self.size}."
            )

    @property
    def overlap(self) -> int:
        return self.size // 4

    def create_progress_bar(self, height: int, width: int) -> ProgressBar:
        total = len(self.compute_spans(height)) * len(self.compute_spans(width))
        return ProgressBar(
            total=total, desc=f"{width}x{height}", unit=" tiles", delay=2, leave=False
        )

    def compute_spans(self, length: int) -> list[tuple[int, int]]:
        """Return each tile's (start, end) along an axis of `length` pixels, evenly spaced."""
        last_start = round_up(max(length - self.size, 0), TILE_ALIGNMENT)
        steps = ceil_div(last_start, self.size - self.overlap)
        starts = [
            round_up(last_start * step // max(steps, 1), TILE_ALIGNMENT)
            for step in range(steps + 1)
        ]
        return [(start, min(start + self.size, length)) for start in starts]

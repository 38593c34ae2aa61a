"""The figures of the `inspect` command. Coordinates are pixels of the model's input."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..backbones.attention_maps import BlockInfo
from ..ops.sizes import ceil_div

Bounds = tuple[int, int, int, int]  # left, top, right, bottom
_COLORMAP, _OUTLINE_COLOR = "inferno", "cyan"
_ATTENTION_LABEL = "attention probability / the panel's maximum"
_RADIUS_FRACTION = 0.9
_MIN_RELATIVE_GRADIENT = 1e-3
_MAX_BACKGROUND_SIDE = 600


class View(NamedTuple):
    """The model's input as an RGB `image` (H, W, 3), and the inspected pixel (x, y)."""

    image: np.ndarray
    point: tuple[int, int]

    @property
    def bounds(self) -> Bounds:
        return 0, 0, self.image.shape[1], self.image.shape[0]


class StageResult(NamedTuple):
    stage: int
    stride: float
    colors: np.ndarray  # RGB on the stage's grid
    receptive_field: np.ndarray  # (H, W), on the image's grid

    @property
    def title(self) -> str:
        return f"Stage {self.stage}, stride {self.stride:.3g}"


class BlockResult(NamedTuple):
    info: BlockInfo
    probabilities: np.ndarray  # (heads, H, W), on the stage's grid
    distances: np.ndarray  # (heads,)

    @property
    def title(self) -> str:
        shifted = ", shifted" if self.info.shift else ""
        return f"Stage {self.info.stage}, block {self.info.block}{shifted}"

    @property
    def window_side(self) -> int:
        return self.info.window * self.info.stride

    def find_window_corner(self, point: tuple[int, int]) -> tuple[int, int]:
        """Return the left and top of the window with `point`, negative if the shift crops it."""
        side, shift = self.window_side, self.info.shift * self.info.stride
        left, top = ((value - shift) // side * side + shift for value in point)
        return left, top


def plot_features(view: View, stages: Sequence[StageResult]) -> Figure:
    """Plot the input, and each stage's features beside it."""
    title = "Features: the first three principal components as red, green and blue"
    figure, panels = _create_panels(title, len(stages) + 1, 3, _fit_panel(view, 5))
    _draw_background(panels[0], view, view.bounds, "Input")
    for axes, result in zip(panels[1:], stages, strict=True):
        _draw_grid(axes, result.colors, result.stride, view.bounds)
        axes.set_title(result.title, size=10)
    return figure


def plot_receptive_fields(view: View, stages: Sequence[StageResult]) -> Figure:
    """Plot each stage's effective receptive field over the whole input, and magnified below."""
    title = "Effective receptive field of the feature at the point"
    figure, panels = _create_panels(title, 2 * len(stages), len(stages), _fit_panel(view, 4))
    norm, (x, y) = LogNorm(_MIN_RELATIVE_GRADIENT, 1), view.point
    for index, result in enumerate(stages):
        field = result.receptive_field / (result.receptive_field.max() or 1)
        radius = compute_field_radius(field, view.point)
        detail = _get_square_bounds(view, x, y, max(16, round(2 * radius)))
        caption = f"{_RADIUS_FRACTION:.0%} of the squared norm within {radius:.0f} px"
        # Masked values are transparent.
        values = np.ma.masked_less(field, _MIN_RELATIVE_GRADIENT)
        for axes, bounds, panel_title in zip(
            panels[index :: len(stages)],
            (view.bounds, detail),
            (result.title, caption),
            strict=True,
        ):
            _draw_background(axes, view, bounds, panel_title)
            _draw_grid(axes, values, 1, bounds, cmap=_COLORMAP, norm=norm, alpha=0.8)
    _add_colorbar(figure, norm, "gradient norm / its maximum")
    return figure


def compute_field_radius(field: np.ndarray, point: tuple[int, int]) -> float:
    """Return the radius around `point` that contains `_RADIUS_FRACTION` of `field` squared."""
    rows, columns = np.ogrid[: field.shape[0], : field.shape[1]]
    radii = np.ceil(np.hypot(columns - point[0], rows - point[1])).astype(int)
    totals = np.bincount(radii.ravel(), np.square(field, dtype=float).ravel()).cumsum()
    return float(totals.searchsorted(_RADIUS_FRACTION * totals[-1]))


def plot_mean_attention(view: View, blocks: Sequence[BlockResult]) -> Figure:
    """Plot each block's attention, averaged over its heads."""
    title = "Attention of the point, averaged over heads. Lines are window borders."
    figure, panels = _create_panels(title, len(blocks), 4 if len(blocks) <= 16 else 6, (3.2, 3.2))
    for axes, block in zip(panels, blocks, strict=True):
        bounds = _get_square_bounds(view, *view.point, round(1.2 * block.window_side))
        _draw_attention(axes, view, block, block.probabilities.mean(0), bounds, block.title)
    _add_colorbar(figure, Normalize(0, 1), _ATTENTION_LABEL)
    return figure


def plot_head_attention(view: View, blocks: Sequence[BlockResult]) -> Figure:
    """Plot the attention of each head in `blocks`, which are of one stage."""
    head_count = len(blocks[0].probabilities)
    column_count = max(count for count in range(1, 13) if head_count % count == 0)
    column_count = column_count if column_count >= min(head_count, 4) else 12
    side = 3 if column_count <= 4 else 1.7
    title = f"Stage {blocks[0].info.stage}: attention of the point, by head"
    figure, panels = _create_panels(title, len(blocks) * head_count, column_count, (side, side))
    pairs = itertools.product(blocks, range(head_count))
    for axes, (block, head) in zip(panels, pairs, strict=True):
        panel_title = f"Block {block.info.block}, head {head}"
        x, y = (value + block.window_side // 2 for value in block.find_window_corner(view.point))
        bounds = _get_square_bounds(view, x, y, round(0.6 * block.window_side))
        _draw_attention(axes, view, block, block.probabilities[head], bounds, panel_title)
    _add_colorbar(figure, Normalize(0, 1), _ATTENTION_LABEL)
    return figure


def plot_attention_distances(blocks: Sequence[BlockResult]) -> Figure:
    """Plot each head's mean attention distance against the depth of its block."""
    figure = Figure(figsize=(max(8, 0.4 * len(blocks)), 5), layout="constrained")
    axes = figure.subplots()
    depths = [depth for depth, block in enumerate(blocks) for _ in block.distances]
    distances = np.concatenate([block.distances for block in blocks])
    axes.scatter(depths, distances, s=14, alpha=0.6, label="one head")
    axes.plot([block.distances.mean() for block in blocks], color="black", label="mean over heads")
    axes.set_xticks(range(len(blocks)), [f"{b.info.stage}.{b.info.block}" for b in blocks])
    axes.set(xlabel="stage.block", ylabel="pixels of the model's input", ylim=(0, None))
    axes.set_title("Mean attention distance over the whole image")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _draw_attention(
    axes: Any, view: View, block: BlockResult, probabilities: np.ndarray, bounds: Bounds, title: str
) -> None:
    """Draw `probabilities` (H, W) over the point's window, and the borders of all windows."""
    (left, top, right, bottom), maximum = bounds, probabilities.max()
    _draw_background(axes, view, bounds, f"{title}\nmaximum {maximum:.2g}")
    side, stride, (x, y) = (
        block.window_side,
        block.info.stride,
        block.find_window_corner(view.point),
    )
    rows, columns = np.ogrid[: probabilities.shape[0], : probabilities.shape[1]]
    is_outside = ((stride * columns - x) // side != 0) | ((stride * rows - y) // side != 0)
    options = {"cmap": _COLORMAP, "vmin": 0, "vmax": maximum or 1, "alpha": 0.7}
    _draw_grid(axes, np.ma.masked_where(is_outside, probabilities), stride, bounds, **options)
    style = {"color": "deepskyblue", "linewidth": 0.6}
    axes.vlines(range(left + (x - left) % side, right, side), top, bottom, **style)
    axes.hlines(range(top + (y - top) % side, bottom, side), left, right, **style)
    axes.add_patch(
        Rectangle((x, y), side, side, fill=False, color=_OUTLINE_COLOR, lw=1.5, zorder=3)
    )


def _draw_background(axes: Any, view: View, bounds: Bounds, title: str) -> None:
    left, top, right, bottom = bounds
    step = ceil_div(max(right - left, bottom - top), _MAX_BACKGROUND_SIDE)
    _draw_grid(axes, view.image[step // 2 :: step, step // 2 :: step], step, bounds)
    axes.plot(*np.add(view.point, 0.5), "+", color=_OUTLINE_COLOR, markersize=8, zorder=4)
    # An explicit `y` avoids matplotlib's slow automatic placement.
    axes.set_title(title, size=9, y=1, pad=3)


def _draw_grid(axes: Any, grid: np.ndarray, stride: float, bounds: Bounds, **options: Any) -> None:
    """Draw the part of `grid` that is within `bounds`. Each cell covers `stride` pixels."""
    left, top, right, bottom = bounds
    row, column = int(top // stride), int(left // stride)
    cells = grid[row : int(bottom // stride) + 1, column : int(right // stride) + 1]
    extent = stride * np.array([column, column + cells.shape[1], row + cells.shape[0], row])
    axes.imshow(cells, extent=extent, interpolation="nearest", **options)
    axes.set(xlim=(left, right), ylim=(bottom, top))


def _get_square_bounds(view: View, x: int, y: int, radius: int) -> Bounds:
    """Return a square around (`x`, `y`), moved and clipped to lie within the image."""
    _, _, width, height = view.bounds
    left, top = (
        max(0, min(x - radius, width - 2 * radius)),
        max(0, min(y - radius, height - 2 * radius)),
    )
    return left, top, min(left + 2 * radius, width), min(top + 2 * radius, height)


def _fit_panel(view: View, side: float) -> tuple[float, float]:
    """Return the width and height of a panel for the whole image, at most `side` inches."""
    _, _, width, height = view.bounds
    scale = side / max(width, height)
    return max(3, scale * width), max(3, scale * height)


def _create_panels(
    title: str, count: int, column_count: int, size: tuple[float, float]
) -> tuple[Figure, list[Any]]:
    """Return a figure and `count` axes of `size` inches. A layout engine would take seconds."""
    column_count = min(count, column_count)
    gap, title_height, header_height, footer_height = 0.1, 0.42, 0.4, 0.75
    cell_width, cell_height = size[0] + gap, size[1] + title_height
    width = max(7, column_count * cell_width + gap)
    height = ceil_div(count, column_count) * cell_height + header_height + footer_height
    figure, panels = Figure(figsize=(width, height)), []
    figure.suptitle(title, y=1 - 0.12 / height)
    for row, column in (divmod(index, column_count) for index in range(count)):
        left, bottom = gap + column * cell_width, height - header_height - (row + 1) * cell_height
        panels.append(
            figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height))
        )
        panels[-1].set_axis_off()
    return figure, panels


def _add_colorbar(figure: Figure, norm: Normalize, label: str) -> None:
    width, height = figure.get_size_inches()
    axes = figure.add_axes((0.5 - 2 / width, 0.5 / height, 4 / width, 0.12 / height))
    figure.colorbar(ScalarMappable(norm, _COLORMAP), axes, orientation="horizontal", label=label)

"""Benchmark rows as a figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from .measurement import ResultRow
from .metrics import MetricGroup
from .tables import (
    TITLES,
    format_protocol,
    format_setup,
    get_row_name,
    is_sweep,
    list_metric_groups,
)

_MARKERS = "osD^vP*"


def create_figure(rows: Sequence[ResultRow]) -> Figure:
    """Plot cost against size for a sweep, accuracy for trained models, or else cost and speed."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    title = f"{format_setup(rows[0])}."
    if is_sweep(rows):
        _plot_sweep(figure, rows)
    elif groups := list_metric_groups(rows):
        title = f"Accuracy {format_protocol(rows[0])}.\nSpeed: {title}"
        _plot_accuracy(figure, rows, groups)
    else:
        keys = [key for key in ("gmacs", "images_per_s", "train_images_per_s") if key in rows[0]]
        for axes, key in zip(_create_axes(figure, 1, len(keys), sharey=True), keys, strict=True):
            bars = [(_get_label(r), r[key], r.get(f"{key}_spread", 0)) for r in reversed(rows)]
            names, values, spreads = zip(*bars, strict=True)
            axes.barh(names, values, xerr=spreads)
            axes.set(xlabel=TITLES[key])
    figure.suptitle(title, fontsize=9, parse_math=False)
    return figure


def _plot_accuracy(figure: Figure, rows: Sequence[ResultRow], groups: list[MetricGroup]) -> None:
    """Give each group a row of panels: accuracy against speed, and the differences."""
    has_intervals = any(key.endswith("_diff_low") for row in rows for key in row)
    shape = (len(groups), 2) if has_intervals else (1, len(groups))
    figure.set_figheight(0.8 + 3.4 * shape[0])
    panels, legend = iter(_create_axes(figure, *shape)), {}
    for group in groups:
        axes, key = next(panels), group.primary_key
        for index, row in ((n, row) for n, row in enumerate(rows) if key in row):
            speed, style = row["images_per_s"], _get_style(index)
            values = np.multiply(row[f"{key}_values"], group.scale)
            axes.plot([speed] * len(values), values, ".", color=style["color"], alpha=0.4)
            legend[index] = axes.errorbar(
                speed,
                values.mean(),
                xerr=row.get("images_per_s_spread"),
                yerr=values.std(ddof=1) if len(values) > 1 else None,
                **style,
            )
        axes.update_datalim([(0, 0)], updatey=False)
        axes.margins(0.1)
        axes.set(xlim=(0, None), xlabel=TITLES["images_per_s"])
        axes.set(ylabel=f"{group.prefix}{group.titles[key]}, %")
        if rows[0]["seeds"] > 1:
            axes.set_title("Mean, standard deviation and each seed", fontsize=10)
        if has_intervals:
            _plot_differences(next(panels), rows, group)
    labels = [_get_label(rows[index]) for index in legend]
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=4, frameon=False)


def _plot_differences(axes: Any, rows: Sequence[ResultRow], group: MetricGroup) -> None:
    keys = [key for key in group.titles if any(f"{key}_diff_low" in row for row in rows)]
    for index, row in enumerate(rows):
        offset = 0.7 * (index / len(rows) - 0.5)
        for position, key in enumerate(keys):
            if f"{key}_diff_low" in row:
                difference, low = (group.scale * row[f"{key}_diff{s}"] for s in ("", "_low"))
                axes.errorbar(
                    difference, position + offset, xerr=difference - low, **_get_style(index)
                )
    axes.axvline(0, color=_get_style(0)["color"])
    axes.set_yticks(range(len(keys)), [group.prefix + group.titles[key] for key in keys])
    axes.set(ylim=(max(1, len(keys)) - 0.5, -0.5), xlabel="percentage points")
    axes.set_title(f"Difference from {_get_label(rows[0])}, with its 95% interval", fontsize=10)


def _plot_sweep(figure: Figure, rows: Sequence[ResultRow]) -> None:
    costs = {"GMACs": lambda row: row["gmacs"], "inference, ms": lambda r: 1e3 / r["images_per_s"]}
    for axes, (title, cost) in zip(_create_axes(figure, 1, 2), costs.items(), strict=True):
        for name in dict.fromkeys(map(_get_label, rows)):
            points = [
                (r["height"] * r["width"] / 1e6, cost(r)) for r in rows if _get_label(r) == name
            ]
            axes.loglog(*zip(*sorted(points), strict=True), marker="o", label=name)
        axes.set(xlabel="megapixels", ylabel=f"{title} for each image")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.legend(fontsize=8)


def _get_label(row: ResultRow) -> str:
    # A dollar sign would start a formula.
    return get_row_name(row).replace("$", r"\$")


def _get_style(index: int) -> dict[str, Any]:
    return {"fmt": _MARKERS[index % len(_MARKERS)], "color": f"C{index}", "capsize": 3}


def _create_axes(figure: Figure, row_count: int, column_count: int, **options: Any) -> list[Any]:
    axes_list = list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)
    for axes in axes_list:
        axes.grid(alpha=0.3)
    return axes_list

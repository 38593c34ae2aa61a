"""Benchmark rows as tables of plain text, and as sentences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .measurement import ResultRow
from .metrics import METRIC_GROUPS, MetricGroup

TITLES = {
    "params": "parameters, M",
    "gmacs": "GMACs",
    "split": "backbone + neck + heads",
    "latency_ms": "latency, ms",
    "images_per_s": "inference, images/s",
    "train_images_per_s": "training, images/s",
    "peak_mb": "inference, peak MB",
    "train_peak_mb": "training, peak MB",
}
_SIZE_KEYS = ("params", "gmacs", "split")
_OPTIMIZER_NOTE = (
    "The optimizers differ ({}), which in a short run can matter more than the backbone. "
    "--backbones runs one recipe with each backbone."
)


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the leading ones, which are aligned left


def get_row_name(row: ResultRow) -> str:
    return str(row.get("backbone", row["config"]))


def list_metric_groups(rows: Sequence[ResultRow]) -> list[MetricGroup]:
    return [group for group in METRIC_GROUPS if any(group.primary_key in row for row in rows)]


def create_tables(rows: Sequence[ResultRow]) -> list[Table]:
    """Return the tables of accuracy, differences, size and speed that `rows` have values for."""
    tables = [_create_accuracy_table(rows, group) for group in list_metric_groups(rows)]
    tables.append(_create_difference_table(rows))
    ratios = f" Ratios are to {get_row_name(rows[0])}." if _has_several_models(rows) else ""
    scope = "Backbone" if rows[0]["backbone_only"] else "Model"
    size = "" if is_sweep(rows) else f" at {_format_size(rows[0])}"
    speed_keys = [key for key in TITLES if key not in _SIZE_KEYS and key in rows[0]]
    tables += [
        _create_cost_table(
            rows,
            _SIZE_KEYS[: 2 if rows[0]["backbone_only"] else 3],
            f"{scope} size and cost{size}.{ratios}",
        ),
        _create_cost_table(
            rows, speed_keys, f"Speed and memory{size}: {format_setup(rows[0])}.{ratios}"
        ),
    ]
    return [table for table in tables if table.rows]


def iter_conclusions(rows: Sequence[ResultRow]) -> Iterator[str]:
    """Yield a sentence for each difference in a primary metric, and any caveats."""
    first = get_row_name(rows[0])
    for row in rows:
        for group in METRIC_GROUPS:
            if f"{(key := group.primary_key)}_diff" not in row:
                continue
            difference = row[f"{key}_diff"] * group.scale
            text = (
                f"{get_row_name(row)} is {abs(difference):.2f} {group.prefix}{group.titles[key]} "
                f"{'below' if difference < 0 else 'above'} {first}"
            )
            if f"{key}_within_noise" not in row:
                yield f"{text}, which may be noise: {_explain_missing_interval(row)}."
            elif row[f"{key}_within_noise"]:
                yield f"{text}, which is within noise: the 95% interval includes 0."
            else:
                yield f"{text}, which is more than noise: the 95% interval excludes 0."
        if "padded_size" in row:
            yield (
                f"{get_row_name(row)} is built for one size, so its cost includes padding "
                f"{_format_size(row)} to {row['padded_size']}."
            )
    if len({row.get("optimizer") for row in rows}) > 1:
        optimizers = (f"{get_row_name(row)}: {row['optimizer']}" for row in rows)
        yield _OPTIMIZER_NOTE.format(", ".join(optimizers))


def format_setup(row: ResultRow) -> str:
    """Return the device, precision and batch sizes of `row`."""
    text = f"{row['device']}; {row['precision']}; batch {row['batch']}"
    text += f", or {row['train_batch']} in training" if "train_batch" in row else ""
    return text + ("; backbone only" if row["backbone_only"] else "")


def format_protocol(row: ResultRow) -> str:
    """Return the recipe, the length and the seeds of the runs behind `row`."""
    seeds = f"seed {row['seed']}"
    if row["seeds"] > 1:
        seeds = f"mean ± standard deviation of {row['seeds']} seeds"
    recipe = f" of {row['config']}" if "backbone" in row else ""
    return f"after step {row['steps']}{recipe}, on {row['val_images']} validation images; {seeds}"


def is_sweep(rows: Sequence[ResultRow]) -> bool:
    return len(set(map(_format_size, rows))) > 1


def _has_several_models(rows: Sequence[ResultRow]) -> bool:
    return len(set(map(get_row_name, rows))) > 1


def _get_name_title(rows: Sequence[ResultRow]) -> str:
    return "backbone" if "backbone" in rows[0] else "config"


def _create_accuracy_table(rows: Sequence[ResultRow], group: MetricGroup) -> Table:
    rows = [row for row in rows if group.primary_key in row]
    keys = [key for key in group.titles if any(key in row for row in rows)]

    def format_cell(row: ResultRow, key: str) -> str:
        values = (row[name] for name in (key, f"{key}_std") if name in row)
        return " ± ".join(f"{value * group.scale:.2f}" for value in values)

    caption = f"{group.name} accuracy in percent {format_protocol(rows[0])}."
    if untrained := [get_row_name(row) for row in rows if not row["weights"]]:
        caption += f" Without pretrained weights: {', '.join(untrained)}."
    return Table(
        caption,
        [_get_name_title(rows), *(group.titles[key] for key in keys)],
        [[get_row_name(row), *(format_cell(row, key) for key in keys)] for row in rows],
    )


def _create_difference_table(rows: Sequence[ResultRow]) -> Table:
    lines = []
    for row in rows if rows[0].get("seeds", 1) > 1 else ():
        for group in METRIC_GROUPS:
            for key in (key for key in group.titles if f"{key}_diff" in row):
                difference, *bounds = (
                    f"{row[name] * group.scale:+z.2f}"
                    for name in (f"{key}_diff", f"{key}_diff_low", f"{key}_diff_high")
                    if name in row
                )
                result = "higher" if row[f"{key}_diff"] > 0 else "lower"
                if row.get(f"{key}_within_noise", True):
                    result = "within noise" if bounds else "no interval"
                title = group.prefix + group.titles[key]
                lines.append([get_row_name(row), title, difference, " to ".join(bounds), result])
    return Table(
        f"Differences from {get_row_name(rows[0])} in percentage points. Each interval covers "
        "both the seeds and the sample of validation images.",
        [_get_name_title(rows), "metric", "difference", "95% interval", "result"],
        lines,
        text_columns=2,
    )


def _explain_missing_interval(row: ResultRow) -> str:
    if row["seeds"] == 1:
        return "one seed gives no interval, so add --seeds 3"
    return "an interval needs per-image results for at least 2 labeled images"


def _create_cost_table(rows: Sequence[ResultRow], keys: Sequence[str], caption: str) -> Table:
    columns = [(_get_name_title(rows), list(map(get_row_name, rows)))]
    if is_sweep(rows):
        columns.append(("size", list(map(_format_size, rows))))
    for key in keys:
        columns.append((TITLES[key], [_format_cost(row, key) for row in rows]))
        if f"{key}_ratio" in rows[0] and _has_several_models(rows):
            columns.append(("ratio", [f"{row[f'{key}_ratio']:.2f}" for row in rows]))
    header, cells = zip(*columns, strict=True)
    return Table(caption, list(header), list(map(list, zip(*cells, strict=True))))


def _format_size(row: ResultRow) -> str:
    return f"{row['height']}x{row['width']}"


def _format_cost(row: ResultRow, key: str) -> str:
    if key == "split":
        return " + ".join(f"{row[f'{name}_gmacs']:.1f}" for name in ("backbone", "neck", "heads"))
    value = row[key] / 1e6 if key == "params" else row[key]
    if not key.endswith("_per_s"):
        return f"{value:.0f}" if key.endswith("_mb") else f"{value:.1f}"
    digits, spread = 3 if value < 1 else 2 if value < 100 else 0, row.get(f"{key}_spread")
    return f"{value:.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}")

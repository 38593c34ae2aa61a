"""Metrics as console tables and CSV files."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from prettytable import PrettyTable

from ..utils.files import open_csv_writer

Row = Mapping[str, Any]
_MAX_METRIC_COLUMNS = 9
_NUMBER_FORMATS = {
    r"mAP|AR@|precision|recall|F1": ".3f",
    r"IoU|Acc|Dice|Fscore|Precision|Recall|[PSR]Q": ".2f",  # percentages
}


def format_overall_table(metrics: Mapping[str, float]) -> str:
    """Return `metrics` in rows named "all", one for each key prefix and COCO IoU type."""
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for key, value in metrics.items():
        match = re.fullmatch(r"(.*(?:bbox|segm)_mAP)(.*)", key)
        group, name = (match[1], f"mAP{match[2]}") if match else key.rpartition("/")[::2]
        groups[group][name] = value
    rows = [
        {"class": "all"} | ({"metric": group} if group else {}) | dict(columns)
        for group, values in groups.items()
        for columns in itertools.batched(values.items(), _MAX_METRIC_COLUMNS)
    ]
    return "\n".join(_format_table(list(run)) for _, run in itertools.groupby(rows, key=list))


def get_class_rows(evaluator_metrics: Iterable[Any]) -> Sequence[Row]:
    """Return the `per_class` rows of the first metric object that has any."""
    return next(filter(None, (getattr(m, "per_class", None) for m in evaluator_metrics)), ())


def format_class_table(evaluator_metrics: Sequence[Any], metrics: Mapping[str, float]) -> str:
    """Return a heading, an "all" row and each class with a defined value, or "" without classes.

    The "all" row comes from `metrics`, and from the `pooled_metrics` of `evaluator_metrics`.
    """
    if not (rows := get_class_rows(evaluator_metrics)):
        return ""
    overall = {key.rpartition("/")[2]: value for key, value in metrics.items()}
    for metric in evaluator_metrics:
        overall |= getattr(metric, "pooled_metrics", {})
    name_column, *columns = rows[0]
    all_row = {name_column: "all"} | {
        column: overall.get(column, overall.get(f"m{column}", math.nan)) for column in columns
    }
    defined = [row for row in rows if not all(math.isnan(row[column]) for column in columns)]
    table = _format_table([all_row, *defined], divides_first_row=True)
    return f"Metrics by class. A blank has no labels or predictions to be scored on.\n{table}"


def save_class_table(rows: Sequence[Row], path: Path) -> None:
    """Write `rows`, if there are any, to the CSV file `path`. NaN becomes an empty cell."""
    if not rows:
        return
    with open_csv_writer(path) as write:
        write(rows[0])
        for name, *values in (row.values() for row in rows):
            write([name, *("" if math.isnan(value) else value for value in values)])


def _format_table(rows: Sequence[Row], divides_first_row: bool = False) -> str:
    table = PrettyTable(list(rows[0]), align="r")
    for index, row in enumerate(rows):
        cells = [_format_cell(column, value) for column, value in row.items()]
        table.add_row(cells, divider=divides_first_row and index == 0)
    return table.get_string()


def _format_cell(column: str, value: str | float) -> str:
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return ""
    # COCO's value for an undefined metric.
    if value == -1:
        return "-1"
    formats = (spec for pattern, spec in _NUMBER_FORMATS.items() if re.search(pattern, column))
    return format(value, next(formats, ".4g"))

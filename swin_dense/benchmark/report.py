"""Writing a comparison as Markdown, LaTeX, CSV, JSON or a plot, with its record beside it."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError
from ..utils.files import atomic_write, open_csv_writer, prepare_report_path
from .comparison import Comparison
from .measurement import ResultRow
from .plots import create_figure
from .tables import Table, create_tables, iter_conclusions

DEFAULT_FILENAMES = tuple(f"results.{suffix}" for suffix in ("md", "tex", "json", "png"))
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_FORMATS = (".md", ".tex", ".csv", ".json", *_PLOT_FORMATS)
_RECORD_SUFFIX = ".record.json"
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be arguments of the line break before it.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def check_output_format(path: Path) -> None:
    """Raise `InputError` unless a report can be written to `path`."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--out {path} must end in one of {', '.join(_FORMATS)}.")
    if path.is_dir() or path.name.endswith(_RECORD_SUFFIX):
        raise InputError(f"--out {path} is a directory or a record. Choose another name.")
    prepare_report_path(path)


def save_reports(comparison: Comparison, paths: Iterable[Path]) -> None:
    """Write each of `paths` in the format of its suffix, and STEM.record.json beside it."""
    for path in paths:
        _save_report(comparison.rows, path)
        _write_text(json.dumps(comparison.record, indent=2), path.with_suffix(_RECORD_SUFFIX))


def _save_report(rows: Sequence[ResultRow], path: Path) -> None:
    match suffix := path.suffix.lower():
        case ".csv":
            keys = list({key: None for row in rows for key in row})
            with open_csv_writer(path) as write:
                for cells in [keys, *(map(row.get, keys) for row in rows)]:
                    write(cells)
        case ".json":
            _write_text(json.dumps(rows, indent=2), path)
        case ".md":
            _write_text(format_markdown(rows, escape=True), path)
        case ".tex":
            _write_text(format_latex(rows), path)
        case _:
            with atomic_write(path) as temp_path:
                create_figure(rows).savefig(temp_path, format=suffix[1:], dpi=110)


def _write_text(text: str, path: Path) -> None:
    with atomic_write(path) as temp_path:
        temp_path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def format_markdown(rows: Sequence[ResultRow], escape: bool = False) -> str:
    """Return the tables and the conclusions. `escape` escapes Markdown syntax in names."""

    def format_text(text: str) -> str:
        text = " ".join(text.split())
        return re.sub(r"([\\|*`\[\]<>&~$]|\b_|_\b|^#)", r"\\\1", text) if escape else text

    blocks = []
    for table in create_tables(rows):
        lines = [list(map(format_text, line)) for line in (table.header, *table.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        text = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        blocks += [format_text(table.caption), text]
    if conclusions := list(iter_conclusions(rows)):
        blocks.append("\n".join(f"- {format_text(sentence)}" for sentence in conclusions))
    return "\n\n".join(blocks)


def format_latex(rows: Sequence[ResultRow]) -> str:
    """Return one booktabs float for each table."""
    floats = map(_format_latex_table, create_tables(rows))
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *floats])


def _format_latex_table(table: Table) -> str:
    def format_title(title: str) -> str:
        # The unit goes on a second line, so that the table fits the width of a page.
        lines = [_escape_latex(line) for line in title.split(", ")]
        return lines[0] if len(lines) == 1 else r"\shortstack[r]{" + r"\\ ".join(lines) + "}"

    def format_cell(text: str, is_text: bool) -> str:
        return _escape_latex(text) if is_text else _escape_latex(text).replace("-", "$-$")

    alignment = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    body = [
        " & ".join(format_cell(text, n < table.text_columns) for n, text in enumerate(row)) + r" \\"
        for row in table.rows
    ]
    lines = [
        *(r"\begin{table*}[t]", r"\centering\footnotesize", r"\setlength{\tabcolsep}{4pt}"),
        rf"\caption{{{_escape_latex(table.caption)}}}\smallskip",
        *(rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"),
        " & ".join(map(format_title, table.header)) + r" \\",
        *(r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table*}"),
    ]
    return "\n".join(lines)


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)

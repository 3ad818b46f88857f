"""Format Arrow tables as CSV, JSON, Markdown and LaTeX, escaping user-supplied names so that they stay plain text."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

_CSV_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MIN_INTERVAL_WIDTH = 1e-12
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "±": r"$\pm$",
}


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters other than newline, so that a file name cannot inject terminal commands."""
    return "".join(
        character if character.isprintable() or character == "\n" else character.encode("unicode_escape").decode()
        for character in text
    )


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>&]|\](?=\())", r"\\\1", text)


def escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)


def escape_csv_formula(cell: Any) -> Any:
    """Prepend an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_CSV_FORMULA_PREFIXES) else cell


def strip_csv_formula_escape(cell: str) -> str:
    """Invert `escape_csv_formula`."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_CSV_FORMULA_PREFIXES) else cell


def format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, bool):
        return str(value).lower()
    return escape_control_characters(str(value))


def format_interval(value: float | None, low: float | None = None, high: float | None = None, digits: int = 3) -> str:
    if value is None:
        return "–"
    limits = format_limits(low, high, digits)
    return f"{value:.{digits}f} [{', '.join(limits)}]" if limits else f"{value:.{digits}f}"


def format_limits(low: float | None, high: float | None, digits: int = 3) -> tuple[str, str] | None:
    """Return the limits, rounded outward if they would round to one number. An exact value has none."""
    if low is None or high is None or math.isclose(low, high, abs_tol=_MIN_INTERVAL_WIDTH):
        return None
    if round(low, digits) == round(high, digits):
        low = math.floor(low * 10**digits) / 10**digits
        high = math.ceil(high * 10**digits) / 10**digits
    return f"{low:.{digits}f}", f"{high:.{digits}f}"


def format_json(value: Any) -> str:
    return json.dumps(_to_json_compatible(value), indent=2, default=str, allow_nan=False) + "\n"


def format_csv(table: pa.Table) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows(map(escape_csv_formula, row) for row in _iterate_header_and_rows(table))
    return output.getvalue()


def format_markdown_table(table: pa.Table, escape: Callable[[str], str] = escape_markdown) -> str:
    header, *rows = _format_lines(table, escape, " | ")
    delimiter_row = " | ".join(["---"] * table.num_columns)
    return "".join(f"| {line} |\n" for line in (header, delimiter_row, *rows))


def format_latex_table(table: pa.Table) -> str:
    """Return a `tabular` environment for the booktabs package."""
    header, *rows = (f"{line} \\\\" for line in _format_lines(table, escape_latex, " & "))
    column_spec = "l" * table.num_columns
    lines = [
        f"\\begin{{tabular}}{{{column_spec}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _to_json_compatible(value: Any) -> Any:
    """Recursively convert tables to lists of rows, and NaN and infinity to strings."""
    if isinstance(value, pa.Table):
        value = value.to_pylist()
    if isinstance(value, dict):
        return {key: _to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_json_compatible(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _iterate_header_and_rows(table: pa.Table) -> Iterator[Sequence[Any]]:
    yield table.column_names
    yield from zip(*(column.to_pylist() for column in table), strict=True)


def _format_lines(table: pa.Table, escape: Callable[[str], str], separator: str) -> list[str]:
    return [
        separator.join(escape(format_cell(cell).replace("\n", " ")) for cell in row)
        for row in _iterate_header_and_rows(table)
    ]

"""Print text and tables. Rich's markup is never parsed, so names from a dataset are printed literally."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fairad_warehouse import tabular

_UNLIMITED_WIDTH = 100_000
_TABLE_FORMATTERS = {
    "csv": tabular.format_csv,
    "json": tabular.format_json,
    "markdown": tabular.format_markdown_table,
    "latex": tabular.format_latex_table,
}


def print_text(text: str = "", style: str = "", to_stderr: bool = False) -> None:
    Console(stderr=to_stderr, soft_wrap=True).print(Text(tabular.escape_control_characters(text), style))


def print_warning(message: str) -> None:
    print_text(message, "yellow", to_stderr=True)


def print_error(message: str) -> None:
    text = Text.assemble(("Error: ", "bold red"), tabular.escape_control_characters(message))
    Console(stderr=True, soft_wrap=True).print(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table that wraps on a terminal, but never in a pipe."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(Text(tabular.escape_control_characters(name)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(tabular.format_cell(cell)) for cell in row))
    Console(width=get_output_width()).print(table)


def print_arrow_table(table: pa.Table, output_format: str = "table") -> None:
    if output_format == "table":
        columns = [column.to_pylist() for column in table]
        print_table(table.column_names, zip(*columns, strict=True))
    else:
        sys.stdout.write(_TABLE_FORMATTERS[output_format](table))


def get_output_width() -> int:
    console = Console()
    return console.width if console.is_terminal else _UNLIMITED_WIDTH

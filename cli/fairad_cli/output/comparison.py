"""Print the result of `compare`. Text that would corrupt a machine-readable format goes to stderr."""

import sys

import pyarrow as pa

from fairad import Comparison
from fairad.comparison.learning_curve import format_learning_curve_table
from fairad_cli.output.terminal import print_arrow_table, print_text
from fairad_warehouse import tabular

_ESCAPE_FUNCTIONS = {"markdown": tabular.escape_markdown, "latex": tabular.escape_latex}


def print_comparison(comparison: Comparison, output_format: str, show_differences: bool) -> None:
    if output_format == "csv":
        print_arrow_table(_select_csv_table(comparison, show_differences), output_format)
    else:
        for table in _list_formatted_tables(comparison):
            print_arrow_table(table, output_format)
            print_text()

    for message in comparison.exclusion_messages:
        print_text(message, "yellow", to_stderr=output_format != "table")
    escape_text = _ESCAPE_FUNCTIONS.get(output_format, str)
    for conclusion in comparison.conclusions:
        print_text(escape_text(conclusion), "bold", to_stderr=output_format == "csv")


def print_paper_tables(comparison: Comparison, output_format: str, uncertainty: str, columns: str) -> None:
    layout = {"uncertainty": uncertainty, "columns": columns}
    for index, table in enumerate(comparison.paper):
        if index > 0:
            sys.stdout.write("\n")
        if output_format == "table":
            print_arrow_table(table.format_cells(output_format, **layout))
        else:
            sys.stdout.write(table.text(output_format, **layout))
        if output_format in ("table", "csv"):
            print_text(table.format_caption(output_format, **layout), "dim", to_stderr=output_format == "csv")
    for message in comparison.exclusion_messages:
        print_text(message, "yellow", to_stderr=True)


def _select_csv_table(comparison: Comparison, show_differences: bool) -> pa.Table:
    """CSV holds one table. The learning curve is used only if the requested table is empty."""
    table = comparison.differences if show_differences else comparison.leaderboard
    if len(table) == 0 and comparison.curve is not None:
        return comparison.curve
    return table


def _list_formatted_tables(comparison: Comparison) -> list[pa.Table]:
    tables = list(comparison.get_formatted_tables())
    if comparison.curve is not None:
        tables.append(format_learning_curve_table(comparison.curve, comparison.metric))
    return [table for table in tables if len(table) > 0]

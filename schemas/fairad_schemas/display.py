"""How a public result shows itself in a terminal or a notebook."""

from __future__ import annotations  # so that `inspect.signature` works without the lazy imports

from abc import ABC, abstractmethod
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_MAX_HTML_ROWS = 50


class TabularResult(ABC):
    """A result with a one-line `repr`, an HTML table in notebooks, and `to_pandas`.

    Declare a subclass with `@dataclass(repr=False)`, or the generated `repr` replaces this one.
    """

    @abstractmethod
    def _format_headline(self) -> str:
        """Return one short line of plain text, such as `2 runs, gate passed`."""

    @abstractmethod
    def _get_table(self) -> pa.Table:
        """Return the result's main table."""

    def _get_display_table(self) -> pa.Table:
        """Return the rows and columns that a notebook shows."""
        return self._get_table()

    def _list_display_notes(self) -> list[str]:
        """Return the sentences that a notebook shows below the table."""
        return []

    def to_pandas(self) -> pd.DataFrame:
        """Return the result's main table as a pandas `DataFrame`."""
        frame: pd.DataFrame = self._get_table().to_pandas()
        return frame

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._format_headline()}>"

    def _repr_html_(self) -> str:
        table = self._get_display_table()
        header = "".join(f"<th>{escape(name)}</th>" for name in table.column_names)
        body = "".join(
            f"<tr>{''.join(f'<td>{escape(_format_cell(value))}</td>' for value in row.values())}</tr>"
            for row in table.slice(0, _MAX_HTML_ROWS).to_pylist()
        )
        parts = [f"<p><b>{type(self).__name__}</b>: {escape(self._format_headline())}</p>"]
        if table.num_rows:
            parts.append(f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>")
        if table.num_rows > _MAX_HTML_ROWS:
            parts.append(f"<p>The first {_MAX_HTML_ROWS} of {table.num_rows:,} rows.</p>")
        parts += [f"<p>{escape(note)}</p>" for note in self._list_display_notes()]
        # These classes stop MathJax from typesetting the text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)

"""The type of a query result row, shared by the packages that format results."""

from typing import Any

type Row = dict[str, Any]
"""One row of a warehouse table or view, by column name."""

"""Select and format the rows of result tables."""

from typing import Any

import pyarrow as pa

from fairad_schemas.profiles import Profile

Row = dict[str, Any]

_SHORT_ID_LENGTH = 8


def select_run_rows(table: pa.Table, run: Row) -> list[Row]:
    return [row for row in table.to_pylist() if row["run_id"] == run["run_id"]]


def select_fit_profile(details: dict[str, pa.Table], run: Row) -> Profile:
    """Return an empty profile if `details` has none for the run's fit."""
    rows = select_run_rows(details["fit_profiles"], run) if "fit_profiles" in details else []
    return Profile.model_validate_json(rows[0]["profile"]) if rows else Profile()


def format_short_id(identifier: str | None) -> str:
    return str(identifier)[:_SHORT_ID_LENGTH]

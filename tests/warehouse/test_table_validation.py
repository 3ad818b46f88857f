"""`Table.get_schema_error` skips the constraints that Arrow shows to hold, and still rejects every invalid table."""

import math

import pytest

from fairad_schemas.tables.class_split import ClassScores
from fairad_schemas.tables.inspection import Scores

VALID_ROW = {"partition": "test", "position": 0, "path": "a.png", "score": 1.5, "aupimo": 1.0}


def test_get_schema_error_accepts_valid_table():
    assert Scores.get_schema_error(Scores.to_arrow("run", [VALID_ROW, VALID_ROW | {"aupimo": 0.0}])) is None


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("partition", "fit"),
        ("position", -1),
        ("path", None),
        ("score", None),
        ("score", math.nan),
        ("score", math.inf),
        ("score", -math.inf),
        ("score_alone", math.inf),
        ("aupimo", -0.01),
        ("aupimo", 1.01),
    ],
)
def test_get_schema_error_names_invalid_column(column, value):
    table = Scores.to_arrow("run", [VALID_ROW, VALID_ROW | {column: value}])
    assert Scores.get_schema_error(table).startswith(f"{column}: ")


def test_get_schema_error_rejects_wrong_dtype():
    table = Scores.to_arrow("run", [VALID_ROW])
    index = table.column_names.index("position")
    retyped_table = table.set_column(index, "position", table["position"].cast("float64"))
    assert Scores.get_schema_error(retyped_table).startswith("position: ")


def test_get_schema_error_rejects_wrong_columns():
    assert ClassScores.get_schema_error(Scores.to_arrow("run", [VALID_ROW]))

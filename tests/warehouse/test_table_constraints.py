"""`Table.get_schema_error` drops constraints that cannot fail, and still agrees with a plain Pandera validation."""

import math

import pyarrow as pa
import pytest
from pandera.errors import SchemaErrors

from fairad_schemas.tables import base
from fairad_schemas.tables.base import Table

FLOATS = [0.0, 1.0, 0.5, -5e-324, math.nextafter(1, 2), math.inf, -math.inf, math.nan]
CASES = {
    "finite": (float, base.make_finite_field, 0.5, FLOATS),
    "fraction": (float, base.make_fraction_field, 0.5, FLOATS),
    "unconstrained": (float, base.make_field, 0.5, [math.nan]),
    "count": (int, base.make_count_field, 1, [0, -1]),
    "sha256": (str, base.make_sha256_field, "a" * 64, ["a" * 63, "a" * 65, "é" * 32, "é" * 64]),
    "enum": (str, lambda text, null: base.make_enum_field(("a", "b"), text, null), "a", ["b", "A", "", "ab"]),
    "unknown check": (int, lambda text, null: base.make_field(text, null, ne=3), 1, [2, 3]),
    "unique": (int, lambda text, null: base.make_field(text, null, unique=True), 1, [1, 2]),
}


def create_model(column_type, field):
    return type("Model", (Table,), {"__annotations__": {"value": column_type}, "value": field})


def is_accepted_by_pandera(model, table):
    try:
        model.to_schema().validate(table, lazy=True)
    except SchemaErrors:
        return False
    return True


@pytest.mark.parametrize("null", [None, "if unknown"])
@pytest.mark.parametrize("name", CASES)
def test_get_schema_error_agrees_with_pandera(name, null):
    column_type, make_field, valid_value, candidates = CASES[name]
    model = create_model(column_type, make_field("A value.", null))
    for candidate in [*candidates, None]:
        for values in ([candidate], [valid_value, candidate], [None, candidate]):
            table = pa.table({"value": values}, model.get_arrow_schema())
            assert (model.get_schema_error(table) is None) == is_accepted_by_pandera(model, table), values

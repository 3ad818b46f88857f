"""The base class of the stored tables: field constraints, validation, and the Arrow schema of a Pandera model."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

import pandera.pyarrow as pandera
import pyarrow as pa
import pyarrow.compute as pc
from pandera.errors import SchemaErrors

from fairad_schemas.errors import RunError
from fairad_schemas.tables import descriptions

if TYPE_CHECKING:
    type Timestamp = Any
    type IntList = Any
    type FloatList = Any
    type StringList = Any
else:
    Timestamp = pa.timestamp("us")
    IntList = pa.list_(pa.int32())
    FloatList = pa.list_(pa.float64())
    StringList = pa.list_(pa.string())

Rows = Sequence[Any]
"""Dataclasses or mappings, whose fields are columns."""

_VALIDATION_LOCK = threading.Lock()
"""Pandera attempts optional imports while it validates, and a second thread could see a partially imported module."""
_MAX_CACHED_TABLE_BYTES = 200_000
_SHA256_LENGTH = 64
_ARROW_TYPES = {
    "String": pa.string(),
    "Int64": pa.int64(),
    "Float64": pa.float64(),
    "Boolean": pa.bool_(),
    "Datetime(time_unit='us', time_zone=None)": Timestamp,
    "List(Int32)": IntList,
    "List(Float64)": FloatList,
    "List(String)": StringList,
}


def make_field(description: str, null: str | None = None, **checks: Any) -> Any:
    """Return a described column. It is nullable only with `null`, which completes a sentence that starts with NULL."""
    if null:
        description += f" NULL {null}."
    return pandera.Field(description=description, nullable=bool(null), **checks)


def make_finite_field(description: str, null: str | None = None) -> Any:
    # Pandera's cost is per check, so a range is one check rather than two bounds.
    bounds = {"min_value": -math.inf, "max_value": math.inf, "include_min": False, "include_max": False}
    return make_field(description, null, in_range=bounds)


def make_fraction_field(description: str, null: str | None = None) -> Any:
    return make_field(f"{description} From 0 to 1.", null, in_range={"min_value": 0, "max_value": 1})


def make_count_field(description: str, null: str | None = None) -> Any:
    return make_field(description, null, ge=0)


def make_sha256_field(description: str, null: str | None = None) -> Any:
    return make_field(description, null, str_length={"min_value": _SHA256_LENGTH, "max_value": _SHA256_LENGTH})


def make_enum_field(choices: Sequence[str], description: str, null: str | None = None) -> Any:
    return make_field(description, null, isin=list(choices))


class Table(pandera.DataFrameModel):
    """A stored table. Its first column is the id of the fit or the run that owns the row.

    The docstring of a subclass is the table's description in DuckDB and in the manual.
    """

    __tablename__: ClassVar[str]
    """The name of the SQL table and the stem of its Parquet file. Stored runs depend on it, not on the class name."""

    class Config:
        strict = True

    @classmethod
    def get_table_name(cls) -> str:
        return cls.__tablename__

    @classmethod
    def get_file_name(cls) -> str:
        return f"{cls.get_table_name()}.parquet"

    @classmethod
    def get_arrow_schema(cls) -> pa.Schema:
        return _build_arrow_schema(cls)

    @classmethod
    def get_schema_error(cls, table: pa.Table) -> str | None:
        """Return Pandera's error messages for `table`, or None if it is valid."""
        if table.nbytes > _MAX_CACHED_TABLE_BYTES:
            return _validate_table(cls, table)
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table)
        return _validate_serialized_table(cls, buffer.getvalue().to_pybytes())

    @classmethod
    def to_arrow(cls, owner_id: str, rows: Rows | pa.Table) -> pa.Table:
        """Convert `rows` to this table's Arrow schema, without validation. A column that a row omits is NULL."""
        schema = cls.get_arrow_schema()
        id_column, *value_columns = schema.names
        if isinstance(rows, pa.Table):
            columns = [pa.repeat(owner_id, len(rows)), *(rows[name] for name in value_columns)]
            return pa.table(columns, names=schema.names).cast(schema)
        mappings = [row if isinstance(row, Mapping) else vars(row) for row in rows]
        if unknown_columns := {name for row in mappings for name in row} - set(schema.names):
            raise KeyError(f"{cls.get_table_name()} has no column {sorted(unknown_columns)}")
        return pa.Table.from_pylist([{**row, id_column: owner_id} for row in mappings], schema)

    @classmethod
    def build_validated_table(cls, owner_id: str, rows: Rows | pa.Table) -> pa.Table:
        """Like `to_arrow`, but raise `RunError` if the result is invalid."""
        table = cls.to_arrow(owner_id, rows)
        if len(table) and (schema_error := cls.get_schema_error(table)):
            raise RunError(f"The {cls.get_table_name()} table violates its schema. {schema_error}")
        return table


class RunTable(Table):
    run_id: str = make_field("The id of the run, which is a hash of everything that can change its results.")


class FitTable(Table):
    fit_id: str = make_field(descriptions.FIT_ID)


@cache
def _build_arrow_schema(model: type[Table]) -> pa.Schema:
    columns = model.to_schema().columns
    return pa.schema({name: _ARROW_TYPES[str(column.dtype)] for name, column in columns.items()})


@lru_cache(maxsize=128)
def _validate_serialized_table(model: type[Table], content: bytes) -> str | None:
    """Cached: Pandera is as slow on a small table as on a large one, and a command validates each table three times."""
    return _validate_table(model, pa.ipc.open_stream(content).read_all())


def _validate_table(model: type[Table], table: pa.Table) -> str | None:
    schema = model.to_schema()
    if table.schema.equals(model.get_arrow_schema()):
        schema = _drop_satisfied_constraints(schema, table)
        table = table.select(list(schema.columns))
    try:
        with _VALIDATION_LOCK:
            schema.validate(table, lazy=True)
    except SchemaErrors as errors:
        return "; ".join(f"{error.schema.name}: {error}" for error in errors.schema_errors)
    return None


def _drop_satisfied_constraints(schema: Any, table: pa.Table) -> Any:
    """Return `schema` without the constraints that Arrow shows to hold. `table` must have the model's Arrow schema.

    Pandera's cost is per constraint, and its dtype check retries a failing import of PySpark for every column.
    Equal Arrow schemas imply the dtypes, and only a column with a missing value can fail the null check.
    """
    columns = {}
    for name, column in schema.columns.items():
        needs_null_check = not column.nullable and _has_missing_values(table[name])
        if column.checks or column.unique or needs_null_check:
            columns[name] = pandera.Column(checks=column.checks, unique=column.unique, nullable=not needs_null_check)
    return pandera.DataFrameSchema(columns, checks=schema.checks, unique=schema.unique, name=schema.name)


def _has_missing_values(values: pa.ChunkedArray) -> bool:
    """Like Pandera, count NaN as missing."""
    if values.null_count:
        return True
    return pa.types.is_floating(values.type) and bool(pc.any(pc.is_nan(values)).as_py())

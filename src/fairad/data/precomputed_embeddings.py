"""Read precomputed embeddings from an `.npy` file or from the columns of a table."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fairad.data.tables import TableRow, parse_numeric_column
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors

EMBEDDING_COLUMNS = ("embedding", "embeddings", "features", "vector")

_NUMBERED_COLUMN_PATTERN = re.compile(r"(?:embedding|emb|feature|feat|dim|[efvxz])?_?(\d+)")


def read_precomputed_embeddings(rows: Sequence[TableRow], table_file: Path, npy_file: Path | None) -> Floats | None:
    """Return one embedding per row, from `npy_file` or else from the table. Return None if neither has any."""
    if npy_file:
        return read_npy_embeddings(npy_file, len(rows))
    columns = rows[0].cells
    for column in EMBEDDING_COLUMNS:
        if column in columns:
            return _stack_embeddings([_parse_vector(row[column]) for row in rows], rows, table_file)

    matches = filter(None, map(_NUMBERED_COLUMN_PATTERN.fullmatch, columns))
    numbered_columns = [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]
    # In a table of images, numbered columns may be the box coordinates x1, y1, x2 and y2.
    if len(numbered_columns) < 2 or "image" in columns:
        return None
    column_values = [parse_numeric_column([row[column] for row in rows]) for column in numbered_columns]
    return _stack_embeddings(list(np.array(column_values, np.float64).T), rows, table_file)


def read_npy_embeddings(file: Path, expected_row_count: int | None = None) -> Floats:
    """Return a finite floating-point array with the shape `(N, D)`."""
    try:
        with file.expanduser().open("rb") as stream:
            embeddings = np.lib.format.read_array(stream, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as an .npy file of numbers: {error}") from error
    if embeddings.dtype.kind not in "fiu" or embeddings.ndim != 2 or not embeddings.size:
        raise InputError(
            f"{file} has dtype {embeddings.dtype} and shape {embeddings.shape}; expected one numeric row per sample."
        )
    if expected_row_count is not None and len(embeddings) != expected_row_count:
        raise InputError(
            f"{file} has {len(embeddings):,} rows for {expected_row_count:,} samples. "
            "It needs one row per sample, in the same order."
        )
    invalid_rows = np.flatnonzero(~np.isfinite(embeddings).all(axis=1))
    raise_if_errors(str(file), [ValidationIssue(f"row {row}", "holds NaN or infinite values") for row in invalid_rows])
    return embeddings.astype(np.result_type(embeddings.dtype, np.float32))


def _parse_vector(cell: str) -> Floats:
    """Return `[nan]` for a cell that is not a list of numbers."""
    try:
        return np.array(re.split(r"[\s,;]+", cell.strip("[](){} ")), np.float64)
    except ValueError:
        return np.array([np.nan])


def _stack_embeddings(vectors: list[Floats], rows: Sequence[TableRow], table_file: Path) -> Floats:
    expected_length = int(np.median([len(vector) for vector in vectors]))
    issues = []
    for row, vector in zip(rows, vectors, strict=True):
        if not np.isfinite(vector).all():
            hint = "List every number, as in [0.1, 0.2], or pass an .npy file with --embeddings."
            issues.append(ValidationIssue(f"row {row.number}", "has a blank or non-numeric embedding", hint))
        elif len(vector) != expected_length:
            cause = f"has an embedding of {len(vector)} values, not {expected_length}"
            issues.append(ValidationIssue(f"row {row.number}", cause))
    raise_if_errors(str(table_file), issues)
    return np.stack(vectors)

"""Read the rows of Hugging Face's Parquet files, which embed images and store labels as class indices."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import platformdirs
import pyarrow as pa
import pyarrow.parquet as pq

from fairad.data.directory_names import parse_directory_name
from fairad.data.manifest import normalize_unicode
from fairad.data.tables import TableRow, format_cell, format_column_names, parse_header
from fairad_schemas.errors import InputError

EMBEDDED_PATH_COLUMN = "embedded path"
"""The sample path of an embedded image. A normalized column name has no space, so no table has this column."""

_IMAGE_COLUMNS = ("image", "mask")
_TEXT_COLUMNS = ("label", "split", "category", "defect_type", "group")
_ROW_BATCH_SIZE = 64
_UNLABELED_CLASS_INDEX = "-1"


def get_extracted_images_directory() -> Path:
    return platformdirs.user_cache_path("fairad") / "embedded_images"


def has_embedded_images(file: Path) -> bool:
    if file.suffix.casefold() != ".parquet":
        return False
    with _open_parquet(file) as parquet:
        schema = parquet.schema_arrow
    columns = parse_header(schema.names, ["image"])
    return "image" in columns and _is_embedded_type(schema.types[columns.index("image")])


def read_embedded_rows(file: Path, root: Path, skips_test_set: bool = False) -> list[TableRow]:
    """Return rows whose image and mask cells name extracted files. Their sample paths are relative to `root`."""
    relative_path = normalize_unicode(file.relative_to(root).as_posix())
    default_split = _infer_split(file.relative_to(root))
    split_names = _read_class_names(file).get("split", {})
    rows: list[TableRow] = []
    with _open_parquet(file) as parquet:
        names = _select_columns(file, parquet.schema_arrow)
        for batch in parquet.iter_batches(_ROW_BATCH_SIZE, columns=list(names.values()), use_threads=False):
            for record in batch.to_pylist():
                values = {column: record[name] for column, name in names.items()}
                cells = {column: format_cell(values.get(column)).strip() for column in _TEXT_COLUMNS}
                cells["split"] = cells["split"] or default_split
                cells[EMBEDDED_PATH_COLUMN] = f"{relative_path}#{len(rows)}"
                split_name = split_names.get(cells["split"], cells["split"])
                if skips_test_set and parse_directory_name(split_name).split == "test":
                    cells["image"] = cells[EMBEDDED_PATH_COLUMN]  # extracting the image would hash it
                else:
                    cells |= {column: _extract_image(values.get(column), file) for column in _IMAGE_COLUMNS}
                rows.append(TableRow(len(rows) + 1, cells))
    return apply_class_names(rows, file)


def apply_class_names(rows: list[TableRow], file: Path) -> list[TableRow]:
    """Replace class indices by the names in the file's metadata, in which class 0 is often the anomalous one."""
    if file.suffix.casefold() != ".parquet":
        return rows
    names_by_column = _read_class_names(file)

    def convert_row(row: TableRow) -> TableRow:
        names = {column: names.get(row[column], row[column]) for column, names in names_by_column.items()}
        return replace(row, cells=row.cells | names)

    return list(map(convert_row, rows)) if names_by_column else rows


@contextmanager
def _open_parquet(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with file.open("rb") as stream:
            yield pq.ParquetFile(stream)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read as a table: {error}") from error


def _is_embedded_type(column_type: pa.DataType) -> bool:
    if pa.types.is_struct(column_type):
        return "bytes" in column_type.names
    return column_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _select_columns(file: Path, schema: pa.Schema) -> dict[str, str]:
    """Return the file's name of each known column."""
    columns = parse_header(schema.names, ["image", "label"])
    if "label" not in columns:
        raise InputError(f"{file} has embedded images but no column label. It has: {format_column_names(columns)}")
    names = {}
    for column, field in zip(columns, schema, strict=True):
        is_embedded = _is_embedded_type(field.type)
        if is_embedded and column == "mask_path":
            column = "mask"
        if column not in (*_IMAGE_COLUMNS, *_TEXT_COLUMNS):
            continue
        if column in names:
            raise InputError(f"{file} has more than one column named {column}.")
        if (is_embedded or pa.types.is_nested(field.type)) and not (is_embedded and column in _IMAGE_COLUMNS):
            raise InputError(
                f"{file} has embedded images, and its column {field.name} has the unsupported type {field.type}."
            )
        names[column] = field.name
    return names


def _infer_split(relative_path: Path) -> str:
    """Hugging Face names a shard `train-00000-of-00002.parquet` or `train/0000.parquet`."""
    names = [*re.split(r"[\W_]+", relative_path.stem), *reversed(relative_path.parent.parts)]
    return next(filter(None, (parse_directory_name(name).split for name in names)), "")


def _read_class_names(file: Path) -> dict[str, Mapping[str, str]]:
    """Return the class name for each index, by column."""
    with _open_parquet(file) as parquet:
        schema = parquet.schema_arrow
    columns = dict(zip(schema.names, parse_header(schema.names, ["image", "label"]), strict=True))
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features") or {}
        return {
            columns[name]: _index_class_names(feature["names"])
            for name, feature in features.items()
            if columns.get(name) in _TEXT_COLUMNS and "names" in feature
        }
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{file} has invalid class names in its huggingface metadata: {error}") from error


def _index_class_names(names: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    indexed_names = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {_UNLABELED_CLASS_INDEX: ""} | {str(index): str(name) for index, name in indexed_names}


def _extract_image(cell: object, table_file: Path) -> str:
    """Return the file of a cell, which is an encoded image, a path, or a struct with `bytes` and `path`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return str(_write_cache_file(cell, table_file))
    return str(table_file.parent / str(cell)) if cell else ""


def _write_cache_file(content: bytes, table_file: Path) -> Path:
    """The dataset may be read-only, so images go to the user's cache. A missing or altered file is written again."""
    digest = hashlib.sha256(content).hexdigest()
    file = get_extracted_images_directory() / digest[:2] / digest
    with suppress(OSError):
        if file.read_bytes() == content:
            return file
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary_file = file.with_name(f".{uuid.uuid4().hex}.tmp")
        temporary_file.write_bytes(content)
        temporary_file.replace(file)  # atomic for concurrent readers; the comparison above makes fsync unnecessary
    except OSError as error:
        raise InputError(
            f"The embedded images of {table_file} cannot be extracted to {file.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable directory."
        ) from error
    return file

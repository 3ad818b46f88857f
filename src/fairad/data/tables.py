"""Read users' CSV, Parquet and spreadsheet files. All cells are strings, so that the ids 1.10 and 1.1 stay distinct."""

import _csv
import csv
import io
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from fairad.data.images import IMAGE_SUFFIXES
from fairad.data.manifest import normalize_unicode
from fairad_schemas.errors import FairadWarning, InputError, ValidationIssue, raise_if_errors
from fairad_warehouse.files import read_parquet
from fairad_warehouse.tabular import strip_csv_formula_escape

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *_WORKBOOK_SUFFIXES)
GENERIC_TABLE_STEMS = ("images", "records")
IMAGE_COLUMN_ALIASES = ("images", "image_path", "path", "file", "filename", "file_name")

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW_NUMBER = 30
_MAX_COLUMN_LIST_LENGTH = 300
_COLUMN_ALIASES = {
    "image": IMAGE_COLUMN_ALIASES,
    "label": ("labels",),
    "path": ("image", "image_path", "file", "filename", "file_name"),
}

_RawRows = Iterable[Sequence[str]]


@dataclass(frozen=True)
class TableRow:
    number: int
    """The 1-based row number that a spreadsheet shows."""
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        """Return an empty string for a missing or unnamed column."""
        if not column:
            return ""
        return self.cells.get(column) or self.cells.get(normalize_column_name(column), "")


@dataclass(frozen=True)
class _TableCandidate:
    rows: _RawRows
    require_complete: Callable[[], None] = lambda: None
    """Raises `InputError` if the file has rows that `rows` lacks."""


@dataclass(frozen=True)
class _HeaderCandidate:
    cells: Sequence[str]
    missing_columns: list[str]
    score: tuple[int, int]
    """The number of required columns found, then the number of named columns."""


def read_rows(file: Path, required_columns: Iterable[str], optional_columns: Iterable[str] = ()) -> list[TableRow]:
    """Return the non-blank rows below the header, which is the first row that has all `required_columns`.

    Column names are case-insensitive. Required and optional columns are also recognized by their aliases.
    """
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    required_names = [normalize_column_name(name) for name in required_columns]
    best_header = _HeaderCandidate([], required_names, (-1, 0))
    try:
        for candidate in _iter_candidate_tables(file, required_names):
            numbered_rows = enumerate(candidate.rows, start=1)
            for _, cells in islice(numbered_rows, _MAX_HEADER_ROW_NUMBER):
                columns = parse_header(cells, [*required_names, *optional_columns])
                missing_columns = [name for name in required_names if name not in columns]
                if not missing_columns:
                    candidate.require_complete()
                    return _build_rows(file, columns, numbered_rows)
                score = (len(required_names) - len(missing_columns), sum(map(bool, columns)))
                if score > best_header.score:
                    best_header = _HeaderCandidate(cells, missing_columns, score)
    except (OSError, csv.Error, CalamineError, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read as a table: {error}") from error
    raise InputError(
        f"{file} has no column {', '.join(best_header.missing_columns)}. "
        f"The detected header is: {format_column_names(best_header.cells)}"
    )


def normalize_column_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def parse_header(cells: Sequence[str], expected_columns: Sequence[str]) -> list[str]:
    """Return the normalized column names, with the first alias of each missing expected column renamed."""
    columns = [normalize_column_name(cell) for cell in cells]
    for name in expected_columns:
        aliases = [alias for alias in _COLUMN_ALIASES.get(name, ()) if alias in columns]
        if aliases and name not in columns:
            columns[columns.index(aliases[0])] = name
    return columns


def format_column_names(names: Iterable[str]) -> str:
    return ", ".join(names)[:_MAX_COLUMN_LIST_LENGTH]


def format_cell(value: Any) -> str:
    """Convert a typed cell to text. None and NaN become blank, and 1.0 becomes `1`."""
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    return "" if value is None else str(value)


def parse_numeric_column(cells: Sequence[str]) -> list[float | None]:
    """Parse each cell as a finite number, or else as None.

    A comma is a decimal separator, unless the column also has periods or the commas may be thousands separators.
    """
    comma_cells = [cell for cell in cells if "," in cell]
    has_periods = any("." in cell for cell in cells)
    may_separate_thousands = len(comma_cells) < len(cells) and all(
        re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in comma_cells
    )
    if not has_periods and not may_separate_thousands:
        cells = [cell.replace(",", ".") for cell in cells]
    return [_parse_number(cell) for cell in cells]


def normalize_table_path(cell: str) -> str:
    """Convert a path from any operating system to POSIX separators and Unicode NFC."""
    return normalize_unicode(Path(cell.replace("\\", "/")).as_posix())


def resolve_table_path(table_file: Path, cell: str) -> Path:
    """Resolve a `file:` URI, or a path relative to the table, also in NFC and NFD: macOS stores decomposed accents."""
    if cell.startswith("file:///"):
        return Path.from_uri(cell)
    path = cell.replace("\\", "/")
    if not path.isascii():
        for variant in (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)):
            if os.path.lexists(table_file.parent / variant):
                return table_file.parent / variant
    return table_file.parent / path


def find_table_file(directory: Path, stems: Sequence[str] = ("images",)) -> Path | None:
    """Return the table that lists the directory's images, or None."""
    candidates = (directory / f"{stem}{suffix}" for stem in stems for suffix in TABLE_SUFFIXES if suffix != ".txt")
    return next((file for file in candidates if file.is_file()), None)


def infer_dataset_name(table_file: Path) -> str:
    """Return the table's stem, or the name of its directory if the stem is generic."""
    is_generic = table_file.stem.casefold() in GENERIC_TABLE_STEMS
    return normalize_unicode(table_file.absolute().parent.name if is_generic else table_file.stem)


def _iter_candidate_tables(file: Path, required_columns: Sequence[str]) -> Iterator[_TableCandidate]:
    """Yield each sheet of a workbook, or a text file parsed with each possible delimiter."""
    suffix = file.suffix.casefold()
    if suffix == ".parquet":
        table = read_parquet(file)
        columns = [map(format_cell, column.to_pylist()) for column in table]
        yield _TableCandidate([table.column_names, *zip(*columns, strict=True)])
    elif suffix in _WORKBOOK_SUFFIXES:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read_bytes()))
        load_merged_cells = suffix != ".ods"  # unsupported by calamine
        sheets = {name: _read_sheet(workbook, name, load_merged_cells) for name in workbook.sheet_names}
        for name, rows in sheets.items():
            yield _TableCandidate(rows, partial(_require_single_sheet, file, name, sheets, required_columns))
    else:
        from bs4.dammit import UnicodeDammit

        text = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
        for delimiter in _DELIMITERS:
            csv_rows = _parse_csv(io.StringIO(text, newline=""), delimiter)
            yield _TableCandidate(csv_rows, partial(_require_closed_quotes, file, text, delimiter))


def _parse_csv(lines: Iterable[str], delimiter: str, strict: bool = False) -> _csv.Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _require_closed_quotes(file: Path, text: str, delimiter: str) -> None:
    """After an unclosed quote, the parser reads the lines up to the next quote, or to the end, as one cell."""
    if '"' not in text:
        return
    lines = io.StringIO(text, newline="").readlines()
    reader = _parse_csv(lines, delimiter)
    start = 0
    try:
        for cells in reader:
            if any(map(str.strip, lines[start + 1 : reader.line_num])):
                next(_parse_csv(lines[start : reader.line_num], delimiter, strict=True))
                if any(_contains_image_row(cell, delimiter) for cell in cells):
                    raise csv.Error("a cell contains rows")
            start = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{file}: line {start + 1} has an unclosed quote, so the lines after it would be read as one cell. "
            "Close the quote, or remove it."
        ) from error


def _contains_image_row(cell: str, delimiter: str) -> bool:
    """Detect two stray quotes, such as a pair of ditto marks, which enclose the rows between them as valid CSV."""
    rows = [line.split(delimiter) for line in cell.splitlines()[1:] if delimiter in line]
    return bool(_collect_image_names(rows))


def _collect_image_names(rows: _RawRows) -> set[str]:
    cells = {cell.strip() for row in rows for cell in row}
    return {cell for cell in cells if f".{cell.rpartition('.')[2].casefold()}" in IMAGE_SUFFIXES and "." in cell}


def _require_single_sheet(
    file: Path, sheet_name: str, sheets: Mapping[str, _RawRows], required_columns: Sequence[str]
) -> None:
    """Another sheet is an error if it has the same columns or lists other images, and otherwise a warning."""
    for other_name, other_rows in sheets.items():
        rows = [row for row in other_rows if any(row)]
        if other_name == sheet_name or not rows:
            continue
        header_rows = rows[:-1][:_MAX_HEADER_ROW_NUMBER]
        has_columns = any(set(required_columns) <= set(parse_header(row, required_columns)) for row in header_rows)
        image_names = _collect_image_names(rows)
        if has_columns or (image_names and image_names - _collect_image_names(sheets[sheet_name])):
            raise InputError(
                f"{file} has rows in the sheets '{sheet_name}' and '{other_name}', but a table is one sheet. "
                "Move all rows to one sheet, or save that sheet as a separate file."
            )
        message = f"{file}: the sheet '{sheet_name}' is read, and the sheet '{other_name}' is ignored."
        warnings.warn(message, FairadWarning, stacklevel=1)


def _read_sheet(workbook: CalamineWorkbook, sheet_name: str, load_merged_cells: bool) -> _RawRows:
    """A vertically merged cell, which is common in a group column, is copied to each of its rows."""
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=load_merged_cells)
    rows = [list(map(format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    if load_merged_cells:
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _build_rows(file: Path, columns: list[str], numbered_rows: Iterable[tuple[int, Sequence[str]]]) -> list[TableRow]:
    if duplicate_columns := {name for name in columns if name and columns.count(name) > 1}:
        raise InputError(f"{file} has more than one column named {', '.join(sorted(duplicate_columns))}.")
    blank_cells = dict.fromkeys(columns, "")
    rows = []
    issues = []
    for row_number, raw_cells in numbered_rows:
        cells = [strip_csv_formula_escape(cell.strip()) for cell in raw_cells]
        if any(cells[len(columns) :]):
            hint = "Quote each cell that contains the delimiter, such as a number with a decimal comma."
            issues.append(ValidationIssue(f"row {row_number}", "has more cells than the header", hint))
        elif any(cells):
            rows.append(TableRow(row_number, blank_cells | dict(zip(columns, cells, strict=False))))
    raise_if_errors(str(file), issues)
    return rows


def _parse_number(text: str) -> float | None:
    try:
        value = float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None

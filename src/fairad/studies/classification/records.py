"""Reading and validation of the records of a classification study."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fairad.data import images
from fairad.data.classification_dataset import ClassificationSource, ClassificationTable
from fairad.data.tables import TableRow, normalize_column_name, normalize_table_path
from fairad.data.text_normalization import compute_canonical_spellings, format_spelling_notes, is_placeholder
from fairad.runtime.threads import map_or_raise
from fairad.studies.classification.date_grammar import YearRange
from fairad.studies.classification.dates import Period, find_period, parse_year_range
from fairad.studies.classification.links import LinkKey, find_links
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.errors import InputError, InvalidFileError, raise_if_errors
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.settings import ColumnSettings

_DEFAULT_COLUMN_NAMES = {
    "id": ("id", "record_id"),
    "creator": ("artist", "creator", "maker", "artist_name", "artist_display_name"),
    "role": ("role", "artist_role"),
    "accession": ("accession_number", "object_number"),
    "title": ("title",),
    "source_url": ("source_url",),
}


@dataclass(frozen=True)
class ClassificationRecord:
    record_id: str
    image: str
    """The image path as the table gives it, normalized."""
    image_file: Path | None
    """None if the record has only an embedding."""
    content_sha256: str
    source_url: str
    label: str | None
    narrower: str | None
    collection: str | None
    year_range: YearRange | None
    period: Period | None
    link_keys: tuple[LinkKey, ...]
    embedding: Floats | None = field(default=None, compare=False)
    """The precomputed embedding, if any."""

    @property
    def period_name(self) -> str | None:
        return self.period.name if self.period else None

    def read_image(self) -> Array:
        assert self.image_file
        return images.read_image(self.image_file, self.image)


@dataclass(frozen=True)
class RecordTable:
    name: str
    records: list[ClassificationRecord]
    """Sorted by id, so that results do not depend on the row order."""
    columns: ColumnSettings
    """With default column names resolved."""
    notes: list[str]


def read_records(
    source: ClassificationSource, columns: ColumnSettings, protocol: ClassificationProtocol
) -> RecordTable:
    table = source.read_table(columns.image, columns.label, _get_required_columns(columns))
    source.label_overrides.require_all_patterns_matched(source.data)
    if not table.rows:
        raise InputError(f"{source.data} has no records. Expected a table, or a directory of images for each class.")
    columns = _resolve_default_columns(columns, table.rows[0])
    links = find_links(table.rows, columns)
    spellings_by_column = {
        column: compute_canonical_spellings(row[column] for row in table.rows)
        for column in (columns.label, columns.narrower or "", columns.collection or "")
    }
    records = _parse_records(table, columns, links.keys_per_row, spellings_by_column, protocol, str(source.data))
    _validate_unique_ids(records, str(source.data))
    records.sort(key=lambda record: record.record_id)
    spelling_notes = [note for spellings in spellings_by_column.values() for note in format_spelling_notes(spellings)]
    return RecordTable(table.name, records, columns, [*table.notes, *spelling_notes, *links.notes])


def _get_required_columns(columns: ColumnSettings) -> list[str]:
    """Return the columns, other than image and label, that the settings name explicitly."""
    values = columns.model_dump(exclude={"image", "label", "period"}).values()
    names = [value for value in values if isinstance(value, str)]
    names += [*(columns.link or ()), *_parse_period_columns(columns)]
    return [name for name in names if name]


def _parse_period_columns(columns: ColumnSettings) -> list[str]:
    names = [name.strip() for name in (columns.period or "").split(",") if name.strip()]
    if len(names) > 2:
        raise InputError(f"--period takes one column, or two for the first and the last year, got {columns.period}.")
    return names


def _resolve_default_columns(columns: ColumnSettings, first_row: TableRow) -> ColumnSettings:
    """Fill each unset setting with the first of its default names that the table has. A `group` column always links."""
    defaults = {
        setting: next((name for name in names if name in first_row.cells), "")
        for setting, names in _DEFAULT_COLUMN_NAMES.items()
        if getattr(columns, setting) is None
    }
    link_columns = [normalize_column_name(name) for name in columns.link or ()]
    if "group" in first_row.cells:
        link_columns.insert(0, "group")
    return columns.model_copy(update={**defaults, "link": tuple(dict.fromkeys(link_columns))})


def _parse_records(
    table: ClassificationTable,
    columns: ColumnSettings,
    keys_per_row: list[tuple[LinkKey, ...]],
    spellings_by_column: dict[str, dict[str, str]],
    protocol: ClassificationProtocol,
    source_name: str,
) -> list[ClassificationRecord]:
    needs_images = table.embeddings is None or any(table.image_files)
    period_columns = _parse_period_columns(columns)

    def get_canonical_value(row: TableRow, column: str | None) -> str:
        return spellings_by_column[column or ""][row[column or ""]]

    def parse_record(index: int) -> ClassificationRecord:
        row = table.rows[index]
        location = f"row {row.number}"
        image_file = table.image_files[index]
        if needs_images and not image_file:
            raise InvalidFileError(location, f"has a blank {columns.image}")
        if columns.id and not row[columns.id]:
            raise InvalidFileError(location, f"has a blank {columns.id}")
        try:
            year_range = parse_year_range([row[column] for column in period_columns])
        except ValueError as error:
            hint = "Correct the cell, leave it blank, or name a column of years with --period."
            raise InvalidFileError(location, str(error), hint) from error

        embedding = None if table.embeddings is None else table.embeddings[index]
        if image_file:
            image_path = normalize_table_path(row[columns.image])
            content = images.read_bytes(image_file, f"{location}: {image_path}")
        else:
            image_path = ""
            content = np.asarray(embedding).tobytes()
        source_url = row[columns.source_url or ""]
        collection = get_canonical_value(row, columns.collection)
        return ClassificationRecord(
            record_id=row[columns.id or ""] or image_path or location,
            image=image_path,
            image_file=image_file,
            content_sha256=hashlib.sha256(content).hexdigest(),
            source_url="" if is_placeholder(source_url) else source_url,
            label=get_canonical_value(row, columns.label) or None,
            narrower=get_canonical_value(row, columns.narrower) or None,
            collection=None if is_placeholder(collection) else collection,
            year_range=year_range,
            period=find_period(year_range, protocol.period_edges),
            link_keys=keys_per_row[index],
            embedding=embedding,
        )

    return map_or_raise(parse_record, range(len(table.rows)), "Reading records", source_name)


def _validate_unique_ids(records: list[ClassificationRecord], source_name: str) -> None:
    id_counts = Counter(record.record_id for record in records)
    errors = [f"{record_id} is listed {count} times" for record_id, count in id_counts.items() if count > 1]
    hint = "Each record needs a unique id; name the id column with --set columns.id=NAME."
    raise_if_errors(source_name, errors, hint)

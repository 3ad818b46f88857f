"""Select the reader of an annotation file."""

import csv
import textwrap
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

from fairad.data.annotations.class_names import YAML_SUFFIXES
from fairad.data.annotations.json_formats import read_json, read_json_lines
from fairad.data.annotations.records import REEXPORT_HINT, AnnotationFile, decode_text
from fairad.data.annotations.table_formats import read_csv
from fairad.data.annotations.xml_formats import read_xml
from fairad.data.annotations.yolo import read_yolo
from fairad.data.images import read_bytes
from fairad_schemas.errors import InputError, InvalidFileError

_READERS_BY_SUFFIX: dict[str, Callable[[Path, str], AnnotationFile | None]] = {
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".xml": read_xml,
    ".txt": read_yolo,
    ".csv": read_csv,
    ".tsv": read_csv,
}
"""A reader returns None for another format, and raises one of `_PARSE_ERRORS` for a damaged file of its own."""

SIDECAR_SUFFIXES = frozenset({".json", ".txt", ".xml"})
LABEL_FILE_SUFFIXES = frozenset({*_READERS_BY_SUFFIX, *YAML_SUFFIXES, ".ndjson", ".parquet"})

_PARSE_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError),
    *(ElementTree.ParseError, csv.Error, InputError),
)
_MAX_DETAIL_LENGTH = 200


def read_annotations(file: Path, name: str) -> AnnotationFile | None:
    """Return None if the file has none of the supported formats. `name` identifies it in error messages."""
    try:
        status = file.stat()
    except OSError as error:
        raise InvalidFileError(name, "does not exist") from error
    return _read_annotations_cached(file, name, (status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=16)  # one COCO file is requested for every image
def _read_annotations_cached(file: Path, name: str, _file_version: tuple[int, int]) -> AnnotationFile | None:
    reader = _READERS_BY_SUFFIX.get(file.suffix.casefold())
    if reader is None:
        return None
    try:
        return reader(file, decode_text(read_bytes(file, name)))
    except InvalidFileError:
        raise
    except _PARSE_ERRORS as error:
        detail = textwrap.shorten(f"{type(error).__name__}: {error}", _MAX_DETAIL_LENGTH)
        raise InvalidFileError(name, f"is an annotation that cannot be read ({detail})", REEXPORT_HINT) from error

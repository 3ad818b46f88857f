"""Detect files of an unsupported format that may hold the labels of images without any other evidence."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq

from fairad.data.annotations.records import decode_text
from fairad.data.directory_names import parse_directory_name
from fairad.data.filesystem import FileEntry
from fairad.data.manifest import normalize_unicode

_FIELD_SEPARATOR_PATTERN = re.compile(r"""[\\/"',;:|=?<>\[\]{}\t\r\n]+""")
_UNICODE_ESCAPE_PATTERN = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_DISTINCTIVE_STEM_PATTERN = re.compile(r"(?=.*\d)(?=.*[^\d.]).{4,}|0\d{2,}")
_MIN_PLAIN_STEM_COUNT = 3
_SPLIT_LIST_STEMS = ("trainval", "default", "all")
_DOCUMENTATION_STEM_PREFIXES = ("readme", "license")


def find_unread_label_files(
    files: Sequence[FileEntry], images: Sequence[FileEntry], ground_truth_files: Mapping[FileEntry, Sequence[Path]]
) -> list[FileEntry]:
    """Return those of `files` that share a stem with one of `images`, name one, or are too damaged to tell."""
    if not images:
        return []
    image_names = {name.casefold() for image in images for name in (image.stem, image.name)}
    read_names = {file.name.casefold() for paths in ground_truth_files.values() for file in paths}

    def is_label_file(file: FileEntry) -> bool:
        if file.stem.casefold() in image_names:
            return True
        if file.stem.casefold().startswith(_DOCUMENTATION_STEM_PREFIXES):
            return False
        text = _read_text(file)
        if text is None:
            return True
        if _is_split_list(file, text):
            return False
        fields = _extract_fields(text)
        # A file that names every mask and annotation file is their index.
        return _contains_image_names(fields, images) and not (read_names and read_names <= fields)

    return list(filter(is_label_file, files))


def _read_text(file: FileEntry) -> str | None:
    """Return None for a file that is empty or malformed."""
    suffix = file.suffix.casefold()
    try:
        if suffix == ".parquet":
            return _read_parquet_text(file.filesystem_path)
        text = decode_text(Path(file.filesystem_path).read_bytes())
        if suffix == ".json":
            json.loads(text)
        elif suffix == ".xml":
            ElementTree.fromstring(text)
        elif suffix in (".jsonl", ".ndjson"):
            json.loads(text.lstrip().partition("\n")[0])
        elif suffix in (".csv", ".tsv") and len(text.strip().splitlines()) < 2:
            return None
    except OSError, ValueError, RecursionError, ElementTree.ParseError, pa.ArrowException:
        return None
    return text


def _read_parquet_text(path: str) -> str:
    with Path(path).open("rb") as stream:
        table = pq.ParquetFile(stream).read().flatten()
    text_types = (pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary, pa.types.is_integer)
    columns = [column for column in table.columns if any(is_type(column.type) for is_type in text_types)]
    return "\n".join(str(value) for column in columns for value in column.to_pylist())


def _is_split_list(file: FileEntry, text: str) -> bool:
    """Darknet and Pascal VOC list the images of a split, one per line, without labels."""
    name = parse_directory_name(file.stem)
    is_split_name = (name.split and not name.label) or file.stem.casefold() in _SPLIT_LIST_STEMS
    has_second_column = re.search(r"[,;\t]|\.\w+ +\S+\s*$| -?\d\s*$", text, re.MULTILINE)
    is_unlabeled_list = file.suffix.casefold() == ".txt" and is_split_name and not has_second_column
    return bool(is_unlabeled_list) or file.directories[-2:] == ("ImageSets", "Main")


def _extract_fields(text: str) -> set[str]:
    text = _UNICODE_ESCAPE_PATTERN.sub(lambda match: json.loads(f'"{match[0]}"'), text)
    text = normalize_unicode(text.encode(errors="replace").decode()).casefold()
    fields = {field.strip() for field in _FIELD_SEPARATOR_PATTERN.split(text)}
    # A name may contain spaces, and a space may also separate it from its label.
    return fields | {part for field in fields if " " in field for part in (*field.split(), field.rpartition(" ")[0])}


def _contains_image_names(fields: Collection[str], images: Sequence[FileEntry]) -> bool:
    """A stem such as `7` occurs in unrelated files too, so it counts only with most others of its directory."""
    named_images = [image for image in images if image.stem.casefold() in fields or image.name.casefold() in fields]
    if any(
        image.name.casefold() in fields or _DISTINCTIVE_STEM_PATTERN.fullmatch(image.stem) for image in named_images
    ):
        return True
    image_counts = Counter(image.directories for image in images)
    named_counts = Counter(image.directories for image in named_images)
    return any(
        count >= max(image_counts[directory] / 2, _MIN_PLAIN_STEM_COUNT) for directory, count in named_counts.items()
    )

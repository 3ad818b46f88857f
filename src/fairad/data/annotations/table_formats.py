"""Read Roboflow's `_annotations.csv` and multi-label `_classes.csv`, and label tables such as `metadata.csv`."""

import csv
import re
from pathlib import Path

from fairad.data.annotations.records import (
    AnnotationFile,
    ImageAnnotation,
    create_box,
    is_normal_class,
    parse_image_size,
)
from fairad.data.tables import IMAGE_COLUMN_ALIASES, TableRow, normalize_column_name, read_rows

_IMAGE_COLUMNS = {"image", *IMAGE_COLUMN_ALIASES}
_BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_TABLE_LAYOUT_COLUMNS = {"mask", "split", "group", "category", "defect_type"}
"""Only the table layout applies these columns, so a table that has one is not read here."""


def read_csv(file: Path, text: str) -> AnnotationFile | None:
    header_line = text.lstrip().partition("\n")[0].strip()
    header = next(csv.reader([re.sub(r"[;\t]", ",", header_line[: csv.field_size_limit()])], skipinitialspace=True), [])
    columns = set(map(normalize_column_name, header))
    if columns.isdisjoint(_IMAGE_COLUMNS):
        return None
    if columns >= {"class", *_BOX_COLUMNS}:
        return AnnotationFile("Roboflow CSV", tuple(map(_parse_box_row, read_rows(file, ["image"]))))
    if file.stem.casefold().endswith("classes") and header[0] == "filename":
        class_names = [name.strip() for name in header[1:]]
        annotations = tuple(_parse_multi_label_row(row, class_names) for row in read_rows(file, ["image"]))
        return AnnotationFile("Roboflow multi-label CSV", annotations)
    if columns.isdisjoint({"label", "labels"}) or not columns.isdisjoint(_TABLE_LAYOUT_COLUMNS):
        return None
    rows = read_rows(file, ["image", "label"])
    if rows and not text.endswith("\n") and _is_truncated_label(rows[-1]["label"], rows[:-1]):
        raise ValueError("it ends in the middle of a label")
    annotations = tuple(ImageAnnotation(tags=(row["label"],), image_name=row["image"]) for row in rows)
    return AnnotationFile("a table of labels", annotations)


def _parse_box_row(row: TableRow) -> ImageAnnotation:
    size = parse_image_size(row["width"], row["height"])
    if not any(row[column] for column in ("class", *_BOX_COLUMNS)):
        return ImageAnnotation((), size, image_name=row["image"])
    left, top, right, bottom = (float(row[column]) for column in _BOX_COLUMNS)
    box = create_box(row["class"] or "defect", left, top, right - 1, bottom - 1)
    return ImageAnnotation((box,), size, image_name=row["image"])


def _parse_multi_label_row(row: TableRow, class_names: list[str]) -> ImageAnnotation:
    if not class_names or any(row[name] not in ("0", "1") for name in class_names):
        raise ValueError(f"row {row.number} needs 0 or 1 for each class")
    tags = tuple(name for name in class_names if row[name] == "1")
    if not tags and any(map(is_normal_class, class_names)):
        tags = ("",)  # the row is not marked as normal either, so its label is blank
    return ImageAnnotation(tags=tags, image_name=row["image"])


def _is_truncated_label(label: str, other_rows: list[TableRow]) -> bool:
    other_labels = {row["label"] for row in other_rows}
    return label not in other_labels and any(other.startswith(label) for other in other_labels)

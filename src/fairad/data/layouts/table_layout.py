"""Read a dataset from a table with one row per image, including VisA's split table."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fairad.data.directory_names import infer_label_among, parse_directory_name
from fairad.data.filesystem import compute_relative_path
from fairad.data.ground_truth import NORMAL_IMAGE_WITH_DEFECT_CAUSE, DefectClassReader
from fairad.data.label_overrides import OVERRIDE_NAMES, LabelOverride, LabelOverrides, format_override_options
from fairad.data.layouts.ledger import record_mask_files, record_unlisted_files
from fairad.data.layouts.parquet_images import EMBEDDED_PATH_COLUMN, apply_class_names, read_embedded_rows
from fairad.data.manifest import (
    LISTED_REASON,
    SKIPPED_REASON,
    TEST_SET_REASON,
    Category,
    CategoryReaders,
    LedgerEntry,
    Sample,
    normalize_unicode,
)
from fairad.data.tables import TableRow, infer_dataset_name, read_rows, resolve_table_path
from fairad.runtime.threads import map_collecting_errors
from fairad_schemas.errors import InputError, InvalidFileError, ValidationIssue, format_truncated_list, pluralize_count

VISA_TABLE_PATH = Path("split_csv", "1cls.csv")
MASK_SEPARATOR = "|"

_LABELS_BY_CODE: dict[str, LabelOverride] = {
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no"), "good"),
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), "bad"),
}
_MAX_LISTED_LABEL_COUNT = 8


def create_table_readers(table_file: Path, overrides: LabelOverrides, scan_table_directory: bool) -> CategoryReaders:
    """With `scan_table_directory`, the ledger covers the table's directory; otherwise, those of the listed files."""
    root = table_file.parent
    dataset_name = infer_dataset_name(table_file)
    rows_by_category = _read_rows_by_category(table_file, "category")
    listed_paths: set[str] = set()
    if len(rows_by_category) > 1:
        listed_paths = {
            compute_relative_path(root, file)
            for rows in rows_by_category.values()
            for row in rows
            for file in (resolve_table_path(table_file, row["image"]), *_resolve_mask_files(row, table_file))
        }

    def read_category(name: str) -> Category:
        category = Category(name or dataset_name, dataset_name, "table", root)
        _add_rows(category, rows_by_category[name], table_file, overrides)
        if scan_table_directory:
            directories = [root]
        else:
            directories = sorted({file.parent for sample in category.samples for file in (sample.file, *sample.masks)})
        record_unlisted_files(category, directories, recursive=scan_table_directory, other_category_paths=listed_paths)
        return category

    return {name or dataset_name: partial(read_category, name) for name in rows_by_category}


def create_embedded_image_readers(
    data: Path, parquet_files: Sequence[Path], overrides: LabelOverrides
) -> CategoryReaders:
    """`data` is one Parquet file with embedded images, or a directory that contains `parquet_files`."""
    is_directory = data.is_dir()
    root = data if is_directory else data.parent
    dataset_name = normalize_unicode(data.name) if is_directory else infer_dataset_name(data)
    rows = [row for file in parquet_files for row in read_embedded_rows(file, root, overrides.skips_test_set)]
    rows_by_category = _group_rows_by_category(rows, data, "category")

    def read_category(name: str) -> Category:
        category = Category(name or dataset_name, dataset_name, "table", root)
        _add_rows(category, rows_by_category[name], root / data.name, overrides)
        category.other_files.extend(
            LedgerEntry(compute_relative_path(root, file), "annotation", LISTED_REASON) for file in parquet_files
        )
        if is_directory:
            record_unlisted_files(category, [root], recursive=True)
        return category

    return {name or dataset_name: partial(read_category, name) for name in rows_by_category}


def create_visa_readers(root: Path, overrides: LabelOverrides) -> CategoryReaders:
    rows_by_category = _read_rows_by_category(root / VISA_TABLE_PATH, "object")

    def read_category(name: str) -> Category:
        category = Category(name, normalize_unicode(root.name), "visa", root / name)
        # VisA's paths are relative to the dataset root, not to the table's directory.
        _add_rows(category, rows_by_category[name], root / VISA_TABLE_PATH.name, overrides)
        record_unlisted_files(category, [root / name], recursive=True)
        return category

    return {name: partial(read_category, name) for name in rows_by_category}


def _read_rows_by_category(table_file: Path, category_column: str) -> dict[str, list[TableRow]]:
    rows = apply_class_names(read_rows(table_file, ("image", "label")), table_file)
    return _group_rows_by_category(rows, table_file, category_column)


def _group_rows_by_category(rows: list[TableRow], table_file: Path, category_column: str) -> dict[str, list[TableRow]]:
    rows_by_category: dict[str, list[TableRow]] = defaultdict(list)
    for row in rows:
        rows_by_category[normalize_unicode(row[category_column])].append(row)
    if not rows_by_category:
        raise InputError(f"{table_file} has a header but no rows.")
    if "" in rows_by_category and len(rows_by_category) > 1:
        row_numbers = format_truncated_list([str(row.number) for row in rows_by_category[""]])
        raise InputError(f"{table_file}: the {category_column} is blank in row {row_numbers}.")
    return dict(sorted(rows_by_category.items()))


def _resolve_mask_files(row: TableRow, table_file: Path) -> tuple[Path, ...]:
    cell = row["mask"]
    is_single_path = MASK_SEPARATOR not in cell or resolve_table_path(table_file, cell).exists()
    paths = [cell] if is_single_path else cell.split(MASK_SEPARATOR)
    return tuple(resolve_table_path(table_file, path.strip()) for path in paths if path)


def _add_rows(category: Category, rows: list[TableRow], table_file: Path, overrides: LabelOverrides) -> None:
    """Add the rows to `category` in place. Their paths are relative to the directory of `table_file`."""
    label_cells = {row["label"] for row in rows}
    labels_by_cell = {cell: _parse_label(cell, label_cells, overrides) for cell in label_cells}
    unknown_label_counts: Counter[str] = Counter()
    masks: list[tuple[Path, str]] = []
    normal_samples_with_masks = []
    test_paths: set[str] = set()
    for row in rows:
        if error := _get_row_error(row):
            category.problems.append(ValidationIssue(f"{table_file.name}, row {row.number}:", error))
            continue
        file = resolve_table_path(table_file, row["image"])
        embedded_path = row.cells.get(EMBEDDED_PATH_COLUMN)
        path = embedded_path or compute_relative_path(category.directory, file)
        pattern_path = embedded_path or compute_relative_path(table_file.parent, file)
        override = overrides.match_path_or_ancestor(tuple(pattern_path.split("/")))
        label = labels_by_cell[row["label"]]
        if override and label != "skip":
            label = override
        if label == "skip":
            category.other_files.append(LedgerEntry(path, "set aside", SKIPPED_REASON))
            continue
        split = parse_directory_name(row["split"]).split
        if split == "test" and overrides.skips_test_set:
            mask_paths = [
                compute_relative_path(category.directory, mask) for mask in _resolve_mask_files(row, table_file)
            ]
            test_paths.update([path, *mask_paths])
            continue
        if label is None:
            unknown_label_counts[row["label"]] += 1
            category.unlabeled_samples.append(Sample(path, file, is_anomaly=False))
            continue

        # The mask of an image that a reviewer has relabeled as normal is obsolete.
        is_mask_obsolete = label == "good" and row["previous_label"] == "defect"
        mask_files = () if is_mask_obsolete else _resolve_mask_files(row, table_file)
        group = row["group"] or None
        if label == "bad":
            sample = Sample(path, file, True, split, row["defect_type"] or "defect", mask_files, group)
        else:
            sample = Sample(path, file, False, split, group=group)
            mask_files = tuple(filter(Path.is_file, mask_files))  # a normal image does not need its mask to exist
            if mask_files:
                normal_samples_with_masks.append(replace(sample, masks=mask_files))
        category.samples.append(sample)
        category.label_reasons[path] = f"--{override}" if override else f"labelled {row['label']}"
        if not embedded_path:
            masks += [(mask_file, path) for mask_file in mask_files]
        elif mask_files:  # the ledger must not contain the machine-specific path of the extracted file
            category.other_files.append(LedgerEntry(f"{path}.mask", "mask", LISTED_REASON, path))

    category.samples.sort(key=lambda sample: sample.path)
    record_mask_files(category, masks)
    # One annotation file may serve all splits. An image in two splits is in the ledger twice, which is an error.
    test_paths -= {entry.path for entry in category.other_files}
    category.other_files.extend(LedgerEntry(path, "set aside", TEST_SET_REASON) for path in sorted(test_paths))
    category.problems.extend(_collect_label_issues(unknown_label_counts, table_file))
    category.problems.extend(_collect_nonempty_mask_issues(normal_samples_with_masks))
    category.notes.extend(_format_label_notes(labels_by_cell, table_file))


def _parse_label(cell: str, label_cells: Collection[str], overrides: LabelOverrides) -> LabelOverride | None:
    override = overrides.match_path((cell,)) if cell else None
    return override or _LABELS_BY_CODE.get(cell.casefold()) or infer_label_among(cell, label_cells)


def _get_row_error(row: TableRow) -> str | None:
    if not row["image"]:
        return "the image is blank"
    if row["split"] and not parse_directory_name(row["split"]).split:
        return f"the split '{row['split']}' is not train, validation or test"
    return None


def _collect_label_issues(unknown_label_counts: Counter[str], table_file: Path) -> list[ValidationIssue]:
    issues = []
    if blank_count := unknown_label_counts[""]:
        cause = f"the label is blank in {pluralize_count(blank_count, 'row')}"
        issues.append(ValidationIssue(f"{table_file.name}:", cause, "Fill in the labels, or delete the rows."))
    if labels := [label for label in unknown_label_counts if label]:
        descriptions = [f"'{label}' ({pluralize_count(unknown_label_counts[label], 'row')})" for label in labels]
        subject = f"{table_file.name}: the label {format_truncated_list(descriptions, _MAX_LISTED_LABEL_COUNT)}"
        good, bad, skip = (format_override_options(override, (labels[0],)) for override in OVERRIDE_NAMES)
        hint = f"Map each label with an option such as {good}, {bad} or {skip}"
        issues.append(ValidationIssue(subject, "is not one of good/defect, OK/NG or 0/1", hint))
    return issues


def _collect_nonempty_mask_issues(normal_samples: list[Sample]) -> list[ValidationIssue]:
    reader = DefectClassReader(normal_classes=())

    def require_empty_masks(sample: Sample) -> None:
        if reader.read_defect_classes(sample.file, sample.masks, sample.path):
            hint = "Correct the label or the mask. If the table's label codes are inverted, pass --good and --bad."
            raise InvalidFileError(sample.path, NORMAL_IMAGE_WITH_DEFECT_CAUSE, hint)

    _, errors = map_collecting_errors(require_empty_masks, normal_samples)
    return [error.issue for error in errors if isinstance(error, InvalidFileError)]


def _format_label_notes(labels_by_cell: Mapping[str, LabelOverride | None], table_file: Path) -> list[str]:
    notes = []
    for label, role in (("good", "good"), ("bad", "defective")):
        if cells := [repr(cell) for cell in sorted(labels_by_cell) if labels_by_cell[cell] == label]:
            notes.append(f"In {table_file.name}, {format_truncated_list(cells)} meant {role}.")
    return notes

"""`fairad.scan`: report the role of every file in a dataset."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from fairad.data.dataset import DataSource
from fairad.data.filesystem import compute_relative_path, to_absolute_path
from fairad.data.images import check_header
from fairad.data.layouts.table_layout import MASK_SEPARATOR
from fairad.data.manifest import Category, format_unlabeled_hint, shorten_reason, summarize_category
from fairad.runtime.arguments import PathLike
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import InputError, InvalidFileError, ValidationIssue, pluralize_count, raise_if_errors
from fairad_warehouse.files import write_text_atomically
from fairad_warehouse.tabular import format_csv

_LEDGER_SCHEMA = pa.schema(dict.fromkeys(("path", "role", "reason", "image", "category"), pa.string()))
_IMAGES_SCHEMA = pa.schema(
    dict.fromkeys(("image", "label", "defect_type", "mask", "split", "group", "category"), pa.string())
)

_Row = dict[str, str | None]


@dataclass(frozen=True, repr=False)
class Scan(TabularResult):
    """The result of `fairad.scan`. `to_pandas()` returns `images`.

    Attributes:
        ledger: One row per file: its `path` relative to `data`, its `role`, the `reason` for the role, the `image`
            that a mask belongs to, and its `category`.
        folders: The number of `files` for each `folder`, `role` and `reason`.
        images: One row per image, in the table format that `run` accepts. This is what `out` receives.
        summary: Lines of text that summarize each category.
    """

    ledger: pa.Table
    folders: pa.Table
    images: pa.Table
    summary: list[str]

    def _format_headline(self) -> str:
        return f"{pluralize_count(self.images.num_rows, 'image')} in {pluralize_count(self.ledger.num_rows, 'file')}"

    def _get_table(self) -> pa.Table:
        return self.images

    def _get_display_table(self) -> pa.Table:
        return self.folders

    def _list_display_notes(self) -> list[str]:
        return self.summary


def scan(
    data: PathLike,
    *,
    out: PathLike | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> Scan:
    """Assign a role to every file of a dataset, and check the image headers.

    Args:
        data: A dataset root, a category directory or a table of images.
        out: A CSV file for the table of images. It is also written if some images have no label, with those labels
            blank. An existing file with different content is never overwritten.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.

    Returns:
        The ledger, its counts by directory, the table of images and a summary.

    Raises:
        InputError: A file is invalid or its role is ambiguous. The message names the options that resolve it.
    """
    data_path = to_absolute_path(Path(data))
    root = data_path if data_path.is_dir() else data_path.parent
    loaded_categories = DataSource(data, categories, layout, good, bad, skip).load_dataset().categories
    table_directory = to_absolute_path(Path(out)).parent if out else root
    image_rows = [row for category in loaded_categories for row in _build_image_rows(category, table_directory)]
    images = pa.Table.from_pylist(image_rows, _IMAGES_SCHEMA)

    errors = _format_category_errors(loaded_categories)
    unlabeled_count = sum(len(category.unlabeled_samples) for category in loaded_categories)
    if out and (unlabeled_count or not errors):
        _write_images_csv(Path(out), format_csv(images))
    if errors:
        if out and unlabeled_count:
            errors.append(f"{out} was written, with {pluralize_count(unlabeled_count, 'blank label')} to fill in.")
        raise InputError("\n".join(errors))

    ledger = _build_ledger_table(loaded_categories, root)
    summary = [line for category in loaded_categories for line in summarize_category(category)]
    return Scan(ledger, _count_files_by_directory(ledger), images, summary)


def _format_category_errors(categories: list[Category]) -> list[str]:
    """Return one message for each category that has layout errors or invalid image headers."""
    messages = []
    for category in categories:
        issues = [*category.problems, *_collect_header_issues(category)]
        try:
            raise_if_errors(category.name, issues, format_unlabeled_hint(category))
        except InputError as error:
            messages.append(str(error))
    return messages


def _collect_header_issues(category: Category) -> list[ValidationIssue]:
    issues = []
    for sample in category.samples:
        try:
            check_header(sample.file, sample.path)
        except InvalidFileError as error:
            issues.append(error.issue)
    return issues


def _write_images_csv(file: Path, text: str) -> None:
    """Users edit this table, so different content is never overwritten."""
    if file.suffix.casefold() != ".csv":
        raise InputError(f"--out must be a CSV file, such as {file.with_suffix('.csv').name}, got {file}.")
    if file.is_dir() or (file.exists() and file.read_bytes() not in (b"", text.encode())):
        raise InputError(f"--out: {file} exists and may contain your edits. Choose another file, or delete it.")
    write_text_atomically(file, text)


def _build_image_rows(category: Category, table_directory: Path) -> list[_Row]:
    """Return the rows of `Scan.images`, with paths relative to `table_directory`."""
    # The operating system resolves `..` from the real directory, not from a symlink to it.
    real_directory = table_directory.resolve()
    base = table_directory if category.directory.is_relative_to(table_directory) else real_directory
    absolute_prefix = f"{category.directory}/"
    relative_prefix = f"{os.path.relpath(category.directory, base)}/".removeprefix("./")

    def format_path(file: Path) -> str:
        path = str(file)
        if path.startswith(absolute_prefix):
            return relative_prefix + path.removeprefix(absolute_prefix)
        return os.path.relpath(path, real_directory)

    labeled_samples = [(sample, "defect" if sample.is_anomaly else "good") for sample in category.samples]
    labeled_samples += [(sample, "") for sample in category.unlabeled_samples]
    rows = []
    for sample, label in labeled_samples:
        row = {
            "image": format_path(sample.file),
            "label": label,
            "defect_type": sample.defect_type,
            "mask": MASK_SEPARATOR.join(map(format_path, sample.masks)),
            "split": sample.split,
            "group": sample.group,
            "category": category.name,
        }
        rows.append({column: _escape_surrogates(cell) for column, cell in row.items()})
    return rows


def _escape_surrogates(cell: str | None) -> str | None:
    """Arrow rejects the surrogates that represent a file name that is not UTF-8."""
    return None if cell is None else cell.encode(errors="backslashreplace").decode()


def _build_ledger_table(categories: list[Category], root: Path) -> pa.Table:
    rows_by_path: dict[str, _Row] = {}
    for category in categories:
        prefix = compute_relative_path(root, category.directory)
        for entry in category.build_ledger():
            path = os.path.normpath(f"{prefix}/{entry.path}")
            is_uncategorized = entry.path.startswith("../") and category.layout == "folders"
            row = {
                "path": path,
                "role": entry.role,
                "reason": entry.reason,
                "image": os.path.normpath(f"{prefix}/{entry.image}") if entry.image else None,
                "category": None if is_uncategorized else category.name,
            }
            rows_by_path.setdefault(path, row)
    return pa.Table.from_pylist([rows_by_path[path] for path in sorted(rows_by_path)], _LEDGER_SCHEMA)


def _count_files_by_directory(ledger: pa.Table) -> pa.Table:
    columns = (ledger[name].to_pylist() for name in ("path", "role", "reason"))
    file_counts = Counter(
        (_get_display_directory(path), role, shorten_reason(reason))
        for path, role, reason in zip(*columns, strict=True)
    )
    rows = [
        {"folder": directory, "files": count, "role": role, "reason": reason}
        for (directory, role, reason), count in sorted(file_counts.items())
    ]
    return pa.Table.from_pylist(rows)


def _get_display_directory(path: str) -> str:
    """Return the parent directory, truncated after the first hidden component."""
    directories = []
    for name in path.split("/")[:-1]:
        directories.append(name)
        if name.startswith(".") and name != "..":
            break
    return "/".join(directories) or "."

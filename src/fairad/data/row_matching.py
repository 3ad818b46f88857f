"""Match the rows of a user's table, such as `--groups` or `--scores`, to the images of a dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fairad.data.dataset import Dataset
from fairad.data.manifest import normalize_unicode
from fairad.data.tables import TableRow, normalize_table_path, resolve_table_path
from fairad_schemas.errors import ValidationIssue, format_suggestion, raise_if_errors


def match_rows_to_images(
    rows: Sequence[TableRow], dataset: Dataset, table_file: Path, option_name: str
) -> dict[str, list[tuple[str, TableRow]]]:
    """Return `(image path, row)` pairs by category name. Raise `InputError` for rows that match no image."""
    matcher = _RowMatcher(dataset, table_file)
    matches: dict[str, list[tuple[str, TableRow]]] = defaultdict(list)
    issues = []
    for row in rows:
        match = matcher.match_row(row)
        if isinstance(match, ValidationIssue):
            issues.append(match)
        elif match:
            matches[match.category_name].append((match.path, row))
    raise_if_errors(f"{option_name} {table_file}", issues)
    return matches


class _ImageKey(NamedTuple):
    category_name: str
    path: str


class _RowMatcher:
    def __init__(self, dataset: Dataset, table_file: Path) -> None:
        self._table_file = table_file
        self._all_category_names = dataset.all_category_names
        self._paths_by_category = {
            category.name: {entry.path for entry in category.build_ledger()} for category in dataset.categories
        }
        self._images_by_absolute_path = {
            os.path.abspath(sample.file): _ImageKey(category.name, sample.path)  # noqa: PTH100 (keeps symlinks)
            for category in dataset.categories
            for sample in category.samples
        }

    def match_row(self, row: TableRow) -> _ImageKey | ValidationIssue | None:
        """Return None for a row of a category that was not requested."""
        path = normalize_table_path(row["path"])
        row_category = normalize_unicode(row["category"])
        subject = f"row {row.number} ({path})"
        if row_category and row_category not in self._all_category_names:
            hint = format_suggestion(row_category, self._all_category_names)
            return ValidationIssue(subject, f"has the unknown category '{row_category}'", hint)
        if self._is_unrequested_category(row_category):
            return None

        candidate_names = [row_category] if row_category else list(self._paths_by_category)
        if any(path in self._paths_by_category[name] for name in candidate_names):
            if len(candidate_names) > 1:
                return ValidationIssue(subject, "could be in any of several categories", "Add a column category.")
            return _ImageKey(candidate_names[0], path)

        absolute_path = os.path.abspath(resolve_table_path(self._table_file, row["path"]))  # noqa: PTH100
        image = self._images_by_absolute_path.get(absolute_path)
        if image and image.category_name in candidate_names:
            return image

        components = path.split("/")
        is_absolute = bool(re.match(r"/|[A-Za-z]:/", path))
        # On another machine, the category directory may have a different name.
        default_name = candidate_names[0] if is_absolute and len(candidate_names) == 1 else None
        for index, directory in enumerate(components[:-1]):
            if not row_category and self._is_unrequested_category(directory):
                return None
            category_name = directory if directory in candidate_names else default_name
            subpath = "/".join(components[index + 1 :])
            if category_name and subpath in self._paths_by_category[category_name]:
                return _ImageKey(category_name, subpath)

        example_path = next((image.path for image in self._images_by_absolute_path.values()), "")
        hint = f"Paths must be absolute, or relative to the category directory like {example_path}."
        return ValidationIssue(subject, "matches no image", hint)

    def _is_unrequested_category(self, name: str) -> bool:
        return bool(name) and name in self._all_category_names and name not in self._paths_by_category

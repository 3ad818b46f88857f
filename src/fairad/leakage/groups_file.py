"""The `path,group` table of the --groups option."""

from dataclasses import replace
from pathlib import Path

from fairad.data.dataset import Dataset
from fairad.data.manifest import Category
from fairad.data.row_matching import match_rows_to_images
from fairad.data.tables import read_rows
from fairad.leakage.groups import apply_groups, assign_sample_groups
from fairad_schemas.errors import InputError


def apply_groups_file(dataset: Dataset, file: Path) -> Dataset:
    """Merge the groups in `file`, as `fairad audit --out` writes it, with the groups that the dataset defines."""
    rows_by_category = match_rows_to_images(read_rows(file, ("path", "group")), dataset, file, "--groups")
    assignments = {
        category_name: [(path, row["group"]) for path, row in rows if row["group"]]
        for category_name, rows in rows_by_category.items()
    }
    if not any(assignments.values()):
        raise InputError(
            f"--groups: {file} gives no group to any of the selected images. Fill in its `group` column, "
            "or omit --groups if every image shows a separate part."
        )
    categories = [_apply_assignments(category, assignments.get(category.name, [])) for category in dataset.categories]
    return replace(dataset, categories=categories)


def _apply_assignments(category: Category, assignments: list[tuple[str, str]]) -> Category:
    sample_paths = {sample.path for sample in category.samples}
    relation = [(path, group) for path, group in assignments if path in sample_paths]
    return apply_groups(category, assign_sample_groups(category.samples, relation))

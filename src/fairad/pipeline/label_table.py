"""The test images of a stored run as a dataset table, in which a reviewer corrects the labels."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fairad.data.filesystem import to_absolute_path
from fairad.data.layouts.table_layout import MASK_SEPARATOR
from fairad.data.manifest import Category
from fairad.pipeline.dataset_origin import DatasetOrigin
from fairad_schemas.errors import InputError, format_truncated_list
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.tabular import escape_csv_formula

LABELS = ("good", "defect")
"""The `label` cells, indexed by `is_anomaly`."""


class LabelRow(NamedTuple):
    """The unquoted cells of one image. `LabelRow._fields` is the header, and a reviewer changes only `label`."""

    image: str
    label: str
    previous_label: str
    """The label in the run. A mask is ignored if this is `defect` and `label` is `good`."""
    defect_type: str
    mask: str
    group: str
    category: str


def build_label_rows(run: StoredRun, preloaded: Mapping[str, Category] = {}) -> dict[str, LabelRow]:
    """Return the row of each test image of `run` by path, in test order.

    Write them as UTF-8 with a byte order mark, without which Excel assumes a legacy encoding.

    Raises:
        InputError: An image is no longer in the run's dataset.
    """
    origin = DatasetOrigin.from_run(run)
    category = origin.load_category(preloaded)
    samples = {sample.path: sample for sample in category.samples} if category else {}
    images = [row for row in run.read_table("split_manifest").to_pylist() if row["partition"] == "test"]
    if missing_paths := [image["path"] for image in images if image["path"] not in samples]:
        raise InputError(
            f"These test images of run {run.id} are no longer in {origin.source.data}: "
            f"{format_truncated_list(missing_paths)}."
        )
    group_sizes = Counter(image["group_id"] for image in images)
    rows = {}
    for image in images:
        sample = samples[image["path"]]
        has_group = sample.group or group_sizes[image["group_id"]] > 1
        row = LabelRow(
            image=_format_path(sample.file),
            label=LABELS[image["is_anomaly"]],
            previous_label=LABELS[image["is_anomaly"]],
            defect_type=image["defect_type"] or "",
            mask=MASK_SEPARATOR.join(map(_format_path, sample.masks)),
            group=image["group_id"] if has_group else "",
            category=origin.category_name,
        )
        rows[image["path"]] = LabelRow(*map(escape_csv_formula, row))
    return rows


def _format_path(file: Path) -> str:
    """Return the absolute path, or a percent-encoded `file:` URI if a table would change the path's characters."""
    file = to_absolute_path(file)
    path = file.as_posix()
    return path if path.isprintable() and not {"\\", MASK_SEPARATOR} & set(path) else file.as_uri()

"""Access to the archives under `stored/`: small warehouses that earlier releases wrote, with their results."""

import copy
import json
import tarfile
from pathlib import Path

import pytest

import fairad
from helpers import copy_with_hard_links, find_run_directory

RUN_NAMES_BY_STUDY = {
    "inspection": ("patchcore", "cae"),
    "calibration": ("fit",),
    "frozen": ("test",),
    "few_shot": ("shots",),
    "one_model": ("nut",),
    "stress": ("shifted", "own"),
    "class_split": ("vae",),
    "classification": ("classification",),
}


class _ExtractedArchive:
    """An archive's files, and the results that the release that wrote them computed."""

    def __init__(self, name, directory):
        with tarfile.open(Path(__file__).with_name("stored") / f"{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        self.root_directory = directory
        self.expected_results = json.loads((directory / "figures.json").read_text())
        self.run_ids = self.expected_results["run_ids"]

    @property
    def warehouse(self):
        return self.root_directory / "fairad-results"

    def create_copy(self, directory):
        """Return a copy made of hard links, which is faster than extracting. Replace its files; never edit them."""
        archive = copy.copy(self)
        archive.root_directory = copy_with_hard_links(self.root_directory, directory)
        return archive


class ArchivedWarehouse(_ExtractedArchive):
    """A warehouse with runs of every study in one format, written by `stored/write_archive.py`."""

    def __init__(self, version, directory):
        super().__init__(f"format-{version}", directory)
        self._correct_expected_claims(version)

    def _correct_expected_claims(self, version):
        """Account for the results that the writing release overstated. The gate still verifies what it stored."""
        views = self.expected_results["views"]
        for row in views["class_split_summary"]:
            if row["run_id"] == self.run_ids["vae"]:  # "cannot support" came from a biased bootstrap of 80 samples
                row["verdict"] = "undecided"
        if version == 1:  # percentile intervals, some of zero width
            for row in views["classification_summary"]:
                del row["ci_low"], row["ci_high"]

    def copy_study(self, study, destination):
        """Create a warehouse with only the runs of `study` and their fits. Return the directory of the first run."""
        run_names = RUN_NAMES_BY_STUDY[study]
        run_directories = [self._copy_run(self.run_ids[name], destination) for name in run_names]
        return run_directories[0]

    def _copy_run(self, run_id, destination):
        run_directory = find_run_directory(self.warehouse, run_id)
        metadata = json.loads((run_directory / "metadata.json").read_text())
        fit_id = metadata["identity"]["evidence"].get("fit_id")
        if fit_id and not (destination / "fits" / fit_id).exists():
            copy_with_hard_links(self.warehouse / "fits" / fit_id, destination / "fits" / fit_id)
        return copy_with_hard_links(run_directory, destination / run_directory.relative_to(self.warehouse))


class ReleaseArchive(_ExtractedArchive):
    """A warehouse with a model of every detector type, and their exports, written by `stored/write_release.py`."""

    def __init__(self, version, directory):
        super().__init__(f"release-{version}", directory)


def assert_rows_match(actual_table, expected_rows):
    """Compare only the columns of `expected_rows`, since a later release may add others."""
    assert len(actual_table) == len(expected_rows) > 0
    for actual_row, expected_row in zip(actual_table.to_pylist(), expected_rows, strict=True):
        for column, expected in expected_row.items():
            expected_value = pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected
            assert actual_row[column] == expected_value, f"{column}: {actual_row[column]!r} != {expected!r}"


def assert_warehouse_results_match(archive):
    """Check the deep validation, the views and the comparison of the warehouse in the working directory."""
    verdict = fairad.validate(deep=True)
    assert verdict.passed, verdict.with_status("fail")
    assert verdict.historical == []
    assert set(verdict.runs["run_id"].to_pylist()) == set(archive.run_ids.values())

    for view, expected_rows in archive.expected_results["views"].items():
        columns = ", ".join(f"{view}.{column}" for column in expected_rows[0])
        assert fairad.sql(f"SELECT {columns} FROM {view} ORDER BY ALL").to_pylist() == expected_rows
    assert_rows_match(fairad.compare(metric="pixel_auroc").differences, archive.expected_results["differences"])

"""A stored fit and its threshold, with verified files. `model_loading.py` loads it."""

import sys
from pathlib import Path

from fairad.detectors.preprocessing import Preprocessing
from fairad.pipeline.model_resolution import ResolvedModel
from fairad.pipeline.thresholds import create_manual_threshold, read_verified_threshold
from fairad_schemas.errors import InputError
from fairad_warehouse.export_record import verify_exported_threshold
from fairad_warehouse.reader import StoredFit, StoredRun, open_fit
from fairad_warehouse.store import Warehouse

_EXPECTED_FPR_METRICS = ("promised_false_alarm_rate", "expected_false_alarm_rate")


class StoredModel:
    """Opens a model, and raises `RunError` if its files or its threshold have changed.

    Args:
        resolved: The result of `resolve_model`.
        warehouse: The warehouse in which it was resolved.
        threshold: A manual threshold that replaces the stored one.
    """

    def __init__(self, resolved: ResolvedModel, warehouse: Warehouse, threshold: float | None = None) -> None:
        self.run = resolved.run
        self.version = resolved.version
        self.fit = _find_fit(self.run, warehouse, resolved.is_path)
        self.identity = self.fit.require_metadata().identity
        self.untrusted_directories = [self.run.directory, self.fit.directory]
        if not resolved.is_path and not _contains_import_path(warehouse.root):
            self.untrusted_directories.append(warehouse.root)

        self.run.verify_files(name for name in self.run.require_metadata().files if name.endswith(".parquet"))
        self.fit.verify_model()
        self.preprocessing = Preprocessing.model_validate(self.identity.preprocessing)
        self.threshold = read_verified_threshold(self.run, self.fit)
        if resolved.manual_threshold is not None:
            self.threshold = create_manual_threshold(self.fit, resolved.manual_threshold)
        verify_exported_threshold(self.run.directory, self.threshold.threshold)
        if threshold is not None:
            self.threshold = create_manual_threshold(self.fit, threshold)

    def read_expected_fpr(self) -> float | None:
        """Return the false positive rate that the threshold was calibrated for; None for a manual threshold."""
        if self.threshold.rule == "by_hand":
            return None
        rows = self.run.read_table("metrics").to_pylist()
        return next(float(row["value"]) for row in rows if row["metric"] in _EXPECTED_FPR_METRICS)


def _find_fit(run: StoredRun, warehouse: Warehouse, is_path: bool) -> StoredFit:
    identity = run.require_metadata().identity
    fit = warehouse.get_fit_for_run(run)
    if fit and is_path and not fit.parent_run:
        # An export contains its fit. The path may also be a run directory in another warehouse.
        directory = run.directory
        if not (directory / fit.metadata_file).exists():
            directory = run.directory.parents[1] / warehouse.fits_directory.name / fit.id
        fit = open_fit(directory, fit.id)
    if fit is None or fit.require_metadata().identity.detector is None:
        raise InputError(f"Run {run.id} ({identity.model}) holds no detector to predict with.")
    return fit


def _contains_import_path(directory: Path) -> bool:
    """True if the warehouse is the user's project directory, which also contains their code."""
    return any(Path(entry).resolve().is_relative_to(directory.resolve()) for entry in ("", *sys.path))

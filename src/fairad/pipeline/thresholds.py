"""The threshold of a stored fit. It depends on the held-out scores alone, so a new rule needs no refit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fairad_schemas.errors import InputError, RunError
from fairad_schemas.identity import ThresholdIdentity
from fairad_schemas.protocols import CalibrationProtocol, InspectionProtocol
from fairad_stats.threshold import CalibratedThreshold, ThresholdRule, compute_threshold
from fairad_warehouse.reader import StoredFit, StoredRun


@dataclass(frozen=True)
class Threshold:
    """A row of `thresholds`."""

    threshold_id: str
    fit_id: str
    rule: str
    level: float
    threshold: float

    @classmethod
    def from_identity(cls, identity: ThresholdIdentity, value: float) -> Self:
        return cls(identity.id, identity.fit_id, identity.rule, identity.level, value)


def read_held_out_scores(fit: StoredFit) -> dict[str, float]:
    """Return the scores by path, in partition order. An imported fit may have none."""
    columns = fit.read_table("held_out_scores").sort_by("position").to_pydict()
    return dict(zip(columns["path"], columns["score"], strict=True))


def calibrate_fit(
    fit: StoredFit, groups: Mapping[str, str], rule: ThresholdRule
) -> tuple[Threshold, CalibratedThreshold]:
    """Apply `rule` to the fit's held-out scores. Return the row to store and the full result."""
    scores = read_held_out_scores(fit)
    result = compute_threshold(np.array(list(scores.values())), np.array([groups[path] for path in scores]), rule)
    identity = ThresholdIdentity(fit_id=fit.id, rule=rule.name, level=result.level)
    return Threshold.from_identity(identity, result.value), result


def read_verified_threshold(run: StoredRun, fit: StoredFit) -> Threshold:
    """Return the threshold of `run`. Raise `RunError` unless it follows from the fit's held-out scores."""
    is_cross_fit = run.require_metadata().identity.study == CalibrationProtocol.study
    protocol_class = CalibrationProtocol if is_cross_fit else InspectionProtocol
    rule = ThresholdRule.from_protocol(protocol_class.from_parameters(run.parameters))
    manifest = run.read_table("split_manifest").to_pydict()
    groups = dict(zip(manifest["path"], manifest["group_id"], strict=True))
    stored_values = run.read_table("thresholds")["threshold"].to_pylist()
    if len(stored_values) == 1 and read_held_out_scores(fit):
        expected, _ = calibrate_fit(fit, groups, rule)
        if np.isclose(stored_values[0], expected.threshold, rtol=1e-9, atol=0):
            return replace(expected, threshold=stored_values[0])
    raise RunError(f"The threshold of run {run.id} does not follow from its fit's held-out scores.")


def create_manual_threshold(fit: StoredFit, value: float) -> Threshold:
    if not math.isfinite(value):
        raise InputError(f"--threshold must be a finite number, got {value}.")
    return Threshold.from_identity(ThresholdIdentity(fit_id=fit.id, rule="by_hand", level=0), float(value))

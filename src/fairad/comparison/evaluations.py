"""Comparison of results of `fairad.evaluate`, by the paired test that compares runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa

from fairad.comparison.formatting import format_conclusion
from fairad.comparison.ranking import PairwiseComparison, apply_holm_correction, compute_ranks
from fairad.comparison.results import Comparison
from fairad.metrics.evaluation import Evaluation
from fairad_schemas.errors import InputError
from fairad_schemas.metric_names import ALL_METRIC_NAMES
from fairad_stats.paired import SeedEstimates, compute_paired_difference
from fairad_warehouse.tabular import format_interval

type EvaluationsByModel = Mapping[str, Evaluation | Sequence[Evaluation]]

_SETTINGS_BY_METRIC_PREFIX = {
    "": ("resamples",),
    "pixel_aupimo": ("aupimo_fpr_lower", "aupimo_fpr_upper", "aupimo_num_thresholds"),
    "pixel_f1": ("pixel_quantile",),
}
"""The settings that must be equal to compare a metric."""


@dataclass(frozen=True)
class _ModelSummary:
    """One model, averaged over seeds. The fields are the columns of `Comparison.leaderboard`."""

    model: str
    seeds: int
    mean: float
    seed_sd: float | None
    ci_low: float
    ci_high: float
    rank: float


def compare_evaluations(results: EvaluationsByModel, metric: str) -> Comparison:
    """Rank the models by `metric`, and test each pair on their shared resamples."""
    results_by_model = _validate_results(results, metric)
    labeled_results = [(model, result) for model, seeds in results_by_model.items() for result in seeds]
    for (first_model, first), (second_model, second) in combinations(labeled_results, 2):
        if difference := _describe_difference(first, second, metric):
            raise InputError(f"The results of {first_model!r} and {second_model!r} cannot be paired: {difference}")

    leaderboard = _build_leaderboard(results_by_model, metric)
    pairs = apply_holm_correction(
        [
            _compare_pair(ahead.model, behind.model, results_by_model, metric)
            for ahead, behind in combinations(leaderboard, 2)
        ]
    )
    metric_name = ALL_METRIC_NAMES[metric]
    _, first_result = labeled_results[0]
    formatted_rows = [
        {"model": row.model, metric_name: format_interval(row.mean, row.ci_low, row.ci_high), "rank": f"{row.rank:.3g}"}
        for row in leaderboard
    ]
    formatted_pairs = [{"ahead": pair.ahead, "behind": pair.behind} | pair.format_columns() for pair in pairs]
    differences = pa.Table.from_pylist([vars(pair) for pair in pairs])
    return Comparison(
        metric=metric,
        leaderboard=pa.Table.from_pylist([vars(row) for row in leaderboard]),
        differences=differences.drop_columns(["protocol", "categories", "category_names"]),
        exclusion_messages=[],
        conclusions=[format_conclusion(pairs, metric_name, f"{len(first_result.test_set.is_anomaly):,} images")],
        formatted_tables=(pa.Table.from_pylist(formatted_rows), pa.Table.from_pylist(formatted_pairs)),
    )


def _validate_results(results: EvaluationsByModel, metric: str) -> dict[str, list[Evaluation]]:
    results_by_model = {}
    for model, value in results.items():
        seeds = list(value) if isinstance(value, Sequence) else [value]
        if not seeds or not all(isinstance(result, Evaluation) for result in seeds):
            raise InputError(f"{model!r} must be a result of evaluate, or a list of one per seed, got {value!r}.")
        for result in seeds:
            if metric not in result:
                reason = result.metrics[metric].reason if metric in result.metrics else "evaluate does not compute it"
                raise InputError(f"The result of {model!r} has no {metric}: {reason}")
        results_by_model[str(model)] = seeds
    if len(results_by_model) < 2:
        raise InputError(f"compare needs the results of at least 2 models, got {len(results_by_model)}.")
    return results_by_model


def _describe_difference(first: Evaluation, second: Evaluation, metric: str) -> str | None:
    """Return why the results do not share their test set and resamples, or None if they do."""
    sequences: dict[str, tuple[Sequence[object], Sequence[object]]] = {
        "labels": (first.test_set.is_anomaly, second.test_set.is_anomaly),
        "groups": (first.test_set.groups, second.test_set.groups),
    }
    if first.mask_digests and second.mask_digests:
        sequences["masks"] = (first.mask_digests, second.mask_digests)
    sequences["empty masks"] = (first.test_set.is_pixel_excluded, second.test_set.is_pixel_excluded)
    for name, (first_values, second_values) in sequences.items():
        if len(first_values) != len(second_values):
            return f"they have {len(first_values)} and {len(second_values)} images."
        if first_values != second_values:
            index = next(index for index, value in enumerate(first_values) if value != second_values[index])
            return f"their {name} differ, first at index {index}. Evaluate the same test set in the same order."

    if metric.startswith("pixel") and first.resolution != second.resolution:
        return f"their resolutions are {first.resolution} and {second.resolution}."
    for prefix, names in _SETTINGS_BY_METRIC_PREFIX.items():
        for name in names:
            first_value, second_value = (getattr(result.protocol, name) for result in (first, second))
            if metric.startswith(prefix) and first_value != second_value:
                return f"they have {name}={first_value} and {name}={second_value}."
    return None


def _build_leaderboard(results_by_model: Mapping[str, list[Evaluation]], metric: str) -> list[_ModelSummary]:
    values_by_model = {model: _collect_estimates(seeds, metric).values for model, seeds in results_by_model.items()}
    ranks = compute_ranks([float(values.mean()) for values in values_by_model.values()], metric)
    rows = []
    for (model, values), rank in zip(values_by_model.items(), ranks, strict=True):
        intervals = np.array([result.metrics[metric].interval for result in results_by_model[model]])
        ci_low, ci_high = intervals.mean(axis=0).tolist()
        seed_sd = float(values.std(ddof=1)) if len(values) > 1 else None
        rows.append(_ModelSummary(model, len(values), float(values.mean()), seed_sd, ci_low, ci_high, rank))
    return sorted(rows, key=lambda row: row.rank)


def _compare_pair(
    ahead: str, behind: str, results_by_model: Mapping[str, list[Evaluation]], metric: str
) -> PairwiseComparison:
    result = results_by_model[ahead][0]
    is_anomaly = np.array(result.test_set.is_anomaly)
    groups = np.array(result.test_set.groups)
    estimate = compute_paired_difference(
        [_collect_estimates(results_by_model[ahead], metric)],
        [_collect_estimates(results_by_model[behind], metric)],
        [min(len(set(groups[mask])) for mask in (is_anomaly, ~is_anomaly))],
    )
    return PairwiseComparison.from_estimate(result.protocol.name, ahead, behind, (), estimate)


def _collect_estimates(results: list[Evaluation], metric: str) -> SeedEstimates:
    values = np.array([result[metric] for result in results])
    return SeedEstimates(values, np.array([result.metrics[metric].replicates for result in results]))

"""Leaderboards and paired differences of comparable runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
from scipy import special

from fairad.comparison.run_records import EvaluatedRun, RunsByCategory
from fairad_stats.bootstrap import CONFIDENCE_LEVEL
from fairad_stats.paired import PairedDifference, SeedEstimates, adjust_p_values_holm, compute_paired_difference
from fairad_warehouse.tabular import format_interval

MACRO_MEAN_CATEGORY = "(macro mean)"
LOWER_IS_BETTER_METRICS = {"false_alarm_rate"}

_TIE_DECIMALS = 12


@dataclass(frozen=True)
class LeaderboardRow:
    """One model on one category, averaged over seeds. The fields are the columns of `Comparison.leaderboard`.

    `models_tried` and `settings_tried` count everything that was evaluated on this test set. For the macro mean, they
    are the maximum over the categories.
    """

    protocol: str
    category: str
    model: str
    resolution: str | None
    fitting: str
    seeds: int
    mean: float
    seed_sd: float | None
    ci_low: float
    ci_high: float
    models_tried: int
    settings_tried: int
    rank: float = 0


@dataclass(frozen=True)
class PairwiseComparison:
    """The paired difference `ahead` minus `behind`. The fields are the columns of `Comparison.differences`.

    `decided` is True if the difference is significant after Holm's correction.
    """

    protocol: str
    ahead: str
    behind: str
    categories: int
    category_names: tuple[str, ...]
    difference: float
    ci_low: float | None
    ci_high: float | None
    p_value: float
    p_holm: float = 1
    decided: bool = False

    @classmethod
    def from_estimate(
        cls, protocol: str, ahead: str, behind: str, category_names: tuple[str, ...], estimate: PairedDifference
    ) -> Self:
        ci_low, ci_high = estimate.interval or (None, None)
        return cls(
            protocol=protocol,
            ahead=ahead,
            behind=behind,
            categories=len(category_names),
            category_names=category_names,
            difference=estimate.value,
            ci_low=ci_low,
            ci_high=ci_high,
            p_value=estimate.p_value,
        )

    def swap_models(self) -> Self:
        ci_low, ci_high = (None if limit is None else -limit for limit in (self.ci_high, self.ci_low))
        difference = 0 - self.difference  # negation would give -0.0
        return replace(
            self, ahead=self.behind, behind=self.ahead, difference=difference, ci_low=ci_low, ci_high=ci_high
        )

    def format_columns(self) -> dict[str, str]:
        return {
            "difference": format_interval(self.difference, self.ci_low, self.ci_high),
            "p (Holm)": f"{self.p_holm:.2g}",
            "decided": "yes" if self.decided else "no",
        }


def get_metric_sign(metric: str) -> int:
    """Return the factor that makes higher values of `metric` better."""
    return -1 if metric in LOWER_IS_BETTER_METRICS else 1


def find_common_models(runs: RunsByCategory) -> list[str]:
    """Return the sorted names of the models that were evaluated on every category."""
    return sorted(set.intersection(*(set(runs_by_model) for runs_by_model in runs.values())))


def build_leaderboard(protocol: str, runs: RunsByCategory, metric: str) -> list[LeaderboardRow]:
    """Rank the models in each category, and append their macro means if there are several categories."""
    sign = get_metric_sign(metric)
    rows = []
    for category, runs_by_model in runs.items():
        category_rows = [aggregate_seeds(protocol, category, seed_runs) for seed_runs in runs_by_model.values()]
        rows += _rank_rows(category_rows, metric)
    if len(runs) <= 1:
        return rows
    macro_rows = [
        _compute_macro_mean([row for row in rows if row.model == model]) for model in find_common_models(runs)
    ]
    return rows + sorted(macro_rows, key=lambda row: -sign * row.mean)


def aggregate_seeds(protocol: str, category: str, seed_runs: list[EvaluatedRun]) -> LeaderboardRow:
    """Average one model's runs over their seeds.

    In a few-shot protocol each seed draws different fit images, so the uncertainty of the mean over seeds is added in
    quadrature to that of the test set.
    """
    first_run = seed_runs[0]
    seed_count = len(seed_runs)
    values = [run.value for run in seed_runs]
    mean = float(np.mean(values))
    seed_sd = float(np.std(values, ddof=1)) if seed_count > 1 else None
    intervals = np.array([[run.ci_low, run.ci_high] for run in seed_runs], np.float64)  # NaN for an oracle metric
    ci_low, ci_high = intervals.mean(axis=0)
    if seed_sd and first_run.shots:
        t_quantile = special.stdtrit(seed_count - 1, (1 + CONFIDENCE_LEVEL) / 2)
        seed_margin = t_quantile * seed_sd / seed_count**0.5
        ci_low = np.clip(mean - np.hypot(mean - ci_low, seed_margin), 0, 1)
        ci_high = np.clip(mean + np.hypot(ci_high - mean, seed_margin), 0, 1)
    return LeaderboardRow(
        protocol=protocol,
        category=category,
        model=first_run.model,
        resolution=first_run.resolution,
        fitting=first_run.fitting,
        seeds=seed_count,
        mean=mean,
        seed_sd=seed_sd,
        ci_low=float(ci_low),
        ci_high=float(ci_high),
        models_tried=first_run.models_tried,
        settings_tried=first_run.settings_tried,
    )


def compare_all_pairs(protocol: str, runs: RunsByCategory, metric: str) -> list[PairwiseComparison]:
    """Compare every pair of models on the categories that both were evaluated on, with the better one `ahead`."""
    models = sorted({model for runs_by_model in runs.values() for model in runs_by_model})
    pairs = []
    for first_model, second_model in combinations(models, 2):
        common_runs = {
            category: runs_by_model
            for category, runs_by_model in runs.items()
            if first_model in runs_by_model and second_model in runs_by_model
        }
        if not common_runs:
            continue
        pair = compare_model_pair(protocol, first_model, second_model, common_runs)
        is_reversed = (pair.difference < 0) != (metric in LOWER_IS_BETTER_METRICS)
        if is_reversed:
            pair = pair.swap_models()
        pairs.append(pair)
    return apply_holm_correction(pairs)


def compare_pairs_by_category(protocol: str, runs: RunsByCategory, metric: str) -> list[PairwiseComparison]:
    """Compare every pair of models on each category alone. Holm's correction covers all categories together."""
    pairs = []
    for category, runs_by_model in runs.items():
        pairs += compare_all_pairs(protocol, {category: runs_by_model}, metric)
    return apply_holm_correction(pairs)


def compare_model_pair(protocol: str, ahead: str, behind: str, runs: RunsByCategory) -> PairwiseComparison:
    """Estimate the difference `ahead` minus `behind`. Every category in `runs` must have both models."""
    estimate = compute_paired_difference(
        [_collect_seed_estimates(runs_by_model[ahead]) for runs_by_model in runs.values()],
        [_collect_seed_estimates(runs_by_model[behind]) for runs_by_model in runs.values()],
        [runs_by_model[ahead][0].min_class_group_count for runs_by_model in runs.values()],
    )
    return PairwiseComparison.from_estimate(protocol, ahead, behind, tuple(runs), estimate)


def apply_holm_correction(pairs: list[PairwiseComparison]) -> list[PairwiseComparison]:
    """Set `p_holm` and `decided`, treating `pairs` as one family of hypotheses."""
    adjusted_p_values = adjust_p_values_holm([pair.p_value for pair in pairs])
    return [
        replace(pair, p_holm=p_value, decided=p_value < 1 - CONFIDENCE_LEVEL)
        for pair, p_value in zip(pairs, adjusted_p_values, strict=True)
    ]


def compute_ranks(values: Sequence[float], metric: str) -> list[float]:
    """Rank the best value 1. Tied values get their average rank."""
    signed_values = get_metric_sign(metric) * np.array(values)
    differences = np.round(signed_values[None] - signed_values[:, None], _TIE_DECIMALS)
    better_counts = (differences > 0).sum(axis=1)
    tie_counts = (differences == 0).sum(axis=1)
    return list(map(float, better_counts + (tie_counts + 1) / 2))


def _rank_rows(rows: list[LeaderboardRow], metric: str) -> list[LeaderboardRow]:
    """Set `rank` and sort by it."""
    ranks = compute_ranks([row.mean for row in rows], metric)
    ranked_rows = [replace(row, rank=rank) for row, rank in zip(rows, ranks, strict=True)]
    return sorted(ranked_rows, key=lambda row: row.rank)


def _compute_macro_mean(rows: list[LeaderboardRow]) -> LeaderboardRow:
    """Average one model over categories. These are independent, so their interval margins add in quadrature."""
    mean = float(np.mean([row.mean for row in rows]))
    lower_margin = float(np.linalg.norm([row.ci_low - row.mean for row in rows])) / len(rows)
    upper_margin = float(np.linalg.norm([row.ci_high - row.mean for row in rows])) / len(rows)
    return replace(
        rows[0],
        category=MACRO_MEAN_CATEGORY,
        seeds=min(row.seeds for row in rows),
        mean=mean,
        seed_sd=None,
        ci_low=mean - lower_margin,
        ci_high=mean + upper_margin,
        models_tried=max(row.models_tried for row in rows),
        settings_tried=max(row.settings_tried for row in rows),
        rank=float(np.mean([row.rank for row in rows])),
    )


def _collect_seed_estimates(seed_runs: list[EvaluatedRun]) -> SeedEstimates:
    values = np.array([run.value for run in seed_runs])
    replicates = np.array([run.replicates for run in seed_runs])
    return SeedEstimates(values, replicates)

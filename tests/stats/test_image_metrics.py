"""Image metrics and their intervals, the expected false positive rate of a threshold, and the paired test."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import (
    average_precision_score,
    precision_recall_curve,
    precision_recall_fscore_support,
    roc_auc_score,
)

from fairad import RunError
from fairad_schemas.protocols import InspectionProtocol
from fairad_stats.bootstrap import compute_percentile_interval, compute_small_sample_interval, sample_group_weights
from fairad_stats.image import (
    ScoredSamples,
    compute_oracle_metrics,
    compute_ranking_metrics,
    compute_threshold_metrics,
    estimate_auroc,
)
from fairad_stats.intervals import compute_auroc_interval, compute_clopper_pearson_interval
from fairad_stats.paired import SeedEstimates, adjust_p_values_holm, compute_paired_difference
from fairad_stats.threshold import (
    ThresholdRule,
    compute_excess_fpr_p_value,
    compute_expected_fpr,
    compute_min_calibration_size,
    compute_shift_p_value,
    compute_threshold,
)

# The two appended rows ensure that both classes are present.
LABELED_SCORES = st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=2, max_size=30).map(
    lambda rows: [*rows, (5, True), (6, False)]
)


def create_samples(scores, labels, groups=None):
    if groups is None:
        groups = np.arange(len(scores))
    weights = sample_group_weights(groups.tolist(), list(labels), resamples=20, seed=0)
    return ScoredSamples(np.array(scores, float), np.array(labels), groups, weights)


def test_threshold_metrics_match_manual_calculation():
    samples = create_samples([1, 2, 3, 6, 5, 7, 8, 4, 9], [False] * 4 + [True] * 5)
    estimates = compute_threshold_metrics(samples, threshold=5)
    expected = {"true_positives": 3, "false_positives": 1, "false_negatives": 2, "true_negatives": 3}
    expected |= {"precision": 3 / 4, "recall": 3 / 5, "f1_score": 2 / 3, "false_alarm_rate": 1 / 4}
    assert {name: estimate.value for name, estimate in estimates.items()} == pytest.approx(expected)


def test_precision_is_undefined_without_positive_predictions():
    precision = compute_threshold_metrics(create_samples([1, 2], [False, True]), threshold=2)["precision"]
    assert precision.value is None
    assert precision.reason == "no image was flagged"


@pytest.mark.parametrize(("scores", "labels"), [([1, np.nan], [False, True]), ([1, 2], [True, True])])
def test_scored_samples_reject_nan_or_single_class(scores, labels):
    with pytest.raises(RunError):
        create_samples(scores, labels)


@given(LABELED_SCORES, st.randoms())
def test_metrics_and_replicates_match_sklearn_under_ties_permutation_and_rescaling(rows, random):
    scores, labels = map(np.array, zip(*rows, strict=True))
    order = random.sample(range(len(rows)), len(rows))
    samples = create_samples(np.exp(scores[order]), labels[order])

    estimates = compute_ranking_metrics(samples) | compute_threshold_metrics(samples, np.exp(4))

    for name, sklearn_metric in (("image_auroc", roc_auc_score), ("image_average_precision", average_precision_score)):
        assert estimates[name].value == pytest.approx(sklearn_metric(labels, scores))
        expected_replicate = sklearn_metric(labels[order], scores[order], sample_weight=samples.weights[0])
        assert estimates[name].replicates[0] == pytest.approx(expected_replicate)
    expected = precision_recall_fscore_support(labels, scores > 4, average="binary")[:3]
    assert [estimates[name].value for name in ("precision", "recall", "f1_score")] == pytest.approx(expected)
    for estimate in estimates.values():
        if estimate.interval:
            lower, upper = estimate.interval
            assert 0 <= lower <= estimate.value <= upper <= 1


@given(st.integers(1, 200), st.data())
def test_clopper_pearson_interval_matches_scipy(sample_size, data):
    success_count = data.draw(st.integers(0, sample_size))
    interval = compute_clopper_pearson_interval(success_count / sample_size, sample_size)
    assert interval == pytest.approx(tuple(stats.binomtest(success_count, sample_size).proportion_ci()), abs=1e-9)


def test_grouping_widens_intervals_of_perfect_classifier():
    labels = np.arange(84) >= 24
    groups = np.arange(84) // 6
    scores = groups + np.arange(84) % 6 / 100
    ungrouped = create_samples(scores, labels)
    grouped = create_samples(scores, labels, groups)
    assert estimate_auroc(grouped).interval[0] < estimate_auroc(ungrouped).interval[0] < 0.97
    ungrouped_recall = compute_threshold_metrics(ungrouped, 3.5)["recall"]
    grouped_recall = compute_threshold_metrics(grouped, 3.5)["recall"]
    assert ungrouped_recall.interval[0] == pytest.approx(0.025 ** (1 / 60))
    assert grouped_recall.interval[0] == pytest.approx(0.025 ** (1 / 10), abs=0.03)


def test_sample_group_weights_preserves_groups_and_class_sizes():
    groups = np.arange(30) // 3
    labels = np.arange(30) >= 9
    weights = sample_group_weights(groups.tolist(), labels.tolist(), resamples=200, seed=0)
    assert (weights.reshape(200, 10, 3).std(axis=2) == 0).all()
    assert (weights[:, labels].sum(axis=1) == 21).all()
    assert weights.std() > 0.5


@pytest.mark.parametrize("true_auroc", [0.7, 0.99])
def test_auroc_interval_has_nominal_coverage_at_mvtec_bottle_size(true_auroc):
    rng = np.random.default_rng(0)
    labels = np.arange(83) >= 20
    is_covered = []
    for _ in range(300):
        scores = rng.normal(size=83) + labels * np.sqrt(2) * stats.norm.ppf(true_auroc)
        sample_auroc = (scores[20:, None] > scores[:20]).mean()
        lower, upper = compute_auroc_interval(sample_auroc, positive_count=63, negative_count=20)
        is_covered.append(lower <= true_auroc <= upper)
    assert np.mean(is_covered) >= 0.92


@pytest.mark.parametrize("protocol", [InspectionProtocol(), InspectionProtocol(conformal_rate=0.1)])
def test_expected_fpr_matches_simulation(protocol):
    calibration_sets = np.random.default_rng(0).uniform(size=(3000, 32))
    groups = np.arange(32)
    rule = ThresholdRule.from_protocol(protocol)
    mean_fpr = np.mean([1 - compute_threshold(scores, groups, rule).value for scores in calibration_sets])
    assert compute_expected_fpr(calibration_sets[0], groups, rule) == pytest.approx(mean_fpr, abs=0.003)


def test_min_calibration_size_matches_manual_calculation():
    assert compute_min_calibration_size(0.05) == 19
    assert compute_min_calibration_size(0.01) == 99


def test_shift_tests_have_nominal_size_and_high_power():
    rng = np.random.default_rng(0)
    rule = ThresholdRule.from_protocol(InspectionProtocol())

    def is_shift_detected(shift):
        validation = (rng.normal(size=32), np.arange(32))
        normal_test = (rng.normal(shift, size=20), np.arange(20))
        shift_p_value = compute_shift_p_value(*validation, *normal_test)
        excess_fpr_p_value = compute_excess_fpr_p_value(*validation, *normal_test, rule)
        return min(shift_p_value, excess_fpr_p_value) < 0.025

    assert np.mean([is_shift_detected(0) for _ in range(200)]) <= 0.07
    assert np.mean([is_shift_detected(1.5) for _ in range(30)]) >= 0.9


def test_holm_correction_matches_manual_calculation():
    assert adjust_p_values_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_paired_difference_of_means_matches_paired_t_test():
    first_values, second_values = np.random.default_rng(0).normal([[0.5], [0.45]], 0.1, (2, 15))
    weights = sample_group_weights(range(15), [0] * 15, resamples=20_000, seed=0) / 15
    first = [SeedEstimates(np.array([first_values.mean()]), (weights @ first_values)[None])]
    second = [SeedEstimates(np.array([second_values.mean()]), (weights @ second_values)[None])]
    expected_p_value = stats.ttest_rel(first_values, second_values).pvalue
    assert compute_paired_difference(first, second, [15]).p_value == pytest.approx(expected_p_value, rel=0.1)
    self_difference = compute_paired_difference(first, first, [15])
    assert self_difference.p_value == 1
    assert self_difference.interval is None


def test_small_sample_interval_corrects_undercoverage_of_percentile_interval():
    rng = np.random.default_rng(0)
    weights = sample_group_weights(range(6), [0] * 6, resamples=500, seed=0)
    true_mean = 6 / 7
    is_covered = []
    for group_values in rng.beta(6, 1, (1000, 6)):
        mean = group_values.mean()
        replicates = weights @ group_values / 6
        intervals = (compute_percentile_interval(mean, replicates), compute_small_sample_interval(mean, replicates, 6))
        is_covered.append([lower <= true_mean <= upper for lower, upper in intervals])
    percentile_coverage, small_sample_coverage = np.mean(is_covered, axis=0)
    assert percentile_coverage < 0.88
    assert 0.92 < small_sample_coverage < 0.99
    assert compute_small_sample_interval(1, np.ones(100), 63) == pytest.approx((0.943, 1), abs=1e-3)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=30), st.lists(st.integers(3, 16), min_size=1, max_size=30))
def test_oracle_metrics_match_anomalib_and_sklearn(normal_scores, anomalous_scores):
    from anomalib.metrics.pg_pb import _PBn, _PGn

    scores = np.array(normal_scores + anomalous_scores, float)
    labels = np.arange(len(scores)) >= len(normal_scores)
    estimates = compute_oracle_metrics(ScoredSamples(scores, labels, np.arange(len(scores)), np.ones((1, len(scores)))))
    precision, recall, _ = precision_recall_curve(labels, scores)
    expected_f1 = max(2 * precision * recall / (precision + recall + 1e-300))
    assert estimates["oracle_f1_max"].value == pytest.approx(expected_f1)
    for percent in (1, 2, 5):
        for name, metric in (("pg", _PGn(percent / 100)), ("pb", _PBn(percent / 100))):
            metric.update(torch.tensor(scores).float(), torch.tensor(labels).int())
            assert estimates[f"oracle_{name}{percent}"].value == pytest.approx(float(metric.compute()))

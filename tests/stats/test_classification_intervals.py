"""Bayesian bootstrap intervals and paired tests of classification metrics."""

import numpy as np
import pytest
from scipy import stats

from fairad_stats.classification import BayesianBootstrap


@pytest.mark.parametrize("correct_count", [45, 40, 20])
def test_accuracy_interval_of_ungrouped_samples_matches_clopper_pearson(correct_count):
    true_labels = np.arange(45) % 3
    is_misclassified = np.arange(45) >= correct_count
    predicted_labels = (true_labels + is_misclassified) % 3
    bootstrap = BayesianBootstrap.from_labels(true_labels, np.arange(45), resamples=40_000, seed=0)
    estimates = bootstrap.estimate_metrics(bootstrap.compute_confusion_counts(predicted_labels))
    expected_interval = tuple(stats.binomtest(correct_count, 45).proportion_ci())
    assert estimates["accuracy"].interval == pytest.approx(expected_interval, abs=0.005)
    assert estimates["macro_f1"].interval[0] < 0.95


def test_constant_model_interval_stays_at_chance_level():
    true_labels = np.repeat([0, 1], [60, 6])
    bootstrap = BayesianBootstrap.from_labels(true_labels, np.arange(66) // 3, resamples=1000, seed=0)
    estimates = bootstrap.estimate_metrics(bootstrap.compute_confusion_counts(np.zeros(66, int), is_constant=True))
    assert estimates["balanced_accuracy"].interval == (0.5, 0.5)
    assert estimates["macro_f1"].interval[1] < 0.5


def test_coverage_and_type_1_error_hold_for_class_with_three_groups():
    """The two models have the same population macro-F1, but each has the higher recall on one class."""
    rng = np.random.default_rng(0)
    class_sizes = np.array([60, 3])
    group_labels = np.repeat([0, 1], class_sizes)
    groups = np.arange(63).repeat(4)
    first_recalls = np.array([0.95, 0.9])
    second_recalls = np.array([0.9925, 0.5])

    def compute_population_macro_f1(recalls):
        true_positives = class_sizes * recalls
        false_positives = (class_sizes * (1 - recalls))[::-1]
        return np.mean(2 * true_positives / (class_sizes + true_positives + false_positives))

    def sample_predictions(recalls):
        is_misclassified = rng.random(63) > recalls[group_labels]
        return (group_labels ^ is_misclassified)[groups]

    population_f1 = compute_population_macro_f1(first_recalls)
    assert population_f1 == pytest.approx(compute_population_macro_f1(second_recalls), abs=0.01)
    is_covered = []
    is_significant = []
    for seed in range(200):
        bootstrap = BayesianBootstrap.from_labels(group_labels[groups], groups, resamples=400, seed=seed)
        first_counts = bootstrap.compute_confusion_counts(sample_predictions(first_recalls))
        second_counts = bootstrap.compute_confusion_counts(sample_predictions(second_recalls))
        lower, upper = bootstrap.estimate_metrics(first_counts)["macro_f1"].interval
        is_covered.append(lower <= population_f1 <= upper)
        is_significant.append(bootstrap.estimate_difference(first_counts, second_counts, "macro_f1").p_value < 0.05)
    assert np.mean(is_covered) >= 0.92
    assert np.mean(is_significant) <= 0.07

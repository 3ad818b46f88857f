"""Simulate the coverage of the macro-F1 interval, and the type I error rate of the paired comparison.

    python benchmarks/label_intervals.py [TRIALS]

Most designs have one class of three groups among larger classes. Errors are correlated within a group.
"""

import sys
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from fairad_stats.classification import BayesianBootstrap, compute_macro_f1
from harness import print_result

_INTRACLASS_CORRELATION = 0.6
_RESAMPLE_COUNT = 1000
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Design:
    group_counts: tuple[int, ...]
    recalls: tuple[float, ...]
    mean_group_size: float = 4


_DESIGNS = {
    "40, 25 and 3 groups": Design((40, 25, 3), (0.85, 0.8, 0.6)),
    "high recall on the small class": Design((40, 25, 3), (0.9, 0.9, 0.9)),
    "low recall on the small class": Design((40, 25, 3), (0.95, 0.9, 0.25)),
    "two classes, 60 and 3 groups": Design((60, 3), (0.95, 0.7)),
    "single records, 100, 100 and 3": Design((100, 100, 3), (0.98, 0.98, 0.7), 1),
    "no small class: 40 groups each": Design((40, 40, 40), (0.8, 0.8, 0.8)),
}


def sample_test_set(design, recalls_by_model, rng, scale=1):
    """Return the true labels, the groups, and the predictions of each model, which is defined by its recalls."""
    class_count = len(design.group_counts)
    group_labels = np.repeat(range(class_count), np.multiply(design.group_counts, scale))
    group_count = len(group_labels)
    groups = np.repeat(range(group_count), rng.geometric(1 / design.mean_group_size, group_count))
    true_labels = group_labels[groups]
    shared_effects = rng.normal(size=group_count)
    predictions = []
    for recalls in recalls_by_model:
        group_effects = (shared_effects + rng.normal(size=group_count)) / np.sqrt(2)
        latent_values = np.sqrt(_INTRACLASS_CORRELATION) * group_effects[groups]
        latent_values += np.sqrt(1 - _INTRACLASS_CORRELATION) * rng.normal(size=len(groups))
        incorrect_labels = (group_labels + rng.integers(1, class_count, group_count)) % class_count
        is_correct = special.ndtr(latent_values) < np.take(recalls, true_labels)
        predictions.append(np.where(is_correct, true_labels, incorrect_labels[groups]))
    return true_labels, groups, predictions


def compute_population_macro_f1(design, recalls):
    true_positives = np.multiply(design.group_counts, recalls)
    false_negatives = np.multiply(design.group_counts, np.subtract(1, recalls))
    false_positives = (false_negatives.sum() - false_negatives) / (len(recalls) - 1)
    return np.mean(2 * true_positives / (design.group_counts + true_positives + false_positives))


def find_equivalent_recalls(design):
    """Halve the last recall and raise the others to keep the macro-F1. If that is impossible, change nothing."""
    target_macro_f1 = compute_population_macro_f1(design, design.recalls)

    def adjust_recalls(gain):
        return (*(recall + gain * (1 - recall) for recall in design.recalls[:-1]), design.recalls[-1] / 2)

    def compute_residual(gain):
        return compute_population_macro_f1(design, adjust_recalls(gain)) - target_macro_f1

    if compute_residual(1) <= 0:
        return design.recalls
    return adjust_recalls(optimize.brentq(compute_residual, 0, 1))


def simulate_design(design, trial_count):
    """Return the coverage, and the rejection rates against an identical, an equivalent and a much worse model."""
    rng = np.random.default_rng(0)
    true_macro_f1 = compute_population_macro_f1(design, design.recalls)
    worse_recalls = np.multiply(design.recalls, 0.6)
    recalls_by_model = [design.recalls, design.recalls, find_equivalent_recalls(design), worse_recalls]
    outcomes = []
    for trial_index in range(trial_count):
        true_labels, groups, predictions = sample_test_set(design, recalls_by_model, rng)
        bootstrap = BayesianBootstrap.from_labels(true_labels, groups, _RESAMPLE_COUNT, trial_index)
        reference_counts, *alternative_counts = map(bootstrap.compute_confusion_counts, predictions)
        lower_bound, upper_bound = bootstrap.estimate_metrics(reference_counts)["macro_f1"].interval
        rejections = [
            bootstrap.estimate_difference(reference_counts, counts, "macro_f1").p_value < _SIGNIFICANCE_LEVEL
            for counts in alternative_counts
        ]
        outcomes.append([lower_bound <= true_macro_f1 <= upper_bound, *rejections])
    return np.mean(outcomes, axis=0)


def main(trial_count=1000):
    for name, design in _DESIGNS.items():
        # Check the closed-form macro-F1 against a large sample.
        true_labels, _, (predictions,) = sample_test_set(design, [design.recalls], np.random.default_rng(0), scale=2000)
        expected_macro_f1 = compute_population_macro_f1(design, design.recalls)
        assert abs(compute_macro_f1(true_labels, predictions) - expected_macro_f1) < 0.01
        coverage, identical_rate, equivalent_rate, power = simulate_design(design, int(trial_count))
        print_result(
            name,
            f"coverage {coverage:.1%}; type I error {identical_rate:.1%} and {equivalent_rate:.1%}; power {power:.1%}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Macro-F1, balanced accuracy and accuracy, with intervals and paired tests that are valid for small classes.

Each resample weights the groups randomly (the Bayesian bootstrap), so it contains every class. As in the
Clopper-Pearson interval, the lower limit adds one misclassified pseudo-group, and the upper limit one correctly
classified pseudo-group. The pseudo-group is assigned to the class in which it changes the metric most.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from fairad_schemas.arrays import Array, Floats, Ints
from fairad_stats.bootstrap import compute_percentile_interval
from fairad_stats.estimate import Estimate
from fairad_stats.paired import MIN_DIFFERENCE, PairedDifference
from fairad_stats.rng import StableGenerator

ClassCounts = Floats
"""Shape `(..., 3, classes)`: the support, the predicted count and the true positive count of each class."""
_SUPPORT = np.s_[..., 0, :]
_PREDICTED = np.s_[..., 1, :]
_TRUE_POSITIVES = np.s_[..., 2, :]


def _compute_macro_average(numerators: Floats, denominators: Floats, counts: ClassCounts) -> Floats:
    has_support = counts[_SUPPORT] > 0
    ratios = np.divide(numerators, denominators, out=np.zeros_like(numerators), where=has_support)
    return np.asarray(ratios.sum(axis=-1) / has_support.sum(axis=-1))


def _compute_macro_f1(counts: ClassCounts) -> Floats:
    return _compute_macro_average(2 * counts[_TRUE_POSITIVES], counts[_SUPPORT] + counts[_PREDICTED], counts)


def _compute_balanced_accuracy(counts: ClassCounts) -> Floats:
    return _compute_macro_average(counts[_TRUE_POSITIVES], counts[_SUPPORT], counts)


def _compute_accuracy(counts: ClassCounts) -> Floats:
    accuracy: Floats = counts[_TRUE_POSITIVES].sum(axis=-1) / counts[_SUPPORT].sum(axis=-1)
    return accuracy


CLASSIFICATION_METRICS: dict[str, Callable[[ClassCounts], Floats]] = {
    "macro_f1": _compute_macro_f1,
    "balanced_accuracy": _compute_balanced_accuracy,
    "accuracy": _compute_accuracy,
}


def compute_weighted_counts(
    true_labels: Array, predicted_labels: Array, weights: Floats, weight_columns: Ints | None = None
) -> ClassCounts:
    """Return the counts for each row of `weights`. Sample i uses column `weight_columns[i]`, by default column i."""
    classes = np.unique(true_labels)
    is_true = true_labels[:, None] == classes
    is_predicted = predicted_labels[:, None] == classes
    indicators = sparse.csr_array(np.hstack([is_true, is_predicted, is_true & is_predicted]), dtype=np.float64)
    sample_indices = np.arange(len(true_labels))
    if weight_columns is None:
        weight_columns = sample_indices
    membership = sparse.csr_array((np.ones(len(true_labels)), (weight_columns, sample_indices)))
    return np.asarray(weights @ (membership @ indicators)).reshape(len(weights), 3, len(classes))


def compute_macro_f1(true_labels: Ints, predicted_labels: Ints) -> float:
    counts = compute_weighted_counts(true_labels, predicted_labels, np.ones((1, len(true_labels))))
    return float(_compute_macro_f1(counts)[0])


@dataclass(frozen=True)
class ConfusionCounts:
    """One model's counts. The pseudocounts, `(classes, 3, classes)`, are those of a pseudo-group of each class."""

    observed: ClassCounts
    resampled: ClassCounts
    correct_pseudocounts: ClassCounts
    incorrect_pseudocounts: ClassCounts


@dataclass(frozen=True)
class BayesianBootstrap:
    """The test samples and resampling weights that all compared models share."""

    true_labels: Array
    group_indices: Ints
    weights: Floats
    """Shape `(1 + resamples, groups)`. Row 0 is all ones."""
    pseudocount_weights: Floats

    @classmethod
    def from_labels(cls, true_labels: Array, groups: Sequence[str] | Ints, resamples: int, seed: int) -> Self:
        group_ids, group_indices = np.unique(groups, return_inverse=True)
        draws = StableGenerator(seed).standard_exponential((resamples, len(group_ids) + 1))
        weights = np.vstack([np.ones(len(group_ids)), draws[:, 1:]])
        return cls(true_labels, group_indices, weights, pseudocount_weights=draws[:, :1, None])

    def compute_confusion_counts(self, predicted_labels: Array, is_constant: bool = False) -> ConfusionCounts:
        """If `is_constant`, the model predicts its one class for the pseudo-groups too."""
        counts = compute_weighted_counts(self.true_labels, predicted_labels, self.weights, self.group_indices)
        classes = np.unique(self.true_labels)
        support = counts[0][_SUPPORT]
        group_counts = np.array([len(np.unique(self.group_indices[self.true_labels == label])) for label in classes])
        mean_group_sizes = (support / group_counts)[:, None, None]
        identity = np.eye(len(classes))

        def build_pseudocounts(one_hot_predictions: Floats) -> ClassCounts:
            indicators = np.stack([identity, one_hot_predictions, identity * one_hot_predictions], axis=1)
            return np.asarray(mean_group_sizes * indicators)

        if is_constant:
            pseudocounts = build_pseudocounts(np.ones((len(classes), 1)) * (classes == predicted_labels[0]))
            return ConfusionCounts(counts[0], counts[1:], pseudocounts, pseudocounts)
        smallest_other_classes = np.where(identity, np.inf, support).argmin(axis=1)
        incorrect_predictions = identity[smallest_other_classes] * (1 - identity)
        return ConfusionCounts(
            counts[0], counts[1:], build_pseudocounts(identity), build_pseudocounts(incorrect_predictions)
        )

    def estimate_metrics(self, counts: ConfusionCounts) -> dict[str, Estimate]:
        estimates = {}
        for name, metric in CLASSIFICATION_METRICS.items():
            worst_class = metric(counts.observed + counts.incorrect_pseudocounts).argmin()
            best_class = metric(counts.observed + counts.correct_pseudocounts).argmax()
            lower_replicates = metric(self._add_pseudo_group(counts, counts.incorrect_pseudocounts[worst_class]))
            upper_replicates = metric(self._add_pseudo_group(counts, counts.correct_pseudocounts[best_class]))
            value = float(metric(counts.observed))
            estimates[name] = Estimate(value, compute_percentile_interval(value, lower_replicates, upper_replicates))
        return estimates

    def estimate_difference(
        self, first: ConfusionCounts, second: ConfusionCounts, metric_name: str
    ) -> PairedDifference:
        """Estimate `first` − `second`. One model classifies the pseudo-group correctly, and the other does not."""
        metric = CLASSIFICATION_METRICS[metric_name]

        def compute_lower_replicates(model: ConfusionCounts, baseline: ConfusionCounts) -> Floats:
            model_values = metric(model.observed + model.incorrect_pseudocounts)
            baseline_values = metric(baseline.observed + baseline.correct_pseudocounts)
            worst_class = (model_values - baseline_values).argmin()
            model_replicates = metric(self._add_pseudo_group(model, model.incorrect_pseudocounts[worst_class]))
            baseline_replicates = metric(self._add_pseudo_group(baseline, baseline.correct_pseudocounts[worst_class]))
            return model_replicates - baseline_replicates

        lower_replicates = compute_lower_replicates(first, second)
        upper_replicates = -compute_lower_replicates(second, first)
        difference = float(metric(first.observed) - metric(second.observed))
        interval = compute_percentile_interval(difference, lower_replicates, upper_replicates)
        if abs(difference) <= MIN_DIFFERENCE:
            return PairedDifference(difference, interval, 1)
        has_opposite_sign = lower_replicates <= 0 if difference > 0 else upper_replicates >= 0
        p_value = min(2 * (int(has_opposite_sign.sum()) + 1) / (len(has_opposite_sign) + 1), 1)
        return PairedDifference(difference, interval, p_value)

    def _add_pseudo_group(self, counts: ConfusionCounts, pseudocounts: ClassCounts) -> ClassCounts:
        return counts.resampled + self.pseudocount_weights * pseudocounts

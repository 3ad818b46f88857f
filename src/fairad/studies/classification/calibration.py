"""Temperature scaling, calibration metrics and the abstention threshold."""

import numpy as np
from scipy import optimize, special

from fairad_schemas.arrays import Bools, Floats, Ints

TEMPERATURE_BOUNDS = (0.05, 20.0)

_BIN_COUNT = 10
_ACCURACY_TOLERANCE = 1e-12


def compute_probabilities(logits: Floats, temperature: float) -> Floats:
    return np.asarray(special.softmax(logits / temperature, axis=1))


def compute_negative_log_likelihood(logits: Floats, true_classes: Ints, temperature: float) -> float:
    log_probabilities = special.log_softmax(logits / temperature, axis=1)
    return float(-log_probabilities[np.arange(len(true_classes)), true_classes].mean())


def fit_temperature(logits: Floats, true_classes: Ints) -> float:
    """Return the temperature within `TEMPERATURE_BOUNDS` that minimizes the negative log-likelihood."""
    result = optimize.minimize_scalar(
        lambda log_temperature: compute_negative_log_likelihood(logits, true_classes, np.exp(log_temperature)),
        bounds=np.log(TEMPERATURE_BOUNDS),
        method="bounded",
    )
    return float(np.exp(result.x))


def compute_reliability_curve(confidence: Floats, is_correct: Bools) -> tuple[Floats, Floats, Ints]:
    """Return the mean confidence, accuracy and record count of each non-empty bin. The bins have equal width."""
    bin_numbers = np.minimum(np.floor(confidence * _BIN_COUNT), _BIN_COUNT - 1)
    bin_indices = np.unique(bin_numbers, return_inverse=True)[1]
    counts = np.bincount(bin_indices)
    return np.bincount(bin_indices, confidence) / counts, np.bincount(bin_indices, is_correct) / counts, counts


def compute_expected_calibration_error(confidence: Floats, is_correct: Bools) -> float:
    mean_confidence, accuracy, counts = compute_reliability_curve(confidence, is_correct)
    return float(np.average(np.abs(mean_confidence - accuracy), weights=counts))


def compute_risk_coverage_curve(confidence: Floats, is_correct: Bools) -> tuple[Floats, Floats, Floats]:
    """Return the distinct confidences in descending order, with the coverage and accuracy at each as a threshold."""
    negated_thresholds, threshold_indices = np.unique(-confidence, return_inverse=True)
    accepted_counts = np.bincount(threshold_indices).cumsum()
    correct_counts = np.bincount(threshold_indices, is_correct).cumsum()
    return -negated_thresholds, accepted_counts / len(confidence), correct_counts / accepted_counts


def find_abstention_threshold(confidence: Floats, is_correct: Bools, target_accuracy: float) -> float | None:
    """Return the lowest threshold at which the accepted predictions reach `target_accuracy`, or None."""
    thresholds, _, accuracy = compute_risk_coverage_curve(confidence, is_correct)
    valid_thresholds = thresholds[accuracy >= target_accuracy - _ACCURACY_TOLERANCE]
    return float(valid_thresholds.min()) if len(valid_thresholds) else None

"""The five classifiers on frozen embeddings. They are fitted on the training set and tuned on the validation set."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from fairad.neighbors.cosine import find_cosine_neighbors
from fairad.studies.classification import calibration
from fairad.studies.classification.checkpoint import LinearHead
from fairad_schemas.arrays import Floats, Ints
from fairad_schemas.errors import RunError
from fairad_schemas.protocols import ClassificationProtocol
from fairad_stats.classification import compute_macro_f1

LOGISTIC_C_GRID = (0.0003, 0.001, 0.003, 0.01, 0.1, 1.0)
SVM_C_GRID = (0.0003, 0.001, 0.003)

_MAX_ITERATIONS = 10_000
_F1_DECIMALS = 12  # validation scores that differ only by rounding error are ties
_MIN_VOTE_WEIGHT = 1e-12
_LIBLINEAR_LOCK = threading.Lock()  # liblinear has one random generator for the whole process


@dataclass(frozen=True)
class ClassifierInputs:
    train_embeddings: Floats
    train_classes: Ints
    query_embeddings: Floats
    """All records to predict, starting with the validation records."""
    validation_classes: Ints


@dataclass(frozen=True)
class ClassifierOutputs:
    predicted_classes: Ints
    confidence: Floats | None = None
    logits: Floats | None = None
    c: float | None = None
    temperature: float | None = None
    abstention_threshold: float | None = None
    validation_predictions_by_c: dict[float, Ints] = field(default_factory=dict)
    head: LinearHead | None = None


@dataclass(frozen=True)
class _GridSearchResult:
    best_model: Any
    best_c: float
    validation_predictions_by_c: dict[float, Ints]


def fit_classifiers(
    inputs: ClassifierInputs, model_names: Collection[str], protocol: ClassificationProtocol
) -> dict[str, ClassifierOutputs]:
    """Return the outputs of each of `model_names` for `inputs.query_embeddings`."""
    scaler = StandardScaler().fit(inputs.train_embeddings.astype(np.float64))
    scaled_inputs = replace(
        inputs,
        train_embeddings=scaler.transform(inputs.train_embeddings.astype(np.float64)),
        query_embeddings=scaler.transform(inputs.query_embeddings.astype(np.float64)),
    )
    search = _search_c_grid(_create_logistic_regression, LOGISTIC_C_GRID, scaled_inputs)
    head = _build_linear_head(search.best_model, scaler)
    logits = head.compute_logits(inputs.query_embeddings)

    validation_count = len(inputs.validation_classes)
    temperature = calibration.fit_temperature(logits[:validation_count], inputs.validation_classes)
    probabilities = calibration.compute_probabilities(logits, temperature)
    predicted_classes = logits.argmax(axis=1)
    confidence = probabilities.max(axis=1)
    is_correct = predicted_classes[:validation_count] == inputs.validation_classes
    threshold = calibration.find_abstention_threshold(
        confidence[:validation_count], is_correct, protocol.target_accuracy
    )

    votes = _compute_neighbor_votes(scaled_inputs, protocol.neighbours, class_count=probabilities.shape[1])
    ensemble_sums = probabilities + votes
    majority_class = np.bincount(inputs.train_classes).argmax()
    outputs = {
        "majority": ClassifierOutputs(np.full(len(inputs.query_embeddings), majority_class)),
        "logistic": ClassifierOutputs(
            predicted_classes,
            confidence,
            logits=logits,
            c=search.best_c,
            temperature=temperature,
            abstention_threshold=threshold,
            validation_predictions_by_c=search.validation_predictions_by_c,
            head=head,
        ),
        "vote": ClassifierOutputs(votes.argmax(axis=1), votes.max(axis=1)),
        "ensemble": ClassifierOutputs(ensemble_sums.argmax(axis=1), ensemble_sums.max(axis=1) / 2),
    }
    if "svm" in model_names:
        outputs["svm"] = _fit_svm(scaled_inputs)
    return {name: outputs[name] for name in model_names}


def _create_logistic_regression(c: float) -> LogisticRegression:
    return LogisticRegression(alpha=1 / c, class_weight="balanced", max_iter=_MAX_ITERATIONS)


def _create_svm(c: float) -> LinearSVC:
    return LinearSVC(C=c, class_weight="balanced", max_iter=_MAX_ITERATIONS, random_state=0)


def _search_c_grid(
    create_model: Callable[[float], Any], grid: tuple[float, ...], inputs: ClassifierInputs
) -> _GridSearchResult:
    """Select the C with the highest validation macro F1. Ties go to the first, and so the smallest, in `grid`."""
    models = {c: create_model(c).fit(inputs.train_embeddings, inputs.train_classes) for c in grid}
    for c, model in models.items():
        if np.max(model.n_iter_) >= _MAX_ITERATIONS:
            raise RunError(f"{type(model).__name__} did not converge in {_MAX_ITERATIONS:,} iterations at C={c:g}.")
    validation_embeddings = inputs.query_embeddings[: len(inputs.validation_classes)]
    predictions = {c: model.predict(validation_embeddings) for c, model in models.items()}
    best_c = max(grid, key=lambda c: round(compute_macro_f1(inputs.validation_classes, predictions[c]), _F1_DECIMALS))
    return _GridSearchResult(models[best_c], best_c, predictions)


def _build_linear_head(model: LogisticRegression, scaler: StandardScaler) -> LinearHead:
    weights = model.coef_ / scaler.scale_
    biases = model.intercept_ - weights @ scaler.mean_
    if len(weights) == 1:  # with two classes, scikit-learn stores only the coefficients of the second
        return LinearHead(np.vstack([np.zeros_like(weights), weights]), np.append(0, biases))
    return LinearHead(weights, biases)


def _compute_neighbor_votes(inputs: ClassifierInputs, neighbor_count: int, class_count: int) -> Floats:
    """Return each query's class distribution among its nearest training records, weighted by cosine similarity."""
    queries = inputs.query_embeddings
    similarities, neighbor_indices = find_cosine_neighbors([queries], inputs.train_embeddings, neighbor_count)
    votes = np.zeros((len(queries), class_count))
    query_indices = np.arange(len(queries))[:, None]
    neighbor_classes = inputs.train_classes[neighbor_indices]
    np.add.at(votes, (query_indices, neighbor_classes), np.maximum(similarities, _MIN_VOTE_WEIGHT))
    votes /= votes.sum(axis=1, keepdims=True)
    return votes


def _fit_svm(inputs: ClassifierInputs) -> ClassifierOutputs:
    with _LIBLINEAR_LOCK:
        search = _search_c_grid(_create_svm, SVM_C_GRID, inputs)
    return ClassifierOutputs(
        search.best_model.predict(inputs.query_embeddings),
        c=search.best_c,
        validation_predictions_by_c=search.validation_predictions_by_c,
    )

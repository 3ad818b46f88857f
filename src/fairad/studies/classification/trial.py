"""A trial fits the classifiers for one target and variant, and converts their outputs to table rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairad.studies.classification import calibration
from fairad.studies.classification.checkpoint import LinearHead
from fairad.studies.classification.deployed_model import DEPLOYED_MODEL_NAME, is_deployed_model
from fairad.studies.classification.grouping import GroupedRecords
from fairad.studies.classification.models import ClassifierInputs, ClassifierOutputs, fit_classifiers
from fairad.studies.classification.partitions import RecordSplit
from fairad.studies.classification.targets import ClassificationTarget
from fairad_schemas.arrays import Array, Floats
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.protocols import ClassificationProtocol
from fairad_stats.classification import BayesianBootstrap
from fairad_stats.estimate import Estimate

ResultRow = dict[str, Any]

_NO_CLASS = -1


@dataclass(frozen=True)
class TrialSpec:
    target: ClassificationTarget
    split: RecordSplit
    variant: str
    """The name of an embedding variant, or of a split other than the main split."""
    model_names: Sequence[str]


def build_metric_row(target: str, variant: str, model: str, metric: str, estimate: Estimate) -> ResultRow:
    """Return a row of `classification_metrics`."""
    key = {"target": target, "variant": variant, "model": model, "metric": metric}
    return {**key, "reason": estimate.reason, **estimate.to_row()}


class ClassificationTrial:
    """Fits the models on construction.

    The queries are the validation records, followed by the test records. A test record is *supported* if its label is
    one of the target's classes, *spanning* if its year range is not within one period, and otherwise *unsupported*.
    """

    def __init__(
        self, spec: TrialSpec, grouped: GroupedRecords, embeddings: Floats, protocol: ClassificationProtocol
    ) -> None:
        self._spec = spec
        self._target = spec.target
        self._grouped = grouped
        self._protocol = protocol

        labels = spec.target.labels_by_index
        class_id_by_name = {name: class_id for class_id, name in enumerate(spec.target.classes)}
        class_ids = {index: class_id_by_name[label] for index, label in labels.items() if label in class_id_by_name}
        validation_indices = [index for index in spec.split.validation_indices if index in class_ids]
        test_indices = [index for index in spec.split.test_indices if index in labels]
        self._train_indices = [index for index in spec.split.train_indices if index in class_ids]
        self._query_indices = validation_indices + test_indices

        self._true_classes = np.array([class_ids.get(index, _NO_CLASS) for index in self._query_indices])
        self._is_test = np.arange(len(self._query_indices)) >= len(validation_indices)
        self._is_supported_test = self._is_test & (self._true_classes != _NO_CLASS)
        self._is_spanning = np.array([labels[index] is None for index in self._query_indices])

        inputs = ClassifierInputs(
            train_embeddings=embeddings[self._train_indices],
            train_classes=np.array([class_ids[index] for index in self._train_indices]),
            query_embeddings=embeddings[self._query_indices],
            validation_classes=self._true_classes[~self._is_test],
        )
        self._outputs_by_model = fit_classifiers(inputs, spec.model_names, protocol)

    def get_checkpoint_heads(self) -> dict[str, LinearHead]:
        """Return the deployed head by target name, or an empty dict if this trial does not contain it."""
        head = self._outputs_by_model[DEPLOYED_MODEL_NAME].head
        is_deployed = is_deployed_model(self._build_row_key(DEPLOYED_MODEL_NAME))
        return {self._target.name: head} if head and is_deployed else {}

    def iter_classifier_rows(self) -> Iterator[ResultRow]:
        train_digest = compute_text_digest("\n".join(self._get_record_ids(self._train_indices)))
        for model, outputs in self._outputs_by_model.items():
            yield self._build_row_key(model) | {
                "split": self._spec.split.name,
                "classes": self._target.classes,
                "train_digest": train_digest,
                "c": outputs.c,
                "temperature": outputs.temperature,
                "abstention_threshold": outputs.abstention_threshold,
            }

    def iter_tuning_rows(self) -> Iterator[ResultRow]:
        record_ids = self._get_record_ids(self._query_indices)
        for model, outputs in self._outputs_by_model.items():
            key = self._build_row_key(model)
            for c, class_ids in outputs.validation_predictions_by_c.items():
                for record_id, class_id in zip(record_ids, class_ids, strict=False):  # validation records come first
                    yield key | {"c": c, "record_id": record_id, "predicted": self._target.classes[class_id]}

    def iter_prediction_rows(self) -> Iterator[ResultRow]:
        for model, outputs in self._outputs_by_model.items():
            key = self._build_row_key(model)
            for query, record_index in enumerate(self._query_indices):
                yield key | {
                    "partition": "test" if self._is_test[query] else "validation",
                    "record_id": self._grouped.records[record_index].record_id,
                    "standing": self._get_support_status(query),
                    "truth": self._target.labels_by_index[record_index],
                    "predicted": self._target.classes[outputs.predicted_classes[query]],
                    "confidence": None if outputs.confidence is None else min(float(outputs.confidence[query]), 1),
                    "logits": None if outputs.logits is None else outputs.logits[query].tolist(),
                }

    def iter_metric_rows(self) -> Iterator[ResultRow]:
        is_supported = self._is_supported_test
        group_ids = [self._grouped.group_ids[index] for index in np.compress(is_supported, self._query_indices)]
        bootstrap = BayesianBootstrap.from_labels(
            self._true_classes[is_supported], group_ids, self._protocol.resamples, self._protocol.split_seed
        )
        for model, outputs in self._outputs_by_model.items():
            is_constant = model == "majority"
            confusion_counts = bootstrap.compute_confusion_counts(outputs.predicted_classes[is_supported], is_constant)
            metrics = bootstrap.estimate_metrics(confusion_counts)
            if self._target.name == "period":
                metrics |= self._compute_period_metrics(outputs)
            if model == DEPLOYED_MODEL_NAME:
                metrics |= self._compute_calibration_metrics(outputs)
                metrics |= self._compute_abstention_metrics(outputs)
                metrics |= self._compute_agreement_metrics(outputs)
            for metric, estimate in metrics.items():
                yield build_metric_row(self._target.name, self._spec.variant, model, metric, estimate)

    def _build_row_key(self, model: str) -> ResultRow:
        return {"target": self._target.name, "variant": self._spec.variant, "model": model}

    def _get_record_ids(self, record_indices: Sequence[int]) -> list[str]:
        return [self._grouped.records[index].record_id for index in record_indices]

    def _get_support_status(self, query: int) -> str:
        if self._true_classes[query] != _NO_CLASS:
            return "supported"
        return "spanning" if self._is_spanning[query] else "unsupported"

    def _compute_period_metrics(self, outputs: ClassifierOutputs) -> dict[str, Estimate]:
        records = self._grouped.records
        period_by_name = {record.period.name: record.period for record in records if record.period}
        periods = [period_by_name[name] for name in self._target.classes]
        positions = np.array([period.position for period in periods])
        period_errors = np.abs(positions[outputs.predicted_classes] - positions[self._true_classes])
        metrics = {
            "within_one_period": Estimate(float((period_errors[self._is_supported_test] <= 1).mean())),
            "imprecise_records": Estimate(float(self._is_spanning.sum())),
        }
        empty_reason = "every dated test record lies in one period"
        for prefix, query_mask in (("", self._is_supported_test), ("imprecise_", self._is_spanning)):
            overlaps = []
            year_errors = []
            for query in np.flatnonzero(query_mask):
                if year_range := records[self._query_indices[query]].year_range:
                    predicted_period = periods[outputs.predicted_classes[query]]
                    overlaps.append(predicted_period.has_overlap(year_range))
                    year_errors.append(predicted_period.compute_midpoint_distance(year_range))
            metrics[f"{prefix}range_compatible_accuracy"] = aggregate_values(np.array(overlaps), empty_reason)
            metrics[f"{prefix}mean_years_off"] = aggregate_values(np.array(year_errors), empty_reason)
            metrics[f"{prefix}median_years_off"] = aggregate_values(np.array(year_errors), empty_reason, np.median)
        return metrics

    def _compute_calibration_metrics(self, outputs: ClassifierOutputs) -> dict[str, Estimate]:
        assert outputs.logits is not None and outputs.temperature is not None
        logits = outputs.logits[self._is_supported_test]
        true_classes = self._true_classes[self._is_supported_test]
        is_correct = self._get_correct_mask(outputs)
        metrics = {}
        for suffix, temperature in (("before", 1), ("after", outputs.temperature)):
            confidence = calibration.compute_probabilities(logits, temperature).max(axis=1)
            calibration_error = calibration.compute_expected_calibration_error(confidence, is_correct)
            log_loss = calibration.compute_negative_log_likelihood(logits, true_classes, temperature)
            metrics[f"ece_{suffix}"] = Estimate(calibration_error)
            metrics[f"nll_{suffix}"] = Estimate(log_loss)
        return metrics

    def _compute_abstention_metrics(self, outputs: ClassifierOutputs) -> dict[str, Estimate]:
        assert outputs.confidence is not None
        is_accepted = outputs.confidence >= (outputs.abstention_threshold or np.inf)
        is_unsupported = self._is_test & ~self._is_supported_test & ~self._is_spanning
        is_accepted_correct = self._get_correct_mask(outputs)[is_accepted[self._is_supported_test]]
        return {
            "coverage": Estimate(float(is_accepted[self._is_supported_test].mean())),
            "selective_accuracy": aggregate_values(is_accepted_correct, "the classifier abstains on every record"),
            "unsupported_records": Estimate(float(is_unsupported.sum())),
            "unsupported_abstention_rate": aggregate_values(
                ~is_accepted[is_unsupported], "no test record has an unsupported label"
            ),
        }

    def _compute_agreement_metrics(self, outputs: ClassifierOutputs) -> dict[str, Estimate]:
        if "vote" not in self._outputs_by_model:
            return {}
        vote_classes = self._outputs_by_model["vote"].predicted_classes
        is_agreement = (outputs.predicted_classes == vote_classes)[self._is_supported_test]
        is_correct = self._get_correct_mask(outputs)
        return {
            "agreement_with_vote": Estimate(float(is_agreement.mean())),
            "accuracy_when_agreeing": aggregate_values(is_correct[is_agreement], "the two never agree"),
            "accuracy_when_differing": aggregate_values(is_correct[~is_agreement], "the two never differ"),
        }

    def _get_correct_mask(self, outputs: ClassifierOutputs) -> Array:
        """Return whether each supported test record is classified correctly."""
        return np.asarray((outputs.predicted_classes == self._true_classes)[self._is_supported_test])


def aggregate_values(values: Array, empty_reason: str, aggregate: Callable[[Array], Any] = np.mean) -> Estimate:
    """Return a point estimate, or an undefined one with `empty_reason` if there are no `values`."""
    return Estimate(float(aggregate(values))) if values.size else Estimate(None, reason=empty_reason)

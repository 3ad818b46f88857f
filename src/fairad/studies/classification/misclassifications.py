"""The most confident test errors of the deployed model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fairad.studies.classification.deployed_model import NEAREST_RECORD_COUNT, is_deployed_model

_MAX_ERRORS_PER_TARGET = 12
_PREDICTION_COLUMNS = ("target", "record_id", "truth", "predicted", "confidence")


def find_confident_misclassifications(
    predictions: Sequence[dict[str, Any]], retrievals: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return each target's errors by descending confidence, with the ids of their `nearest` reference records."""
    reference_ids_by_record = defaultdict(list)
    for row in sorted(retrievals, key=lambda row: row["rank"]):
        reference_ids_by_record[row["record_id"]].append(row["reference_id"])

    errors_by_target = defaultdict(list)
    for row in predictions:
        is_evaluated = row["partition"] == "test" and row["standing"] == "supported"
        if is_deployed_model(row) and is_evaluated and row["predicted"] != row["truth"]:
            errors_by_target[row["target"]].append(row)

    misclassifications = []
    for errors in errors_by_target.values():
        errors.sort(key=lambda row: (-row["confidence"], row["record_id"]))
        for row in errors[:_MAX_ERRORS_PER_TARGET]:
            nearest_ids = reference_ids_by_record[row["record_id"]][:NEAREST_RECORD_COUNT]
            misclassifications.append(
                {column: row[column] for column in _PREDICTION_COLUMNS} | {"nearest": nearest_ids}
            )
    return misclassifications

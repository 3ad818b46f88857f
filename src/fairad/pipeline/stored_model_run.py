"""One run of `fairad test` or `fairad stress`: evaluate a stored model with its stored threshold."""

from collections.abc import Mapping
from typing import Any

from fairad.pipeline.evaluate import evaluate_run
from fairad.pipeline.identity import build_stored_model_identity
from fairad.pipeline.score_sources import DetectorScoreSource, RelabeledScoreSource
from fairad.pipeline.split_tables import publish_run
from fairad.pipeline.stored_model import StoredModel
from fairad.runtime.results import Outcome, execute_run, log_outcome
from fairad_schemas.identity import RunEvidence
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.staging import RunTransaction
from fairad_warehouse.store import Warehouse


def execute_stored_model_run(
    warehouse: Warehouse,
    model: StoredModel,
    source: DetectorScoreSource | RelabeledScoreSource,
    dataset_context: Mapping[str, Any],
    label_evidence: RunEvidence | None = None,
    stressed_run: StoredRun | None = None,
) -> Outcome:
    """Evaluate `model` on the images of `source`, and log the outcome. `label_evidence` is added to the identity."""
    data = source.image_provider.data

    def create_run(transaction: RunTransaction) -> None:
        evaluate_run(data, model.fit, model.threshold, source, transaction)
        publish_run(transaction, data, model.threshold, dataset_context)

    identity = build_stored_model_identity(data, model, source.device, stressed_run)
    identity = identity.model_copy(update={"evidence": identity.evidence | (label_evidence or {})})
    is_stored = warehouse.get_artifact_directory(warehouse.resolve_retired_identity(identity)).exists()
    if isinstance(source, DetectorScoreSource) and not is_stored:
        source.process.load()  # a model that has changed is an error of the command, not a failed run
    return log_outcome(warehouse, execute_run(warehouse, identity, create_run))

"""Training budgets of anomalib's models: the published ones, and the user's overrides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fairad_schemas.settings import AnomalibSettings


@dataclass(frozen=True)
class TrainingBudget:
    """Training stops at whichever limit is reached first. A step is one batch, for any number of optimizers."""

    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 32

    def count_batches_per_epoch(self, image_count: int) -> int:
        return math.ceil(image_count / self.batch_size)

    def count_batches(self, image_count: int) -> int:
        limits = []
        if self.steps:
            limits.append(self.steps)
        if self.epochs:
            limits.append(self.epochs * self.count_batches_per_epoch(image_count))
        return min(limits)

    def count_epochs(self, image_count: int) -> float:
        return self.count_batches(image_count) / self.count_batches_per_epoch(image_count)


PUBLISHED_BUDGETS = {
    "cfa": TrainingBudget(epochs=30),
    "cflow": TrainingBudget(epochs=50),
    "csflow": TrainingBudget(epochs=240),
    "dinomaly": TrainingBudget(steps=5000, batch_size=16),
    "draem": TrainingBudget(epochs=700),
    "dsr": TrainingBudget(epochs=700),
    "efficientad": TrainingBudget(epochs=1000, steps=70_000, batch_size=1),
    "fastflow": TrainingBudget(epochs=500),
    "foundad": TrainingBudget(steps=3600, batch_size=8),
    "fre": TrainingBudget(epochs=220),
    "ganomaly": TrainingBudget(epochs=100),
    "generalad": TrainingBudget(epochs=160),
    "glass": TrainingBudget(epochs=100, batch_size=8),
    "grdnet": TrainingBudget(epochs=200, batch_size=4),
    "inpformer": TrainingBudget(epochs=200),
    "l2bt": TrainingBudget(epochs=50),
    "patchflow": TrainingBudget(epochs=200),
    "reversedistillation": TrainingBudget(epochs=200),
    "stfpm": TrainingBudget(epochs=100),
    "supersimplenet": TrainingBudget(epochs=300),
    "uflow": TrainingBudget(epochs=200),
    "uninet": TrainingBudget(epochs=100),
}
"""From anomalib's example configurations, READMEs and defaults; FoundAD's is from its authors.

Models that are not listed do not train.
"""


def resolve_training_budget(name: str, settings: AnomalibSettings) -> TrainingBudget:
    budget = PUBLISHED_BUDGETS.get(name, TrainingBudget())
    if settings.train_epochs or settings.train_steps:
        budget = replace(budget, epochs=settings.train_epochs, steps=settings.train_steps)
    return replace(budget, batch_size=settings.train_batch_size or budget.batch_size)


def compute_published_budget_fraction(model_label: str, changed_settings: Mapping[str, Any], image_count: int) -> float:
    """Return a stored run's epoch count divided by the published one; 1 for a model without a published budget."""
    prefix, _, name = model_label.partition("[")[0].partition(":")
    if prefix != "anomalib" or name not in PUBLISHED_BUDGETS:
        return 1
    overrides = {key: value for key, value in changed_settings.items() if key in AnomalibSettings.model_fields}
    budget = resolve_training_budget(name, AnomalibSettings(**overrides))
    return budget.count_epochs(image_count) / PUBLISHED_BUDGETS[name].count_epochs(image_count)

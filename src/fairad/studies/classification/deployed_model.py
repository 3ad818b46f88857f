"""The model of a classification run that `predict` and `export` use."""

from collections.abc import Mapping
from typing import Any

from fairad_schemas.tables.classification import MAIN_VARIANT

DEPLOYED_MODEL_NAME = "logistic"
NEAREST_RECORD_COUNT = 3
"""The number of nearest training records that are listed with a prediction."""


def is_deployed_model(row: Mapping[str, Any]) -> bool:
    """Return whether a table row with `variant` and `model` columns belongs to the deployed model."""
    return (row["variant"], row["model"]) == (MAIN_VARIANT, DEPLOYED_MODEL_NAME)

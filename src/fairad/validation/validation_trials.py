"""Sentences about runs on validation, and about the tests that follow them."""

from collections.abc import Sequence

from fairad.validation.rows import Row
from fairad_schemas.errors import pluralize_count

ON_VALIDATION_NOTE = "These results are on the validation set, for choosing settings. They are not test results."


def describe_validation_trials(rows: Sequence[Row]) -> list[str]:
    """Describe the largest counts in these rows of `validation_trials`. Return no sentence if there are none."""
    counts = {(row["validation_settings_tried"], row["validation_runs_tried"]) for row in rows} - {(None, None)}
    if not counts:
        return []
    setting_count = pluralize_count(max(setting_count for setting_count, _ in counts), "setting")
    run_count = pluralize_count(max(run_count for _, run_count in counts), "run")
    qualifier = "up to " if len(counts) > 1 else ""
    return [f"Tried on validation before the test: {qualifier}{setting_count} in {run_count}."]

"""Formatting of stress test results: the range of each corruption in which no degradation was observed."""

from collections.abc import Sequence
from dataclasses import dataclass

from fairad.validation.requirements import format_percentage
from fairad.validation.rows import Row


@dataclass(frozen=True)
class CorruptionScale:
    """How the levels of one corruption are described. `identity_level` leaves the image unchanged."""

    identity_level: float
    description_template: str
    axis_label: str

    def format_levels(self, *levels: float) -> str:
        return self.description_template.format(" to ".join(f"{level:g}" for level in levels))


CORRUPTION_SCALES = {
    "brightness": CorruptionScale(1, "{} times the brightness", "factor"),
    "contrast": CorruptionScale(1, "{} times the contrast", "factor"),
    "defocus": CorruptionScale(0, "a blur of {}% of the side", "blur, % of the side"),
    "noise": CorruptionScale(0, "noise of {}% of white", "% of white"),
    "jpeg": CorruptionScale(100, "JPEG quality {}", "quality"),
    "shift": CorruptionScale(0, "a shift of {} pixels", "pixels"),
    "turn": CorruptionScale(0, "a turn of {}°", "degrees"),
}
STRESS_TOLERANCE_NOTE = (
    "Degradation means a rate more than 5 points worse than on the original images, or than expected. "
    "These are point estimates with no significance test: they do not show that the model is robust."
)


def format_stress_results(rows: Sequence[Row]) -> list[str]:
    """Return one sentence per corruption, from one run's rows of `stress_summary`."""
    sentences = []
    for condition, scale in CORRUPTION_SCALES.items():
        condition_rows = [row for row in rows if row["condition"] == condition and row["accepted"]]
        if condition_rows:
            sentences.append(_format_corruption_result(scale, condition_rows))
    return sentences


def _format_corruption_result(scale: CorruptionScale, rows: list[Row]) -> str:
    rows = sorted(rows, key=lambda row: abs(row["level"] - scale.identity_level))
    lower_rows = [row for row in rows if row["level"] < scale.identity_level]
    higher_rows = [row for row in rows if row["level"] > scale.identity_level]
    tolerated_levels = []
    failures = []
    for direction_rows in filter(None, [lower_rows, higher_rows]):
        tolerated_level = scale.identity_level
        for row in direction_rows:
            if not (row["keeps_false_alarms"] and row["keeps_recall"]):
                failures.append(f"{scale.format_levels(row['level'])} ({_format_degraded_rates(row)})")
                break
            tolerated_level = row["level"]
        tolerated_levels.append(tolerated_level)

    clauses = []
    if set(tolerated_levels) != {scale.identity_level}:
        clauses.append(f"no degradation was observed {_format_level_range(scale, tolerated_levels)}")
    if failures:
        clauses.append(f"degradation was observed at {' and at '.join(failures)}")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _format_level_range(scale: CorruptionScale, levels: list[float]) -> str:
    if len(levels) > 1:
        preposition = "from"
    elif levels[0] < scale.identity_level:
        preposition = "down to"
    else:
        preposition = "up to"
    return f"{preposition} {scale.format_levels(*levels)}"


def _format_degraded_rates(row: Row) -> str:
    descriptions = []
    if not row["keeps_false_alarms"]:
        descriptions.append(f"{format_percentage(row['false_alarm_rate'])} false alarms")
    if not row["keeps_recall"]:
        descriptions.append(f"recall {format_percentage(row['recall'])}")
    return ", ".join(descriptions)

"""Parsing of the user's limits, and formatting of requirements and error rates for line engineers."""

from fairad.runtime.arguments import Rate, parse_optional_rate, validate_max_latency
from fairad.validation.rows import Row
from fairad_schemas.errors import pluralize_count
from fairad_schemas.profiles import Latency, Machine, format_milliseconds
from fairad_warehouse.gate import RequirementLimits

_ERROR_NAME_BY_REQUIREMENT = {"false_alarms": "false alarms", "escapes": "escapes"}
_CLASS_NAME_BY_REQUIREMENT = {"false_alarms": "good", "escapes": "defective"}


def parse_requirement_limits(
    max_false_alarms: Rate | None, max_escapes: Rate | None, max_latency: float | None
) -> RequirementLimits:
    max_fpr = parse_optional_rate(max_false_alarms, "--max-false-alarms")
    max_fnr = parse_optional_rate(max_escapes, "--max-escapes")
    return RequirementLimits(max_fpr, max_fnr, validate_max_latency(max_latency))


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def format_requirement_result(row: Row) -> str:
    """Describe a row of `requirements`: whether the limit is met, on which evidence, and what would show it."""
    if row["requirement"] == "latency":
        sentences = [f"At most {row['limit']:g} ms per image: {row['answer']}.", _describe_latency_evidence(row)]
    else:
        limit = f"{format_percentage(row['limit'])} {_ERROR_NAME_BY_REQUIREMENT[row['requirement']]}"
        sentences = [f"At most {limit}: {row['answer']}.", _describe_evidence(row)]
    if row["answer"] == "met" and row["thresholds_tried"]:
        model_count = pluralize_count(row["models_tried"], "model")
        threshold_count = pluralize_count(row["thresholds_tried"], "threshold")
        sentences.append(f"Tried on these images: {model_count}, {threshold_count}.")
    if corrections := describe_label_corrections(row):
        sentences.append(corrections)
    if row["needs_review"]:
        sentences.append(f"It is met only with these changes. {format_review_hint(row['evidence_run'])}")
    if row["retired_tests"]:
        sentences.append(f"Retired tests are not counted ({'; '.join(row['retired_tests'])}).")
    return " ".join(sentences)


def describe_label_corrections(row: Row) -> str:
    """Describe the columns of `label_corrections` in `row`. Return an empty string if nothing was changed."""
    changes = []
    if row["to_normal"] or row["to_anomalous"]:
        label_count = pluralize_count(row["to_normal"] + row["to_anomalous"], "label")
        changes.append(f"{label_count} ({row['to_normal']:,} to good, {row['to_anomalous']:,} to defective)")
    if row["omitted_errors"]:
        changes.append(f"{pluralize_count(row['omitted_errors'], 'misjudged image')} omitted")
    sign_off = f", signed off by {row['reviewer']}" if row["reviewer"] else ""
    return f"Changed after scores were seen: {' and '.join(changes)}{sign_off}." if changes else ""


def format_review_hint(run_id: str) -> str:
    return f"Confirm it on new parts, or sign the changes off with `fairad review {run_id[:8]} --by NAME`."


def _describe_latency_evidence(row: Row) -> str:
    if row["answer"] == "not shown":
        if row["retirement_reason"] or row["rejected_run"]:
            return _describe_unusable_evidence(row)
        return "No latency that includes the resize is stored for it. `fairad test` measures one for a detector."
    latency = format_milliseconds(row["latency_ms"])
    if row["machine"]:
        latency = str(Latency(milliseconds=row["latency_ms"], machine=Machine.model_validate_json(row["machine"])))
    source = {"fit": "its fit", "onnx": "the ONNX graph of its fit", "test": f"run {row['evidence_run'][:8]}"}
    return f"The slowest measurement is {latency}, in {source[row['basis']]}."


def _describe_evidence(row: Row) -> str:
    if row["answer"] == "not shown" and row["parts_needed"] is None and not row["needs_review"]:
        return _describe_unusable_evidence(row)
    class_name = _CLASS_NAME_BY_REQUIREMENT[row["requirement"]]
    required_count = row["parts_needed"]
    if row["rate"] is None:
        return f"Showing it takes a test on {required_count:,} {class_name} parts, with none misjudged."
    basis = "tested" if row["basis"] == "test" else "cross-fitted"
    source = "" if row["evidence_run"] == row["run_id"] else f" in run {row['evidence_run'][:8]}"
    rate = format_percentage(row["rate"])
    message = f"Of {row['parts']:,} {basis} {class_name} parts{source}, {rate} were misjudged."
    if required_count:
        message += f" Showing it takes {required_count:,} more, with none misjudged."
    return message


def _describe_unusable_evidence(row: Row) -> str:
    if row["retirement_reason"]:
        return f"It is retired ({row['retirement_reason']})."
    if row["rejected_run"] == row["run_id"]:
        return "The run fails the gate."
    if row["rejected_run"]:
        return f"Its test {row['rejected_run'][:8]} fails the gate. Repeat that test, or retire it."
    if row["unlinked"]:
        return "Near-duplicates were not grouped, so the number of separate parts is unknown."
    return f"Run {row['evidence_run'][:8]} tested the model with another fit or threshold. Test this one too."


def format_test_error_rates(false_alarms: Row, recall: Row) -> str:
    """Describe the `false_alarm_rate` and `recall` rows of `metrics` as errors per 1,000 parts."""
    fpr = _format_per_thousand(false_alarms["value"])
    fpr_low = _format_per_thousand(false_alarms["ci_low"])
    fpr_high = _format_per_thousand(false_alarms["ci_high"])
    fnr = _format_per_thousand(1 - recall["value"])
    fnr_low = _format_per_thousand(1 - recall["ci_high"])
    fnr_high = _format_per_thousand(1 - recall["ci_low"])
    return (
        f"Of 1,000 good parts about {fpr} are rejected (between {fpr_low} and {fpr_high}); "
        f"of 1,000 defective ones about {fnr} escape (between {fnr_low} and {fnr_high})."
    )


def format_fpr_guarantee(fit: Row) -> str:
    """Describe the false positive rate guarantee in a row of `fit_summary`. Cross-fitting makes it approximate."""
    target_fpr = fit["promised_false_alarm_rate"]
    upper_bound = fit["false_alarm_upper_bound"]
    return (
        f"Of 1,000 good parts at most about {_format_per_thousand(target_fpr)} are rejected "
        f"({format_percentage(target_fpr)}, on average), and with about 95% confidence "
        f"at most {_format_per_thousand(upper_bound)} ({format_percentage(upper_bound)})."
    )


def _format_per_thousand(fraction: float) -> str:
    if 0 < fraction < 0.001:  # a positive rate must not be rounded to 0
        return f"{1000 * fraction:.1g}"
    return f"{1000 * fraction:,.0f}"

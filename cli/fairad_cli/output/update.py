"""Print the result of `update`."""

from rich.text import Text

from fairad import RegressionCase, UpdateResult
from fairad.validation.requirements import format_fpr_guarantee
from fairad_cli.output.suggestions import format_command, format_retire_command
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.errors import pluralize_count
from fairad_schemas.model_names import format_version_label


def print_update_result(result: UpdateResult) -> None:
    for fit in result.summary.to_pylist():
        note = " · nothing new, so no new version" if result.outcomes[0].status == "cached" else ""
        print_text(f"{fit['label']} · {fit['model']}{note}", "bold")
        if not fit["accepted"]:
            return
        print_text(f"The threshold is {fit['threshold']:.4g}. {format_fpr_guarantee(fit)}\n")
    if result.regression_cases:
        header = ["regression case", "score", "before", "now", "caught from --false-alarms"]
        print_table(header, map(_build_case_row, result.regression_cases))
        print_text()


def format_next_steps(result: UpdateResult) -> list[str]:
    version = result.version
    if version is None:
        return []
    rollback = f"To roll back: {format_retire_command(result.warehouse, version.label)}"
    if lost_cases := result.lost_cases:
        lines = [f"{version.label} misses {pluralize_count(len(lost_cases), 'defect')} that the old version caught."]
        if all(case.min_false_alarms for case in lost_cases):
            rate = _format_rate(max(case.min_false_alarms or 0 for case in lost_cases))
            lines.append(f"To lower the threshold, repeat this command with --false-alarms {rate}")
        return [*lines, rollback]
    if not result.ok:
        return [rollback]
    if version.predecessor is None:
        return [f"Next: {format_command(result.warehouse, 'test', version.label, 'DATA')}"]
    old_label = format_version_label(version.name, version.predecessor)
    return [f"Next: {format_command(result.warehouse, 'diff', old_label, version.label, 'DATA')}"]


def _build_case_row(case: RegressionCase) -> list[str | Text]:
    style = "green" if case.caught else "bold red" if case.caught_before else "yellow"
    return [
        case.path,
        f"{case.score:.4g}",
        "caught" if case.caught_before else "escaped",
        Text("caught" if case.caught else "escapes", style),
        _format_rate(case.min_false_alarms) if case.min_false_alarms else "none",
    ]


def _format_rate(rate: float) -> str:
    return f"{100 * rate:.4g}%"

"""Print the result of `merge`."""

from fairad import MergeResult
from fairad_cli.output.gate import print_verdict
from fairad_cli.output.terminal import print_text
from fairad_schemas.errors import format_truncated_list, pluralize_count


def print_merge_result(result: MergeResult) -> None:
    if result.verdict is None:
        _print_conflicts(result)
    else:
        print_text(_describe_copies(result))
        print_verdict(result.verdict)


def _print_conflicts(result: MergeResult) -> None:
    for conflict in result.conflicts:
        print_text(f"Conflict ({conflict.kind}): {conflict.description}", "bold")
        for index, resolution in enumerate(conflict.resolutions):
            print_text(f"  {'Or: ' if index else ''}{resolution.description}{':' if resolution.commands else '.'}")
            for command in resolution.commands:
                print_text(f"    {command}")
        print_text()
    conflict_count = pluralize_count(len(result.conflicts), "conflict")
    print_text(f"Nothing was merged, because of {conflict_count}. Follow the steps above, and merge again.", "bold red")


def _describe_copies(result: MergeResult) -> str:
    if not (result.run_ids or result.fit_ids or result.versions or result.record_count):
        return "There is nothing new to merge."
    text = f"Merged {pluralize_count(len(result.run_ids), 'run')} and {pluralize_count(len(result.fit_ids), 'fit')}"
    if result.versions:
        text += f", with {format_truncated_list(result.versions)}"
    return f"{text}. New requests, decisions and audits: {result.record_count:,}."

"""Print the result of `prune`."""

from rich.filesize import decimal

from fairad import PruneResult
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.errors import pluralize_count


def print_prune_summary(result: PruneResult) -> None:
    if not result.file_count:
        print_text("There is nothing to delete. A model's weights and maps are pruned after `fairad retire`.")
    elif result.is_deleted:
        print_text(f"Deleted {describe_prune_total(result)}.")
    else:
        print_text(f"Nothing was deleted. `fairad prune --yes` would delete {describe_prune_total(result)}.")


def print_prune_entries(result: PruneResult) -> None:
    entries = result.entries.to_pylist()
    rows = [
        (entry["description"], entry["directory"], entry["file_count"], decimal(entry["bytes"]))
        for entry in entries
        if entry["kept_reason"] is None
    ]
    if rows:
        print_table(("what", "in", "files", "size"), rows)
    for entry in entries:
        if reason := entry["kept_reason"]:
            print_text(f"Keeping {entry['directory']} ({entry['description']}, {decimal(entry['bytes'])}): {reason}.")


def describe_prune_total(result: PruneResult) -> str:
    return f"{pluralize_count(result.file_count, 'file')} ({decimal(result.byte_count)})"

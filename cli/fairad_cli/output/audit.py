"""Print the result of `audit`."""

from collections import Counter
from pathlib import Path

from fairad import Audit
from fairad_cli.output.terminal import print_table, print_text
from fairad_schemas.audits import AuditGroup, CategoryAudit
from fairad_schemas.errors import format_truncated_list, pluralize_count

_MAX_LISTED_GROUPS = 12
_MAX_LISTED_IMAGES = 3


def print_audit(audit: Audit, groups_file: Path | None) -> None:
    for category_audit in audit.categories:
        _print_category_audit(category_audit, audit.contact_sheets.get(category_audit.category))

    conflicts = [group for category_audit in audit.categories for group in category_audit.conflicting_groups]
    leaking_count = sum(len(group.partitions) > 1 for group in conflicts)
    mislabeled_count = sum(group.has_conflicting_labels for group in conflicts)
    if conflicts:
        message = f"Groups that span partitions: {leaking_count}. Groups with two labels: {mislabeled_count}."
        print_text(message, "bold red")
    else:
        print_text("No group spans two partitions or carries two labels.", "bold green")

    if groups_file:
        print_text(f"The groups are in {groups_file}; `fairad run --groups` keeps each in one partition.")
    elif leaking_count:
        print_text("Write the groups with --out FILE, and `fairad run --groups FILE` keeps each in one partition.")


def _print_category_audit(audit: CategoryAudit, contact_sheet: Path | None) -> None:
    print_text(audit.category, "bold")
    print_text(_format_link_summary(audit))
    print_text(
        f"Fine detail usually agrees by {audit.usual_agreement:.2f} here; a link needs {audit.agreement_limit:.2f}.",
        "dim",
    )
    conflicts = audit.conflicting_groups
    if conflicts:
        print_text()
        rows = [(group.conflict_description, _format_members(group)) for group in conflicts[:_MAX_LISTED_GROUPS]]
        print_table(("problem", "images"), rows)
        omitted_count = len(conflicts) - len(rows)
        if omitted_count:
            print_text(
                f"and {pluralize_count(omitted_count, 'more group')}; audit.json, beside the contact sheet, lists all"
            )
    if contact_sheet:
        print_text(f"\nLook at the groups: {contact_sheet}")
    print_text()


def _format_link_summary(audit: CategoryAudit) -> str:
    summary = f"{len(audit.linked_images)} of {audit.images} images are linked to another"
    if not audit.links:
        return summary
    link_counts = Counter(link.kind for link in audit.links)
    breakdown = ", ".join(f"{count} by {link_type}" for link_type, count in link_counts.items())
    return f"{summary} (links: {breakdown})"


def _format_members(group: AuditGroup) -> str:
    labels = [f"{member.path} ({member.partition})" for member in group.members]
    return format_truncated_list(labels, _MAX_LISTED_IMAGES)

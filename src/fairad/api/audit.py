"""`fairad.audit`."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from fairad.data.dataset import DataSource
from fairad.data.hashed_manifest import build_hashed_manifest
from fairad.data.manifest import format_unlabeled_hint
from fairad.leakage.category_audit import Audit, run_category_audit
from fairad.leakage.groups import group_by_audit_links
from fairad.runtime.arguments import PathLike, to_optional_path
from fairad.runtime.config import Overrides, get_section_keys, load_settings
from fairad.runtime.output_files import validate_file_suffix
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import InputError, raise_if_errors
from fairad_schemas.protocols import InspectionProtocol
from fairad_schemas.settings import AuditSettings
from fairad_warehouse.audits import get_contact_sheet_path
from fairad_warehouse.files import compute_file_sha256, write_text_atomically
from fairad_warehouse.snapshot import refresh_snapshot
from fairad_warehouse.store import Warehouse
from fairad_warehouse.tabular import format_csv


def audit(
    data: PathLike,
    *,
    out: PathLike | None = None,
    settings: Overrides = (),
    config: PathLike | None = None,
    warehouse: PathLike | None = None,
    categories: str | Sequence[str] = (),
    layout: str | None = None,
    good: str | Sequence[str] = (),
    bad: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
) -> Audit:
    """Group the duplicate and near-duplicate images of each category, and store the result.

    Args:
        data: A dataset directory or table.
        out: A CSV file to write the groups to, for `run(groups=...)`.
        settings: Setting overrides, such as `{"audit.margin": 0.4}`.
        config: A TOML file of settings.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
        categories: The categories to read. Default: all.
        layout: `folders`, `table`, `visa` or `realiad`. Default: detected.
        good: Directory names, labels or glob patterns of normal images.
        bad: Directory names, labels or glob patterns of anomalous images.
        skip: Directory names, labels or glob patterns of files to ignore.

    Returns:
        The links, groups and contact sheet of each category.

    Raises:
        InputError: An argument or the dataset is invalid, or `out` has content that no audit wrote.
    """
    store = Warehouse(warehouse)
    if out is not None:
        _validate_output_file(Path(out), store)
    section_keys = get_section_keys(audit=AuditSettings, protocol=InspectionProtocol)
    sections = load_settings(section_keys, to_optional_path(config), settings, ignored_sections=None)
    audit_settings = AuditSettings.parse_section(sections["audit"], "audit")
    protocol = InspectionProtocol.from_overrides(sections["protocol"])
    dataset = DataSource(data, categories, layout, good, bad, skip).load_dataset()
    for category in dataset.categories:
        raise_if_errors(category.name, category.problems, format_unlabeled_hint(category))

    category_audits = []
    group_rows = []
    contact_sheets = {}
    for category in dataset.categories:
        category_audit = run_category_audit(build_hashed_manifest(category), audit_settings, protocol, store)
        category_audits.append(category_audit)
        category_column = {"category": category.name} if len(dataset.categories) > 1 else {}
        group_by_path = group_by_audit_links(category.samples, category_audit.links)
        group_rows += [{"path": path, "group": group} | category_column for path, group in group_by_path.items()]
        if category_audit.groups:
            contact_sheets[category.name] = get_contact_sheet_path(store, category_audit.contents)
    if store.staging_directory.is_dir():  # the audit may change the verdicts of stored runs
        refresh_snapshot(store)

    groups = pa.Table.from_pylist(group_rows)
    if out is not None:
        _validate_output_file(Path(out), store)  # it may have been edited during the audit
        csv_text = format_csv(groups)
        write_text_atomically(_get_checksum_marker_path(store, compute_text_digest(csv_text)), "")
        write_text_atomically(Path(out), csv_text)
    return Audit(category_audits, groups, contact_sheets)


def _get_checksum_marker_path(warehouse: Warehouse, sha256: str) -> Path:
    """Return the path of the empty file that records that an audit wrote a table with this checksum."""
    return warehouse.audits_directory / "written" / sha256


def _validate_output_file(file: Path, warehouse: Warehouse) -> None:
    """Refuse to overwrite a manually edited table. It has the same columns, so only the checksum identifies it."""
    validate_file_suffix(file, "--out", (".csv",))
    is_empty = not file.exists() or not file.stat().st_size
    if not is_empty and not _get_checksum_marker_path(warehouse, compute_file_sha256(file)).exists():
        raise InputError(
            f"--out: {file} has content that this command did not write; specify another file, or delete it."
        )

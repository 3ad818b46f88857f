"""Storage of audits, each under the digest of the images that it covers."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import pyarrow as pa
from pydantic import ValidationError

from fairad_schemas.audits import CategoryAudit
from fairad_schemas.digests import compute_rows_digest
from fairad_schemas.errors import RunError
from fairad_warehouse.files import write_text_atomically
from fairad_warehouse.store import Warehouse

_AUDIT_FILE_NAME = "audit.json"
_AUDITS_SCHEMA = pa.schema({"contents": pa.string(), "category": pa.string(), "images": pa.int64()})
_AUDITED_IMAGES_SCHEMA = pa.schema({"contents": pa.string(), "image_hashes": pa.list_(pa.string())})
_AUDIT_LINKS_SCHEMA = pa.schema(dict.fromkeys(("contents", "part", "path", "content_sha256"), pa.string()))


def compute_contents_digest(paths_and_hashes: Iterable[tuple[str, str]]) -> str:
    return compute_rows_digest(sorted(paths_and_hashes))


def get_contact_sheet_path(warehouse: Warehouse, contents_digest: str) -> Path:
    return warehouse.audits_directory / contents_digest / "contact-sheet.jpg"


def save_audit(warehouse: Warehouse, audit: CategoryAudit) -> None:
    write_text_atomically(_get_audit_path(warehouse, audit.contents), audit.model_dump_json(indent=1) + "\n")


def load_audit(warehouse: Warehouse, contents_digest: str) -> CategoryAudit | None:
    file = _get_audit_path(warehouse, contents_digest)
    return _read_audit(file) if file.exists() else None


def find_covering_audit(warehouse: Warehouse, hash_by_path: Mapping[str, str]) -> CategoryAudit | None:
    """Return the audit of exactly these files, or else the smallest audit that includes them all."""
    if audit := load_audit(warehouse, compute_contents_digest(hash_by_path.items())):
        return audit
    content_hashes = set(hash_by_path.values())
    audits = map(_read_audit, list_audit_files(warehouse))
    covering_audits = (audit for audit in audits if content_hashes.issubset(audit.image_hashes))
    return min(covering_audits, key=lambda audit: audit.images, default=None)


def list_audit_files(warehouse: Warehouse) -> list[Path]:
    return sorted(warehouse.audits_directory.glob(f"*/{_AUDIT_FILE_NAME}"))


def build_audit_tables(warehouse: Warehouse) -> dict[str, pa.Table]:
    """Return `audits` and `audited_images`, with a row per audit, and `audit_links`, with a row per grouped image."""
    audits = [_read_audit(file) for file in list_audit_files(warehouse)]
    link_rows = [
        {
            "contents": audit.contents,
            "part": group.name,
            "path": member.path,
            "content_sha256": audit.content_hashes.get(member.path),
        }
        for audit in audits
        for group in audit.groups
        for member in group.members
    ]
    return {
        "audits": pa.Table.from_pylist([dict(audit) for audit in audits], _AUDITS_SCHEMA),
        "audited_images": pa.Table.from_pylist([dict(audit) for audit in audits], _AUDITED_IMAGES_SCHEMA),
        "audit_links": pa.Table.from_pylist(link_rows, _AUDIT_LINKS_SCHEMA),
    }


def _get_audit_path(warehouse: Warehouse, contents_digest: str) -> Path:
    return warehouse.audits_directory / contents_digest / _AUDIT_FILE_NAME


def _read_audit(file: Path) -> CategoryAudit:
    try:
        return CategoryAudit.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise RunError(f"The audit file {file} is corrupt. Run `fairad audit` again.") from error

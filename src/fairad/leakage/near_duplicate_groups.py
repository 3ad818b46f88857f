"""Group near-duplicates before a test set is sampled, so that all views of a part are in one partition."""

from collections.abc import Mapping
from dataclasses import replace

from fairad.data.hashed_manifest import HashedManifest
from fairad.leakage.groups import apply_groups, group_by_audit_links
from fairad.runtime import progress
from fairad_schemas.audits import CategoryAudit
from fairad_schemas.protocols import InspectionProtocol
from fairad_schemas.settings import AuditSettings
from fairad_warehouse.audits import compute_contents_digest, load_audit
from fairad_warehouse.store import Warehouse


def apply_near_duplicate_groups(
    manifest: HashedManifest,
    protocol: InspectionProtocol,
    warehouse: Warehouse,
    frame_groups: Mapping[str, int] | None = None,
) -> HashedManifest:
    """Return `manifest` with an audit's groups, as if the dataset defined them. Reuse a stored audit of its files."""
    contents_digest = compute_contents_digest((image.path, image.content_sha256) for image in manifest.images)
    audit = load_audit(warehouse, contents_digest) or _run_default_audit(manifest, protocol, warehouse, frame_groups)
    category = apply_groups(manifest.category, group_by_audit_links(manifest.category.samples, audit.links))
    images = [
        replace(image, given_group=sample.group)
        for image, sample in zip(manifest.images, category.samples, strict=True)
    ]
    return replace(manifest, category=category, images=images)


def _run_default_audit(
    manifest: HashedManifest, protocol: InspectionProtocol, warehouse: Warehouse, frame_groups: Mapping[str, int] | None
) -> CategoryAudit:
    from fairad.leakage.category_audit import run_category_audit

    name = manifest.category.name
    progress.print_message(f"{name} has no split and no groups, so its images are audited first, once.")
    return run_category_audit(manifest, AuditSettings(), protocol, warehouse, frame_groups)

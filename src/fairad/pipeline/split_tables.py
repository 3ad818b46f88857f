"""What a run records about its data: the ledger, the dataset's images and the split."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.thresholds import Threshold
from fairad_schemas import tables
from fairad_schemas.digests import compute_rows_digest
from fairad_warehouse.staging import RunTransaction, StageCost


@dataclass(frozen=True)
class SplitManifestRow:
    """A row of `split_manifest`."""

    partition: str
    position: int
    path: str
    is_anomaly: bool
    defect_type: str | None
    group_id: str
    content_sha256: str
    pixel_sha256: str
    height: int
    width: int
    mask_rule: str | None


def write_split_tables(transaction: RunTransaction, data: PreparedCategory, threshold: Threshold | None) -> None:
    """Write the tables that are fixed before any test image is scored."""
    transaction.write_table(tables.inspection.Ledger, data.category.build_ledger())
    image_rows = [vars(image) | {"dropped": image.path in data.leaks} for image in data.manifest.images]
    transaction.write_table(tables.inspection.DatasetImages, image_rows)
    transaction.write_table(tables.inspection.SplitManifest, build_split_manifest(data))
    transaction.write_table(tables.inspection.Thresholds, [threshold] if threshold else [])
    if data.split_result.seen_images:
        transaction.write_table(tables.inspection.SeenImages, data.split_result.seen_images)


def build_split_manifest(data: PreparedCategory) -> list[SplitManifestRow]:
    rows = []
    split = data.split
    for partition, paths in (split.partitions | {"spare": split.spare, "withheld": split.withheld}).items():
        for position, path in enumerate(paths):
            image = data.get_hashed_image(path)
            metadata = data.image_metadata[path]
            row = SplitManifestRow(
                partition=partition,
                position=position,
                path=path,
                is_anomaly=image.is_anomaly,
                defect_type=image.defect_type,
                group_id=data.groups[path],
                content_sha256=image.content_sha256,
                pixel_sha256=metadata.pixel_sha256,
                height=metadata.height,
                width=metadata.width,
                mask_rule=metadata.mask.rule,
            )
            rows.append(row)
    return rows


def publish_run(
    transaction: RunTransaction,
    data: PreparedCategory,
    threshold: Threshold | None,
    context: Mapping[str, Any],
    fit_costs: Sequence[StageCost] = (),
) -> None:
    """Publish the run. `context` is stored outside its identity, and says how to read the dataset again."""
    # The ledger is not part of the identity either, since a new README file changes no result.
    ledger_digest = compute_rows_digest(vars(entry).values() for entry in data.category.build_ledger())
    counts = data.category.annotation_counts
    data_context = {"ledger_digest": ledger_digest, "annotation_counts": asdict(counts) if counts else None}
    transaction.publish_run(
        data.category.dataset,
        {"pooled": data.pooled_categories, **context, **data_context},
        fit_costs,
        threshold=threshold.threshold if threshold else None,
    )

"""`fairad.classify`."""

from collections.abc import Sequence

from fairad.data.classification_dataset import ClassificationSource
from fairad.embeddings.dinov2 import Dinov2Embedder
from fairad.provenance.source_digest import IMAGE_LIBRARIES, compute_source_digest, get_library_versions
from fairad.runtime.arguments import PathLike, ensure_list, to_optional_path
from fairad.runtime.config import Overrides, get_section_keys, load_settings
from fairad.runtime.devices import resolve_devices
from fairad.runtime.results import RunResult, build_run_result, execute_run, log_outcome
from fairad.studies.classification.embedding_variants import EmbeddingVariants
from fairad.studies.classification.grouping import find_exact_duplicates, find_near_duplicate_links, group_records
from fairad.studies.classification.partitions import validate_group_count
from fairad.studies.classification.records import ClassificationRecord, RecordTable, read_records
from fairad.studies.classification.study import (
    ClassificationDesign,
    build_classification_design,
    evaluate_classifiers,
    write_design_tables,
)
from fairad.studies.classification.targets import build_targets
from fairad_schemas.digests import compute_rows_digest, compute_short_digest
from fairad_schemas.identity import RunIdentity
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.settings import ColumnSettings, Dinov2Settings
from fairad_warehouse.staging import RunTransaction
from fairad_warehouse.store import Warehouse

_DETAIL_VIEWS = ("notes", "largest_groups", "target_sizes", "class_results", "unsupported_predictions", "classifiers")


def classify(
    records: PathLike,
    *,
    label: str | None = None,
    period: str | Sequence[str] = (),
    links: str | Sequence[str] = (),
    collection: str | None = None,
    ablations: bool = False,
    embeddings: PathLike | None = None,
    skip: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    settings: Overrides = (),
    config: PathLike | None = None,
    device: str = "auto",
    warehouse: PathLike | None = None,
) -> RunResult:
    """Evaluate classifiers on frozen embeddings, with each group of related records in one partition.

    Args:
        records: A table with an `image` or `embedding` column, or a directory with one subdirectory per class.
        label: The column to predict. Default: `label`.
        period: The date column, or the two columns of the first and the last year. Adds the period as a target.
        links: Columns by which to group records: records with the same value are in the same partition.
        collection: The column of collection names. Adds splits that train on one collection and test on another.
        ablations: Also evaluate four other embeddings.
        embeddings: An `.npy` file with one precomputed embedding for each table row, to use instead of DINOv2.
        skip: Directory names, labels or glob patterns to ignore.
        keep: Directories to accept as classes although their name or size is unusual.
        settings: Setting overrides, such as `{"protocol.min_class": 30}`.
        config: A TOML file of settings.
        device: `auto`, `cpu`, `cuda` or `mps`.
        warehouse: The results directory. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The outcome and metrics of the run, with the gate's verdict.

    Raises:
        InputError: An argument or a record is invalid, or there are too few groups or classes.
    """
    store = Warehouse(warehouse)
    sections = get_section_keys(protocol=ClassificationProtocol, columns=ColumnSettings, dinov2=Dinov2Settings)
    overrides = load_settings(sections, to_optional_path(config), settings)
    column_arguments = {
        "label": label,
        "period": ",".join(ensure_list(period)),
        "link": ensure_list(links),
        "collection": collection,
    }
    column_overrides = overrides["columns"] | {key: value for key, value in column_arguments.items() if value}
    columns = ColumnSettings.parse_section(column_overrides, "columns")
    protocol = ClassificationProtocol.from_overrides(overrides["protocol"], ablations=ablations)
    dinov2_settings = Dinov2Settings.parse_section(overrides["dinov2"], "dinov2")
    weights_file = dinov2_settings.weights
    embedder = Dinov2Embedder(dinov2_settings.size, weights=weights_file, device=resolve_devices(device).torch)

    source = ClassificationSource.from_options(records, skip, keep, embeddings)
    table = read_records(source, columns, protocol)
    duplicates = find_exact_duplicates(table.records)
    distinct_records = [record for record in table.records if record not in duplicates]
    variants = EmbeddingVariants(distinct_records, embedder, source.embeddings_file, protocol, store)
    design = _build_design(distinct_records, duplicates, variants, protocol, table.notes)

    def run_study(transaction: RunTransaction) -> None:
        transaction.run_stage("split", lambda: write_design_tables(transaction, design))
        embeddings_by_variant = variants.compute_variant_embeddings()
        transaction.run_stage("evaluate", lambda: evaluate_classifiers(transaction, design, embeddings_by_variant))
        context = {"data": str(source.data), "weights": str(weights_file.absolute()) if weights_file else None}
        transaction.publish_run(table.name, context, split_seed=protocol.split_seed)

    outcome = execute_run(store, _build_run_identity(design, table, variants), run_study)
    outcomes = [log_outcome(store, outcome)]
    return build_run_result(store, outcomes, "classification_runs", "classification_metrics", _DETAIL_VIEWS)


def _build_design(
    records: list[ClassificationRecord],
    duplicates: dict[ClassificationRecord, str],
    variants: EmbeddingVariants,
    protocol: ClassificationProtocol,
    notes: list[str],
) -> ClassificationDesign:
    # Validate without near-duplicate links first: they cannot fix these errors, and embedding is slow.
    grouped_by_metadata = group_records(records, duplicates, [], protocol)
    validate_group_count(grouped_by_metadata, protocol)
    build_targets(grouped_by_metadata, protocol, notes=[])

    links, effective_protocol = find_near_duplicate_links(records, variants.get_near_duplicate_embeddings(), protocol)
    grouped = group_records(records, duplicates, links, effective_protocol)
    design = build_classification_design(grouped, effective_protocol, notes)
    if effective_protocol != protocol:
        fallback = "were told by fine detail" if effective_protocol.duplicate_detail else "were not looked for"
        design.notes.append(f"These records are too alike for a cosine limit, so near-duplicates {fallback}.")
    return design


def _build_run_identity(design: ClassificationDesign, table: RecordTable, variants: EmbeddingVariants) -> RunIdentity:
    protocol = design.protocol
    implementation = {
        **get_library_versions("fairad", "timm", "torch", *IMAGE_LIBRARIES),
        "run_source": compute_source_digest(__name__),
        "device": variants.reference_embedder.device,
        **variants.get_variant_fingerprints(),
    }
    return RunIdentity.from_protocol(
        protocol,
        dataset_version=design.grouped_records.dataset_version,
        category=table.columns.label,
        model=variants.model_name,
        settings=table.columns.model_dump(mode="json"),
        seed=protocol.split_seed,
        evidence={
            "split_seed": protocol.split_seed,
            "links": compute_rows_digest(row.values() for row in design.build_link_rows()),
            "splits": compute_rows_digest(row.values() for row in design.build_split_rows()),
            "notes": compute_short_digest(table.notes),
        },
        implementation=implementation,
    )

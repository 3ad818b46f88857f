"""Migrate runs of format 1 to the current format, in memory. Only `reader` uses this module.

A run of format 1 contains its fit. After the migration, the id of that fit is the id of the run.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fairad_schemas.identity import FitIdentity, RunIdentity, ThresholdIdentity
from fairad_schemas.metadata import FitMetadata, RunMetadata
from fairad_schemas.protocols import InspectionProtocol

_ADDED_COLUMNS = {
    "runs": ["fit_id"],
    "class_samples": ["group_id"],
    "scores": ["map_change_alone"],
    "pixel_scores": [
        "aupro_05", "seg_true_positives", "seg_false_positives", "oracle_true_positives", "oracle_false_positives",
        "spro", "spro_defects",
    ],
}  # fmt: skip
"""The columns that were added after format 1, by table."""
FORMAT_1_ALTERED_TABLES = tuple(_ADDED_COLUMNS)

_ADDED_EMPTY_TABLES = ("ledger", "seen_images", "fold_images", "painted_scores", "good_looks")
_ADDED_TABLES = {"thresholds", "fits", "fit_images", "held_out_scores", *_ADDED_EMPTY_TABLES}
_FIT_EVIDENCE_TABLE = "fit_evidence"
"""The name of `fit_images` in format 1."""
_BASELINE_CLASS_PATHS = {"patchcore": "fairad.detectors.patchcore:PatchCore", "cae": "fairad.detectors.cae:Cae"}
_ANOMALIB_ADAPTER_CLASS_PATH = "fairad.detectors.anomalib_adapter:AnomalibDetector"
_BASELINE_DEFAULTS: dict[str, dict[str, Any]] = {
    "patchcore": {
        "backbone": "resnet18",
        "layers": ["layer2", "layer3"],
        "input_size": 256,
        "coreset_ratio": 0.1,
        "neighbours": 9,
    },
    "cae": {
        "input_size": 128,
        "crop_size": 128,
        "width": 16,
        "latent_channels": 128,
        "steps": 2500,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "blur_sigma": 4.0,
        "standardise": True,
    },
}
"""An identity of format 1 stores only the settings that differ from these."""


def add_implicit_settings(model_label: str, settings: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return a run's changed settings, with those whose defaults have changed since its format."""
    if format_version == 1 and model_label.startswith("anomalib:"):
        return {"train_steps": 300, "train_batch_size": 8} | settings
    return settings


def migrate_run_metadata(metadata: RunMetadata) -> RunMetadata:
    """Add the evidence keys that format 1 lacks. Raise `ValueError` if the run cannot be migrated."""
    identity = metadata.identity
    if identity.study != InspectionProtocol.study:
        return metadata
    InspectionProtocol.from_parameters(identity.parameters)  # fail here rather than in `migrate_format_1_tables`
    fitting = identity.evidence.get("fitting")
    if fitting not in ("verified", "attested"):
        raise ValueError(f"evidence.fitting must be 'verified' or 'attested', got {fitting!r}")
    evidence = identity.evidence | {"fit_id": metadata.run_id, "checks": ["partition_counts"]}
    migrated_identity = identity.model_copy(update={"evidence": evidence})
    return metadata.model_copy(update={"identity": migrated_identity})


def derive_fit_metadata(run_metadata: RunMetadata) -> FitMetadata:
    """Return the metadata of the fit that a run of format 1 contains.

    The detector's class and arguments come from the identity wherever it has them, since no hash covers the context.
    """
    identity = run_metadata.identity
    detector_context = run_metadata.context.get("detector") or {}
    class_path, arguments = _resolve_detector(identity, detector_context.get("target"))
    device = identity.implementation.get("device")
    fit_identity = FitIdentity(
        category=identity.category,
        model=identity.model,
        seed=identity.seed,
        implementation=identity.implementation,
        fitting=identity.evidence["fitting"],
        fit_images="",
        held_out_images="",
        detector=class_path,
        arguments=arguments,
        importable=detector_context.get("importable", False),
        preprocessing={
            "input_size": detector_context.get("input_size"),
            "white_level": run_metadata.context.get("white_level"),
        },
        device=None if device == "auto" else device,  # format 1 did not record what "auto" resolved to
    )
    return FitMetadata(
        format_version=1,
        fit_id=run_metadata.run_id,
        published_at=run_metadata.published_at,
        identity=fit_identity,
        files=run_metadata.files,
    )


def get_format_1_schemas(current_schemas: Mapping[str, pa.Schema]) -> dict[str, pa.Schema]:
    """Return the schemas that a run of format 1 stores, given the current schemas of its study and of fits."""
    schemas = {name: current_schemas[name] for name in current_schemas.keys() - _ADDED_TABLES}
    for name in _ADDED_COLUMNS.keys() & current_schemas.keys():
        columns = [column for column in current_schemas[name] if column.name not in _ADDED_COLUMNS[name]]
        schemas[name] = pa.schema(columns)
    if "fit_images" in current_schemas:
        schemas[_FIT_EVIDENCE_TABLE] = current_schemas["fit_images"].set(0, pa.field("run_id", pa.string()))
    return schemas


def migrate_format_1_tables(
    stored_tables: Mapping[str, pa.Table], run_metadata: RunMetadata, current_schemas: Mapping[str, pa.Schema]
) -> dict[str, pa.Table]:
    """Return the run's tables, and those of its fit, with the current schemas."""
    tables = dict(stored_tables)
    fit_id = run_metadata.identity.fit_id
    runs = tables["runs"]
    tables["runs"] = runs.append_column("fit_id", pa.array([fit_id] * len(runs), pa.string()))
    if "class_samples" in tables:
        samples = tables["class_samples"]
        tables["class_samples"] = samples.append_column("group_id", samples["content_sha256"])
    if fit_id is None:
        return tables

    for name in ("scores", "pixel_scores"):
        for column_name in _ADDED_COLUMNS[name]:
            column = current_schemas[name].field(column_name)
            tables[name] = tables[name].append_column(column, pa.nulls(len(tables[name]), column.type))
    validation_scores = tables["scores"].filter(pc.field("partition") == "validation")
    held_out_scores = validation_scores.select(["run_id", "position", "path", "score"])
    tables["held_out_scores"] = held_out_scores.rename_columns(current_schemas["held_out_scores"].names)
    tables["fit_images"] = tables.pop(_FIT_EVIDENCE_TABLE).rename_columns(current_schemas["fit_images"].names)

    freeze_row: dict[str, Any] = next(iter(tables["freezes"].to_pylist()), {})
    fit_row = freeze_row | dict(derive_fit_metadata(run_metadata).identity) | {"fit_id": fit_id}
    tables["fits"] = pa.Table.from_pylist([fit_row], current_schemas["fits"])
    threshold_rows = _build_threshold_rows(runs, run_metadata.identity, fit_id)
    tables["thresholds"] = pa.Table.from_pylist(threshold_rows, current_schemas["thresholds"])
    return tables | {name: current_schemas[name].empty_table() for name in _ADDED_EMPTY_TABLES}


def _resolve_detector(identity: RunIdentity, context_class_path: str | None) -> tuple[str | None, dict[str, Any]]:
    """Return the detector's class path and constructor arguments."""
    if identity.evidence["fitting"] == "attested":
        return None, {}
    model_name, _, _ = identity.model.partition("[")
    if model_name in _BASELINE_CLASS_PATHS:
        overrides = {key: value for key, value in identity.settings.items() if key != "weights"}
        return _BASELINE_CLASS_PATHS[model_name], _BASELINE_DEFAULTS[model_name] | overrides
    if model_name.startswith("anomalib:"):
        return _ANOMALIB_ADAPTER_CLASS_PATH, {"name": model_name.removeprefix("anomalib:"), **identity.settings}
    class_path = model_name if ":" in model_name else context_class_path
    return class_path, identity.settings


def _build_threshold_rows(runs: pa.Table, identity: RunIdentity, fit_id: str) -> list[dict[str, Any]]:
    rule, level = InspectionProtocol.from_parameters(identity.parameters).threshold_rule
    threshold_identity = ThresholdIdentity(fit_id=fit_id, rule=rule, level=level)
    return [
        {"run_id": fit_id, "threshold_id": threshold_identity.id, "threshold": threshold, **dict(threshold_identity)}
        for threshold in runs["threshold"].drop_null().to_pylist()
    ]

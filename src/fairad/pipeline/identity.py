"""Build the identities of fits and runs: everything that can change a result, and nothing else."""

from dataclasses import asdict
from typing import Any

from fairad.data.splitters.group_kfold import select_fold_training_paths
from fairad.detectors.preprocessing import Preprocessing
from fairad.detectors.spec import DetectorSpec
from fairad.metrics import pixel
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.pipeline.stored_model import StoredModel
from fairad.provenance.source_digest import IMAGE_LIBRARIES, compute_source_digest, get_library_versions
from fairad_schemas.digests import compute_rows_digest, compute_short_digest
from fairad_schemas.identity import FitIdentity, RunEvidence, RunIdentity, format_model_label
from fairad_schemas.protocols import CalibrationProtocol
from fairad_warehouse.files import compute_file_sha256
from fairad_warehouse.reader import StoredRun

_EVALUATION_MODULES = (
    "fairad.pipeline.split_variants",
    "fairad.pipeline.holdout_run",
    "fairad.pipeline.stored_model_run",
    "fairad.pipeline.import_run",
)
_CALIBRATION_MODULES = ("fairad.pipeline.prepare", "fairad.pipeline.cross_fit_run")
_FOLD_MODULES = ("fairad.data.synthetic", "fairad.data.splitters.group_kfold")


def build_fit_identity(data: PreparedCategory, spec: DetectorSpec, seed: int) -> FitIdentity:
    implementation = spec.get_implementation_versions()
    if data.split.folds:
        implementation |= {
            "folds": compute_short_digest(data.split.folds),
            "fold_source": compute_source_digest(*_FOLD_MODULES),
        }
        if data.split.corrections:  # their groups decide which folds train on them
            fold_paths = [select_fold_training_paths(data.split.fit, fold, data.groups) for fold in data.split.folds]
            implementation["fold_training"] = compute_short_digest(fold_paths)
    return FitIdentity(
        category=data.fit_category_name,
        fit_images=data.compute_pixels_digest(data.split.fit),
        held_out_images=data.compute_pixels_digest(data.split.held_out),
        model=spec.label,
        seed=seed,
        fitting="verified",
        detector=spec.factory.class_path,
        arguments=spec.factory.arguments,
        importable=spec.factory.is_importable,
        settings=spec.settings,
        preprocessing=data.build_preprocessing(spec).model_dump(mode="json"),
        device=spec.device,
        code=spec.user_code.hashes if spec.user_code else {},
        named_files=spec.referenced_file_hashes,
        opened_files=spec.user_code.opened_file_hashes if spec.user_code else {},
        implementation=implementation,
    )


def build_attested_fit_identity(data: PreparedCategory, name: str, seed: int, held_out_digest: str) -> FitIdentity:
    """Identify a model that was fitted elsewhere by `held_out_digest`, which covers its validation outputs."""
    return FitIdentity(
        category=data.fit_category_name,
        fit_images=data.compute_pixels_digest(data.split.fit),
        held_out_images=data.compute_pixels_digest(data.split.validation),
        model=name,
        seed=seed,
        fitting="attested",
        implementation={"held_out_answers": held_out_digest},
    )


def get_evaluation_versions() -> dict[str, str]:
    """Return the versions of the evaluation code and its libraries in this process."""
    return get_library_versions("fairad", *IMAGE_LIBRARIES) | {
        "metric_code": pixel.PIXEL_METRICS_VERSION,
        "run_source": compute_source_digest(*_EVALUATION_MODULES),
    }


def build_run_identity(
    data: PreparedCategory,
    fit: FitIdentity,
    changed_settings: dict[str, Any],
    has_threshold: bool = True,
    submission_digest: str | None = None,
) -> RunIdentity:
    """Identify a run of `run` or `import`. `submission_digest` covers imported test scores and maps."""
    protocol = data.protocol
    implementation = fit.implementation | get_evaluation_versions()
    if submission_digest:
        implementation["submission"] = submission_digest
    evidence = _build_data_evidence(data, fit)
    scoring_parameters = {
        name: value for name, value in protocol.to_parameters().items() if name not in protocol.THRESHOLD_PARAMETERS
    }
    scoring_digest = compute_short_digest([fit.id, data.manifest.version, evidence, scoring_parameters, implementation])
    evidence |= {
        "fit_id": fit.id,
        "train_normal": len(data.split.fit),
        "val_normal": len(data.split.validation),
        "test_total": len(data.split.test),
        "threshold_method": protocol.threshold_rule[0],
        "threshold_source": "normal_validation" if has_threshold else "none",
        "scoring": scoring_digest,
    }
    return RunIdentity.from_protocol(
        protocol,
        dataset_version=data.manifest.version,
        category=data.category.name,
        model=fit.model,
        settings=changed_settings,
        seed=fit.seed,
        implementation=implementation,
        evidence=evidence,
    )


def build_calibration_identity(
    data: PreparedCategory, fit: FitIdentity, changed_settings: dict[str, Any], protocol: CalibrationProtocol
) -> RunIdentity:
    """Identify a run of `fit` or `update`, which has a threshold but no test set."""
    versions = get_library_versions("fairad", *IMAGE_LIBRARIES)
    versions["run_source"] = compute_source_digest(*_CALIBRATION_MODULES)
    evidence = _build_data_evidence(data, fit)
    evidence |= {"fit_id": fit.id, "threshold_source": "cross_fit"}
    if data.split_result.updated_run_id:
        evidence["updated_run"] = data.split_result.updated_run_id
    return RunIdentity.from_protocol(
        protocol,
        dataset_version=data.manifest.version,
        category=fit.category,
        model=fit.model,
        settings=changed_settings,
        seed=fit.seed,
        implementation=fit.implementation | versions,
        evidence=evidence,
    )


def build_stored_model_identity(
    data: PreparedCategory, model: StoredModel, device: str, stressed_run: StoredRun | None = None
) -> RunIdentity:
    """Identify a run of `test`, or of `stress` if `stressed_run` is given."""
    source = model.run.require_metadata().identity
    is_manual = model.threshold.rule == "by_hand"
    evidence = _build_data_evidence(data, model.identity)
    evidence |= {
        "tested_run": model.run.id,
        "model_sha256": model.fit.read_table("fits")["model_sha256"][0].as_py(),
        "tested_threshold": asdict(model.threshold),
        "threshold_source": "by_hand" if is_manual else source.evidence["threshold_source"],
        "expected_false_alarm_rate": model.read_expected_fpr(),
        "seen_images": compute_rows_digest(
            (image.pixel_sha256, image.given_group) for image in data.split_result.seen_images
        ),
        "left_out": compute_rows_digest([path] for path in data.leaks),
    }
    if stressed_run:
        evidence["stressed_run"] = stressed_run.id
        label = stressed_run.require_metadata().identity.model
    else:
        overrides = {"threshold": model.threshold.threshold} if is_manual else {}
        name = model.version.label if model.version else f"{source.model}@{model.run.id[:8]}"
        label = format_model_label(name, overrides)
    return RunIdentity.from_protocol(
        data.protocol,
        dataset_version=data.manifest.version,
        category=data.category.name,
        model=label,
        settings=source.settings,
        seed=source.seed,
        implementation=source.implementation | get_evaluation_versions() | {"device": device},
        evidence=evidence,
    )


def _build_data_evidence(data: PreparedCategory, fit: FitIdentity) -> RunEvidence:
    downscale_factor = None
    if fit.fitting == "verified":
        preprocessing = Preprocessing.model_validate(fit.preprocessing)
        downscale_factor = round(preprocessing.compute_downscale_factor(data.median_shape), 2)
    digests = data.split.digests
    return {
        "fit_digest": digests["fit_digest"],
        "validation_digest": digests["validation_digest"],
        "test_digest": digests["test_digest"],
        "image_facts": data.metadata_digest,
        "fitting": fit.fitting,
        "checks": list(data.required_checks),
        "split_seed": data.protocol.split_seed,
        "own_data": data.is_own_data,
        "shrinkage": downscale_factor,
        "defect_width": data.median_defect_width,
        "loco_config": compute_file_sha256(data.loco_config_file) if data.loco_config_file else None,
    }

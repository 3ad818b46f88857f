"""Write the model card, the `README.md` of an exported detector."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from fairad.data.previews import PREVIEWS_FILENAME, read_available_previews
from fairad.data.region import ImageShape
from fairad.deploy.image_size import count_image_shapes
from fairad.deploy.onnx.metadata import OnnxMetadata
from fairad.pipeline.stored_model import StoredModel
from fairad.validation.model_evidence import ModelEvidence
from fairad.validation.profiles import describe_augmentation
from fairad.validation.requirements import format_fpr_guarantee, format_percentage
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.export_record import ONNX_FILE, ExportRecord
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.tabular import escape_control_characters, escape_markdown

_MODEL_CARD_FILE = "README.md"
_PREVIEW_DIRECTORY = "pictures"
_MAX_PREVIEWS_PER_LABEL = 4


@dataclass(frozen=True)
class _Preview:
    label: str
    path: str


def write_model_card(
    model: StoredModel,
    metadata: OnnxMetadata,
    portable_shape: ImageShape | None,
    record: ExportRecord,
    evidence: ModelEvidence,
    catalog: Catalog,
    output_directory: Path,
    include_previews: bool,
) -> None:
    run = model.run
    identity = run.require_metadata().identity
    manifest = run.read_table("split_manifest").to_pylist()
    partition_sizes = Counter(row["partition"] for row in manifest)
    is_manual_threshold = model.threshold.rule == "by_hand"
    profile = model.fit.read_profile()

    text = _load_template().render(
        identity=identity,
        run_id=run.id,
        fit_id=model.fit.id,
        record=record,
        onnx_file=ONNX_FILE,
        metadata=metadata,
        is_16_bit=metadata.is_16_bit,
        portable_shape=portable_shape,
        preprocessing=model.preprocessing,
        image_size_range=_format_image_size_range(count_image_shapes(model)),
        threshold=model.threshold.threshold,
        is_manual_threshold=is_manual_threshold,
        fpr_guarantee=None if is_manual_threshold else _describe_expected_fpr(run.id, identity.study, catalog),
        evidence=evidence,
        is_contradicted=evidence.contradicts_fpr(model.threshold.threshold, model.read_expected_fpr()),
        latency=profile.latency or run.read_profile().latency,
        augmentation=describe_augmentation(profile),
        fit_image_count=partition_sizes["fit"],
        validation_image_count=partition_sizes["validation"],
        previews=_copy_previews(run, manifest, output_directory) if include_previews else [],
    )
    (output_directory / _MODEL_CARD_FILE).write_text(text, encoding="utf-8")


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fairad.deploy", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = _escape_inline_text
    return environment.get_template("model_card.md")


def _escape_inline_text(text: str) -> str:
    return escape_markdown(escape_control_characters(text).replace("\n", " "))


def _format_image_size_range(shapes: Iterable[ImageShape]) -> str:
    sizes = sorted((width, height) for height, width in shapes)
    labels = [f"{width}×{height}" for width, height in sizes]
    if len(labels) == 1:
        return labels[0]
    return f"from {labels[0]} to {labels[-1]}"


def _describe_expected_fpr(run_id: str, study: str, catalog: Catalog) -> str:
    if study == "calibration":
        calibration = catalog.query_rows("FROM calibration_runs WHERE run_id = $1", run_id)[0]
        return format_fpr_guarantee(calibration)
    (summary,) = catalog.query_rows("FROM run_summaries WHERE run_id = $1", run_id)
    expected_fpr = format_percentage(summary["expected_false_alarm_rate"])
    image_count = summary["val_normal"]
    return f"From {image_count:,} held-out good images, it is expected to reject {expected_fpr} of good parts."


def _copy_previews(run: StoredRun, manifest: list[dict[str, Any]], output_directory: Path) -> list[_Preview]:
    run.verify_files([PREVIEWS_FILENAME])
    previews = []
    for label, is_anomaly in (("good", False), ("defective", True)):
        image_paths = [row["path"] for row in manifest if row["is_anomaly"] == is_anomaly]
        jpegs = list(read_available_previews(run.directory, image_paths).values())
        for index, jpeg in enumerate(jpegs[:_MAX_PREVIEWS_PER_LABEL]):
            preview = _Preview(label, f"{_PREVIEW_DIRECTORY}/{label}-{index}.jpg")
            (output_directory / _PREVIEW_DIRECTORY).mkdir(exist_ok=True)
            (output_directory / preview.path).write_bytes(jpeg)
            previews.append(preview)
    return previews

"""The record, in an export, of a threshold that the user chose and of the test images evaluated before then."""

from pathlib import Path

from pydantic import ValidationError

from fairad.pipeline.thresholds import create_manual_threshold
from fairad_schemas.errors import RunError
from fairad_schemas.metadata import FileRecord, ManualThreshold, SeenImage, get_utc_now
from fairad_warehouse.export_record import THRESHOLD_FILE
from fairad_warehouse.files import create_file_record
from fairad_warehouse.reader import StoredFit
from fairad_warehouse.store import Warehouse


def record_manual_threshold(warehouse: Warehouse, fit: StoredFit, value: float) -> ManualThreshold:
    from fairad.pipeline.training_overlap import read_seen_images  # slow to import, and `predict` does not need it

    tested_images: set[SeenImage] = set()
    for run in warehouse.list_runs():
        evidence = run.metadata.identity.evidence if run.metadata else {}
        if fit.id in (evidence.get("fit_id"), evidence.get("tested_threshold", {}).get("fit_id")):
            tested_images |= read_seen_images(run, ["test"])
    return ManualThreshold(
        threshold=create_manual_threshold(fit, value).threshold,
        chosen_at=get_utc_now(),
        tested_before=sorted(tested_images, key=str),
    )


def write_manual_threshold(directory: Path, threshold: ManualThreshold) -> FileRecord:
    file = directory / THRESHOLD_FILE
    file.write_text(threshold.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return create_file_record(file)


def read_manual_threshold(directory: Path) -> ManualThreshold | None:
    file = directory / THRESHOLD_FILE
    try:
        return ManualThreshold.model_validate_json(file.read_bytes()) if file.exists() else None
    except ValidationError as error:
        raise RunError(f"{file} is damaged. Export the model again.") from error

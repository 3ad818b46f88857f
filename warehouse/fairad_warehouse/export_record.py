"""Read and write `export.json`, which ties an export's ONNX file and threshold to its run and its parity check."""

from pathlib import Path

from pydantic import ValidationError

from fairad_schemas.errors import RunError
from fairad_schemas.identity import FrozenRecord
from fairad_schemas.metadata import FileRecord
from fairad_schemas.profiles import Latency
from fairad_warehouse.files import create_file_record, read_parquet

ONNX_FILE = "model.onnx"
THRESHOLD_FILE = "threshold.json"

_RECORD_FILE = "export.json"
_PARITY_FILE = "parity.parquet"


class ExportRecord(FrozenRecord):
    run_id: str
    onnx: FileRecord | None = None
    parity: FileRecord | None = None
    threshold_file: FileRecord | None = None
    """That of a manual threshold. Exports of 0.2.0 lack the key."""
    latency: Latency | None = None
    """That of the ONNX file, during the parity check."""
    summary: str
    """The result of the parity check, or the reason why there is no ONNX file."""

    def write_json(self, directory: Path) -> None:
        (directory / _RECORD_FILE).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_export_record(directory: Path) -> ExportRecord | None:
    file = directory / _RECORD_FILE
    if not file.exists():
        return None
    try:
        return ExportRecord.model_validate_json(file.read_bytes())
    except ValidationError as error:
        raise RunError(f"{file} is corrupt. Export the model again.") from error


def verify_exported_threshold(directory: Path, threshold: float) -> None:
    """Raise `RunError` unless `threshold`, which was read from `directory`, is the one that was exported."""
    record = read_export_record(directory)
    file = directory / THRESHOLD_FILE
    file_record = create_file_record(file) if file.exists() else None
    if record is None:
        if file_record or (directory / ONNX_FILE).exists():
            raise RunError(f"{directory / _RECORD_FILE} is missing. Export the model again.")
        return
    is_unchanged = "threshold_file" not in record.model_fields_set or record.threshold_file == file_record
    parity_file = directory / _PARITY_FILE
    if parity_file.exists() and create_file_record(parity_file) == record.parity:
        is_unchanged &= read_parquet(parity_file)["threshold"][0].as_py() == threshold
    if not is_unchanged:
        raise RunError(
            f"{file} was edited, added or deleted after the export. "
            "To change the threshold, export the model again with --threshold."
        )


def get_verified_onnx_file(directory: Path, run_id: str) -> Path | None:
    """Return the export's ONNX file, or None if it has none. Raise `RunError` if it differs from the record."""
    record = read_export_record(directory)
    file = directory / ONNX_FILE
    if not record or not record.onnx or not file.exists():
        return None
    if record.run_id != run_id or record.onnx != create_file_record(file):
        raise RunError(f"{file} is not the file that passed the parity check for run {run_id}. Export the model again.")
    return file

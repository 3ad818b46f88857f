"""The copies that model versions keep of their added images. Each is stored once, and named after its content hash."""

from pathlib import Path

from fairad.data.manifest import Sample
from fairad_warehouse.reader import StoredRun
from fairad_warehouse.store import VERSIONS_DIRECTORY_NAME

VERSIONS_DIRECTORY_KEY = "versions_directory"
"""In the context of a run of `update`, so that its export finds the copies too."""
_COPIES_DIRECTORY_NAME = "images"


def get_copy_name(content_sha256: str, file: Path) -> str:
    """Return the path of the copy of `file` in a version's directory."""
    return f"{_COPIES_DIRECTORY_NAME}/{content_sha256}{file.suffix.lower()}"


def find_image_copies(run: StoredRun) -> tuple[Sample, ...]:
    """Return a sample for each image of `run` that has a copy. Only a run of `update` has any."""
    recorded_directory = run.require_metadata().context.get(VERSIONS_DIRECTORY_KEY)
    if recorded_directory is None:
        return ()
    # The warehouse may have moved since, so the one around the run takes precedence.
    directories = (Path(recorded_directory), run.directory.parent.parent / VERSIONS_DIRECTORY_NAME)
    files = {
        file.stem: file
        for directory in directories
        for file in sorted(directory.glob(f"[!.]*/{_COPIES_DIRECTORY_NAME}/*"), key=lambda file: file.stat().st_mtime)
    }
    return tuple(
        Sample(row["path"], files[row["content_sha256"]], row["is_anomaly"])
        for row in run.read_table("dataset_images").to_pylist()
        if row["content_sha256"] in files
    )

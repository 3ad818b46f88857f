"""The archive of JPEG previews that is stored with a run, so that a report does not need the dataset."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

from fairad_schemas.digests import compute_text_digest

PREVIEWS_FILENAME = "previews.zip"
PREVIEW_MAX_SIZE = 384


def write_previews(run_directory: Path, named_jpegs: Iterable[tuple[str, bytes]]) -> None:
    with zipfile.ZipFile(run_directory / PREVIEWS_FILENAME, "w") as archive:
        for name, jpeg in named_jpegs:
            archive.writestr(zipfile.ZipInfo(_get_member_name(name)), jpeg)


def read_preview(run_directory: Path, name: str) -> bytes:
    with zipfile.ZipFile(run_directory / PREVIEWS_FILENAME) as archive:
        return archive.read(_get_member_name(name))


def read_available_previews(run_directory: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Return the previews by name, omitting names that have none."""
    with zipfile.ZipFile(run_directory / PREVIEWS_FILENAME) as archive:
        member_names = set(archive.namelist())
        return {name: archive.read(_get_member_name(name)) for name in names if _get_member_name(name) in member_names}


def _get_member_name(name: str) -> str:
    return f"{compute_text_digest(name)[:32]}.jpg"

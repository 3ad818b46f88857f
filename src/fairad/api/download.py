"""`fairad.download`: download, verify and extract MVTec AD."""

import http.client
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path, PurePosixPath

from fairad.runtime import progress
from fairad.runtime.arguments import PathLike, ensure_list
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.errors import InputError, RunError, format_suggestion, raise_if_errors
from fairad_schemas.protocols import MVTEC_IMAGE_COUNTS
from fairad_warehouse.files import compute_file_sha256, translate_write_errors

MVTEC_URL = "https://mvtec-datasets.com/datasets/mvtec_anomaly_detection/mvtec_anomaly_detection.tar.xz"
MVTEC_SHA256 = "cf4313b13603bec67abb49ca959488f7eedce2a9f7795ec54446c649ac98cd3d"
MVTEC_LICENSE = (
    "MVTec AD (Bergmann et al., 2019) is licensed under CC BY-NC-SA 4.0: credit its authors, share alike, "
    "and do not use it commercially. See https://creativecommons.org/licenses/by-nc-sa/4.0/"
)
_MEGABYTE = 2**20
_TIMEOUT_SECONDS = 60


class _InvalidArchiveError(RunError):
    """The archive's content is wrong, so resuming its download cannot help."""


def download(
    dataset: str = "mvtec",
    *,
    out: PathLike = "datasets/mvtec",
    categories: str | Sequence[str] = (),
    url: str = MVTEC_URL,
    sha256: str = MVTEC_SHA256,
    archive: PathLike | None = None,
) -> Path:
    """Download a dataset, and extract the categories that `out` does not have yet. Interrupted downloads resume.

    Args:
        dataset: The dataset's name. Only `mvtec` is supported.
        out: The output directory, which gets one subdirectory per category.
        categories: The categories to extract. Default: all.
        url: The archive's URL, such as that of a mirror.
        sha256: The archive's expected SHA-256.
        archive: A local copy of the archive to use instead of `url`. It is not modified or deleted.

    Returns:
        The output directory.

    Raises:
        InputError: The dataset or a category is unknown, or `archive` does not exist.
        RunError: The download failed, or the archive is corrupt, unsafe or incomplete.
    """
    if dataset != "mvtec":
        raise InputError(f"There is no download for '{dataset}'. {format_suggestion(dataset, ['mvtec'])}")
    category_names = ensure_list(categories) or list(MVTEC_IMAGE_COUNTS)
    errors = [
        f"MVTec AD has no '{name}'. {format_suggestion(name, MVTEC_IMAGE_COUNTS)}"
        for name in category_names
        if name not in MVTEC_IMAGE_COUNTS
    ]
    raise_if_errors("--category", errors)
    if archive is not None and not Path(archive).is_file():
        raise InputError(f"--archive: there is no file {archive}.")

    output_directory = Path(out)
    missing_categories = {name for name in category_names if not (output_directory / name).exists()}
    if not missing_categories:
        return output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    expected_sha256 = sha256.lower()
    partial_file = output_directory / f".download-{compute_text_digest(expected_sha256)[:16]}.part"
    if archive is None:
        _download_file(url, partial_file)
        try:
            _install_categories(partial_file, url, expected_sha256, output_directory, missing_categories)
        except _InvalidArchiveError:  # after any other error, the file is kept for the next attempt
            partial_file.unlink()
            raise
    else:
        _install_categories(Path(archive), str(archive), expected_sha256, output_directory, missing_categories)
    partial_file.unlink(missing_ok=True)
    return output_directory


def _download_file(url: str, file: Path) -> None:
    """Download `url` to `file`, resuming from the bytes that it already has."""
    existing_size = file.stat().st_size if file.exists() else 0
    headers = {"User-Agent": f"fairad/{version('fairad')}"}  # MVTec's server rejects Python's default User-Agent
    if existing_size:
        headers["Range"] = f"bytes={existing_size}-"
    try:
        request = urllib.request.Request(url, headers=headers)
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            offset = existing_size if response.status == HTTPStatus.PARTIAL_CONTENT else 0
            total_size = offset + int(response.headers.get("Content-Length", 0))
            while chunk := response.read1(_MEGABYTE):
                with translate_write_errors(file), file.open("ab" if offset else "wb") as stream:
                    offset += stream.write(chunk)
                _report_byte_progress("Downloading (MB)", offset, total_size)
        if file.stat().st_size < total_size:
            raise ConnectionError("the server closed the connection early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if getattr(error, "code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file is already complete
        message = f"Cannot download {url}: {error}."
        if file.exists():
            message += f" {file.stat().st_size // _MEGABYTE} MB are kept, and the same command resumes."
        raise RunError(f"{message} To use a local copy, pass --archive.") from error
    finally:
        progress.clear_bar()


def _install_categories(
    archive_file: Path, source_name: str, expected_sha256: str, output_directory: Path, categories: set[str]
) -> None:
    """Verify the archive, extract it to a temporary directory, and move each category to `output_directory`."""
    actual_sha256 = compute_file_sha256(archive_file)
    if actual_sha256 != expected_sha256:
        raise _InvalidArchiveError(
            f"The archive {source_name} is incomplete or altered: its SHA-256 is {actual_sha256}, "
            f"not {expected_sha256}."
        )
    with (
        tempfile.TemporaryDirectory(dir=output_directory, prefix=".unpacking-") as temporary_name,
        translate_write_errors(output_directory),
    ):
        temporary_directory = Path(temporary_name)
        _extract_categories(archive_file, temporary_directory, categories)
        if missing_categories := sorted(name for name in categories if not (temporary_directory / name).is_dir()):
            raise _InvalidArchiveError(f"The archive {source_name} does not contain {', '.join(missing_categories)}.")
        for name in categories:
            (temporary_directory / name).rename(output_directory / name)


def _extract_categories(archive_file: Path, directory: Path, categories: set[str]) -> None:
    try:
        with archive_file.open("rb") as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
            archive_size = archive_file.stat().st_size
            for member in archive:
                components = PurePosixPath(member.name).parts
                if components and components[0] in categories:
                    archive.extract(member, directory, filter="data")
                _report_byte_progress("Unpacking (MB)", stream.tell(), archive_size)
    except tarfile.TarError as error:
        raise _InvalidArchiveError(f"The archive is corrupt or unsafe, so nothing was extracted: {error}") from error
    finally:
        progress.clear_bar()


def _report_byte_progress(description: str, byte_count: int, total_byte_count: int) -> None:
    progress.report_progress(description, byte_count // _MEGABYTE, total_byte_count // _MEGABYTE + 1)

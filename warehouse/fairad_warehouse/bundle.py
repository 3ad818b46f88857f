"""The format of a bundle, and its reader. A bundle is untrusted input: only tables and JSON are extracted from it.

The tables are a tar archive inside the ZIP file. ZIP compresses each file alone, and runs repeat each other's rows.
"""

import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import unicodedata
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import IO, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from fairad_schemas.digests import ID_LENGTH
from fairad_schemas.errors import InputError
from fairad_schemas.identity import FrozenRecord
from fairad_schemas.protocols import PROTOCOLS
from fairad_warehouse.store import Warehouse, resolve_warehouse_path

MANIFEST_FILE_NAME = "bundle.json"
TABLES_FILE_NAME = "tables.tar.xz"

MAX_ARCHIVE_BYTES = 250_000_000
MAX_EXTRACTED_BYTES = 1_000_000_000
MAX_FILE_BYTES = 100_000_000
MAX_FILE_COUNT = 100_000
MAX_VALUE_COUNT = 500_000_000

_TABLE_FILE_PATTERN = re.compile(r"\w+\.parquet|(fit|run)_profile\.json")
_PROTOCOL_NAMES = "|".join(re.escape(protocol.base_name) for protocol in PROTOCOLS)
_MEMBER_PATTERN = re.compile(
    rf"((fits|({_PROTOCOL_NAMES})(\+[^/]*)?)/[0-9a-f]{{{ID_LENGTH}}}|model_versions/[^/]+)/\w+\.(parquet|json)"
    r"|(decisions|registrations|audits/[^/]+)/[^/]+\.json"
    r"|requests/[^/]+\.jsonl"
)
_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, lzma.LZMAError, zlib.error, EOFError, ValueError)


class BundleManifest(FrozenRecord):
    bundle_format: Literal[1] = 1
    fairad_version: str
    damaged_files: list[tuple[str, str]]
    """The owner's id and the name of each omitted file that was missing or modified. The gate does not attest it."""


class ExtractedBundle(Warehouse):
    """The tables of the bundle `file`, in a temporary directory that is removed with this object.

    Only this type makes the gate attest a missing file, so nothing in a warehouse directory can.
    """

    def __init__(self, file: Path) -> None:
        directory = Path(tempfile.mkdtemp(prefix="fairad-bundle-"))
        remove_directory = weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        try:
            self.manifest = _extract_bundle(file, directory)
        except (InputError, *_ARCHIVE_ERRORS) as error:
            remove_directory()
            reason = error if isinstance(error, InputError) else f"it is damaged, or is not a ZIP file ({error})"
            raise InputError(f"{file} is not a valid bundle: {reason}.") from error
        super().__init__(directory)
        self.location = file

    def restore_omitted_sizes(self, files: pa.Table) -> pa.Table:
        """Set `found_bytes` in `stored_files` or `version_files` for the omitted files that were intact."""
        damaged_files = set(self.manifest.damaged_files)
        sizes = [
            row["found_bytes"]
            if is_table_file(row["file"]) or (row["owner_id"], row["file"]) in damaged_files
            else row["bytes"]
            for row in files.to_pylist()
        ]
        return files.set_column(files.column_names.index("found_bytes"), "found_bytes", pa.array(sizes, pa.int64()))


def open_warehouse_or_bundle(path: str | os.PathLike[str] | None) -> Warehouse:
    """Open `path` for a command that only reads tables."""
    resolved_path = resolve_warehouse_path(path)
    if resolved_path.suffix.casefold() == ".zip" and not resolved_path.exists():
        raise InputError(f"--warehouse: there is no bundle at {resolved_path}.")
    return ExtractedBundle(resolved_path) if resolved_path.is_file() else Warehouse(resolved_path)


def is_table_file(name: str) -> bool:
    """Return whether a bundle contains the file `name` of a fit, run or version. It omits all others."""
    return _TABLE_FILE_PATTERN.fullmatch(name) is not None


class _BoundedLzmaFile(lzma.LZMAFile):
    """Checks each read before decompressing it. tarfile reads extended headers of any size into memory."""

    def read(self, size: int | None = -1) -> bytes:
        byte_count = MAX_EXTRACTED_BYTES if size is None or size < 0 else size
        _check_limit(byte_count, MAX_FILE_BYTES, "bytes in one file")
        _check_limit(self.tell() + byte_count, MAX_EXTRACTED_BYTES, "bytes when extracted")
        return super().read(byte_count)


def _extract_bundle(file: Path, directory: Path) -> BundleManifest:
    _check_limit(file.stat().st_size, MAX_ARCHIVE_BYTES, "bytes")
    try:
        with zipfile.ZipFile(file) as archive:
            _validate_zip_entries(archive)
            manifest = BundleManifest.model_validate_json(archive.read(MANIFEST_FILE_NAME))
            with archive.open(TABLES_FILE_NAME) as stream:
                _extract_tables(stream, directory)
    except ValidationError as error:
        raise InputError(f"its {MANIFEST_FILE_NAME} is corrupt, or needs a newer fairad") from error
    except (RuntimeError, OSError) as error:  # encryption, an unknown compression, an impossible offset or file name
        raise InputError(f"it cannot be extracted ({error})") from error
    _validate_table_sizes(directory)
    return manifest


def _validate_zip_entries(archive: zipfile.ZipFile) -> None:
    entries = archive.infolist()
    _check_limit(len(entries), MAX_FILE_COUNT, "files")
    _check_limit(sum(entry.file_size for entry in entries), MAX_ARCHIVE_BYTES, "bytes in its ZIP entries")
    earlier_names: set[str] = set()
    for entry in entries:
        is_special = stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR)
        _validate_entry(entry.orig_filename.removesuffix("/"), is_special, earlier_names)
        # zipfile does not limit the output of the other methods to the declared size.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{entry.filename!r} uses another compression than deflate")
    for name in (MANIFEST_FILE_NAME, TABLES_FILE_NAME):
        if name not in archive.namelist():
            raise InputError(f"it has no {name}. Create a bundle with `fairad bundle`")
    if damaged_name := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged_name!r} does not match its checksum")


def _extract_tables(stream: IO[bytes], directory: Path) -> None:
    earlier_names: set[str] = set()
    with _BoundedLzmaFile(stream) as tar_file, tarfile.open(fileobj=tar_file, mode="r:") as archive:
        for member_count, member in enumerate(archive, 1):
            _check_limit(member_count, MAX_FILE_COUNT, "files")
            name = member.name.removeprefix("./")
            _validate_entry(name, member.issparse() or not (member.isfile() or member.isdir()), earlier_names)
            if member.isdir():
                continue
            if not _MEMBER_PATTERN.fullmatch(name):
                raise InputError(f"{name!r} is not a table or a record of a warehouse")
            tar_file.seek(member.offset_data)
            content = tar_file.read(member.size)
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        # tarfile stops silently at a corrupt header. Reading on also verifies the checksum of the xz stream.
        while padding := tar_file.read(tarfile.RECORDSIZE):
            if any(padding):
                raise tarfile.ReadError(f"{TABLES_FILE_NAME} has a corrupt header")


def _validate_entry(name: str, is_special: bool, earlier_names: set[str]) -> None:
    """Reject a link, a path outside the archive, and a name in `earlier_names`, to which `name` is then added."""
    if is_special:
        raise InputError(f"{name!r} is a link or a special file")
    if re.match("[A-Za-z]:", name) or not {"", ".."}.isdisjoint(re.split(r"[/\\]", name)):
        raise InputError(f"the path {name!r} leaves the archive")
    normalized_name = unicodedata.normalize("NFC", name).casefold()  # as the file systems of macOS compare names
    if normalized_name in earlier_names:
        raise InputError(f"it contains {name!r} twice")
    earlier_names.add(normalized_name)


def _validate_table_sizes(directory: Path) -> None:
    """Parquet is compressed too, so limit what the footers declare before any table is read."""
    value_count = 0
    byte_count = 0
    for file in directory.rglob("*.parquet"):
        try:
            metadata = pq.read_metadata(pa.BufferReader(file.read_bytes()))
        except OSError, pa.ArrowException:
            continue  # the gate fails its run
        for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
            for column in map(row_group.column, range(row_group.num_columns)):
                value_count += abs(column.num_values)
                byte_count += abs(column.total_uncompressed_size)
        _check_limit(value_count, MAX_VALUE_COUNT, "values in its tables")
        _check_limit(byte_count, MAX_EXTRACTED_BYTES, "bytes in its tables")


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"it exceeds the limit of {limit:,} {unit}")

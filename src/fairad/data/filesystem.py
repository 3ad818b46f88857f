"""Walk a directory tree and classify each file as an image, a text file, an ignored file or a broken file."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fairad.data.annotations.formats import LABEL_FILE_SUFFIXES
from fairad.data.directory_names import parse_directory_name
from fairad.data.images import HEATMAP_MARKER, IMAGE_SUFFIXES
from fairad.data.label_overrides import LabelOverrides, PathComponents
from fairad.data.manifest import SKIPPED_REASON, normalize_unicode
from fairad.runtime.arguments import PathLike, ensure_list
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors
from fairad_warehouse.files import is_hidden_or_system_file
from fairad_warehouse.store import is_warehouse

FileType = Literal["image", "text", "ignored", "broken"]

FAIRAD_OUTPUT_REASON = "fairad's own output"
UNSUPPORTED_FILE_REASON = "neither a picture nor an annotation"

_WAREHOUSE_ENTRY_NAMES = frozenset({"staging", "cache", "metrics_summary.csv"})
_RUN_FILE_NAMES = frozenset({"metadata.json", "runs.parquet"})
_PNG_SIGNATURE = b"\x89PNG"
_IMAGE_SIGNATURES = (_PNG_SIGNATURE, b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"GIF8")
_HEADER_BYTE_COUNT = 96


@dataclass(frozen=True, slots=True)
class FileEntry:
    directories: PathComponents
    """The parent directories, relative to the root of the walk."""
    name: str
    filesystem_path: str
    file_type: FileType
    reason: str = ""
    """Why the file is ignored or broken. For a text file, the reason to use if it is not an annotation."""

    @property
    def path_components(self) -> PathComponents:
        return (*self.directories, self.name)

    @property
    def path(self) -> str:
        """The POSIX path relative to the root of the walk."""
        return "/".join(self.path_components)

    @property
    def suffix(self) -> str:
        return _get_suffix(self.name)

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    def get_relative_path(self, directory: PathComponents) -> str:
        common_depth = len(directory)
        while self.directories[:common_depth] != directory[:common_depth]:
            common_depth -= 1
        return "../" * (len(directory) - common_depth) + "/".join(self.path_components[common_depth:])


def to_absolute_path(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 (resolve would rename a symlinked category)


def compute_relative_path(directory: Path, file: Path | str) -> str:
    """Return the POSIX path of `file` relative to `directory`, in Unicode NFC."""
    return normalize_unicode(os.path.relpath(file, directory).replace(os.sep, "/"))


def require_existing_path(path: Path) -> None:
    if not path.exists():
        raise InputError(f"There is no file or directory {path}.")


def walk_directory(
    root: Path,
    overrides: LabelOverrides | None = None,
    recursive: bool = True,
    get_exclusion_reason: Callable[[PathComponents], str] = lambda _: "",
) -> list[FileEntry]:
    """Return every file below `root` in sorted order. Symlinks are followed, except for cycles.

    A path for which `get_exclusion_reason` gives a reason is listed as ignored, without being opened.
    """
    patterns = overrides or LabelOverrides(root)

    def get_reason(path: PathComponents) -> str:
        return _get_ignore_reason(path, patterns) or get_exclusion_reason(path)

    return list(_walk_subtree(str(root), (), "", frozenset(), get_reason, recursive))


def iter_files_recursively(directory: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """Yield the files below `directory` that have one of `suffixes`, except hidden and system files."""
    for file in walk_directory(directory):
        if file.suffix.casefold() in suffixes and not any(map(is_hidden_or_system_file, file.path_components)):
            yield Path(file.filesystem_path)


def collect_broken_file_issues(files: Iterable[FileEntry]) -> list[ValidationIssue]:
    return [ValidationIssue(file.path, file.reason) for file in files if file.file_type == "broken"]


def find_image_files(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """Expand each directory in `paths` to its images, except heatmaps written by fairad. Drop duplicates."""
    image_files: list[Path] = []
    for path in map(Path, ensure_list(paths)):
        if path.is_dir():
            files = walk_directory(path)
            raise_if_errors(str(path), collect_broken_file_issues(files))
            matches = [Path(file.filesystem_path) for file in files if file.file_type == "image"]
        else:
            matches = [path] if path.exists() else []
        if not matches:
            raise InputError(f"There is no image at {path}.")
        image_files += matches
    return list(dict.fromkeys(image_files))


def _walk_subtree(
    filesystem_path: str,
    directories: PathComponents,
    inherited_reason: str,
    ancestor_inodes: frozenset[tuple[int, int]],
    get_reason: Callable[[PathComponents], str],
    recursive: bool,
) -> Iterator[FileEntry]:
    """`inherited_reason` is the reason to ignore the whole directory, or empty."""

    def create_directory_entry(file_type: FileType, reason: str) -> FileEntry:
        return FileEntry(directories[:-1], directories[-1], filesystem_path, file_type, reason)

    try:
        status = os.stat(filesystem_path)  # noqa: PTH116 (pathlib is slow over thousands of files)
        with os.scandir(filesystem_path) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
    except OSError as error:
        if not directories:
            raise
        if inherited_reason:
            yield create_directory_entry("ignored", inherited_reason)
        else:
            yield create_directory_entry("broken", f"cannot be read: {error.strerror}")
        return

    inode = (status.st_dev, status.st_ino)
    if inode in ancestor_inodes:
        yield create_directory_entry("ignored", "a link back to a folder above")
        return
    names = {entry.name for entry in entries}
    if directories and names & _WAREHOUSE_ENTRY_NAMES and is_warehouse(Path(filesystem_path)):
        yield create_directory_entry("ignored", FAIRAD_OUTPUT_REASON)
        return
    if not inherited_reason and names >= _RUN_FILE_NAMES:
        inherited_reason = FAIRAD_OUTPUT_REASON

    for entry in entries:
        name = normalize_unicode(entry.name)
        path = (*directories, name)
        reason = inherited_reason or get_reason(path)
        if not _is_directory(entry):
            file_type: FileType = "ignored"
            if not reason:
                file_type, reason = _classify_file(entry)
            yield FileEntry(directories, name, entry.path, file_type, reason)
        elif recursive:
            if not reason and parse_directory_name(name).is_private_test_directory:
                reason = "the private test set has no labels"
            yield from _walk_subtree(entry.path, path, reason, ancestor_inodes | {inode}, get_reason, recursive)


def _get_suffix(name: str) -> str:
    dot_index = name.rfind(".")
    return name[dot_index:] if dot_index > 0 else ""


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink to itself
        return False


def _get_ignore_reason(path: PathComponents, overrides: LabelOverrides) -> str:
    if overrides.match_path(path) == "skip":
        return SKIPPED_REASON
    return "hidden, or left by a file manager" if is_hidden_or_system_file(path[-1]) else ""


def _classify_file(entry: os.DirEntry[str]) -> tuple[FileType, str]:
    """Return the `file_type` and `reason` of the file's `FileEntry`."""
    if entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
        return "broken", "is a link to something that is not there"
    if not entry.is_file():
        return "ignored", UNSUPPORTED_FILE_REASON
    suffix = _get_suffix(entry.name).casefold()
    if suffix in LABEL_FILE_SUFFIXES:
        return "text", UNSUPPORTED_FILE_REASON
    if suffix in IMAGE_SUFFIXES and suffix != ".png":  # only a PNG can be one of fairad's heatmaps
        return "image", ""
    header = _read_header(entry.path)
    if header.startswith(_PNG_SIGNATURE) and HEATMAP_MARKER.encode() in header:
        return "ignored", FAIRAD_OUTPUT_REASON
    if suffix == ".png" or header.startswith(_IMAGE_SIGNATURES):
        return "image", ""
    return "ignored", UNSUPPORTED_FILE_REASON


def _read_header(filesystem_path: str) -> bytes:
    try:
        with open(filesystem_path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(_HEADER_BYTE_COUNT)
    except OSError:
        return b""

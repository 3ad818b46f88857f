"""Write a command's output files without overwriting a user's file, and without leaving partial output."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

from fairad.runtime.arguments import PathLike
from fairad_schemas.errors import InputError
from fairad_warehouse.files import compute_file_sha256, create_directory_atomically, write_file_atomically


class OutputFile:
    """A file that is replaced only if fairad wrote it and it is unmodified. A hidden file has its checksum.

    Raises:
        InputError: The suffix of `path` is not in `suffixes`, or the file has other content.
    """

    def __init__(self, path: PathLike, option_name: str, suffixes: tuple[str, ...]) -> None:
        self.path = Path(path)
        self._option_name = option_name
        validate_file_suffix(self.path, option_name, suffixes)
        self._verify_unmodified()

    def write_text(self, text: str, staging: StagedDirectories | None = None) -> None:
        """Pass `staging` if the file may be inside one of its directories."""
        self.write_bytes(text.encode(), staging)

    def write_bytes(self, content: bytes, staging: StagedDirectories | None = None) -> None:
        # The file may have been edited while the command ran. Its old checksum stays valid in case of a crash.
        checksums = [*self._verify_unmodified(), hashlib.sha256(content).hexdigest()]
        for file, file_content in ((self._checksum_file, "\n".join(checksums).encode()), (self.path, content)):
            with write_file_atomically(staging.get_staged_path(file) if staging else file) as temporary_path:
                temporary_path.write_bytes(file_content)

    @property
    def _checksum_file(self) -> Path:
        return self.path.with_name(f".{self.path.name}.fairad")

    def _verify_unmodified(self) -> list[str]:
        """Return the file's checksum, or no element if the file is absent or empty."""
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        checksum = compute_file_sha256(self.path)
        if not self._checksum_file.is_file() or checksum.encode() not in self._checksum_file.read_bytes().split():
            raise InputError(
                f"{self._option_name}: {self.path} has content that this command did not write; "
                "name another file, or delete it."
            )
        return [checksum]


class StagedDirectories(ExitStack):
    """Output directories, possibly equal or nested, whose files appear only if the `with` block succeeds."""

    def __init__(self) -> None:
        super().__init__()
        self._staging_directories: dict[Path, Path] = {}

    def stage_directories(self, directories: list[Path]) -> None:
        for directory in sorted(directory.resolve() for directory in directories):  # a parent precedes its children
            if self.get_staged_path(directory) == directory:
                self._staging_directories[directory] = self.enter_context(create_directory_atomically(directory))

    def get_staged_path(self, path: Path) -> Path:
        """Return where to write `path`, which is `path` itself if it is outside the staged directories."""
        resolved_path = path.resolve()
        for directory, staging_directory in self._staging_directories.items():
            if resolved_path.is_relative_to(directory):
                return staging_directory / resolved_path.relative_to(directory)
        return path


def list_output_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that an `OutputFile` has written."""
    checksum_files = sorted(directory.glob(".*.fairad"))
    return [file for checksum_file in checksum_files if (file := directory / checksum_file.stem[1:]).is_file()]


def validate_file_suffix(file: Path, option_name: str, suffixes: tuple[str, ...]) -> None:
    """Raise `InputError` unless `file` can be a file of one of the formats that the command writes."""
    if file.is_dir():
        raise InputError(f"{option_name}: {file} is a directory; name a file.")
    if file.suffix.casefold() not in suffixes:
        raise InputError(f"{option_name} must end in {' or '.join(suffixes)}, got {file}.")

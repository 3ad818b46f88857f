"""Hash user code, which has no version number, and detect the files that a detector uses outside those hashes."""

import hashlib
import os
import sys
import sysconfig
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, Self

from fairad.provenance.fingerprint import Fingerprint, compute_source_fingerprint, is_importable_definition
from fairad.provenance.opened_files import FileReadRecorder, hash_opened_files, select_hashes_by_name
from fairad.provenance.source_digest import collect_module_sources, find_module_file, get_package_distributions
from fairad_schemas.errors import RunError
from fairad_warehouse.files import compute_file_sha256

_FAIRAD_PACKAGES = ("fairad", "fairad_cli", "fairad_schemas", "fairad_stats", "fairad_warehouse")
_MONITORING_TOOL_ID = 4  # one of the two that `sys.monitoring` does not reserve
_MAX_LISTED_FILES = 8

# The entries of `UserCodeManifest.hashes` that describe a class that is not importable
BYTECODE_KEY = "class"
SOURCE_KEY = "class source"
PYTHON_VERSION_KEY = "class python"


@dataclass(frozen=True)
class DiscoveredFiles:
    """The files that user code executed or read at run time."""

    code: frozenset[Path] = frozenset()
    data: frozenset[Path] = frozenset()

    def merge(self, other: DiscoveredFiles) -> DiscoveredFiles:
        return DiscoveredFiles(self.code | other.code, self.data | other.data)


@dataclass(frozen=True)
class UserCodeManifest:
    hashes: dict[str, str]
    """The SHA-256 of each module's file, and the fingerprints of a class that is not importable."""
    files: frozenset[Path] = frozenset()
    libraries: tuple[str, ...] = ()
    fairad_modules: tuple[str, ...] = ()
    named_paths: frozenset[Path] = frozenset()
    """The files and directories that settings refer to, which are hashed separately."""
    opened_files: frozenset[Path] = frozenset()
    opened_file_hashes: dict[str, str] = field(default_factory=dict)
    is_stored: bool = False
    """True for a stored fit, whose files are known only by name and hash."""

    def extend_with_files(self, files: DiscoveredFiles) -> Self:
        """Return a copy that includes files found at run time. Their keys omit the machine-specific directory."""
        name_hash_pairs = sorted({(file.name, compute_file_sha256(file)) for file in files.code if file.is_file()})
        new_hashes = {f"{name} ({index})": sha256 for index, (name, sha256) in enumerate(name_hash_pairs, start=1)}
        return replace(
            self,
            hashes=self.hashes | new_hashes,
            files=self.files | files.code,
            opened_files=files.data,
            opened_file_hashes=hash_opened_files(files.data),
        )


class UnhashedFilesError(RunError):
    """The detector executed or read files that its fit's identity does not cover."""

    def __init__(self, files: DiscoveredFiles) -> None:
        super().__init__(files)
        self.files = files

    def __str__(self) -> str:
        action = "runs code that is new or has" if self.files.code else "reads files that are new or have"
        file_list = ", ".join(map(str, sorted(self.files.code or self.files.data)[:_MAX_LISTED_FILES]))
        return f"The detector {action} changed since its fit began: {file_list}."


def build_user_code_manifest(user_class: type, state: Any = None) -> UserCodeManifest:
    """Hash all user code that `user_class` and an instance's `state` import, in any function and any directory."""
    class_fingerprint = Fingerprint(user_class)
    class_package = user_class.__module__.partition(".")[0]
    fairad_modules: list[str] = []

    def should_follow(module: str, file: Path) -> bool:
        package = module.partition(".")[0]
        if package in _FAIRAD_PACKAGES:
            fairad_modules.append(module)
            return False
        return package == class_package or not _is_library_file(file)

    root_modules = class_fingerprint.referenced_modules | Fingerprint(state).referenced_modules
    sources = collect_module_sources(root_modules, should_follow)
    hashes = {module: compute_file_sha256(file) for module, file in sorted(sources.files.items())}
    if not is_importable_definition(user_class):
        hashes[BYTECODE_KEY] = class_fingerprint.sha256
        hashes[PYTHON_VERSION_KEY] = sysconfig.get_python_version()
        if source_sha256 := compute_source_fingerprint(user_class):
            hashes[SOURCE_KEY] = source_sha256
    third_party_packages = sources.external_packages - {*_FAIRAD_PACKAGES, *sys.stdlib_module_names}
    libraries = {name for package in third_party_packages for name in get_package_distributions().get(package, ())}
    return UserCodeManifest(
        hashes=hashes,
        files=frozenset(file.absolute() for file in sources.files.values()),
        libraries=tuple(sorted(libraries)),
        fairad_modules=tuple(sorted(fairad_modules)),
    )


def omit_bytecode_entries(hashes: dict[str, str]) -> dict[str, str]:
    """Return `hashes` without what depends on Python's version, unless nothing else identifies the class."""
    if SOURCE_KEY not in hashes:
        return hashes
    return {key: value for key, value in hashes.items() if key not in (BYTECODE_KEY, PYTHON_VERSION_KEY)}


def register_untrusted_directories(directories: Collection[Path]) -> None:
    """Forbid loading code from `directories` until this process exits."""
    get_import_audit_hook().untrusted_directories += [directory.resolve() for directory in directories]


@contextmanager
def track_imports(user_code: UserCodeManifest | None) -> Iterator[None]:
    """Raise `UnhashedFilesError` if this block, or an earlier one, used a file that `user_code` lacks."""
    if user_code is None:
        yield
        return
    hook = get_import_audit_hook()
    _monitor_path_arguments()
    hook.read_recorder.is_active = True
    try:
        yield
    finally:
        hook.read_recorder.is_active = False
    files = DiscoveredFiles(_find_unhashed_code(hook, user_code), _find_unhashed_data(hook, user_code))
    if files.code or files.data:
        raise UnhashedFilesError(files)


def _find_unhashed_code(hook: _ImportAuditHook, user_code: UserCodeManifest) -> frozenset[Path]:
    return frozenset(
        file
        for file, sha256 in hook.executed_file_hashes.items()
        if sha256 not in user_code.hashes.values() and (file in user_code.files or hook.is_older_than_process(file))
    )


def _find_unhashed_data(hook: _ImportAuditHook, user_code: UserCodeManifest) -> frozenset[Path]:
    def is_ignored(file: Path) -> bool:
        if any(map(file.is_relative_to, user_code.named_paths)):
            return True
        if user_code.is_stored:  # its saved model may contain a file with the name of a checkpoint
            is_saved_file = any(map(file.resolve().is_relative_to, hook.untrusted_directories))
            return is_saved_file or not select_hashes_by_name(user_code.opened_file_hashes, file.name)
        return file not in user_code.opened_files and not hook.is_older_than_process(file)

    expected_hashes = set(user_code.opened_file_hashes.values())
    return frozenset(
        file
        for file, sha256 in hook.read_recorder.collect_input_hashes(is_ignored).items()
        if sha256 not in expected_hashes or not (user_code.is_stored or file in user_code.opened_files)
    )


def compute_directory_source_digest(detector_class: type) -> str | None:
    """Hash the loaded files in and below the directory of the class's module, as a fit's `source` entry does."""
    class_file = find_module_file(detector_class.__module__)
    if class_file is None:
        return None
    directory = class_file.parent
    module_names = [name for name in list(sys.modules) if name.partition(".")[0] not in sys.stdlib_module_names]
    files = sorted(
        file
        for file in set(map(find_module_file, module_names))
        if file
        and file.is_relative_to(directory)
        and file.is_file()
        and "site-packages" not in file.relative_to(directory).parts
    )
    return hashlib.sha256("".join(map(compute_file_sha256, files)).encode()).hexdigest()


@cache
def get_import_audit_hook() -> _ImportAuditHook:
    """Return this process's hook, and install it on the first call."""
    _get_library_directories()  # fill the cache first: the lookup imports modules, which would re-enter the hook
    hook = _ImportAuditHook()
    sys.addaudithook(hook.handle_event)
    return hook


@cache
def _monitor_path_arguments() -> None:
    """Compiled libraries raise no audit event for the files that they read, so watch the paths passed to them."""
    hook = get_import_audit_hook()

    def handle_call(code: CodeType, _offset: int, _callable: object, first_argument: object) -> object:
        if not issubclass(type(first_argument), str | PurePath) or _is_library_path(code.co_filename):
            return sys.monitoring.DISABLE  # this call site then runs at full speed
        hook.read_recorder.record_argument(str(first_argument))
        return None

    sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "fairad")
    sys.monitoring.register_callback(_MONITORING_TOOL_ID, sys.monitoring.events.CALL, handle_call)
    sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.CALL)


@cache
def _is_library_path(filename: str) -> bool:
    return filename.startswith("<frozen") or _is_library_file(Path(filename))


@dataclass
class _ImportAuditHook:
    """Records each user file that this process executes, by any mechanism, or reads. Rejects untrusted code."""

    start_time: float = field(default_factory=time.time)
    executed_file_hashes: dict[Path, str] = field(default_factory=dict)
    untrusted_directories: list[Path] = field(default_factory=list)
    read_recorder: FileReadRecorder = field(default_factory=lambda: FileReadRecorder(_is_library_path))

    def is_older_than_process(self, file: Path) -> bool:
        """A newer file was generated at run time, so the hashed code determines it."""
        return file.exists() and file.stat().st_mtime < self.start_time

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(arguments[0], "co_name", None) == "<module>":
            self._record_file(arguments[0].co_filename)
        elif event == "import" and arguments[1]:  # only an extension module's event has a filename
            self._reject_untrusted_file(arguments[1])
            self._record_file(arguments[1])
        elif event == "open":
            self.read_recorder.record_open(arguments[0], flags=arguments[2])
            if self.untrusted_directories and str(arguments[0]).endswith(tuple(all_suffixes())):
                self._reject_untrusted_file(str(arguments[0]))

    def _record_file(self, filename: str) -> None:
        file = Path(filename).absolute()
        if not _is_library_file(file) and os.path.isfile(file):  # noqa: PTH113 (pathlib raises for an overlong name)
            self.executed_file_hashes[file] = compute_file_sha256(file)

    def _reject_untrusted_file(self, filename: str) -> None:
        file = Path(filename).resolve()
        is_untrusted = any(map(file.is_relative_to, self.untrusted_directories))
        if is_untrusted and not _is_in_current_environment(file) and file.exists():
            raise RunError(
                f"{file} is in a warehouse or an export, which may never supply code. Move your code outside it."
            )


def _is_library_file(file: Path) -> bool:
    if "site-packages" in file.parts or "dist-packages" in file.parts:
        return True
    return any(map(file.is_relative_to, _get_library_directories()))


def _is_in_current_environment(file: Path) -> bool:
    directories = (Path(sys.prefix), *_get_library_directories())
    return any(file.is_relative_to(directory.resolve()) for directory in directories)


@cache
def _get_library_directories() -> list[Path]:
    """Return the directories of the standard library and of fairad's packages, which may be an editable install."""
    package_files = (find_module_file(name) for name in _FAIRAD_PACKAGES)
    return [Path(sysconfig.get_path("stdlib")), *(file.parent for file in package_files if file)]

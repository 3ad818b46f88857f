"""Identify the code that a result depends on: source digests and library versions.

Imports are found by parsing the source. No module is executed.
"""

import ast
import hashlib
import importlib.util
import marshal
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from operator import attrgetter
from pathlib import Path
from typing import Any

from fairad.runtime.content_cache import get_or_compute
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.errors import InputError, RunError

IMAGE_LIBRARIES = ("opencv-python-headless", "pillow")
_NUMERICAL_LIBRARIES = ("numpy", "scikit-learn", "scipy")
_IMPORT_NAMES = {"opencv-python-headless": "cv2", "pillow": "PIL", "scikit-learn": "sklearn"}

get_package_distributions = cache(packages_distributions)


@dataclass(frozen=True)
class ModuleSources:
    files: dict[str, Path]
    """The source file of each followed module."""
    external_packages: set[str]
    """The top-level packages of the imports that were not followed."""


@cache
def compute_source_digest(*modules: str) -> str:
    """Return a digest of the syntax trees of these fairad modules and of the modules that they import.

    Raises:
        ModuleNotFoundError: One of `modules` does not exist. Skipping it would cause stale cache hits.
    """
    for module in modules:
        if find_module_file(module) is None:
            raise ModuleNotFoundError(f"Cannot compute the source digest: no module named {module!r}.", name=module)
    files = collect_module_sources(modules, _can_affect_results).files
    return compute_short_digest({name: get_syntax_digest(name, file) for name, file in files.items()})


def get_library_versions(*distributions: str) -> dict[str, str]:
    """Return the installed versions of `distributions` and of the numerical libraries."""
    return {name: _get_installed_version(name) for name in (*_NUMERICAL_LIBRARIES, *distributions)}


@cache
def _get_installed_version(distribution: str) -> str:
    """Another distribution may provide the same package, as `opencv-python` and `tensorflow-cpu` do."""
    with suppress(PackageNotFoundError):
        return version(distribution)
    package = _IMPORT_NAMES.get(distribution, distribution)
    if providers := get_package_distributions().get(package):
        return version(min(providers))
    try:
        return str(importlib.import_module(package).__version__)  # a system package may have no metadata
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot determine the version of {package} ({error}). Install {distribution}.") from error


def check_versions_match(expected_versions: dict[str, str], worker_versions: dict[str, str]) -> None:
    """Raise `RunError` if a worker's versions differ from those of the machine that computed the identity."""
    mismatches = [
        f"{name} {worker_versions[name]}, not {expected_version}"
        for name, expected_version in expected_versions.items()
        if worker_versions[name] != expected_version
    ]
    if mismatches:
        raise RunError(f"This worker has {'; '.join(mismatches)}. Install the same versions on every machine.")


def find_module_spec(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but without importing the parent packages."""
    loaded_spec: ModuleSpec | None = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    if loaded_spec:
        return loaded_spec
    parent_name, _, child_name = name.rpartition(".")
    if not child_name.isidentifier() or name in sys.modules:
        return None
    if not parent_name:
        return importlib.util.find_spec(name)
    parent_spec = find_module_spec(parent_name)
    if parent_spec is None:
        return None
    for location in parent_spec.submodule_search_locations or ():
        finder = pkgutil.get_importer(location)
        spec = finder.find_spec(name) if finder else None
        if spec:
            return spec
    return None


def find_module_file(name: str) -> Path | None:
    spec = find_module_spec(name)
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def collect_module_sources(modules: Iterable[str], should_follow: Callable[[str, Path], bool]) -> ModuleSources:
    """Return `modules` and their transitive imports, including those inside functions.

    The traversal stops at each module for which `should_follow(name, file)` is false.
    """
    sources = ModuleSources({}, set())
    visited_names: set[str] = set()
    pending_names = list(modules)
    while pending_names:
        name = pending_names.pop()
        if not name or name in visited_names:
            continue
        visited_names.add(name)
        pending_names.append(name.rpartition(".")[0])  # importing a module also executes its package
        file = find_module_file(name)
        if file is None or not file.is_file():
            continue
        if should_follow(name, file):
            sources.files[name] = file
            if file.suffix == ".py":
                pending_names += _parse_module(name, file).imports
        else:
            sources.external_packages.add(name.partition(".")[0])
    return sources


def get_syntax_digest(module: str, file: Path) -> str:
    """Return the SHA-256 of the module's syntax tree, which docstrings, comments and formatting do not change."""
    return _parse_module(module, file).syntax_digest


def _can_affect_results(module: str, _: Path) -> bool:
    """`fairad_schemas` is excluded, since settings are hashed by value."""
    if module.startswith(("fairad.deploy", "fairad.provenance.source_digest")):  # an export has its own parity check
        return False
    if module.startswith("fairad.runtime"):  # no other runtime module does arithmetic
        return module.endswith(".tensors")
    return module.startswith(("fairad.", "fairad_stats"))


def _create_field_getter(node_type: type[ast.AST]) -> Callable[[Any], Sequence[Any]]:
    field_names = [name for name in node_type._fields if name not in ("ctx", "kind", "type_comment")]
    if len(field_names) > 1:
        return attrgetter(*field_names)
    return lambda node: [getattr(node, name) for name in field_names]  # attrgetter would return no tuple


_FIELD_GETTERS = {
    node_type: _create_field_getter(node_type)
    for node_type in vars(ast).values()
    if isinstance(node_type, type) and issubclass(node_type, ast.AST)
}
"""By node type, a function that returns the values of the fields that affect execution."""


@dataclass(frozen=True)
class _ParsedModule:
    imports: list[str]
    syntax_digest: str


def _parse_module(module: str, file: Path) -> _ParsedModule:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    source = file.read_bytes()
    result = get_or_compute(f"syntax {package}", source, lambda: " ".join(_parse_source(source, package)))
    syntax_digest, *imports = result.split(" ")
    return _ParsedModule(imports, syntax_digest)


def _parse_source(source: bytes, package: str) -> list[str]:
    """Return the syntax digest and then the imports. The tree is not kept: it would slow down garbage collection."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the import reports the error; until then the raw bytes identify the file
        return [hashlib.sha256(source).hexdigest()]

    # A breadth-first serialization: `ast.dump` and `ast.walk` each take longer than the parsing.
    imports: list[str] = []
    tokens: list[object] = []
    queue: list[Any] = [tree]
    for value in queue:
        value_type = type(value)
        if value_type is ast.Name:  # the most frequent node; its position implies whether it is read or assigned
            tokens.append((value.id,))
        elif value_type is list:
            children = value and [child for child in value if type(child) is not ast.Expr or not _is_docstring(child)]
            tokens.append(len(children))
            queue += children
        elif get_fields := _FIELD_GETTERS.get(value_type):
            tokens.append(value_type.__name__)
            queue += get_fields(value)
            if value_type is ast.Import or value_type is ast.ImportFrom:
                imports += _get_imported_names(value, package)
        else:
            tokens.append(value)
    serialized = marshal.dumps(tokens, 2)  # later versions depend on reference counts and string interning
    return [hashlib.sha256(serialized).hexdigest(), *imports]


def _is_docstring(statement: ast.Expr) -> bool:
    """Any string statement counts, so that the docstrings of attributes do too."""
    return isinstance(statement.value, ast.Constant) and isinstance(statement.value.value, str)


def _get_imported_names(statement: ast.AST, package: str) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    assert isinstance(statement, ast.ImportFrom)
    parent_package = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
    base = ".".join(filter(None, [parent_package, statement.module]))
    return [base, *(f"{base}.{alias.name}" for alias in statement.names)]

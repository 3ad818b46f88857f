"""A hash of Python objects that is stable across processes.

It identifies what has no file to hash: a detector's state, and classes and functions from a script or a notebook.
Stored fits are verified against it, so the hashed bytes must not change.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

import numpy as np

from fairad.provenance.function_source import find_function_source

_IGNORED_CLASS_ATTRIBUTES = {
    "__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__", "_abc_impl",
    "__annotate_func__", "__annotations_cache__",
}  # fmt: skip
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class that is defined in Python has
_PICKLE_PROTOCOL = 4


class Fingerprint:
    """The recursive hash of `value`.

    Attributes:
        sha256: The hexadecimal digest.
        referenced_modules: The modules that `value` refers to. Only their names are hashed; the caller hashes their
            files.
    """

    def __init__(self, value: Any) -> None:
        self.referenced_modules: set[str] = set()
        self._hash = hashlib.sha256()
        self._ancestor_ids: set[int] = set()  # breaks reference cycles
        self._hash_value(value)
        self.sha256 = self._hash.hexdigest()

    def _hash_value(self, value: Any) -> None:
        if value is None or isinstance(value, int | float | complex | str):
            self._hash.update(f"{value!r};".encode(errors="backslashreplace"))
        elif isinstance(value, bytes):
            self._hash.update(hashlib.sha256(value).digest())
        elif id(value) not in self._ancestor_ids:
            self._ancestor_ids.add(id(value))
            for child in (f"<{type(value).__name__}", *self._iter_children(value), ">"):
                self._hash_value(child)
            self._ancestor_ids.remove(id(value))

    def _iter_children(self, value: Any) -> Iterator[Any]:
        if isinstance(value, ModuleType):
            self.referenced_modules.add(value.__name__)
            yield value.__name__
        elif isinstance(value, type | FunctionType) and is_importable_definition(value):
            self.referenced_modules.add(value.__module__)
            yield from (value.__module__, value.__qualname__)
        elif isinstance(value, type):
            yield value.__bases__
            yield {name: member for name, member in vars(value).items() if name not in _IGNORED_CLASS_ATTRIBUTES}
        elif isinstance(value, FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield inspect.getclosurevars(value).nonlocals
            referenced_names = _collect_referenced_names(value.__code__)
            yield {name: value.__globals__[name] for name in referenced_names if name in value.__globals__}
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(type(self)(member).sha256 for member in value)
        elif isinstance(value, list | tuple):
            yield from value
        elif type(value).__module__.startswith("torch") and hasattr(value, "detach"):
            yield np.asarray(value.detach().cpu().double())  # a tensor's pickle contains a memory address
        else:
            yield _get_pickle_state(value)


class _MissingSourceError(Exception):
    pass


class _SourceFingerprint(Fingerprint):
    """Hashes the source of each function instead of its bytecode, and nothing in an order that the compiler chooses."""

    @override
    def _iter_children(self, value: Any) -> Iterator[Any]:
        if isinstance(value, CodeType):
            bytecode_sha256 = Fingerprint(value).sha256
            source = find_function_source(value, lambda code: Fingerprint(code).sha256 == bytecode_sha256)
            if source is None:
                raise _MissingSourceError
            yield source
        elif isinstance(value, type | FunctionType):
            for child in super()._iter_children(value):
                yield dict(sorted(child.items())) if isinstance(child, dict) else child
        else:
            yield from super()._iter_children(value)


def compute_source_fingerprint(value: Any) -> str | None:
    """Return a hash that is the same in any version of Python, or None if a function in `value` has no source."""
    try:
        return _SourceFingerprint(value).sha256
    except _MissingSourceError:
        return None


def is_importable_definition(definition: type | FunctionType) -> bool:
    """Return whether another process can import the class or function by its qualified name."""
    resolved_object: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        resolved_object = getattr(resolved_object, name, None)
    is_extension_type = isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE_FLAG
    return is_extension_type or (definition.__module__ != "__main__" and resolved_object is not None)


def _collect_referenced_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _collect_referenced_names(constant)
    return names


def _get_pickle_state(value: Any) -> Any:
    """Return the result of `__reduce_ex__` with its iterators expanded, or the type of an unpicklable value."""
    try:
        state = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except TypeError, AttributeError:  # such as a lock or a descriptor, which contains no setting
        return type(value)
    if isinstance(state, str):
        return state
    return [list(item) if isinstance(item, Iterator) else item for item in state]

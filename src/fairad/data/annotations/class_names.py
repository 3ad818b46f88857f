"""Find and read the files that name class ids: YOLO's class list, and the class table of class-id masks."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import yaml

from fairad.data.annotations.records import decode_text
from fairad.data.directory_names import parse_directory_name
from fairad.data.images import read_bytes
from fairad.data.tables import read_rows
from fairad_schemas.errors import InputError, InvalidFileError

YAML_SUFFIXES = (".yaml", ".yml")
CLASS_TABLE_SUFFIXES = (".csv",)

_YOLO_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml")
_CLASS_FILE_PATTERNS = {
    **dict.fromkeys(YAML_SUFFIXES, re.compile(r"""(^|[{,]\s*)["']?names["']?\s*:""", re.MULTILINE)),
    ".csv": re.compile(r'\A\W*pixel[ _]value"?\s*[,;\t]', re.IGNORECASE),
}
_MAX_CLASS_FILE_BYTE_COUNT = 1 << 20


def find_yolo_class_names(label_directory: Path) -> Mapping[int, str]:
    """Return the names in a file with a conventional name, or else in the nearest YAML file that has `names`."""
    for directory in (label_directory, *label_directory.parents[:2]):
        for name in _YOLO_CLASS_FILE_NAMES:
            if (directory / name).is_file():
                return _read_class_names(directory / name)
    return _find_nearest_class_names(label_directory, YAML_SUFFIXES)


def find_mask_class_names(mask_directory: Path) -> Mapping[int, str]:
    """Return the names by pixel value in the nearest table with the columns `Pixel Value` and `Class`."""
    return _find_nearest_class_names(mask_directory, CLASS_TABLE_SUFFIXES)


def is_class_file(file: Path) -> bool:
    pattern = _CLASS_FILE_PATTERNS.get(file.suffix.casefold())
    try:
        if not pattern or not file.is_file() or file.stat().st_size > _MAX_CLASS_FILE_BYTE_COUNT:
            return False
        return bool(pattern.search(decode_text(file.read_bytes())))
    except OSError:
        return False


def _find_nearest_class_names(start_directory: Path, suffixes: tuple[str, ...]) -> Mapping[int, str]:
    for directory in _iter_search_directories(start_directory):
        try:
            files = _list_class_files(directory, suffixes, directory.stat().st_ctime_ns)
        except OSError:
            continue
        class_names = [_read_class_names(file) for file in files]
        for file, names in zip(files, class_names, strict=True):
            if names != class_names[0]:
                cause = f"and {files[0].name} give different class names"
                raise InvalidFileError(file.name, cause, "Move the file that does not apply out of the dataset.")
        if class_names:
            return class_names[0]
    return {}


def _iter_search_directories(start_directory: Path) -> Iterator[Path]:
    """Ascend through names such as `labels`, `train` and `good`. Any other name may be the dataset root."""
    for directory in (start_directory, *start_directory.parents[:3]):
        yield directory
        name = parse_directory_name(directory.name)
        if not (name.is_mask_directory or name.is_generic_container or name.is_label_only):
            return


@lru_cache(maxsize=256)  # requested for every mask and label file
def _list_class_files(directory: Path, suffixes: tuple[str, ...], _directory_version: int) -> list[Path]:
    names = sorted(os.listdir(directory))  # noqa: PTH208 (pathlib is slow over thousands of files)
    files = [directory / name for name in names if name.casefold().endswith(suffixes) and not name.startswith(".")]
    return list(filter(is_class_file, files))


def _read_class_names(file: Path) -> Mapping[int, str]:
    try:
        return _parse_class_file(file, read_bytes(file, file.name))
    except (ValueError, RecursionError, yaml.YAMLError, InputError) as error:
        hint = "Give each class id one name, or export the dataset again."
        raise InvalidFileError(file.name, "is not a valid list of class names", hint) from error


@lru_cache(maxsize=8)
def _parse_class_file(file: Path, content: bytes) -> Mapping[int, str]:
    suffix = file.suffix.casefold()
    if suffix in YAML_SUFFIXES:
        return _parse_yaml_names(decode_text(content))
    if suffix in CLASS_TABLE_SUFFIXES:
        return {int(row["pixel_value"]): row["class"] for row in read_rows(file, ["pixel_value", "class"])}
    return dict(enumerate(map(str.strip, decode_text(content).splitlines())))


def _parse_yaml_names(text: str) -> dict[int, str]:
    # The node graph is linear in the text, whereas expanding nested aliases is exponential.
    root = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("the document is not a mapping")
    names = next((value for key, value in root.value if key.value == "names"), None)
    if names is None:
        return {}
    if isinstance(names, yaml.MappingNode):
        return {int(_get_scalar(key)): _get_scalar(value) for key, value in names.value}
    if isinstance(names, yaml.SequenceNode):
        return dict(enumerate(map(_get_scalar, names.value)))
    raise ValueError("`names` is neither a list nor a mapping")


def _get_scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("a class name is not a scalar")
    return str(node.value).strip()

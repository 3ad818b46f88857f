"""The syntax of model names, and the metadata of a model version."""

import re
import unicodedata

from pydantic import PositiveInt

from fairad_schemas.errors import InputError
from fairad_schemas.metadata import ArtifactMetadata

MAX_NAME_LENGTH = 60
"""At 4 bytes per character, `NAME@N.json` still fits a file name of 255 bytes."""

_ID_PREFIX_PATTERN = re.compile("[0-9a-f]+")
_LABEL_PATTERN = re.compile("(.+)@([1-9][0-9]{0,8})")
_SEPARATORS = "-_."


class VersionMetadata(ArtifactMetadata):
    name: str
    version: PositiveInt
    run_id: str
    fit_id: str
    predecessor: PositiveInt | None


def validate_model_name(name: str) -> str:
    """Return `name` in Unicode form NFC. Raise `InputError` if it could be read as a path, an id or a version."""
    name = unicodedata.normalize("NFC", name)
    if name == derive_model_name(name):
        return name
    if _ID_PREFIX_PATTERN.fullmatch(name):
        rule = "has only hexadecimal digits, so it could be the prefix of an id"
    else:
        rule = f"must have 1 to {MAX_NAME_LENGTH} letters or digits, with '-', '_' or '.' only between them"
    raise InputError(f"--name {name!r} {rule}. Use a name such as {derive_model_name(name)!r}.")


def derive_model_name(text: str) -> str:
    """Return the valid model name that is closest to `text`."""
    characters = (
        character if character in _SEPARATORS or unicodedata.category(character)[0] in "LMN" else " "
        for character in unicodedata.normalize("NFC", text)
    )
    name = "-".join("".join(characters).split()).lstrip(_SEPARATORS)[:MAX_NAME_LENGTH].rstrip(_SEPARATORS)
    if _ID_PREFIX_PATTERN.fullmatch(name):
        return f"model-{name}"[:MAX_NAME_LENGTH]
    return name or "model"


def format_version_label(name: str, version: int) -> str:
    return f"{name}@{version}"


def parse_model_reference(reference: str) -> tuple[str, int | None]:
    """Split `NAME@2` into its name and its version. Any other text is a name without a version."""
    reference = unicodedata.normalize("NFC", reference)
    match = _LABEL_PATTERN.fullmatch(reference)
    return (match[1], int(match[2])) if match else (reference, None)

"""Read settings from `--config` and `--set`, and group them by section."""

import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fairad.runtime.arguments import ensure_list
from fairad_schemas.errors import InputError, format_suggestion
from fairad_schemas.settings import ConfigFileString, Settings

Overrides = Mapping[str, Any] | Sequence[str]
"""`{"patchcore.neighbours": 3}`, `{"patchcore": {"neighbours": 3}}` or `["patchcore.neighbours=3"]`."""


def load_settings(
    sections: Mapping[str, Collection[str]],
    config: Path | None,
    overrides: Overrides,
    ignored_sections: Collection[str] | None = (),
) -> dict[str, dict[str, Any]]:
    """Return the setting values by section.

    Args:
        sections: The keys of each section. A key that occurs in one section only needs no section prefix.
        config: A TOML file.
        overrides: Values that take precedence over the file's.
        ignored_sections: Further sections that the file may contain. None allows any.
    """
    file_values = _read_config_file(config, sections, ignored_sections) if config else {}
    if not isinstance(overrides, Mapping):
        overrides = dict(map(_parse_assignment, ensure_list(overrides)))
    values: dict[str, dict[str, Any]] = {section: {} for section in sections}
    for key, value in (*file_values.items(), *_flatten_sections(overrides).items()):
        section, name = _resolve_key(key, sections)
        values[section][name] = value
    return values


def get_section_keys(**sections: type[Settings]) -> dict[str, Collection[str]]:
    return {name: settings_class.model_fields for name, settings_class in sections.items()}


def split_inline_settings(label: str) -> tuple[str, dict[str, Any]]:
    """Split a model label such as `patchcore[neighbours=3]` into the name and the settings."""
    name, bracket, settings_text = label.partition("[")
    if bracket and not settings_text.endswith("]"):
        raise InputError(f"--model {label}: expected NAME[KEY=VALUE,...], as in patchcore[neighbours=3].")
    assignments = re.split(r",(?=\s*\w+\s*=)", settings_text.removesuffix("]"))
    return name.strip(), dict(_parse_assignment(assignment) for assignment in assignments if assignment)


def _read_config_file(
    file: Path, sections: Collection[str], ignored_sections: Collection[str] | None
) -> dict[str, Any]:
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"--config: cannot read {file}: {error}") from error
    if ignored_sections is None:
        ignored_sections = [
            name for name, value in content.items() if isinstance(value, Mapping) and name not in sections
        ]
    values = _flatten_sections({name: value for name, value in content.items() if name not in ignored_sections})
    return {key: _attach_base_directory(value, file.parent) for key, value in values.items()}


def _attach_base_directory(value: Any, directory: Path) -> Any:
    """Record where a string was read, so that a setting that is a path can be resolved relative to the file."""
    if not isinstance(value, str):
        return value
    text = ConfigFileString(value)
    text.base_directory = directory
    return text


def _parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. A value that is not valid TOML is a string."""
    key, separator, value = (token.strip() for token in text.partition("="))
    if not separator:
        raise InputError(f"--set {text}: expected KEY=VALUE, as in protocol.resolution=512.")
    toml_value = value.lower() if value in ("True", "False") else value
    try:
        return key, tomllib.loads(f"value = {toml_value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def _flatten_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key.rpartition(":")[2]:
            flat_values |= {f"{key}.{name}": setting for name, setting in value.items()}
        else:
            flat_values[key] = value
    return flat_values


def _resolve_key(key: str, sections: Mapping[str, Collection[str]]) -> tuple[str, str]:
    """Return the section and the name of a setting."""
    # The section of `package.module:Class.name` ends at the first dot after the colon.
    dot_index = key.find(".", key.find(":") + 1)
    if dot_index >= 0:
        section = key[:dot_index]
        if section.casefold() not in sections:
            raise InputError(
                f"--set {key}: this command has no section '{section}'. {format_suggestion(section, sections)}"
            )
        return section.casefold(), key[dot_index + 1 :]
    matching_sections = [section for section, keys in sections.items() if key in keys]
    if len(matching_sections) > 1:
        qualified_keys = " or ".join(f"{section}.{key}" for section in matching_sections)
        raise InputError(f"--set {key} is ambiguous: write {qualified_keys}.")
    if not matching_sections:
        known_keys = {name for keys in sections.values() for name in keys}
        raise InputError(
            f"--set {key}: unknown key; write SECTION.KEY for a custom detector's. {format_suggestion(key, known_keys)}"
        )
    return matching_sections[0], key

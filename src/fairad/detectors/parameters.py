"""Treat constructor arguments as settings: validate them against the signature, and convert them to JSON values."""

import inspect
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from pydantic import ConfigDict, create_model

from fairad_schemas.settings import Settings


def validate_constructor_arguments(
    constructor: type, values: dict[str, Any], section: str, extra_parameter_names: Iterable[str] = ()
) -> dict[str, Any]:
    """Validate `values` against the constructor's signature, and return those that differ from its defaults.

    Args:
        constructor: The class to validate against.
        values: The arguments by name.
        section: The settings section, for error messages.
        extra_parameter_names: Other settings of the section, which are suggested for a misspelled key.
    """
    parameters = inspect.signature(constructor).parameters.values()
    fields: dict[str, Any] = dict.fromkeys(extra_parameter_names, (Any, None))
    for parameter in parameters:
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[parameter.name] = (_infer_parameter_type(parameter), default)
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    class BaseArguments(Settings):
        model_config = ConfigDict(arbitrary_types_allowed=True, extra="allow" if accepts_any_keyword else "forbid")

    arguments_class = create_model("Arguments", __base__=BaseArguments, **fields)
    return arguments_class.parse_section(values, section).get_overrides()


def get_serializable_defaults(constructor: type) -> dict[str, Any]:
    """Return the JSON-serializable defaults. The hash of the source code covers the others."""
    parameters = inspect.signature(constructor).parameters.values()
    return to_json_values({parameter.name: parameter.default for parameter in parameters})


def to_json_values(values: dict[str, Any]) -> dict[str, Any]:
    """Round-trip each value through JSON, and drop those that are not serializable."""
    return {
        key: json.loads(json.dumps(value, default=os.fspath))
        for key, value in values.items()
        if is_json_serializable(value)
    }


def is_json_serializable(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_json_serializable(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_json_serializable, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, int | str | PurePath)


def _infer_parameter_type(parameter: inspect.Parameter) -> Any:
    """Return the annotation. If it is missing or a string, infer the type from the default."""
    if parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        return parameter.annotation
    if isinstance(parameter.default, PurePath):
        return Path
    if isinstance(parameter.default, bool | str):
        return type(parameter.default)
    if isinstance(parameter.default, int | float):
        return int | float
    return Any

"""Normalization and validation of the arguments that several public functions share."""

import math
import os
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from numbers import Real
from pathlib import Path
from typing import Any, overload

from fairad_schemas.errors import InputError, format_suggestion, raise_if_errors

PathLike = str | os.PathLike[str]
Rate = float | str
"""A fraction, such as 0.01, or a percentage, such as "1%"."""

DEFAULT_SEED = 42
_MAX_SEED = 2**32 - 1
_MIN_RATE = 1e-9


@overload
def ensure_list(values: str | Sequence[str]) -> list[str]: ...
@overload
def ensure_list(values: object) -> list[Any]: ...
def ensure_list(values: object) -> list[Any]:
    """Convert an iterable to a list, and wrap a string or any other single value in one."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def to_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def parse_optional_rate(rate: Rate | None, option_name: str) -> float | None:
    if rate is None:
        return None
    text = str(rate).strip().replace(",", ".")
    divisor = 100 if text.endswith("%") else 1
    try:
        fraction = float(Decimal(text.removesuffix("%")) / divisor)
    except InvalidOperation:
        fraction = None
    if fraction is None or not _MIN_RATE <= fraction < 1:
        raise InputError(f"{option_name} must be a fraction such as 0.01 or a percentage such as 1%, got {rate}.")
    return fraction


def validate_max_latency(milliseconds: float | None) -> float | None:
    if milliseconds is not None and not (isinstance(milliseconds, Real) and 0 < milliseconds < math.inf):
        raise InputError(f"--max-latency must be a positive number of milliseconds, got {milliseconds!r}.")
    return None if milliseconds is None else float(milliseconds)


def validate_seeds(seeds: int | Sequence[int]) -> list[int]:
    """Return the distinct seeds in their given order, or the default seed if there are none."""
    distinct_seeds = list(dict.fromkeys(map(int, ensure_list(seeds)))) or [DEFAULT_SEED]
    errors = [f"{seed} is not an integer" for seed in ensure_list(seeds) if float(seed) % 1]
    errors += [f"{seed} is not between 0 and {_MAX_SEED}" for seed in distinct_seeds if not 0 <= seed <= _MAX_SEED]
    raise_if_errors("--seed", errors)
    return distinct_seeds


def validate_choices(values: str | Sequence[str], choices: Sequence[str], option_name: str) -> list[str]:
    """Return the distinct values in the order of `choices`."""
    names = ensure_list(values)
    errors = [f"there is no '{name}'. {format_suggestion(name, choices)}" for name in names if name not in choices]
    raise_if_errors(option_name, errors)
    return [choice for choice in choices if choice in names]


def validate_output_directory(path: PathLike, option_name: str) -> Path:
    """Raise `InputError` unless `path` is absent or an empty directory."""
    directory = Path(path)
    if directory.exists() and (directory.is_file() or any(map(_is_user_data, directory.iterdir()))):
        raise InputError(f"{option_name}: {directory} already exists and is not an empty directory.")
    return directory


def _is_user_data(entry: Path) -> bool:
    """False for the directory on a new volume, and for a killed command's temporary files."""
    return entry.name != "lost+found" and not entry.match(".fairad-*.tmp")

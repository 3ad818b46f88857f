"""Format the commands that the output suggests."""

import shlex
from pathlib import Path

from fairad_warehouse.store import resolve_warehouse_path


def format_command(warehouse: Path, *arguments: str) -> str:
    """Return a shell command that acts on `warehouse`, which it names unless that is the default."""
    option = () if warehouse == resolve_warehouse_path(None) else ("--warehouse", str(warehouse))
    return shlex.join(["fairad", *arguments, *option])


def format_retire_command(warehouse: Path, run: str) -> str:
    return format_command(warehouse, "retire", run, "--why", "TEXT")

"""Find the absolute paths and the names of people in a bundle."""

import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from fairad_warehouse.files import read_parquet
from fairad_warehouse.store import Warehouse

_ABSOLUTE_PATH_PATTERN = r"""(^|[\s"'`=,(\[])(/[^\s/"'`]+/[^\s"'`,)\]\\]*)"""
"""Group 2 is the path. The syntax is common to Python and Arrow."""


def redact_paths(text: str) -> str:
    text = text.replace(f"{Path.home()}/", "/home/")  # the pattern would end at a space in the user name
    return re.sub(_ABSOLUTE_PATH_PATTERN, r"\1(path)", text)


def find_personal_values(bundle: Warehouse) -> list[str]:
    """Return the reviewers' names, and the absolute paths in identities, decisions and tables."""
    texts = [file.read_text(encoding="utf-8", errors="replace") for file in bundle.root.rglob("*.json")]
    for file in bundle.root.rglob("*.parquet"):
        with suppress(OSError, ValueError, pa.ArrowException):  # the gate reports an unreadable table
            for column in read_parquet(file).columns:
                if pa.types.is_string(column.type):
                    texts += column.filter(pc.match_substring_regex(column, _ABSOLUTE_PATH_PATTERN)).to_pylist()
    paths = {path for text in texts for _, path in re.findall(_ABSOLUTE_PATH_PATTERN, text)}
    reviewers = {decision.reviewer for decision in bundle.read_decisions() if decision.reviewer}
    return [*sorted(reviewers), *sorted(paths)]

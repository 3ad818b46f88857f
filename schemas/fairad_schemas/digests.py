"""The hash functions behind ids and versions. SQL can reproduce each of them."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

ID_LENGTH = 16


def to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))


def compute_text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def compute_short_digest(value: Any) -> str:
    return compute_text_digest(to_canonical_json(value))[:ID_LENGTH]


def compute_rows_digest(rows: Iterable[Iterable[Any]]) -> str:
    """Return a short digest of `rows` as tab-separated lines."""
    lines = ("\t".join(map(_serialize_cell, row)) for row in rows)
    return compute_text_digest("\n".join(lines))[:ID_LENGTH]


def _serialize_cell(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(int(cell))
    return str(cell)

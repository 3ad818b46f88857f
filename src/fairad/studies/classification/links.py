"""The keys that link related records: creators, accession lots, and the columns named with `--link`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fairad.data.tables import TableRow, normalize_column_name
from fairad.data.text_normalization import extract_normalized_tokens, is_placeholder, normalize_text
from fairad.studies.classification.creators import resolve_creator_names
from fairad_schemas.errors import format_truncated_list, pluralize_count
from fairad_schemas.settings import ColumnSettings

LinkKey = tuple[str, str]
"""The link type and the shared value."""

_MAX_LISTED_ROLES = 8
_PERSON_COLUMN_WORDS = {"artist", "artists", "creator", "creators", "maker", "painter", "author", "photographer"}
_ROLE_SEPARATOR_PATTERN = re.compile(r"[,;/&|]|\band\b", re.IGNORECASE)
_SERIES_TITLE_PATTERN = re.compile(
    r"\b(folios?|leaf|albums?|series|(leaves|pages?) (from|\d+))\b|^(an? )?(\w+ )?pages?\b"
)
_PIECE_SUFFIX_PATTERN = re.compile(r"(?<=\d)[. ]?\(?([a-z]{1,2}([-–, ]+[a-z]{1,2})*|recto|verso)\)?$")
_LOT_PATTERN = re.compile(r"\D*\d[^.]*\.\D*\d+")


@dataclass(frozen=True)
class RecordLinkKeys:
    keys_per_row: list[tuple[LinkKey, ...]]
    notes: list[str]
    """Messages about values that link no records. They are hashed into the run identity."""


def find_links(rows: Sequence[TableRow], columns: ColumnSettings) -> RecordLinkKeys:
    link_columns = [normalize_column_name(name) for name in columns.link or ()]
    person_columns = [name for name in link_columns if _is_person_column(name, columns)]
    value_columns = [name for name in link_columns if name not in person_columns]
    credits_per_row, ignored_role_counts = _collect_credits(rows, columns, person_columns)
    creators_by_credit = resolve_creator_names(credit for credits in credits_per_row for credit in credits)

    keys_per_row = []
    anonymous_count = 0
    for row, credits in zip(rows, credits_per_row, strict=True):
        keys = {("creator", creator) for credit in credits for creator in creators_by_credit[credit]}
        is_anonymous = not keys
        if is_anonymous:
            anonymous_count += 1
        keys |= {("lot", lot) for lot in _extract_lots(row, columns, is_anonymous)}
        keys |= {(column, value) for column in value_columns for value in _split_cell(row[column])}
        keys_per_row.append(tuple(sorted(keys)))

    notes = []
    if anonymous_count and (columns.creator or person_columns):
        notes.append(
            f"No creator links {pluralize_count(anonymous_count, 'record')}, since nobody is named in a linking role."
        )
    notes += _format_ignored_role_notes(ignored_role_counts)
    notes += _format_blank_value_notes(rows, value_columns)
    return RecordLinkKeys(keys_per_row, notes)


def _is_person_column(name: str, columns: ColumnSettings) -> bool:
    return name == normalize_column_name(columns.creator or "") or bool(_PERSON_COLUMN_WORDS & set(name.split("_")))


def _collect_credits(
    rows: Sequence[TableRow], columns: ColumnSettings, person_columns: list[str]
) -> tuple[list[list[str]], Counter[str]]:
    """Return the linking credits of each row, and the number of ignored credits by role."""
    # If `--link` names the creator column, all its credits link, whatever their role.
    is_filtered_by_role = normalize_column_name(columns.creator or "") not in person_columns
    credits_per_row = []
    ignored_role_counts: Counter[str] = Counter()
    for row in rows:
        credits = []
        if is_filtered_by_role:
            for credit, role in _pair_credits_with_roles(row, columns):
                if _is_linking_role(role, columns):
                    credits.append(credit)
                else:
                    ignored_role_counts[role] += 1
        credits_per_row.append(credits + [row[column] for column in person_columns])
    return credits_per_row, ignored_role_counts


def _pair_credits_with_roles(row: TableRow, columns: ColumnSettings) -> list[tuple[str, str]]:
    credits = row[columns.creator or ""].split("|")
    role_cell = row[columns.role or ""]
    roles = role_cell.split("|")
    # Lists of different lengths cannot be paired by index, so each credit gets all roles or none.
    if len(roles) > len(credits):
        roles = [role_cell] * len(credits)
    elif len(roles) < len(credits):
        roles = [""] * len(credits)
    return [(credit, role.strip()) for credit, role in zip(credits, roles, strict=True) if credit.strip()]


def _is_linking_role(role: str, columns: ColumnSettings) -> bool:
    """Return True for a blank role, or if any of the roles in a compound role links."""
    tokenized_roles = [extract_normalized_tokens(text) for text in _ROLE_SEPARATOR_PATTERN.split(role)]
    tokenized_roles = [tokens for tokens in tokenized_roles if tokens]
    if not tokenized_roles:
        return True
    if columns.linking_roles is None:
        excluded_roles = [extract_normalized_tokens(name) for name in columns.chaining_roles]
        return any(tokens not in excluded_roles for tokens in tokenized_roles)
    included_roles = [extract_normalized_tokens(name) for name in columns.linking_roles]
    return any(tokens in included_roles for tokens in tokenized_roles)


def _extract_lots(row: TableRow, columns: ColumnSettings, is_anonymous: bool) -> list[str]:
    """Return the object number and, for an anonymous work or a member of a series, the lot number.

    `1962.279a` and `1962.279b` are pieces of one object, and `1962.279.14` belongs to the lot `1962.279`.
    """
    object_number = _PIECE_SUFFIX_PATTERN.sub("", normalize_text(row[columns.accession or ""]))
    numbers = [object_number] if re.search("[1-9]", object_number) else []
    title = " ".join(extract_normalized_tokens(row[columns.title or ""]))
    lot_match = _LOT_PATTERN.match(object_number)
    if lot_match and (is_anonymous or _SERIES_TITLE_PATTERN.search(title)):
        numbers.append(lot_match[0])
    return [f"{normalize_text(row[columns.collection or ''])} {number}".strip() for number in numbers]


def _split_cell(cell: str) -> list[str]:
    return [normalize_text(value) for value in re.split("[|;]", cell) if not is_placeholder(value)]


def _format_ignored_role_notes(role_counts: Counter[str]) -> list[str]:
    if not role_counts:
        return []
    descriptions = [f"{role} ({count:,})" for role, count in sorted(role_counts.items())]
    roles = format_truncated_list(descriptions, _MAX_LISTED_ROLES)
    return [f"Credits in these roles link nothing: {roles}. Name the column with --link to link them all."]


def _format_blank_value_notes(rows: Sequence[TableRow], value_columns: list[str]) -> list[str]:
    notes = []
    for column in value_columns:
        blank_count = sum(not _split_cell(row[column]) for row in rows)
        if blank_count:
            records = pluralize_count(blank_count, "record")
            notes.append(f"The {column} is blank or unknown in {records}, so it does not link them.")
    return notes

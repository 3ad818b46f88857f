"""The descriptions of the public tables and views, for DuckDB's comments and for the manual.

A table is described in its Pandera model. A view or a table macro is public if a doc comment precedes it:

    /** The description of the view.
    @column NAME The description of a column.
    @inherit TABLE_OR_EARLIER_VIEW(NAME, NAME) Optional text to append to each inherited description.
    */
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

from fairad_schemas.errors import RunError
from fairad_schemas.tables import STUDY_TABLES
from fairad_schemas.tables.base import Table
from fairad_schemas.tables.fit import FIT_TABLES
from fairad_schemas.tables.history import HISTORY_TABLES
from fairad_warehouse.checks import SQL_DIRECTORY, load_checks

_DOCUMENTED_VIEW_PATTERN = re.compile(r"^/\*\*(.*?)\*/\nCREATE (VIEW|MACRO) (\w+)", re.MULTILINE | re.DOTALL)
_COLUMN_TAG_PATTERN = re.compile(r"column (\w+) (.+)")
_INHERIT_TAG_PATTERN = re.compile(r"inherit (\w+)\(([\w, ]+)\)(.*)")


@dataclass(frozen=True)
class RelationDescription:
    """The description of a table, a view or a table macro."""

    name: str
    relation_type: Literal["TABLE", "VIEW", "MACRO TABLE"]
    text: str
    columns: dict[str, str]


def describe_table(table: type[Table]) -> RelationDescription:
    columns = {name: column.description or "" for name, column in table.to_schema().columns.items()}
    return RelationDescription(table.get_table_name(), "TABLE", _collapse_whitespace(table.__doc__ or ""), columns)


@cache
def load_descriptions() -> Mapping[str, RelationDescription]:
    """Return the descriptions of the warehouse's public tables and views, by name."""
    study_tables = (table for tables in STUDY_TABLES.values() for table in tables)
    tables: set[type[Table]] = {*study_tables, *FIT_TABLES, *HISTORY_TABLES}
    descriptions = {table.get_table_name(): describe_table(table) for table in tables}
    for file in sorted((SQL_DIRECTORY / "views").glob("*.sql")):
        descriptions |= parse_view_descriptions(file.read_text(encoding="utf-8"), descriptions)
    return descriptions


def parse_view_descriptions(script: str, sources: Mapping[str, RelationDescription]) -> dict[str, RelationDescription]:
    """Return the descriptions of the public views in `script`. They inherit from `sources` and from each other."""
    views: dict[str, RelationDescription] = {}
    for comment, keyword, name in _DOCUMENTED_VIEW_PATTERN.findall(script):
        text, *tags = map(_collapse_whitespace, comment.split("\n@"))
        columns: dict[str, str] = {}
        for tag in tags:
            columns |= _parse_tag(tag, name, {**sources, **views})
        views[name] = RelationDescription(name, "VIEW" if keyword == "VIEW" else "MACRO TABLE", text, columns)
    return views


def build_comments_sql(database_name: str, table_names: Collection[str] | None = None) -> str:
    """Return a script that comments on the public tables in `table_names`, or on all tables and views if it is None.

    The names are qualified with `database_name`, since the catalog shadows some views with temporary tables.
    """
    statements = []
    for name, relation in load_descriptions().items():
        if table_names is not None and name not in table_names:
            continue
        qualified_name = f"{database_name}.main.{name}"
        statements.append(_build_comment_sql(f"{relation.relation_type} {qualified_name}", relation.text))
        if relation.relation_type != "MACRO TABLE":  # DuckDB has no comments on the columns of a macro
            for column, text in relation.columns.items():
                statements.append(_build_comment_sql(f'COLUMN {qualified_name}."{column}"', text))
    if table_names is None:
        statements += [_build_comment_sql(f"VIEW check_{check.check_id}", check.holds) for check in load_checks()]
    return "\n".join(statements)


def _parse_tag(tag: str, view_name: str, sources: Mapping[str, RelationDescription]) -> dict[str, str]:
    if match := _COLUMN_TAG_PATTERN.fullmatch(tag):
        return {match[1]: match[2]}
    if match := _INHERIT_TAG_PATTERN.fullmatch(tag):
        source_name, column_names, suffix = match.groups()
        try:
            return {name: sources[source_name].columns[name] + suffix for name in column_names.split(", ")}
        except KeyError as error:
            raise RunError(f"The view {view_name} has '@{tag}', but {error} is not described before it.") from error
    raise RunError(f"The view {view_name} has the invalid tag '@{tag}'. Use @column or @inherit.")


def _build_comment_sql(target: str, text: str) -> str:
    escaped_text = text.replace("'", "''")
    return f"COMMENT ON {target} IS '{escaped_text}';"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())

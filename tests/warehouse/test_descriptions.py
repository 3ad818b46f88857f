"""The descriptions of tables, views and columns: in the manual, in DuckDB's comments, and against stored data."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest

import fairad
from archives import ArchivedWarehouse
from fairad_schemas.errors import RunError
from fairad_schemas.tables import STUDY_TABLES
from fairad_schemas.tables.fit import FIT_TABLES
from fairad_schemas.tables.history import HISTORY_TABLES
from fairad_schemas.tables.inspection import Parity
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.descriptions import RelationDescription, load_descriptions, parse_view_descriptions
from fairad_warehouse.snapshot import open_snapshot
from fairad_warehouse.store import Warehouse

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
GENERATOR = runpy.run_path(str(DOCS_DIRECTORY / "generate_reference.py"))
COLUMN_COMMENTS_QUERY = "SELECT table_name, column_name, comment FROM duckdb_columns() WHERE comment IS NOT NULL"
SOURCES = {"scores": RelationDescription("scores", "TABLE", "Scores.", {"path": "A path.", "score": "A score."})}


@pytest.fixture(scope="module")
def empty_catalog(tmp_path_factory):
    with open_catalog(Warehouse(tmp_path_factory.mktemp("empty")), include_all_views=True) as catalog:
        yield catalog


@pytest.fixture(scope="module")
def stored_warehouse(tmp_path_factory):
    warehouse = ArchivedWarehouse(2, tmp_path_factory.mktemp("stored")).warehouse
    (warehouse / "staging").mkdir(exist_ok=True)  # without it, no database file is written
    fairad.sql("SELECT 1", warehouse=warehouse)
    return warehouse


def read_manual_columns():
    """Return the (table, column, description) rows of the reference page that DuckDB can have as comments."""
    sections = re.split(r"^### (\w+)$", (DOCS_DIRECTORY / "columns.md").read_text(), flags=re.MULTILINE)
    return {
        (name, column, description)
        for name, text in zip(sections[1::2], sections[2::2], strict=True)
        for column, description in re.findall(r"^\| `(\w+)` \| .+? \| (.+) \|$", text, re.MULTILINE)
        if name not in ("requirements", "parity")
    }


def to_tuples(table):
    return {tuple(row.values()) for row in table.to_pylist()}


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"text": ""}, "replaced_tests lacks a description"),
        ({"columns": {"run_id": "A run."}}, "replaced_by"),
        ({"columns": {"run_id": "A run.", "replaced_by": ""}}, "replaced_by"),
        ({"columns": {"run_id": "A run.", "replaced_by": "A run.", "removed": "Obsolete."}}, "removed"),
    ],
)
def test_generator_rejects_missing_and_obsolete_descriptions(empty_catalog, changes, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        GENERATOR["render_relation"](empty_catalog, replace(load_descriptions()["replaced_tests"], **changes))


def test_in_memory_catalog_has_the_comments_of_the_manual(empty_catalog):
    assert to_tuples(empty_catalog.query_table(COLUMN_COMMENTS_QUERY)) == read_manual_columns()


def test_every_view_that_the_manual_names_is_described():
    text = " ".join(page.read_text() for page in DOCS_DIRECTORY.glob("*.md") if page.name != "architecture.md")
    view_names = set(re.findall(r"\bviews?\s+\[?`(\w+)`", text)) - {"check_ID"}
    assert len(view_names) > 5
    assert view_names - set(load_descriptions()) == set()


def test_enum_description_names_every_allowed_value():
    tables = {Parity, *FIT_TABLES, *HISTORY_TABLES}.union(*STUDY_TABLES.values())
    is_named = {
        (table.get_table_name(), name, value): f"`{value}`" in column.description
        for table in tables
        for name, column in table.to_schema().columns.items()
        for check in column.checks
        for value in check.statistics.get("allowed_values", ())
    }
    assert is_named["scores", "partition", "test"]
    assert [key for key in is_named if not is_named[key]] == []


def test_view_inherits_descriptions_from_table_and_earlier_view():
    script = (
        "/** The first\nview.\n@inherit scores(path,\n    score) NULL if absent.\n@column rank A\n    rank.\n*/\n"
        "CREATE VIEW first AS FROM scores;\n"
        "-- Internal.\nCREATE VIEW internal AS FROM first;\n"
        "/** A macro.\n@inherit first(rank)\n*/\nCREATE MACRO second(x) AS TABLE SELECT rank FROM first;"
    )
    expected_columns = {"path": "A path. NULL if absent.", "score": "A score. NULL if absent.", "rank": "A rank."}
    assert parse_view_descriptions(script, SOURCES) == {
        "first": RelationDescription("first", "VIEW", "The first view.", expected_columns),
        "second": RelationDescription("second", "MACRO TABLE", "A macro.", {"rank": "A rank."}),
    }


@pytest.mark.parametrize("tag", ["@colum path A path.", "@column path", "@inherit scores(rank)", "@inherit runs(path)"])
def test_invalid_tag_is_an_error(tag):
    with pytest.raises(RunError, match=re.escape(tag)):
        parse_view_descriptions(f"/** A view.\n{tag}\n*/\nCREATE VIEW example AS FROM scores;", SOURCES)


def test_recipes_on_summary_show_category_and_seed():
    columns = re.findall(r"SELECT (.*?)\s+FROM (?:\w+ JOIN )?summary", (DOCS_DIRECTORY / "tables.md").read_text())
    assert len(columns) > 4
    assert [names for names in columns if not names.startswith("category, model, seed")] == []


@pytest.mark.slow
def test_comments_survive_an_incremental_update(stored_warehouse):
    (stored_warehouse / "historical_entry").mkdir()
    assert to_tuples(fairad.sql(COLUMN_COMMENTS_QUERY, warehouse=stored_warehouse)) == read_manual_columns()
    with duckdb.connect(stored_warehouse / "warehouse.duckdb", read_only=True) as connection:
        assert connection.execute("FROM historical").fetchall() == [("historical_entry",)]
        assert set(connection.execute(COLUMN_COMMENTS_QUERY).fetchall()) == read_manual_columns()
        comments_query = (
            "SELECT table_name, comment FROM duckdb_tables() UNION ALL SELECT view_name, comment FROM duckdb_views() "
            "UNION ALL SELECT function_name, comment FROM duckdb_functions() WHERE NOT internal"
        )
        comments = dict(connection.execute(comments_query).fetchall())
    assert [name for name, relation in load_descriptions().items() if comments[name] != relation.text] == []
    assert "exactly the fit images" in comments["check_fit_only"]


@pytest.mark.slow
def test_description_explains_every_null_in_stored_results(stored_warehouse):
    null_columns = {}
    with open_snapshot(Warehouse(stored_warehouse)) as catalog:
        for name, relation in load_descriptions().items():
            source = "requirements(0.1, 0.1, max_latency := 100)" if name == "requirements" else name
            table = catalog.query_table(f"FROM {source}")
            null_columns |= {(name, key): text for key, text in relation.columns.items() if table[key].null_count}
    assert ("summary", "latency_ms") in null_columns
    assert [key for key, text in null_columns.items() if "NULL" not in text] == []

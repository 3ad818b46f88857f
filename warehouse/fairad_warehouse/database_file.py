"""Write `warehouse.duckdb`, with digests of its rows, since no hash of a Parquet file covers an edit to them."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from fairad_schemas.digests import ID_LENGTH
from fairad_schemas.errors import RunError
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.files import write_file_atomically
from fairad_warehouse.reader import Tables
from fairad_warehouse.store import DATABASE_FILE_NAME, Warehouse

_IF_MACRO_SQL = 'CREATE MACRO "if"(condition, a, b) AS CASE WHEN condition THEN a ELSE b END;'
"""DuckDB 2 stores `if` in a view as a function call. DuckDB 1.5 has no such function: its parser rewrites `if`."""
_WAREHOUSE_OWNER_SQL = "'warehouse'"
"""The owner of the rows that belong to no fit or run."""


class DatabaseFile(Catalog):
    """A catalog whose tables are in a writable file."""

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Commit once. Each commit of many rows starts a checkpoint, which compresses the last row group again."""
        self._connection.execute("BEGIN")
        yield
        self._connection.execute("COMMIT")

    def delete_artifacts(self, artifact_ids: Collection[str], owner_columns: Mapping[str, str]) -> None:
        """Delete the rows of the fits and runs in `artifact_ids` from each table in `owner_columns`."""
        statements = [
            f"DELETE FROM {name} WHERE {_build_owner_filter(owner)};" for name, owner in owner_columns.items()
        ]
        self._set_selected_owners(artifact_ids)
        self._connection.execute(" ".join(statements))

    def replace_tables(self, tables: Tables) -> None:
        """Replace only the rows, which preserves the comments."""
        self._connection.execute("".join(f"TRUNCATE {name};" for name in tables))
        self.append_tables(tables)

    def prepare_for_other_programs(self, owner_columns: Mapping[str, str], warehouse_tables: Tables) -> None:
        """Redefine `edited_tables` as the difference from the recorded `row_digests`, and support DuckDB 1.5."""
        self._connection.execute(f"""
            BEGIN;
            CREATE TABLE row_digests (table_name VARCHAR, owner_id VARCHAR, digest HUGEINT);
            CREATE OR REPLACE VIEW edited_tables WITH (defer_binding = true) AS
            SELECT table_name, owner_id
            FROM ({_build_digests_query(owner_columns, warehouse_tables)}) AS actual
            FULL JOIN row_digests AS recorded USING (table_name, owner_id)
            WHERE actual.digest IS DISTINCT FROM recorded.digest;
            {_IF_MACRO_SQL}
            COMMIT
        """)

    def record_row_digests(
        self, artifact_ids: Collection[str], owner_columns: Mapping[str, str], warehouse_tables: Tables
    ) -> None:
        """Replace the digests of the rows that were just loaded, and of no others."""
        self._set_selected_owners(artifact_ids)
        table_names = ", ".join(f"'{name}'" for name in warehouse_tables)
        self._connection.execute(f"""
            DELETE FROM row_digests WHERE table_name IN ({table_names}) OR {_build_owner_filter("owner_id")};
            INSERT INTO row_digests {_build_digests_query(owner_columns, warehouse_tables, selected_owners_only=True)}
        """)

    def replace_findings_with_view(self) -> None:
        """Drop the stored findings, so that every query of a verdict runs the checks."""
        self._connection.execute(
            "BEGIN; DROP TABLE own_findings; DROP TABLE findings; "
            "CREATE VIEW findings WITH (defer_binding = true) AS FROM live_findings; COMMIT"
        )

    def _set_selected_owners(self, artifact_ids: Collection[str]) -> None:
        owners = pa.table({"id": pa.array([artifact_id[-ID_LENGTH:] for artifact_id in artifact_ids], pa.string())})
        self._execute_with_source("CREATE OR REPLACE TEMP TABLE selected_owners AS", owners)


@contextmanager
def write_database_file(warehouse: Warehouse, source_file: Path | None) -> Iterator[tuple[DatabaseFile, Path]]:
    """Yield a writable catalog and its file, which starts as a copy of `source_file` and becomes `warehouse.duckdb`."""
    database_file = warehouse.root / DATABASE_FILE_NAME
    with write_file_atomically(database_file) as new_database_file:
        if source_file:
            shutil.copyfile(source_file, new_database_file)
        try:
            with DatabaseFile.connect() as catalog:
                catalog.attach_database(new_database_file, read_only=False)
                yield catalog, new_database_file
        except duckdb.Error as error:
            raise RunError(f"Cannot rewrite {database_file}; the stored runs are not affected: {error}") from error
        # Another program may have left a write-ahead log, which belongs to the old database file.
        (warehouse.root / f"{DATABASE_FILE_NAME}.wal").unlink(missing_ok=True)


def get_owner_columns(artifact_tables: Tables) -> dict[str, str]:
    """Return the column of each table that has the id of the fit or the run that owns a row."""
    return {
        name: "run_id" if "run_id" in table.column_names else table.column_names[0]
        for name, table in artifact_tables.items()
    }


def _build_owner_filter(owner_column: str) -> str:
    """The id of a misfiled run is `PROTOCOL/DIRECTORY`, so only its end is compared."""
    return f"right({owner_column}, {ID_LENGTH}) IN (FROM selected_owners)"


def _build_digests_query(
    owner_columns: Mapping[str, str], warehouse_tables: Tables, selected_owners_only: bool = False
) -> str:
    """Return a query for the current digest of each table and owner, with the columns of `row_digests`."""
    sources = [
        (name, owner, _build_owner_filter(owner) if selected_owners_only else "true")
        for name, owner in owner_columns.items()
        if name != "own_findings"
    ]
    sources += [(name, _WAREHOUSE_OWNER_SQL, "true") for name in warehouse_tables]
    # MD5, since `hash` may differ between DuckDB versions. A sum, since the order of rows is undefined.
    hashed_rows = " UNION ALL ".join(
        f"SELECT '{name}', {owner}, md5_number_lower(to_json(table_row)) FROM {name} AS table_row WHERE {condition}"
        for name, owner, condition in sources
    )
    return (
        f"SELECT table_name, owner_id, sum(row_hash) AS digest "
        f"FROM ({hashed_rows}) AS hashed_rows (table_name, owner_id, row_hash) GROUP BY ALL"
    )

"""The DuckDB catalog: every table and view of a warehouse, built from its Parquet files."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from fairad_warehouse.catalog_tables import (
    ALL_STUDIES,
    ArtifactBatch,
    RecomputedRows,
    build_published_table,
    build_warehouse_tables,
    collect_studies,
    load_batch_tables,
    split_into_batches,
)
from fairad_warehouse.checks import build_check_views_sql, build_findings_queries, read_views_sql
from fairad_warehouse.reader import StoredRun, Tables
from fairad_warehouse.store import Warehouse

_SHARED_VIEWS = ("requests", "failed_requests", "requested_runs", "gated_failures", "gated_runs", "inspection_runs")
_MIN_BYTES_FOR_THREADS = 5_000_000
"""For less data, the overhead of DuckDB's threads exceeds the time that they save."""
_WRITE_OPTIONS = "BLOCK_SIZE 16384, STORAGE_VERSION 'v1.3.0'"
"""DuckDB 1.2 cannot deserialize the views. 1.3 and 1.4 read only the tables, since they lack deferred binding."""
_FINDING_COLUMNS = "check_id VARCHAR, run_id VARCHAR, status VARCHAR, path VARCHAR, detail VARCHAR"
_STRING = pa.string()
_SQL_TYPES = {
    _STRING: "VARCHAR",
    pa.timestamp("us"): "TIMESTAMP",
    pa.bool_(): "BOOLEAN",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.list_(_STRING): "VARCHAR[]",
    pa.list_(pa.int32()): "INTEGER[]",
    pa.list_(pa.float64()): "DOUBLE[]",
}


class Catalog:
    """A DuckDB connection that loads a warehouse's tables, runs its checks and answers queries."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    @classmethod
    @contextmanager
    def connect(cls) -> Iterator[Self]:
        """Yield an empty in-memory catalog."""
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield cls(connection)

    def query_table(self, sql: str, *parameters: Any) -> pa.Table:
        relation = self._connection.sql(sql, params=parameters)
        return pa.table({}) if relation is None else relation.to_arrow_table()

    def query_rows(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self.query_table(sql, *parameters).to_pylist()
        return rows

    def select_runs(self, view: str, run_ids: Sequence[str]) -> pa.Table:
        """Return the rows of `view` that belong to `run_ids`, in the order of `run_ids`."""
        table = self.query_table(f"FROM {view} WHERE run_id IN (SELECT unnest($1::VARCHAR[]))", list(run_ids))
        run_indices = pc.index_in(table["run_id"], pa.array(run_ids, _STRING))
        return table.take(pc.sort_indices(run_indices))

    def group_rows_by_run(self, view: str, run_ids: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
        rows_by_run: dict[str, list[dict[str, Any]]] = {run_id: [] for run_id in run_ids}
        for row in self.select_runs(view, run_ids).to_pylist():
            rows_by_run[row["run_id"]].append(row)
        return rows_by_run

    def attach_database(self, file: Path, read_only: bool) -> None:
        """Make `file` the default database of this connection."""
        escaped_path = str(file).replace("'", "''")
        options = "READ_ONLY" if read_only else _WRITE_OPTIONS
        self._connection.execute(f"ATTACH '{escaped_path}' AS warehouse ({options}); USE warehouse")

    def detach_database(self) -> None:
        self._connection.execute("USE memory; DETACH warehouse")

    def disable_threads(self) -> None:
        self._connection.execute("SET threads = 1")

    def set_named_runs(self, run_ids: Collection[str]) -> bool:
        """Shadow the snapshot's empty `named_runs`. Return False if a run is not current, and so lacks findings."""
        self._materialize_shared_views()
        named_runs = pa.table({"run_id": pa.array(list(run_ids), _STRING)})
        self._execute_with_source("CREATE TEMP TABLE named_runs AS", named_runs)
        return not self.query_rows("FROM named_runs ANTI JOIN gated_runs USING (run_id)")

    def load_tables(self, tables: Tables, studies: Collection[str]) -> None:
        """Create `tables` and the views that the checks read, which are those numbered below 10."""
        self._connection.execute("BEGIN")
        for name, table in tables.items():
            self.create_table(name, table)
        self._connection.execute(read_views_sql("0*.sql", studies) + "COMMIT")

    def create_table(self, name: str, table: pa.Table) -> None:
        """Create or replace the table `name`."""
        if table.num_rows or not all(field.type in _SQL_TYPES for field in table.schema):
            self._execute_with_source(f"CREATE OR REPLACE TABLE {name} AS", table)
            return
        # Declaring the columns of an empty table is several times faster than scanning it.
        columns = ", ".join(f'"{field.name}" {_SQL_TYPES[field.type]}' for field in table.schema)
        self._connection.execute(f"CREATE OR REPLACE TABLE {name} ({columns})")

    def append_tables(self, tables: Tables) -> None:
        """Append the rows of `tables`, and create those that do not exist."""
        rows = self.query_rows("SELECT table_name FROM duckdb_tables() WHERE database_name = current_database()")
        existing_names = {row["table_name"] for row in rows}
        for name, table in tables.items():
            if name not in existing_names:
                self.create_table(name, table)
            elif table.num_rows:
                self._execute_with_source(f"INSERT INTO {name}", table)

    def run_single_run_checks(self, studies: Collection[str]) -> pa.Table:
        """Return the findings of the checks that read only the run that they evaluate."""
        self._collect_new_findings(studies, is_cross_run=False)
        return self.query_table("FROM new_findings")

    def run_cross_run_checks(self, studies: Collection[str]) -> None:
        """Create `findings` from `own_findings` and the findings of the checks that read other runs."""
        self._collect_new_findings(studies, is_cross_run=True)
        self._connection.execute("CREATE OR REPLACE TABLE findings AS FROM own_findings UNION ALL FROM new_findings")

    def create_summary_views(self, studies: Collection[str], include_check_views: bool) -> None:
        """Create the views numbered 10 and above, which read `findings`.

        With `include_check_views`, which needs all studies, also create one view per check, and add the comments.
        """
        summary_views_sql = read_views_sql("1*.sql", studies)
        check_views_sql = build_check_views_sql() if include_check_views else ""
        self._connection.execute(f"BEGIN; {summary_views_sql} {check_views_sql}")
        if include_check_views:
            self._add_comments()
        self._connection.execute("COMMIT")

    def _collect_new_findings(self, studies: Collection[str], is_cross_run: bool) -> None:
        self._materialize_shared_views()
        self._connection.execute(f"CREATE OR REPLACE TEMP TABLE new_findings ({_FINDING_COLUMNS})")
        # Sequentially: in a single query, all checks would hold their memory at the same time.
        for query in build_findings_queries(studies, is_cross_run):
            # `execute` binds a query once; `sql` would bind it twice.
            self._connection.execute(f"INSERT INTO new_findings {query}")

    def _add_comments(self, table_names: Collection[str] | None = None) -> None:
        from fairad_warehouse.descriptions import build_comments_sql  # lazy: it imports Pandera

        (row,) = self.query_rows("SELECT current_database() AS name")
        self._connection.execute(build_comments_sql(row["name"], table_names))

    def _materialize_shared_views(self) -> None:
        # Planning these views again for each check would take longer than the checks.
        for view in _SHARED_VIEWS:
            self._connection.execute(f"CREATE TEMP TABLE IF NOT EXISTS {view} AS FROM {view}")

    def _execute_with_source(self, statement: str, source: pa.Table) -> None:
        # Pass Arrow data, never a path: DuckDB expands paths as globs.
        self._connection.register("incoming", source)
        self._connection.execute(f"{statement} FROM incoming")
        self._connection.unregister("incoming")


@contextmanager
def open_catalog(
    warehouse: Warehouse,
    extra_run_ids: Collection[str] = (),
    recomputed_rows: RecomputedRows | None = None,
    extra_studies: Collection[str] = (),
    include_all_views: bool = False,
    load_comparable_only: bool = False,
) -> Iterator[Catalog]:
    """Load `warehouse` from its Parquet files, run the checks, and yield the in-memory catalog.

    Planning a view takes longer than running it, so the views of a study without a run are omitted by default.

    Args:
        warehouse: The warehouse to load.
        extra_run_ids: Runs to evaluate even if they are not current.
        recomputed_rows: The rows of the `deep_*` tables.
        extra_studies: Studies whose views are created even if they have no run.
        include_all_views: Create the views of every study, and one view per check.
        load_comparable_only: Load only `extra_run_ids` and the runs that a check can compare them with.
    """
    runs = warehouse.list_runs()
    if load_comparable_only:
        loaded_runs = _select_comparable_runs(runs, extra_run_ids)
        extra_fit_ids = []
    else:
        loaded_runs = runs
        extra_fit_ids = [directory.name for directory in warehouse.list_fit_directories()]
    studies = ALL_STUDIES if include_all_views else collect_studies(loaded_runs) | set(extra_studies)
    deep_run_ids = [row["run_id"] for row in (recomputed_rows or {}).get("deep_runs", [])]
    warehouse_tables = build_warehouse_tables(warehouse, extra_run_ids, deep_run_ids)
    warehouse_tables["published"] = build_published_table(runs, loaded_runs)
    batches = split_into_batches(loaded_runs, extra_fit_ids)
    with Catalog.connect() as catalog:
        if len(batches) == 1:
            tables = load_batch_tables(warehouse, batches[0], studies, recomputed_rows) | warehouse_tables
            catalog.create_table("own_findings", _load_and_check(catalog, tables, studies))
        else:
            for batch in batches:
                tables = load_batch_tables(warehouse, batch, studies, recomputed_rows)
                catalog.append_tables(tables | {"own_findings": check_batch(batch, tables | warehouse_tables)})
                tables.clear()
            catalog.load_tables(warehouse_tables, studies)
        del tables, batches, runs, loaded_runs  # the generator would keep them in memory
        catalog.run_cross_run_checks(studies)
        catalog.create_summary_views(studies, include_check_views=include_all_views)
        yield catalog


def check_batch(batch: ArtifactBatch, tables: Tables) -> pa.Table:
    """Return the findings of the single-run checks for every run in `batch`, whether it is current or not."""
    published = build_published_table(batch.runs, batch.runs)
    run_tables = {"published": published, "named_runs": published.select(["run_id"])}
    with Catalog.connect() as catalog:
        return _load_and_check(catalog, tables | run_tables, collect_studies(batch.runs))


def _load_and_check(catalog: Catalog, tables: Tables, studies: Collection[str]) -> pa.Table:
    if sum(table.nbytes for table in tables.values()) < _MIN_BYTES_FOR_THREADS:
        catalog.disable_threads()
    catalog.load_tables(tables, studies)
    return catalog.run_single_run_checks(studies)


def _select_comparable_runs(runs: Sequence[StoredRun], run_ids: Collection[str]) -> list[StoredRun]:
    """Return the runs that share protocol and category with one of `run_ids`, or with a run that it derives from."""
    evidences = [run.metadata.identity.evidence for run in runs if run.metadata and run.id in run_ids]
    source_keys = ("stressed_run", "updated_run", "relabeled_run")
    source_run_ids = {evidence.get(key) for evidence in evidences for key in source_keys}
    selected_keys = {_get_comparison_key(run) for run in runs if run.id in run_ids or run.id in source_run_ids}
    return [run for run in runs if _get_comparison_key(run) in selected_keys]


def _get_comparison_key(run: StoredRun) -> tuple[str, str] | str:
    if run.metadata is None:
        return run.id
    return run.metadata.identity.protocol, run.metadata.identity.category

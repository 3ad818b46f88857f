"""`fairad.sql`: query the warehouse's tables and views."""

import duckdb
import pyarrow as pa

from fairad.runtime.arguments import PathLike
from fairad_schemas.errors import InputError
from fairad_warehouse.bundle import open_warehouse_or_bundle
from fairad_warehouse.snapshot import open_cached_catalog


def sql(query: str, *, warehouse: PathLike | None = None) -> pa.Table:
    """Run a query over the warehouse's tables and views. It cannot modify stored results.

    Args:
        query: A query in DuckDB's SQL dialect, such as `FROM summary`.
        warehouse: The results directory, or a bundle. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The query result.

    Raises:
        InputError: If the warehouse does not exist, or the query is empty or fails.
    """
    store = open_warehouse_or_bundle(warehouse)
    if not store.root.is_dir():
        raise InputError(f"There is no warehouse at {store.root}. Pass --warehouse, or create one with `fairad run`.")
    if not query.strip(" \t\n;"):
        raise InputError("The query is empty. Try: fairad sql 'FROM summary'")
    with open_cached_catalog(store) as catalog:
        try:
            return catalog.query_table(query)
        except duckdb.Error as error:
            raise InputError(str(error)) from error

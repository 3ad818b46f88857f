"""`fairad.validate`: run the gate's checks on stored runs."""

import os
from collections.abc import Sequence

from fairad.pipeline.model_resolution import resolve_run_ids
from fairad.runtime.arguments import PathLike, Rate, ensure_list
from fairad.validation.requirements import parse_requirement_limits
from fairad_warehouse.bundle import ExtractedBundle, open_warehouse_or_bundle
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.gate import Verdict
from fairad_warehouse.snapshot import open_verified_catalog
from fairad_warehouse.store import Warehouse

__all__ = ["Verdict", "validate"]


def validate(
    runs: PathLike | Sequence[PathLike] = (),
    *,
    deep: bool = False,
    max_false_alarms: Rate | None = None,
    max_escapes: Rate | None = None,
    max_latency: float | None = None,
    warehouse: PathLike | None = None,
) -> Verdict:
    """Run the gate's checks on stored runs.

    Args:
        runs: Models, prefixes of run ids or fit ids, or directories of exports. By default, all current runs.
        deep: Whether to also hash the anomaly maps, the models and the dataset, and recompute the pixel metrics.
        max_false_alarms: The highest acceptable false positive rate, such as `"1%"` or `0.01`.
        max_escapes: The highest acceptable false negative rate.
        max_latency: The highest acceptable latency for one image, in milliseconds.
        warehouse: The results directory, or a bundle. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.
            `deep` has no effect on a bundle, which has no maps.

    Returns:
        The result of every check and, if a limit is given, whether each model meets it. A failed check does not raise.

    Raises:
        InputError: If a limit is invalid, or a run id does not match exactly one run.
    """
    store = open_warehouse_or_bundle(warehouse)
    limits = parse_requirement_limits(max_false_alarms, max_escapes, max_latency)
    run_ids = [run_id for name in ensure_list(runs) for run_id in resolve_run_ids(os.fspath(name), store)]
    if deep and not isinstance(store, ExtractedBundle):
        from fairad.validation.recompute import recompute_runs

        readable_run_ids = _find_readable_run_ids(store, run_ids)
        recomputed = recompute_runs([run for run in store.list_runs() if run.id in readable_run_ids])
        catalog_context = open_catalog(store, run_ids, recomputed)
    else:
        catalog_context = open_verified_catalog(store, run_ids)
    with catalog_context as catalog:
        return Verdict.from_catalog(catalog, run_ids or None, limits)


def _find_readable_run_ids(warehouse: Warehouse, run_ids: list[str]) -> set[str]:
    """Return the readable runs among `run_ids`, or among all current runs if it is empty."""
    with open_verified_catalog(warehouse, run_ids) as catalog:
        rows = catalog.query_rows("SELECT run_id FROM gated_runs WHERE readable")
    return {row["run_id"] for row in rows if not run_ids or row["run_id"] in run_ids}

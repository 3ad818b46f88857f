"""Execute a job, and repeat it if its detector used files that its identity lacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fairad.pipeline.jobs import Job
from fairad.provenance.discovered_files import execute_with_discovered_files
from fairad.provenance.user_code import DiscoveredFiles
from fairad.runtime.results import Outcome, execute_run
from fairad_schemas.identity import FitIdentity, RunIdentity
from fairad_warehouse.reader import StoredFit
from fairad_warehouse.staging import RunTransaction


def execute_with_import_retry(
    job: Job,
    build_identities: Callable[[Job], tuple[FitIdentity, RunIdentity]],
    create_run: Callable[[Job, FitIdentity, RunTransaction], None],
    check_stored_fit: Callable[[Job, StoredFit], None] | None = None,
) -> Outcome:
    """`check_stored_fit` is called before a stored fit is used, and may raise."""
    warehouse = job.context.warehouse

    def attempt_run(files: DiscoveredFiles) -> Outcome:
        extended_job = replace(job, spec=job.spec.extend_with_files(files))
        fit_identity, run_identity = build_identities(extended_job)
        if check_stored_fit and warehouse.contains_artifact(fit_identity):
            check_stored_fit(extended_job, warehouse.get_fit(fit_identity.id))
        outcome = execute_run(warehouse, run_identity, partial(create_run, extended_job, fit_identity))
        if not outcome.error:
            return replace(outcome, detail=job.spec.warning)
        job.context.workers.release_workers()
        return outcome

    if job.spec.user_code is None:
        return attempt_run(DiscoveredFiles())
    fit_identity, _ = build_identities(job)
    fit_key = fit_identity.model_copy(update={"replaces": None}).id
    return execute_with_discovered_files(warehouse, job.spec.location_key, fit_key, attempt_run)

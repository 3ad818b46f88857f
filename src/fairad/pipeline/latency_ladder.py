"""`fit --max-latency`: fit the first of several recipes that meets the budget on this machine."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fairad.pipeline.cross_fit_run import execute_cross_fit_job, resolve_cross_fit_identity
from fairad.pipeline.jobs import Job
from fairad.pipeline.latency_budget import LatencyBudget, LatencyExceededError
from fairad.runtime import progress
from fairad.runtime.latency import describe_machine
from fairad.runtime.results import Outcome
from fairad_schemas.digests import compute_short_digest
from fairad_schemas.protocols import CalibrationProtocol
from fairad_warehouse.files import write_text_atomically

LADDER_MARGIN = 0.2


def execute_within_budget(
    jobs: Sequence[Job], protocol: CalibrationProtocol, budget: LatencyBudget, on_rejected: Callable[[str], object]
) -> Outcome:
    """Execute the first of `jobs` that meets `budget`. Nothing of a rejected job is published.

    Raises:
        InputError: No job meets the budget.
    """
    warehouse = jobs[0].context.warehouse
    identities = [resolve_cross_fit_identity(job) for job in jobs]
    stored_ids = {identity.id for identity in identities if warehouse.get_artifact_directory(identity).exists()}
    # The selection is remembered, since a new measurement could select another recipe.
    selection_file = _get_selection_file(jobs[0], [identity.id for identity in identities], budget)
    selected_id = selection_file.read_text(errors="replace") if selection_file.exists() else None
    for job, identity in zip(jobs, identities, strict=True):
        if identity.id == selected_id and selected_id in stored_ids:
            return execute_cross_fit_job(job, protocol)

    errors: list[LatencyExceededError] = []
    for job, identity in zip(jobs, identities, strict=True):
        try:
            with progress.use_label_prefix(f"{job.data.category.name} · timing {job.spec.label}"):
                if len(jobs) > 1 and identity.id not in stored_ids:
                    # The last recipe's time may be reported, so it is measured with a full bank.
                    budget.check_trial_fits(job, starts_with_one_image=job is not jobs[-1])
            outcome = execute_cross_fit_job(job, protocol, budget)
        except LatencyExceededError as error:
            errors.append(error)
            job.image_provider.cache.delete_files()
            if job is not jobs[-1]:
                on_rejected(f"{error}, above the limit of {budget.limit_ms:g} ms.")
            continue
        if outcome.published:
            write_text_atomically(selection_file, str(outcome.identity.fit_id))
        return outcome
    raise budget.create_error(jobs[0].data.category.name, errors[-1])


def _get_selection_file(job: Job, fit_ids: list[str], budget: LatencyBudget) -> Path:
    key = [fit_ids, repr(budget.limit_ms), describe_machine(job.spec.device).model_dump()]
    return job.context.warehouse.cache_directory / "latency" / compute_short_digest(key)

"""Selection of the runs that can be compared with each other, with the reason for each exclusion."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from fairad.comparison.run_records import (
    ComparisonKey,
    EvaluatedRun,
    FailedRun,
    RunRecord,
    RunsByCategory,
    RunsByModel,
    load_evaluated_runs,
    load_failed_runs,
    strip_shot_count,
)
from fairad.comparison.version_labels import split_model_versions
from fairad_schemas.errors import InputError, format_suggestion, raise_if_errors
from fairad_schemas.metric_names import ALL_METRIC_NAMES
from fairad_schemas.protocols import get_protocol_rules
from fairad_warehouse.catalog import Catalog


@dataclass(frozen=True)
class Exclusion:
    run: RunRecord
    reason: str

    def __str__(self) -> str:
        return f"Left out {self.run}: {self.reason}"


@dataclass(frozen=True)
class ComparableRuns:
    runs_by_protocol: dict[str, RunsByCategory]
    exclusions: list[Exclusion]
    failures: list[FailedRun]
    version_notes: list[str] = field(default_factory=list)
    """A sentence for each label that several versions of a model share."""


def select_comparable_runs(
    catalog: Catalog,
    metric: str,
    run_ids: Sequence[str],
    categories: Sequence[str],
    candidate_runs: Sequence[EvaluatedRun] | None = None,
    min_model_count: int = 2,
) -> ComparableRuns:
    """Group inspection runs by protocol, category and model, and exclude those that cannot be ranked.

    Versions of a model that share a label become separate models, so that they are never averaged.
    `candidate_runs` defaults to the stored runs. A stress test is selected only if it is in `run_ids`.

    Raises:
        InputError: If a category has no run, or `run_ids` contains runs that are not comparable.
    """
    if candidate_runs is None:
        candidate_runs = list(load_evaluated_runs(catalog, metric).values())
    if run_ids:
        runs = [run for run in candidate_runs if run.run_id in run_ids]
    else:
        runs = [run for run in candidate_runs if not run.stress]
    failures = load_failed_runs(catalog)
    _validate_categories(categories, {run.category for run in (*runs, *failures) if run.category})
    if categories:
        runs = [run for run in runs if run.category in categories]
    failures = _select_relevant_failures(failures, runs, run_ids, categories)

    runs, exclusions = _exclude_unrankable_runs(runs, failures, metric)
    protocol_by_run_id = _assign_ranking_protocols(runs)
    if run_ids:
        _validate_comparable(runs, protocol_by_run_id)
    runs_by_protocol = {}
    for protocol in sorted(set(protocol_by_run_id.values())):
        protocol_runs = [run for run in runs if protocol_by_run_id[run.run_id] == protocol]
        runs_by_category, version_exclusions = _select_latest_versions(protocol_runs, min_model_count)
        exclusions += version_exclusions
        if runs_by_category:
            runs_by_protocol[protocol] = runs_by_category
    runs_by_protocol, version_notes = split_model_versions(catalog, runs_by_protocol)
    exclusions += _remove_repeated_seeds(runs_by_protocol)
    return ComparableRuns(runs_by_protocol, exclusions, failures, version_notes)


def select_study_runs(
    catalog: Catalog, study: str, run_ids: Sequence[str], categories: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the ids of a study's accepted runs, and an exclusion message for each run that fails the gate."""
    runs = catalog.query_rows("FROM judged JOIN verdicts USING (run_id) WHERE study = $1 ORDER BY ALL", study)
    _validate_categories(categories, {run["category"] for run in runs})
    if run_ids:
        runs = [run for run in runs if run["run_id"] in run_ids]
    if categories:
        runs = [run for run in runs if run["category"] in categories]
    exclusion_messages = [
        f"Left out {run['model']} on {run['category']} ({run['run_id'][:8]}): it fails the gate."
        for run in runs
        if not run["accepted"]
    ]
    return [run["run_id"] for run in runs if run["accepted"]], exclusion_messages


def _validate_categories(categories: Sequence[str], available_categories: set[str]) -> None:
    errors = [
        f"no run has '{category}'. {format_suggestion(category, available_categories)}"
        for category in categories
        if category not in available_categories
    ]
    raise_if_errors("--category", errors)


def _select_relevant_failures(
    failures: list[FailedRun], runs: list[EvaluatedRun], run_ids: Sequence[str], categories: Sequence[str]
) -> list[FailedRun]:
    """Return the failed seeds of `runs` and, unless `run_ids` is given, all current failures in `categories`."""
    seed_group_keys = {run.seed_group_key for run in runs}
    relevant_failures = []
    for failure in failures:
        is_in_categories = not categories or failure.category in categories
        is_requested = is_in_categories and not run_ids and not failure.superseded
        if is_requested or failure.seed_group_key in seed_group_keys:
            relevant_failures.append(failure)
    return relevant_failures


def _exclude_unrankable_runs(
    runs: list[EvaluatedRun], failures: list[FailedRun], metric: str
) -> tuple[list[EvaluatedRun], list[Exclusion]]:
    rejected_runs = [run for run in runs if not run.accepted]
    failed_seed_by_group = {run.seed_group_key: run.seed for run in (*failures, *rejected_runs)}
    exclusions = [Exclusion(failure, f"seed {failure.seed} failed. {failure.detail}") for failure in failures]
    rankable_runs = []
    for run in runs:
        reason = _get_exclusion_reason(run, metric, failed_seed_by_group.get(run.seed_group_key))
        if reason:
            exclusions.append(Exclusion(run, reason))
        else:
            rankable_runs.append(run)
    return rankable_runs, exclusions


def _get_exclusion_reason(run: EvaluatedRun, metric: str, failed_seed: int | None) -> str | None:
    if not run.accepted:
        return "it fails the gate."
    if failed_seed is not None:
        return f"its seed {failed_seed} failed, and a model is never ranked on only the seeds that succeeded."
    if run.value is None:
        return f"it has no {ALL_METRIC_NAMES[metric]}."
    if metric.startswith("pixel_") and run.has_older_metric_code:
        return "its pixel metrics were computed by different code than the latest run's; run it again."
    return None


def _assign_ranking_protocols(runs: list[EvaluatedRun]) -> dict[str, str]:
    """Return, by run id, the protocol name without the data-derived parameters that vary within the dataset."""
    dataset_rules = {(run.dataset, get_protocol_rules(run.protocol)) for run in runs}
    runs_by_rules: dict[tuple[str, tuple[str, ...]], list[EvaluatedRun]] = defaultdict(list)
    for run in runs:
        rules = get_protocol_rules(run.protocol)
        pixel_rules = tuple(rule for rule in rules if rule != "image_only")
        # For a category without masks, `image_only` is derived from the data too.
        if not run.has_masks and (run.dataset, pixel_rules) in dataset_rules:
            rules = pixel_rules
        runs_by_rules[run.dataset, rules].append(run)

    protocol_by_run_id: dict[str, str] = {}
    for matching_runs in runs_by_rules.values():
        common_tokens = set.intersection(*(set(run.protocol.split("+")) for run in matching_runs))
        protocol = "+".join(token for token in matching_runs[0].protocol.split("+") if token in common_tokens)
        protocol_by_run_id |= {run.run_id: protocol for run in matching_runs}
    return protocol_by_run_id


def _validate_comparable(runs: list[EvaluatedRun], protocol_by_run_id: dict[str, str]) -> None:
    for first, second in combinations(runs, 2):
        is_same_category = first.category == second.category
        protocols = {strip_shot_count(run.protocol) for run in (first, second)}
        ranking_protocols = {strip_shot_count(protocol_by_run_id[run.run_id]) for run in (first, second)}
        if len(protocols) > 1 and (is_same_category or len(ranking_protocols) > 1):
            reason = f"they follow the protocols {first.protocol} and {second.protocol}"
        elif is_same_category and first.dataset_version != second.dataset_version:
            reason = f"they use different versions of the dataset, {first.dataset_version} and {second.dataset_version}"
        else:
            continue
        raise InputError(f"{first} and {second} are not comparable: {reason}.")


def _select_latest_versions(runs: list[EvaluatedRun], min_model_count: int) -> tuple[RunsByCategory, list[Exclusion]]:
    """Select, per dataset and category, the most recently requested version that has `min_model_count` models."""
    runs_by_key: dict[ComparisonKey, RunsByModel] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: run.requested_at, reverse=True):
        runs_by_key[run.comparison_key][run.model].append(run)

    runs_by_category: RunsByCategory = {}
    selected_categories: set[tuple[str, str]] = set()
    exclusions = []
    for key, runs_by_model in runs_by_key.items():
        version_runs = [run for seed_runs in runs_by_model.values() for run in seed_runs]
        dataset_categories = {(run.dataset, key.category) for run in version_runs}
        if len(runs_by_model) < min_model_count:
            reason = f"no other model has the same protocol ({key.protocol}) and dataset version."
            exclusions += [Exclusion(run, reason) for run in version_runs]
        elif dataset_categories & selected_categories:
            reason = "the models were also run on a newer version of the dataset."
            exclusions += [Exclusion(run, reason) for run in version_runs]
        else:
            label = key.category
            if label in runs_by_category:  # another dataset has a category of the same name
                label += f" ({key.dataset_version[:8]})"
            runs_by_category[label] = dict(sorted(runs_by_model.items()))
            selected_categories |= dataset_categories
    return dict(sorted(runs_by_category.items())), exclusions


def _remove_repeated_seeds(runs_by_protocol: dict[str, RunsByCategory]) -> list[Exclusion]:
    """Keep the latest run of each seed. Naming runs by id can also select one that it has replaced."""
    exclusions = []
    for runs_by_category in runs_by_protocol.values():
        for runs_by_model in runs_by_category.values():
            for model, seed_runs in runs_by_model.items():
                latest_by_seed: dict[int, EvaluatedRun] = {}
                for run in seed_runs:  # the most recently requested first
                    latest_run = latest_by_seed.setdefault(run.seed, run)
                    if latest_run is not run:
                        exclusions.append(Exclusion(run, f"run {latest_run.run_id[:8]} has replaced it."))
                runs_by_model[model] = list(latest_by_seed.values())
    return exclusions

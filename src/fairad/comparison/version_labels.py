"""Give the versions of a model separate labels, so that their runs are never averaged."""

from collections import defaultdict
from dataclasses import replace

from fairad.comparison.model_versions import ModelVersion, group_runs_by_version, load_model_versions
from fairad.comparison.run_records import EvaluatedRun, RunsByCategory, RunsByModel, strip_shot_count
from fairad_schemas.errors import join_with_and, pluralize_count
from fairad_warehouse.catalog import Catalog


def split_model_versions(
    catalog: Catalog, runs_by_protocol: dict[str, RunsByCategory]
) -> tuple[dict[str, RunsByCategory], list[str]]:
    """Add the version to a model's label if it varies over seeds, categories or the points of a learning curve."""
    runs_by_series: dict[tuple[str, str], list[EvaluatedRun]] = defaultdict(list)
    for protocol, runs_by_category in runs_by_protocol.items():
        for runs_by_model in runs_by_category.values():
            for model, seed_runs in runs_by_model.items():
                runs_by_series[strip_shot_count(protocol), model] += seed_runs

    pooled_series = {key: runs for key, runs in runs_by_series.items() if len(runs) > 1}
    versions = load_model_versions(catalog, [run.run_id for runs in pooled_series.values() for run in runs])
    label_by_run_id: dict[str, str] = {}
    notes = []
    for (_, model), runs in pooled_series.items():
        run_ids = [run.run_id for run in sorted(runs, key=lambda run: run.requested_at, reverse=True)]
        groups = group_runs_by_version(run_ids, versions)
        if len(groups) > 1:
            notes.append(_format_version_note(model, groups))
            label_by_run_id |= {run_id: version.format_label(model) for version, ids in groups for run_id in ids}

    relabeled_runs = {
        protocol: {category: _relabel_runs(runs, label_by_run_id) for category, runs in runs_by_category.items()}
        for protocol, runs_by_category in runs_by_protocol.items()
    }
    return relabeled_runs, notes


def _relabel_runs(runs_by_model: RunsByModel, label_by_run_id: dict[str, str]) -> RunsByModel:
    relabeled_runs = defaultdict(list)
    for model, seed_runs in runs_by_model.items():
        for run in seed_runs:
            label = label_by_run_id.get(run.run_id, model)
            relabeled_runs[label].append(run if label == model else replace(run, model=label))
    return dict(sorted(relabeled_runs.items()))


def _format_version_note(model: str, groups: list[tuple[ModelVersion, list[str]]]) -> str:
    """`groups` starts with the most recently requested version."""
    (latest_version, _), *older_groups = groups
    differences = {name: None for version, _ in older_groups for name in latest_version.list_differences(version)}
    older_run_count = pluralize_count(sum(len(run_ids) for _, run_ids in older_groups), "run")
    return (
        f"{model} has {len(groups)} versions, which differ in {join_with_and(list(differences))}, so they are ranked "
        f"separately. The latest is {latest_version.format_label(model)}; "
        f"repeat the {older_run_count} of the others to pool them."
    )

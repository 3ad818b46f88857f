"""`fairad.compare`: rank the models of comparable runs, and test their differences."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from fairad.comparison.class_split import compare_class_splits
from fairad.comparison.classifiers import compare_classifiers
from fairad.comparison.detectors import compare_detectors
from fairad.comparison.display_names import Renames
from fairad.comparison.evaluations import EvaluationsByModel, compare_evaluations
from fairad.comparison.paper_table import build_paper_tables
from fairad.comparison.results import Comparison
from fairad.comparison.stress import compare_stress_tests
from fairad.metrics.evaluation import Evaluation
from fairad.pipeline.model_resolution import resolve_test_run
from fairad.runtime.arguments import PathLike, ensure_list, validate_choices
from fairad_schemas.errors import InputError, join_with_and
from fairad_schemas.metric_names import (
    CLASS_SPLIT_METRIC_NAMES,
    CLASSIFICATION_METRIC_NAMES,
    METRIC_NAMES,
    ORACLE_METRIC_NAMES,
    STRESS_METRIC_NAMES,
)
from fairad_warehouse.bundle import open_warehouse_or_bundle
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.snapshot import open_verified_catalog


@dataclass(frozen=True)
class _StudyComparator:
    metrics: Collection[str]
    compare_runs: Callable[[Catalog, str, Sequence[str], Sequence[str]], Comparison]

    @property
    def default_metric(self) -> str:
        return next(iter(self.metrics))


_COMPARATOR_BY_STUDY = {
    "inspection": _StudyComparator(METRIC_NAMES, compare_detectors),
    "classification": _StudyComparator(CLASSIFICATION_METRIC_NAMES, compare_classifiers),
    "class-split": _StudyComparator(CLASS_SPLIT_METRIC_NAMES, compare_class_splits),
    "stress": _StudyComparator(STRESS_METRIC_NAMES, compare_stress_tests),
}
_DEFAULT_PAPER_METRICS = ("image_auroc", "pixel_auroc", "pixel_aupro")


def compare(
    runs: str | Sequence[str] | EvaluationsByModel = (),
    *,
    metric: str | None = None,
    categories: str | Sequence[str] = (),
    study: str | None = None,
    paper: bool = False,
    show: str | Sequence[str] = (),
    rename: Renames = (),
    warehouse: PathLike | None = None,
) -> Comparison:
    """Compare the runs of one study on one metric, separately for each protocol.

    Args:
        runs: Prefixes of run ids, or models, which stand for their latest tests. By default, all current runs.
            Or a dict from model names to results of `evaluate`, each alone or in a list with one per seed.
        metric: The metric to rank by. By default, the study's primary metric, such as `image_auroc`.
        categories: The categories to compare on. By default, all.
        study: `inspection`, `classification`, `class-split` or `stress`. By default, the first of these that has runs
            and has `metric`.
        paper: Whether to build the tables in `Comparison.paper`. These need only one model.
        show: The metrics of those tables, which may be oracle metrics. Implies `paper`.
        rename: New names of models, categories and metrics in those tables, as a mapping or as `OLD=NEW` strings.
            Renamed models and categories come first, in this order. Implies `paper`.
        warehouse: The results directory, or a bundle. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The leaderboard, the paired differences and the conclusions.

    Raises:
        InputError: If an argument is invalid, `runs` are not comparable, or there is nothing to compare.
    """
    if metric in ORACLE_METRIC_NAMES:
        raise InputError(
            f"--metric {metric}: an oracle metric selects its threshold on the test set, so it decides nothing. "
            f"List it with --show {metric}."
        )
    if isinstance(runs, Mapping):
        if categories or study or paper or show or rename or warehouse:
            raise InputError("Results of evaluate are compared by metric only: the other arguments apply to runs.")
        (metric,) = validate_choices(metric or "image_auroc", list(METRIC_NAMES), "metric")
        return compare_evaluations(runs, metric)
    if any(isinstance(name, Evaluation) for name in ensure_list(runs)):
        raise InputError("runs must be run ids or model names, or a dict such as {'ours': result, 'theirs': other}.")
    validate_choices(show, list(METRIC_NAMES | ORACLE_METRIC_NAMES), "--show")
    include_paper_tables = bool(paper or show or rename)
    if include_paper_tables and not study:
        study = "inspection"
    candidate_studies = _get_candidate_studies(study, metric)
    store = open_warehouse_or_bundle(warehouse)
    if not store.exists():
        raise InputError(f"There are no runs in {store.location}. Pass --warehouse, or add some with `fairad run`.")
    run_ids = [resolve_test_run(name, store).id for name in ensure_list(runs)]
    categories = ensure_list(categories)

    # The views of a requested study must exist even if it has no runs. Stress tests use those of inspection.
    extra_studies = []
    if len(candidate_studies) == 1 and candidate_studies != ["stress"]:
        extra_studies.append(candidate_studies[0].replace("-", "_"))
    with open_verified_catalog(store, run_ids, extra_studies=extra_studies) as catalog:
        selected_study, *other_studies = _select_studies(catalog, candidate_studies, run_ids)
        comparator = _COMPARATOR_BY_STUDY[selected_study]
        comparison = comparator.compare_runs(catalog, metric or comparator.default_metric, run_ids, categories)
        if include_paper_tables:
            if selected_study != "inspection":
                raise InputError(f"--paper and --show apply to detectors only, got --study {selected_study}.")
            tables, messages = build_paper_tables(
                catalog, _get_paper_metrics(show, metric), run_ids, categories, rename
            )
            comparison = replace(comparison, paper=tables, exclusion_messages=messages)

    hints = [f"Runs of another study are compared with --study {other_study}." for other_study in other_studies]
    messages = comparison.exclusion_messages + hints
    if not comparison.conclusions and not comparison.paper:
        raise InputError("\n".join([f"{store.location} has no two accepted models that can be compared.", *messages]))
    return replace(comparison, exclusion_messages=messages)


def _get_candidate_studies(study: str | None, metric: str | None) -> list[str]:
    """Validate `study` and `metric`, and return the studies that match both."""
    studies = list(_COMPARATOR_BY_STUDY)
    if study:
        studies = validate_choices(study.replace("_", "-"), studies, "--study")
    if not metric:
        return studies
    valid_metrics = [valid_metric for name in studies for valid_metric in _COMPARATOR_BY_STUDY[name].metrics]
    validate_choices(metric, valid_metrics, "--metric")
    return [name for name in studies if metric in _COMPARATOR_BY_STUDY[name].metrics]


def _select_studies(catalog: Catalog, candidate_studies: list[str], run_ids: Sequence[str]) -> list[str]:
    """Return the candidate studies that have runs, or the first candidate if none has."""
    available_studies = _find_available_studies(catalog, run_ids)
    if run_ids:
        # A stress test is identified by its uncorrupted inspection run.
        if candidate_studies == ["stress"] and available_studies == ["inspection"]:
            return candidate_studies
        if len(available_studies) > 1 or not set(available_studies) <= set(candidate_studies):
            raise InputError(
                f"These runs belong to {join_with_and(available_studies)}. Pass runs, and a metric, of one study."
            )
    return [study for study in candidate_studies if study in available_studies] or candidate_studies[:1]


def _find_available_studies(catalog: Catalog, run_ids: Sequence[str]) -> list[str]:
    runs = catalog.query_rows("SELECT run_id, replace(study, '_', '-') AS study FROM judged WHERE study IS NOT NULL")
    studies = sorted({run["study"] for run in runs if not run_ids or run["run_id"] in run_ids})
    if not run_ids and catalog.query_rows("FROM inspection_runs WHERE stress IS NOT NULL LIMIT 1"):
        studies.append("stress")
    return studies


def _get_paper_metrics(show: str | Sequence[str], metric: str | None) -> list[str]:
    default_metrics = [metric, *_DEFAULT_PAPER_METRICS] if metric else _DEFAULT_PAPER_METRICS
    return list(dict.fromkeys(ensure_list(show) or default_metrics))

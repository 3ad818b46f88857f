"""Recompute from a run's tables the statistics that SQL cannot compute: intervals, resamples and p-values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairad_schemas.arrays import Array
from fairad_schemas.mask_rules import EXCLUDED_MASK_RULES
from fairad_schemas.metric_names import ORACLE_METRIC_NAMES
from fairad_schemas.protocols import ClassificationProtocol, ClassSplitProtocol, InspectionProtocol
from fairad_stats import class_split
from fairad_stats.bootstrap import (
    compute_percentile_interval,
    compute_small_sample_interval,
    count_minority_class_groups,
    sample_group_weights,
)
from fairad_stats.classification import CLASSIFICATION_METRICS, BayesianBootstrap, compute_weighted_counts
from fairad_stats.estimate import Estimate
from fairad_stats.image import ScoredSamples
from fairad_stats.inspection import (
    EvaluationSet,
    compute_category_threshold_metrics,
    compute_facet_metrics,
    compute_image_metrics,
)
from fairad_stats.intervals import widen_pixel_interval
from fairad_warehouse.reader import StoredRun, Tables


@dataclass(frozen=True)
class _Statistic:
    topic: list[str]
    """The values of the other key columns of its row in the run's table. Empty for a row of `metrics`."""
    metric: str
    estimate: Estimate
    legacy_interval: tuple[float, float] | None = None
    """The interval that an earlier release would have stored, if it differs. See `upgrade_intervals`."""


def recompute_statistics(run: StoredRun, tables: Tables) -> list[dict[str, Any]]:
    """Return the rows of the table `recomputed` for `run`."""
    recompute_study = {
        "inspection": _recompute_inspection,
        "class_split": _recompute_class_split,
        "classification": _recompute_classification,
    }.get(run.require_metadata().identity.study)
    if recompute_study is None:  # SQL recomputes every metric of a calibration run
        return []
    try:
        with np.errstate(all="ignore"):
            statistics = list(recompute_study(run, tables))
    except Exception as error:  # corrupt tables can raise any exception, and each must fail the run
        return [{"run_id": run.id, "problem": f"the intervals cannot be recomputed: {error!r}"}]
    return [
        {
            "run_id": run.id,
            "topic": statistic.topic,
            "metric": statistic.metric,
            "replicates": statistic.estimate.replicates,
            "legacy_interval": statistic.legacy_interval,
            **statistic.estimate.to_row(),
        }
        for statistic in statistics
    ]


def build_evaluation_set(run: StoredRun, manifest: pa.Table) -> EvaluationSet:
    """Return the test partition of `manifest`, the run's table `split_manifest`."""
    identity = run.require_metadata().identity
    test_manifest = _select_partition(manifest, "test")
    return EvaluationSet(
        groups=tuple(test_manifest["group_id"].to_pylist()),
        is_anomaly=tuple(test_manifest["is_anomaly"].to_pylist()),
        is_pixel_excluded=tuple(rule in EXCLUDED_MASK_RULES for rule in test_manifest["mask_rule"].to_pylist()),
        test_digest=identity.evidence["test_digest"],
        dataset_version=identity.dataset_version,
    )


def _recompute_inspection(run: StoredRun, tables: Tables) -> Iterator[_Statistic]:
    protocol = InspectionProtocol.from_parameters(run.require_metadata().identity.parameters)
    test_columns = _select_partition(tables["scores"], "test").to_pydict()
    evaluation_set = build_evaluation_set(run, tables["split_manifest"])
    test_samples = evaluation_set.to_scored_samples(test_columns["score"], protocol.resamples)
    threshold = tables["runs"]["threshold"][0].as_py()
    yield from _build_statistics([], _recompute_image_metrics(run, tables, test_samples, threshold, protocol))

    defect_types = _build_lookup(tables["split_manifest"], "path", "defect_type")
    defect_sizes = _build_lookup(tables["pixel_scores"], "path", "defect_size")
    facets = {
        "defect_type": [defect_types.get(path) for path in test_columns["path"]],
        "defect_size": [defect_sizes.get(path) for path in test_columns["path"]],
    }
    for facet_metric in compute_facet_metrics(test_samples, facets, threshold, test_columns["aupimo"]):
        yield _Statistic([facet_metric.facet, facet_metric.name], facet_metric.metric, facet_metric.estimate)

    yield from _recompute_pixel_intervals(run, tables, test_samples, evaluation_set, protocol)


def _recompute_image_metrics(
    run: StoredRun, tables: Tables, test_samples: ScoredSamples, threshold: float | None, protocol: InspectionProtocol
) -> dict[str, Estimate]:
    validation_manifest = _select_partition(tables["split_manifest"], "validation")
    held_out_scores = np.array(_select_partition(tables["scores"], "validation")["score"].to_pylist())
    held_out_groups = np.array(validation_manifest["group_id"].to_pylist())
    estimates = compute_image_metrics(test_samples, threshold, (held_out_scores, held_out_groups), protocol)
    if protocol.one_model and len(held_out_scores):  # a stress test has no validation partition
        path_prefix = f"{run.require_metadata().identity.category}/"
        is_in_category = [path.startswith(path_prefix) for path in validation_manifest["path"].to_pylist()]
        category_held_out = (held_out_scores[is_in_category], held_out_groups[is_in_category])
        estimates |= compute_category_threshold_metrics(test_samples, category_held_out, protocol)
    if run.has_oracle_metrics:
        return estimates
    return {metric: estimate for metric, estimate in estimates.items() if metric not in ORACLE_METRIC_NAMES}


def _recompute_pixel_intervals(
    run: StoredRun,
    tables: Tables,
    test_samples: ScoredSamples,
    evaluation_set: EvaluationSet,
    protocol: InspectionProtocol,
) -> Iterator[_Statistic]:
    """Use the stored replicates. Recomputing them needs the maps, which only `--deep` reads."""
    is_evaluated = ~np.array(evaluation_set.is_pixel_excluded)
    values = _build_lookup(tables["metrics"], "metric", "value")
    group_count = count_minority_class_groups(
        test_samples.weights[:, is_evaluated], test_samples.is_anomaly[is_evaluated]
    )
    for metric, stored_replicates in _build_lookup(tables["resamples"], "metric", "replicates").items():
        if not metric.startswith("pixel_"):
            continue
        value = values[metric]
        replicates = np.array(stored_replicates, np.float64).reshape(protocol.resamples)
        legacy_interval = compute_small_sample_interval(value, replicates, group_count)
        interval = widen_pixel_interval(metric, value, legacy_interval, group_count)
        if run.has_percentile_intervals:
            legacy_interval = compute_percentile_interval(value, replicates)
        estimate = Estimate(value, interval, replicates)
        yield _Statistic([], metric, estimate, None if legacy_interval == interval else legacy_interval)


def _recompute_class_split(run: StoredRun, tables: Tables) -> Iterator[_Statistic]:
    protocol = ClassSplitProtocol.from_parameters(run.require_metadata().identity.parameters)
    samples = tables["class_samples"].sort_by("sample")
    labels = np.array(samples["label"].to_pylist())
    groups = np.array(samples["group_id"].to_pylist())

    def sample_weights(indices: Array) -> Array:
        return sample_group_weights(
            groups[indices].tolist(), labels[indices].tolist(), protocol.resamples, protocol.split_seed
        )

    sample_leakage = tables["class_leakage"].group_by("sample").aggregate([("leakage", "mean")]).sort_by("sample")
    leakage_indices = sample_leakage["sample"].to_numpy()
    leakage = class_split.estimate_mean(sample_leakage["leakage_mean"].to_numpy(), sample_weights(leakage_indices))
    _, class_indices = np.unique(labels[leakage_indices], return_inverse=True)
    chance_leakage = Estimate(class_split.compute_chance_leakage(class_indices))
    yield from _build_statistics([], {"leakage": leakage, "chance_leakage": chance_leakage})
    if protocol.leakage_only:
        return

    test_indices = np.flatnonzero(np.array(samples["partition"].to_pylist()) == "test")
    weights = sample_weights(test_indices)
    aurocs_by_class = defaultdict(list)
    scores = tables["class_scores"].sort_by([(key, "ascending") for key in ("held_out", "scorer", "sample")])
    for start in range(0, len(scores), len(test_indices)):
        round_scores = scores.slice(start, len(test_indices))
        held_out_class = round_scores["held_out"][0].as_py()
        scorer = round_scores["scorer"][0].as_py()
        is_anomaly = labels[test_indices] == held_out_class
        test_samples = ScoredSamples(round_scores["score"].to_numpy(), is_anomaly, groups[test_indices], weights)
        auroc = class_split.estimate_round_auroc(test_samples)
        aurocs_by_class[held_out_class].append(auroc)
        yield _Statistic([held_out_class, scorer], "auroc", Estimate(auroc.value, auroc.interval))
    rates = class_split.estimate_diagnostic_rates(list(aurocs_by_class.values()), protocol.epsilon)
    yield from _build_statistics([], rates)


def _recompute_classification(run: StoredRun, tables: Tables) -> Iterator[_Statistic]:
    protocol = ClassificationProtocol.from_parameters(run.require_metadata().identity.parameters)
    group_by_record = _build_lookup(tables["records"], "record_id", "group_id")
    is_evaluated = (pc.field("partition") == "test") & (pc.field("standing") == "supported")
    predictions: dict[tuple[str, str], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in tables["predictions"].filter(is_evaluated).drop_columns("logits").to_pylist():
        predictions[row["target"], row["variant"]][row["model"]].append(row)

    for (target, variant), rows_by_model in predictions.items():
        first_model_rows = next(iter(rows_by_model.values()))
        true_labels = np.array([row["truth"] for row in first_model_rows])
        groups = [group_by_record[row["record_id"]] for row in first_model_rows]
        bootstrap = BayesianBootstrap.from_labels(true_labels, groups, protocol.resamples, protocol.split_seed)
        for model, rows in rows_by_model.items():
            predicted_labels = np.array([row["predicted"] for row in rows])
            legacy_intervals = {}
            if run.has_percentile_intervals:
                estimates = _estimate_with_percentile_bootstrap(true_labels, predicted_labels, groups, protocol)
                legacy_intervals = {metric: estimate.interval for metric, estimate in estimates.items()}
            counts = bootstrap.compute_confusion_counts(predicted_labels, is_constant=model == "majority")
            for metric, estimate in bootstrap.estimate_metrics(counts).items():
                yield _Statistic([target, variant, model], metric, estimate, legacy_intervals.get(metric))


def _estimate_with_percentile_bootstrap(
    true_labels: Array, predicted_labels: Array, groups: Sequence[str], protocol: ClassificationProtocol
) -> dict[str, Estimate]:
    single_stratum = [0] * len(groups)
    resample_weights = sample_group_weights(groups, single_stratum, protocol.resamples, protocol.split_seed)
    weights = np.vstack([np.ones(len(true_labels)), resample_weights])  # row 0 gives the point estimate
    counts = compute_weighted_counts(true_labels, predicted_labels, weights)
    estimates = {}
    for metric, compute_metric in CLASSIFICATION_METRICS.items():
        values = compute_metric(counts)
        estimates[metric] = Estimate(values[0], compute_percentile_interval(values[0], values[1:]))
    return estimates


def _select_partition(table: pa.Table, partition: str) -> pa.Table:
    # A mask, since filtering by an expression starts a query plan, which takes longer than a small table does.
    return table.filter(pc.equal(table["partition"], partition)).sort_by("position")


def _build_lookup(table: pa.Table, key_column: str, value_column: str) -> dict[Any, Any]:
    return dict(zip(table[key_column].to_pylist(), table[value_column].to_pylist(), strict=True))


def _build_statistics(topic: list[str], estimates: Mapping[str, Estimate]) -> list[_Statistic]:
    return [_Statistic(topic, metric, estimate) for metric, estimate in estimates.items()]

"""Comparison of classifiers, and of embeddings, on the same test records."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fairad.comparison.formatting import format_conclusion
from fairad.comparison.ranking import PairwiseComparison, apply_holm_correction
from fairad.comparison.results import Comparison
from fairad.comparison.run_selection import select_study_runs
from fairad.validation.rows import Row
from fairad_schemas.metric_names import CLASSIFICATION_METRIC_NAMES
from fairad_schemas.tables.classification import MAIN_VARIANT
from fairad_stats.classification import BayesianBootstrap
from fairad_warehouse.catalog import Catalog
from fairad_warehouse.tabular import format_interval

# Large enough that the smallest p-value stays significant after Holm's correction over many pairs.
_RESAMPLE_COUNT = 4000

# The columns are the fields of `_ClassifierResult`. $1 is the metric, and $2 the list of run ids.
# The content hash of a record without an image is that of its embedding. `dataset_version` omits it, so that two
# embeddings of the same records are matched by their labels and groups.
_RESULTS_QUERY = """
WITH versions AS (
    SELECT run_id, requested_at, sha256(string_agg(
        concat_ws(chr(9), record_id, if(image = '', '', content_sha256), label, narrower, period, group_id, status),
        chr(10) ORDER BY record_id)) AS dataset_version
    FROM records JOIN (SELECT run_id, requested_at FROM gated_runs) USING (run_id)
    WHERE run_id IN (SELECT unnest($2::VARCHAR[])) GROUP BY ALL
),
test_predictions AS (
    SELECT run_id, target, variant, model, list(truth ORDER BY record_id) AS true_labels,
        list(predicted ORDER BY record_id) AS predicted_labels, list(group_id ORDER BY record_id) AS groups
    FROM predictions JOIN records USING (run_id, record_id)
    WHERE partition = 'test' AND standing = 'supported'
        AND (variant = 'main' OR (variant LIKE 'ablation:%' AND model = 'logistic'))
    GROUP BY ALL
)
SELECT test_predictions.*, replace(protocol, '+ablations', '') AS base_protocol, dataset, label, dataset_version,
    embedding, value, ci_low, ci_high
FROM test_predictions
JOIN versions USING (run_id)
JOIN (SELECT run_id, protocol, dataset, label, model AS embedding FROM classification_runs) USING (run_id)
JOIN (FROM classification_metrics WHERE metric = $1) USING (run_id, target, variant, model)
QUALIFY row_number() OVER (
    PARTITION BY base_protocol, dataset, label, dataset_version, embedding, target, variant, model
    ORDER BY requested_at DESC) = 1
ORDER BY dataset, label, target, value DESC, embedding, variant, model, run_id
"""


class _TestSetKey(NamedTuple):
    """Results with equal keys were tested on the same records in the same groups."""

    dataset: str
    label: str
    target: str
    base_protocol: str
    dataset_version: str


@dataclass(frozen=True)
class _ClassifierResult:
    """One model's test predictions and metric value for one target. `base_protocol` omits `+ablations`."""

    run_id: str
    base_protocol: str
    dataset: str
    label: str
    dataset_version: str
    embedding: str
    target: str
    variant: str
    model: str
    value: float
    ci_low: float
    ci_high: float
    true_labels: list[str]
    predicted_labels: list[str]
    groups: list[str]

    @property
    def test_set_key(self) -> _TestSetKey:
        return _TestSetKey(self.dataset, self.label, self.target, self.base_protocol, self.dataset_version)

    @property
    def representation(self) -> str:
        return self.embedding if self.variant == MAIN_VARIANT else f"{self.variant} of {self.embedding}"

    @property
    def target_name(self) -> str:
        return self.label if self.target == "label" else self.target


@dataclass(frozen=True)
class _ComparisonFamily:
    """Results that differ only in the classifier or only in the embedding, best first.

    Holm's correction is applied within a family.
    """

    description: str
    results_by_name: dict[str, _ClassifierResult]

    @property
    def best_result(self) -> _ClassifierResult:
        return next(iter(self.results_by_name.values()))

    @property
    def key_columns(self) -> Row:
        return {"dataset": self.best_result.dataset, "target": self.best_result.target_name, "among": self.description}


def compare_classifiers(
    catalog: Catalog, metric: str, run_ids: Sequence[str] = (), categories: Sequence[str] = ()
) -> Comparison:
    """Compare the classifiers on each embedding, and the embeddings under the logistic classifier."""
    accepted_run_ids, exclusion_messages = select_study_runs(catalog, "classification", run_ids, categories)
    results_by_test_set = defaultdict(list)
    for row in catalog.query_rows(_RESULTS_QUERY, metric, accepted_run_ids):
        result = _ClassifierResult(**row)
        results_by_test_set[result.test_set_key].append(result)
    families = [family for results in results_by_test_set.values() for family in _build_families(results)]

    metric_name = CLASSIFICATION_METRIC_NAMES[metric]
    leaderboard = []
    formatted_leaderboard = []
    differences = []
    formatted_differences = []
    conclusions = []
    for family in families:
        for name, result in family.results_by_name.items():
            leaderboard.append(_build_leaderboard_row(family, name, result))
            estimate = format_interval(result.value, result.ci_low, result.ci_high)
            formatted_leaderboard.append(family.key_columns | {"model": name, metric_name: estimate})
        pairs = _compare_family_pairs(family, metric)
        for pair in pairs:
            differences.append(_build_difference_row(family, pair))
            formatted_differences.append(
                family.key_columns | {"ahead": pair.ahead, "behind": pair.behind} | pair.format_columns()
            )
        scope = f"{family.best_result.target_name} of {family.best_result.dataset}, among {family.description}"
        conclusions.append(format_conclusion(pairs, metric_name, scope))
    return Comparison(
        metric=metric,
        leaderboard=pa.Table.from_pylist(leaderboard),
        differences=pa.Table.from_pylist(differences),
        exclusion_messages=exclusion_messages + _describe_test_set_mismatches(results_by_test_set),
        conclusions=conclusions,
        formatted_tables=(pa.Table.from_pylist(formatted_leaderboard), pa.Table.from_pylist(formatted_differences)),
    )


def _build_families(results: list[_ClassifierResult]) -> list[_ComparisonFamily]:
    """Group the results of one test set into families."""
    results_by_embedding: dict[str, dict[str, _ClassifierResult]] = defaultdict(dict)
    for result in results:
        if result.variant == MAIN_VARIANT:
            results_by_embedding[result.embedding][result.model] = result
    families = [
        _ComparisonFamily(f"classifiers on {embedding}", results_by_model)
        for embedding, results_by_model in results_by_embedding.items()
    ]
    results_by_representation = {result.representation: result for result in results if result.model == "logistic"}
    if len(results_by_representation) > 1:
        families.append(_ComparisonFamily("embeddings", results_by_representation))
    return families


def _describe_test_set_mismatches(results_by_test_set: dict[_TestSetKey, list[_ClassifierResult]]) -> list[str]:
    """Return a message for each test set whose dataset and label also have another test set."""
    label_keys = [key for key in results_by_test_set if key.target == "label"]
    test_set_counts = Counter((key.dataset, key.label) for key in label_keys)
    messages = []
    for key in label_keys:
        if test_set_counts[key.dataset, key.label] > 1:
            run_ids = ", ".join(sorted({result.run_id[:8] for result in results_by_test_set[key]}))
            messages.append(
                f"The other runs on {key.label} of {key.dataset} are not compared with {run_ids}: "
                "their groups or protocols differ."
            )
    return messages


def _compare_family_pairs(family: _ComparisonFamily, metric: str) -> list[PairwiseComparison]:
    reference = family.best_result
    bootstrap = BayesianBootstrap.from_labels(
        np.array(reference.true_labels), reference.groups, _RESAMPLE_COUNT, seed=0
    )
    counts_by_name = {
        name: bootstrap.compute_confusion_counts(
            np.array(result.predicted_labels), is_constant=result.model == "majority"
        )
        for name, result in family.results_by_name.items()
    }
    pairs = []
    for ahead, behind in combinations(counts_by_name, 2):
        estimate = bootstrap.estimate_difference(counts_by_name[ahead], counts_by_name[behind], metric)
        pairs.append(
            PairwiseComparison.from_estimate(reference.base_protocol, ahead, behind, (reference.dataset,), estimate)
        )
    return apply_holm_correction(pairs)


def _build_leaderboard_row(family: _ComparisonFamily, name: str, result: _ClassifierResult) -> Row:
    return {
        "run_id": result.run_id,
        "protocol": result.base_protocol,
        **family.key_columns,
        "model": name,
        "value": result.value,
        "ci_low": result.ci_low,
        "ci_high": result.ci_high,
    }


def _build_difference_row(family: _ComparisonFamily, pair: PairwiseComparison) -> Row:
    return {
        **family.key_columns,
        "protocol": pair.protocol,
        "ahead": pair.ahead,
        "behind": pair.behind,
        "difference": pair.difference,
        "ci_low": pair.ci_low,
        "ci_high": pair.ci_high,
        "p_value": pair.p_value,
        "p_holm": pair.p_holm,
        "decided": pair.decided,
    }

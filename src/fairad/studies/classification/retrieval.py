"""Retrieval of each test record's nearest training records, and its metrics beside those of a random ranking."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from fairad.studies.classification.checkpoint import RetrievalIndex
from fairad.studies.classification.grouping import GroupedRecords
from fairad.studies.classification.partitions import RecordSplit
from fairad.studies.classification.records import ClassificationRecord
from fairad.studies.classification.trial import ResultRow, aggregate_values, build_metric_row
from fairad_schemas.arrays import Array, Bools, Floats, Ints
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.tables.classification import MAIN_VARIANT

_RANK_CUTOFFS = (1, 5, 10)


class _Relevance(NamedTuple):
    is_valid_query: Bools
    is_relevant: Bools
    """Shape (queries, references)."""


def build_retrieval_index(grouped: GroupedRecords, split: RecordSplit, embeddings: Floats) -> RetrievalIndex:
    """Index all records of the training groups, including those that the group size cap excludes from fitting."""
    train_group_ids = {grouped.group_ids[index] for index in split.train_indices}
    reference_indices = [index for index, group_id in enumerate(grouped.group_ids) if group_id in train_group_ids]
    return RetrievalIndex.from_embeddings(embeddings, reference_indices, split.train_indices)


def evaluate_retrieval(
    grouped: GroupedRecords,
    split: RecordSplit,
    retrieval_index: RetrievalIndex,
    embeddings: Floats,
    protocol: ClassificationProtocol,
) -> tuple[list[ResultRow], list[ResultRow]]:
    """Return the rows of `retrievals`, and the retrieval rows of `classification_metrics`."""
    query_indices = split.test_indices
    reference_indices = retrieval_index.rows
    similarities, rankings = retrieval_index.find_nearest(embeddings[query_indices], max(_RANK_CUTOFFS))
    retrieval_rows = _build_retrieval_rows(grouped.records, query_indices, reference_indices[rankings], similarities)
    metric_rows = _build_ranking_metric_rows(grouped, query_indices, reference_indices, rankings, protocol.close_years)
    return retrieval_rows, metric_rows


def _build_retrieval_rows(
    records: list[ClassificationRecord], query_indices: list[int], neighbor_indices: Ints, similarities: Floats
) -> list[ResultRow]:
    return [
        {
            "record_id": records[query_index].record_id,
            "rank": rank,
            "reference_id": records[neighbor_index].record_id,
            "similarity": similarity,
        }
        for query_index, query_neighbors, query_similarities in zip(
            query_indices, neighbor_indices.tolist(), similarities.tolist(), strict=True
        )
        for rank, (neighbor_index, similarity) in enumerate(zip(query_neighbors, query_similarities, strict=True), 1)
    ]


def _build_ranking_metric_rows(
    grouped: GroupedRecords, query_indices: list[int], reference_indices: Ints, rankings: Ints, close_years: int
) -> list[ResultRow]:
    records = grouped.records

    def match_values(values: Sequence[str | None]) -> _Relevance:
        """A reference is relevant if it has the query's value. A query with a blank value is not evaluated."""
        codes = np.unique([value or "" for value in values], return_inverse=True)[1]
        has_value = np.array([bool(values[index]) for index in query_indices])
        return _Relevance(has_value, codes[query_indices, None] == codes[reference_indices])

    year_gaps = _compute_year_gaps(records, query_indices, reference_indices)
    is_dated = np.array([records[index].year_range is not None for index in query_indices])
    relevance_by_metric = {
        ("label", "precision"): match_values([record.label for record in records]),
        ("label", "same_group"): match_values(grouped.group_ids),
        ("period", "precision"): match_values([record.period_name for record in records]),
        ("period", "temporal_close"): _Relevance(is_dated, year_gaps <= close_years),
    }
    reference_count = len(reference_indices)
    cutoffs = [cutoff for cutoff in _RANK_CUTOFFS if cutoff <= reference_count]
    rows = []
    for (target, metric), (is_valid_query, is_relevant) in relevance_by_metric.items():
        if not is_valid_query.any():
            continue
        hits = np.take_along_axis(is_relevant, rankings, axis=1)[is_valid_query]
        relevant_counts = is_relevant[is_valid_query].sum(axis=1)
        random_precision = relevant_counts / reference_count
        for cutoff in cutoffs:
            top_hits = hits[:, :cutoff]
            rows += _compare_with_random(target, f"{metric}@{cutoff}", np.mean, top_hits, random_precision)
            if metric == "precision":
                random_hit_rate = stats.hypergeom.sf(0, reference_count, relevant_counts, cutoff)
                rows += _compare_with_random(target, f"hit@{cutoff}", np.mean, top_hits.any(axis=1), random_hit_rate)
    if is_dated.any():
        top_gaps = np.take_along_axis(year_gaps, rankings[:, :1], axis=1)
        rows += _compare_with_random(
            "period", "top1_median_gap_years", np.median, top_gaps[~np.isnan(top_gaps)], year_gaps[~np.isnan(year_gaps)]
        )
    return rows


def _compute_year_gaps(records: list[ClassificationRecord], query_indices: list[int], reference_indices: Ints) -> Array:
    """Return the years between each query's and each reference's range: 0 if they overlap, NaN if one is undated."""
    year_ranges = np.array([record.year_range or (np.nan, np.nan) for record in records], np.float32)
    query_first, query_last = year_ranges[query_indices].T[..., None]
    reference_first, reference_last = year_ranges[reference_indices].T
    return np.asarray(np.maximum(np.maximum(reference_first - query_last, query_first - reference_last), 0))


def _compare_with_random(
    target: str, metric: str, aggregate: Callable[[Array], Any], retrieval_values: Array, random_values: Array
) -> list[ResultRow]:
    """Return the metric rows of the retrieval and of a random ranking."""
    rows = []
    for model, values in (("retrieval", retrieval_values), ("random_ranking", random_values)):
        estimate = aggregate_values(values, "no such reference has a date", aggregate)
        rows.append(build_metric_row(target, MAIN_VARIANT, model, metric, estimate))
    return rows

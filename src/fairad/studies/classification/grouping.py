"""Deduplication of records, grouping by shared link keys, and the cap on group size."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from fairad.leakage.groups import find_connected_components
from fairad.leakage.local_features import extract_local_features
from fairad.leakage.matching import find_near_duplicate_matches
from fairad.runtime.threads import map_or_raise
from fairad.studies.classification.links import LinkKey
from fairad.studies.classification.records import ClassificationRecord
from fairad_schemas.arrays import Floats
from fairad_schemas.digests import compute_rows_digest, compute_text_digest
from fairad_schemas.errors import InputError
from fairad_schemas.protocols import ClassificationProtocol
from fairad_schemas.settings import AuditSettings

RecordLink = tuple[str, LinkKey]
"""A record id and one of its link keys."""

NEAR_DUPLICATE_LINK_TYPE = "near-duplicate"

_MAX_COMPONENT_FRACTION = 0.25
_SIMILARITY_BATCH_SIZE = 1024


@dataclass(frozen=True)
class GroupedRecords:
    records: list[ClassificationRecord]
    """Without exact duplicates. All record indices refer to this list."""
    duplicates: dict[ClassificationRecord, str]
    """Each removed duplicate, with the id of the record that was kept."""
    links: list[RecordLink]
    group_ids: list[str]
    modeled_indices: list[int]
    """The records that remain after the group size cap."""

    @cached_property
    def dataset_version(self) -> str:
        return compute_rows_digest(row.values() for row in self.build_record_rows())

    def build_record_rows(self) -> list[dict[str, Any]]:
        """Return the rows of the `records` table. `dataset_version` depends on the order of their keys."""
        group_by_id = {record.record_id: group for record, group in zip(self.records, self.group_ids, strict=True)}
        modeled_records = {self.records[index] for index in self.modeled_indices}
        rows = []
        for record in sorted([*self.records, *self.duplicates], key=lambda record: record.record_id):
            if record in modeled_records:
                status = "modelled"
            elif record in self.duplicates:
                status = "duplicate"
            else:
                status = "capped"
            first_year, last_year = record.year_range or (None, None)
            rows.append(
                {
                    "record_id": record.record_id,
                    "image": record.image,
                    "content_sha256": record.content_sha256,
                    "label": record.label,
                    "narrower": record.narrower,
                    "collection": record.collection,
                    "first_year": first_year,
                    "last_year": last_year,
                    "period": record.period_name,
                    "group_id": group_by_id[self.duplicates.get(record, record.record_id)],
                    "status": status,
                }
            )
        return rows


def find_exact_duplicates(records: Sequence[ClassificationRecord]) -> dict[ClassificationRecord, str]:
    """Map each duplicate to the smallest id among the records with the same content or source URL."""
    record_ids = [record.record_id for record in records]
    content_links = [(record.record_id, record.content_sha256) for record in records]
    url_links = [(record.record_id, record.source_url) for record in records]
    original_ids = find_connected_components(record_ids, content_links, url_links)
    return {
        record: original_id
        for record, original_id in zip(records, original_ids, strict=True)
        if original_id != record.record_id
    }


def find_near_duplicate_links(
    records: Sequence[ClassificationRecord], embeddings: Floats, protocol: ClassificationProtocol
) -> tuple[list[RecordLink], ClassificationProtocol]:
    """Return a near-duplicate link for each record, and the protocol that was applied.

    If `protocol.duplicate_cosine` connects more than `_MAX_COMPONENT_FRACTION` of the records, they show one type of
    object, and only local features can identify near-duplicates. The returned protocol then has `duplicate_detail`
    enabled or, if there are no images, `duplicate_cosine` disabled.
    """
    record_ids = [record.record_id for record in records]
    has_images = records[0].image_file is not None
    if protocol.duplicate_detail:
        if not has_images:
            raise InputError("protocol.duplicate_detail=true compares images, and these records have only embeddings.")
        component_ids = _find_pair_components(record_ids, _find_local_feature_pairs(records, embeddings))
    elif protocol.duplicate_cosine is None:
        component_ids = record_ids
    else:
        component_ids = _find_pair_components(record_ids, _find_cosine_pairs(embeddings, protocol.duplicate_cosine))
        max_component_size = max(Counter(component_ids).values())
        if max_component_size > max(_MAX_COMPONENT_FRACTION * len(record_ids), 1):
            fallback = {"duplicate_detail": True} if has_images else {"duplicate_cosine": None}
            return find_near_duplicate_links(records, embeddings, protocol.model_copy(update=fallback))
    links = [
        (record_id, (NEAR_DUPLICATE_LINK_TYPE, component_id))
        for record_id, component_id in zip(record_ids, component_ids, strict=True)
    ]
    return links, protocol


def group_records(
    records: list[ClassificationRecord],
    duplicates: dict[ClassificationRecord, str],
    near_duplicate_links: list[RecordLink],
    protocol: ClassificationProtocol,
) -> GroupedRecords:
    # The links of a removed duplicate are transferred to the record that was kept.
    metadata_links = {
        (duplicates.get(record, record.record_id), key)
        for record in (*records, *duplicates)
        for key in record.link_keys
    }
    links = [*metadata_links, *near_duplicate_links]
    key_counts = Counter(key for _, key in links)
    shared_links = sorted((record_id, key) for record_id, key in links if key_counts[key] > 1)
    record_ids = [record.record_id for record in records]
    group_ids = find_connected_components(record_ids, shared_links)
    modeled_indices = limit_group_size(record_ids, group_ids, protocol.group_cap, protocol.split_seed)
    return GroupedRecords(records, duplicates, shared_links, group_ids, modeled_indices)


def limit_group_size(record_ids: Sequence[str], group_ids: Sequence[str], max_size: int, seed: int) -> list[int]:
    """Return the sorted indices of up to `max_size` records of each group, selected by a hash of `seed` and id."""
    indices_by_group = defaultdict(list)
    for index in sorted(range(len(record_ids)), key=lambda index: compute_text_digest(f"{seed}:{record_ids[index]}")):
        indices_by_group[group_ids[index]].append(index)
    return sorted(index for indices in indices_by_group.values() for index in indices[:max_size])


def _find_pair_components(record_ids: list[str], index_pairs: list[tuple[int, int]]) -> list[str]:
    return find_connected_components(record_ids, [(record_ids[index], pair) for pair in index_pairs for index in pair])


def _find_local_feature_pairs(records: Sequence[ClassificationRecord], embeddings: Floats) -> list[tuple[int, int]]:
    features = map_or_raise(
        lambda record: extract_local_features(record.read_image()), records, "Extracting local features", "The data"
    )
    return list(find_near_duplicate_matches(features, embeddings, AuditSettings()).pair_correlations)


def _find_cosine_pairs(embeddings: Floats, min_similarity: float) -> list[tuple[int, int]]:
    """Return a minimal list of index pairs with the same connected components as all pairs at `min_similarity`."""
    unit_vectors = normalize(embeddings.astype(np.float64))
    component_ids = np.arange(len(embeddings))
    for start in range(0, len(unit_vectors), _SIMILARITY_BATCH_SIZE):
        batch = unit_vectors[start : start + _SIMILARITY_BATCH_SIZE]
        for is_similar in batch @ unit_vectors.T >= min_similarity:
            merged_ids = np.unique(component_ids[is_similar])
            if len(merged_ids) > 1:
                component_ids[np.isin(component_ids, merged_ids)] = merged_ids[0]
    return [(index, root) for index, root in enumerate(component_ids.tolist()) if index != root]

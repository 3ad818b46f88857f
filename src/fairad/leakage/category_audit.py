"""The audit of one category: link duplicate images, and find the groups that span partitions or labels."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from fairad.data.hashed_manifest import HashedManifest
from fairad.data.images import compute_pixel_sha256, create_preview, decode_image, encode_jpeg, read_bytes
from fairad.data.manifest import Category, Sample
from fairad.data.mvtec import is_official_category
from fairad.data.splitters.base import SplitInput
from fairad.data.splitters.holdout import HoldoutSplitter
from fairad.leakage.contact_sheet import THUMBNAIL_SIZE, render_contact_sheet
from fairad.leakage.groups import (
    get_source_key,
    group_by_audit_links,
    needs_near_duplicate_grouping,
)
from fairad.leakage.local_features import LocalFeatures, extract_local_features
from fairad.leakage.matching import find_near_duplicate_matches
from fairad.leakage.repeated_frames import Thumbnail, compute_global_descriptor, create_thumbnail, group_repeated_frames
from fairad.runtime.threads import map_or_raise
from fairad_schemas.audits import AuditGroup, AuditGroupMember, AuditLink, CategoryAudit
from fairad_schemas.display import TabularResult
from fairad_schemas.errors import pluralize_count
from fairad_schemas.protocols import InspectionProtocol
from fairad_schemas.settings import AuditSettings
from fairad_warehouse.audits import compute_contents_digest, get_contact_sheet_path, save_audit
from fairad_warehouse.files import write_file_atomically
from fairad_warehouse.store import Warehouse


@dataclass(frozen=True, repr=False)
class Audit(TabularResult):
    """The result of `audit`. `to_pandas()` returns `groups`.

    Attributes:
        categories: The links and groups of each category.
        groups: The `path` and `group` of every image, and its `category` if there are several.
        contact_sheets: The contact sheet file of each category that has a group of several images.
    """

    categories: list[CategoryAudit]
    groups: pa.Table
    contact_sheets: dict[str, Path]

    @property
    def clean(self) -> bool:
        """Whether no group spans two partitions or has two labels."""
        return not any(category.conflicting_groups for category in self.categories)

    def _format_headline(self) -> str:
        conflict_count = sum(len(category.conflicting_groups) for category in self.categories)
        return (
            f"{pluralize_count(self.groups.num_rows, 'image')}, {pluralize_count(conflict_count, 'conflicting group')}"
        )

    def _get_table(self) -> pa.Table:
        return self.groups


@dataclass(frozen=True)
class _AuditImage:
    path: str
    content_sha256: str
    pixel_sha256: str
    local_features: LocalFeatures
    frame_thumbnail: Thumbnail
    thumbnail_jpeg: bytes


def run_category_audit(
    manifest: HashedManifest,
    settings: AuditSettings,
    protocol: InspectionProtocol,
    warehouse: Warehouse,
    frame_group_by_path: Mapping[str, int] | None = None,
) -> CategoryAudit:
    """Audit one category, and store the result and its contact sheet.

    `frame_group_by_path` is the result of `group_repeated_frames` for exactly these images, if the caller has it.
    """
    category = manifest.category
    content_hashes = {image.path: image.content_sha256 for image in manifest.images}
    images = map_or_raise(
        lambda sample: _load_audit_image(sample, content_hashes[sample.path]),
        category.samples,
        f"Reading {category.name}",
        category.name,
    )
    unique_images, links = _deduplicate_images(images)
    if frame_group_by_path is None:
        frame_groups = group_repeated_frames([image.frame_thumbnail for image in unique_images])
    else:
        frame_groups = [frame_group_by_path[image.path] for image in unique_images]
    descriptors = np.array([compute_global_descriptor(image.frame_thumbnail) for image in unique_images])
    features = [image.local_features for image in unique_images]
    matches = find_near_duplicate_matches(features, descriptors, settings, frame_groups)
    frame_links = _link_equal_keys([image.path for image in unique_images], frame_groups, "same frame")
    frame_links += _link_equal_keys(list(content_hashes), list(map(get_source_key, category.samples)), "same source")
    # The groups of a run that does not audit
    unaudited_links = links if protocol.unlinked or is_official_category(category) else links + frame_links
    unaudited_groups = group_by_audit_links(category.samples, unaudited_links)
    for (first_index, second_index), correlation in matches.pair_correlations.items():
        first_path = unique_images[first_index].path
        second_path = unique_images[second_index].path
        links.append(AuditLink(first=first_path, second=second_path, kind="same detail", agreement=correlation))
    linked_pairs = {(link.first, link.second) for link in links}
    links += [link for link in frame_links if (link.first, link.second) not in linked_pairs]

    group_by_path = group_by_audit_links(category.samples, links)
    uses_audit = needs_near_duplicate_grouping(category.samples) and not protocol.unlinked
    partition_by_path = _assign_partitions(
        category, images, group_by_path if uses_audit else unaudited_groups, protocol
    )
    groups = _build_audit_groups(category.samples, group_by_path, partition_by_path)
    category_audit = CategoryAudit(
        category=category.name,
        contents=compute_contents_digest(content_hashes.items()),
        images=len(images),
        usual_agreement=matches.baseline_correlation,
        agreement_limit=matches.correlation_threshold,
        links=links,
        groups=groups,
        image_hashes=sorted(set(content_hashes.values())),
        content_hashes={member.path: content_hashes[member.path] for group in groups for member in group.members},
    )
    _update_contact_sheet(get_contact_sheet_path(warehouse, category_audit.contents), groups, images)
    save_audit(warehouse, category_audit)
    return category_audit


def _load_audit_image(sample: Sample, content_sha256: str) -> _AuditImage:
    content = read_bytes(sample.file, sample.path)
    pixels = decode_image(content, sample.path)
    return _AuditImage(
        path=sample.path,
        content_sha256=content_sha256,
        pixel_sha256=compute_pixel_sha256(pixels),
        local_features=extract_local_features(pixels),
        frame_thumbnail=create_thumbnail(pixels, content),
        thumbnail_jpeg=encode_jpeg(create_preview(pixels, THUMBNAIL_SIZE)),
    )


def _deduplicate_images(images: Sequence[_AuditImage]) -> tuple[list[_AuditImage], list[AuditLink]]:
    """Return the first image with each pixel hash, and a link from it to each of its exact duplicates."""
    originals: dict[str, _AuditImage] = {}
    links = []
    for image in images:
        original = originals.setdefault(image.pixel_sha256, image)
        if original is not image:
            has_same_bytes = original.content_sha256 == image.content_sha256
            link = AuditLink(
                first=original.path,
                second=image.path,
                kind="same bytes" if has_same_bytes else "same pixels",
                agreement=1,
            )
            links.append(link)
    return list(originals.values()), links


def _link_equal_keys(
    paths: Sequence[str], keys: Sequence[Hashable | None], kind: Literal["same frame", "same source"]
) -> list[AuditLink]:
    first_paths: dict[Hashable, str] = {}
    links = []
    for path, key in zip(paths, keys, strict=True):
        if key is not None and first_paths.setdefault(key, path) != path:
            links.append(AuditLink(first=first_paths[key], second=path, kind=kind, agreement=1))
    return links


def _assign_partitions(
    category: Category, images: Sequence[_AuditImage], group_by_path: dict[str, str], protocol: InspectionProtocol
) -> dict[str, str]:
    """Return the partition to which `fairad run` without --groups assigns each path."""
    pixel_hashes = {image.path: image.pixel_sha256 for image in images}
    split = HoldoutSplitter().split(SplitInput(category, group_by_path, pixel_hashes, protocol)).split
    return {path: partition for partition, paths in split.partitions.items() for path in paths}


def _build_audit_groups(
    samples: Sequence[Sample], group_by_path: Mapping[str, str], partition_by_path: Mapping[str, str]
) -> list[AuditGroup]:
    """Return the groups of several images: first those with a conflict, then those with a test image."""
    members_by_group = defaultdict(list)
    for sample in samples:
        partition = partition_by_path.get(sample.path) or str(sample.split)  # the splitter excludes known leaks
        member = AuditGroupMember(path=sample.path, partition=partition, is_anomaly=sample.is_anomaly)
        members_by_group[group_by_path[sample.path]].append(member)
    groups = [AuditGroup(name=name, members=members) for name, members in members_by_group.items() if len(members) > 1]
    return sorted(groups, key=lambda group: (not group.conflict_description, "test" not in group.partitions))


def _update_contact_sheet(file: Path, groups: Sequence[AuditGroup], images: Sequence[_AuditImage]) -> None:
    if not groups:
        file.unlink(missing_ok=True)
        return
    thumbnails = {image.path: image.thumbnail_jpeg for image in images}
    with write_file_atomically(file) as temporary_file:
        render_contact_sheet(groups, thumbnails).save(temporary_file, "JPEG", quality=80)

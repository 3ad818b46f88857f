"""Groups of samples, as the connected components of shared group ids, pixel hashes and audit links."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import scipy

from fairad.data.manifest import Category, Sample
from fairad_schemas.audits import AuditLink

type MemberKeyPairs[Member = str] = Iterable[tuple[Member, Hashable | None]]

_ROBOFLOW_NAME = re.compile(r"(?:.*/)?(?P<source>[^/]+)\.rf\.[0-9a-f]{32}\.\w+")


def find_connected_components[Member: (str, int)](
    members: Sequence[Member], *relations: MemberKeyPairs[Member]
) -> list[Member]:
    """Return, for each member, the smallest member of its connected component.

    Two members are connected if they share a key within one relation. A key that is None or empty connects nothing.
    """
    edges = []
    for relation in relations:
        first_member_by_key: dict[Hashable, Member] = {}
        for member, key in relation:
            if key is None or key == "":
                continue
            first_member = first_member_by_key.setdefault(key, member)
            if first_member != member:
                edges.append((first_member, member))
    if not edges:  # the common case, which avoids the slow import of scipy.cluster
        return list(members)
    components = scipy.cluster.hierarchy.DisjointSet(members)
    for edge in edges:
        components.merge(*edge)
    min_member_by_root: dict[Member, Member] = {}
    for member in sorted(members):
        min_member_by_root.setdefault(components[member], member)
    return [min_member_by_root[components[member]] for member in members]


def merge_groups(
    paths: Sequence[str], user_groups: Sequence[tuple[str, str | None]], *relations: MemberKeyPairs
) -> list[str]:
    """Return the group id of each path: a name from `user_groups`, or else the smallest path in the group."""
    roots = find_connected_components(paths, user_groups, *relations)
    root_by_path = dict(zip(paths, roots, strict=True))
    name_by_root: dict[str, str] = {}
    for path, name in sorted((path, name) for path, name in user_groups if name):
        root = root_by_path[path]
        # Skip a name that is the path of an image in another group: the two group ids could collide.
        if root_by_path.get(name, root) == root:
            name_by_root.setdefault(root, name)
    return [name_by_root.get(root, root) for root in roots]


def assign_sample_groups(samples: Sequence[Sample], *relations: MemberKeyPairs) -> dict[str, str]:
    """Return the group id by path, after merging the dataset's groups with `relations`."""
    paths = [sample.path for sample in samples]
    dataset_groups = [(sample.path, sample.group) for sample in samples]
    return dict(zip(paths, merge_groups(paths, dataset_groups, *relations), strict=True))


def group_by_pixel_hash(samples: Sequence[Sample], pixel_hashes: Sequence[str]) -> dict[str, str]:
    """Return the group id by path, with exact duplicates in one group."""
    return assign_sample_groups(samples, zip((sample.path for sample in samples), pixel_hashes, strict=True))


def group_by_repeated_frames(
    samples: Sequence[Sample], pixel_hashes: Sequence[str], frame_groups: Sequence[int]
) -> dict[str, str]:
    """Return the group id by path, joining exact duplicates, repeated frames and augmented copies of one source."""
    paths = [sample.path for sample in samples]
    relations = (pixel_hashes, frame_groups, [get_source_key(sample) for sample in samples])
    return assign_sample_groups(samples, *(zip(paths, keys, strict=True) for keys in relations))


def get_source_key(sample: Sample) -> tuple[str, bool] | None:
    """Identify the source image of a file that Roboflow named `SOURCE.rf.HASH`.

    The label is part of the key, because separate directories of normal and anomalous images often reuse names.
    """
    match = _ROBOFLOW_NAME.fullmatch(sample.path)
    return (match["source"], sample.is_anomaly) if match else None


def group_by_audit_links(samples: Sequence[Sample], links: Sequence[AuditLink]) -> dict[str, str]:
    """Return the group id by path, with both images of each link in one group."""
    endpoints = [(path, index) for index, link in enumerate(links) for path in (link.first, link.second)]
    return assign_sample_groups(samples, endpoints)


def apply_groups(category: Category, group_by_path: Mapping[str, str]) -> Category:
    """Set the group of each sample. A sample in a singleton group is unchanged."""
    group_sizes = Counter(group_by_path.values())
    samples = []
    for sample in category.samples:
        group = group_by_path[sample.path]
        samples.append(replace(sample, group=group) if group_sizes[group] > 1 else sample)
    return replace(category, samples=samples)


def needs_near_duplicate_grouping(samples: Sequence[Sample]) -> bool:
    """Return True if the dataset defines neither a split nor groups, so that a random split could leak."""
    return not any(sample.split or sample.group for sample in samples)

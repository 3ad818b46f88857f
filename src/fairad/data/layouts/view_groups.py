"""Group the views of one part by their file names, as MVTec AD 2 has them."""

import re
from collections import Counter
from dataclasses import replace

from fairad.data.manifest import Sample

# MVTec AD 2 names the views of a group `<number>_<lighting>`. The numbers restart in each directory.
_VIEW_NAME_PATTERN = re.compile(r"(\d+)_(regular|overexposed|underexposed|shift|mixed).*")
_PUBLIC_TEST_VIEW_NAME_PATTERN = re.compile(r"(\d+)_.+")


def assign_view_groups(samples: list[Sample]) -> list[Sample]:
    groups = [_infer_view_group(sample.path) for sample in samples]
    group_sizes = Counter(groups)
    return [
        replace(sample, group=group) if group and group_sizes[group] > 1 else sample
        for sample, group in zip(samples, groups, strict=True)
    ]


def _infer_view_group(path: str) -> str | None:
    directory, _, name = path.rpartition("/")
    pattern = _PUBLIC_TEST_VIEW_NAME_PATTERN if directory.startswith("test_public/") else _VIEW_NAME_PATTERN
    match = pattern.fullmatch(name)
    return f"{directory}/{match[1]}" if match else None

"""Split prepared categories again for the few-shot and multi-class protocols, without decoding them again."""

from collections.abc import Sequence
from dataclasses import replace

from fairad.data.hashed_manifest import HashedManifest
from fairad.data.splitters.base import SplitInput, Splitter
from fairad.data.splitters.few_shot import FewShotSplitter
from fairad.data.splitters.multi_class import MultiClassSplitter, pool_categories, qualify_name
from fairad.pipeline.prepare import apply_splitter
from fairad.pipeline.prepared_category import PreparedCategory
from fairad.runtime.arguments import ensure_list
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors


def validate_shot_counts(shots: int | Sequence[int] | None) -> list[int | None]:
    """Return the distinct shot counts in ascending order, or `[None]` to use all fit images."""
    shot_counts = sorted({int(count) for count in ensure_list(() if shots is None else shots)})
    if shot_counts and shot_counts[0] < 1:
        raise InputError(f"--shots must be at least 1, got {shot_counts[0]}.")
    return [*shot_counts] or [None]


def apply_split_variants(
    categories: Sequence[PreparedCategory], splitter: Splitter, shot_count: int | None, seed: int, is_multi_class: bool
) -> list[PreparedCategory]:
    """Wrap `splitter`, which produced `categories`, in the requested variants, and apply it."""
    if shot_count:
        splitter = FewShotSplitter(splitter, shot_count, seed)
        categories = [_resplit_category(data, splitter) for data in categories]
    if is_multi_class:
        _validate_pooling(categories)
        splitter = MultiClassSplitter(splitter, {data.category.name: data.split_result for data in categories})
        categories = [_resplit_category(_pool_images(categories, data), splitter) for data in categories]
    return list(categories)


def _resplit_category(data: PreparedCategory, splitter: Splitter) -> PreparedCategory:
    pixel_hashes = {path: metadata.pixel_sha256 for path, metadata in data.image_metadata.items()}
    result = apply_splitter(splitter, SplitInput(data.category, data.groups, pixel_hashes, data.protocol))
    return replace(data, split_result=result, required_checks=splitter.required_checks)


def _validate_pooling(categories: Sequence[PreparedCategory]) -> None:
    names = [data.category.name for data in categories]
    errors: list[str | ValidationIssue] = [
        f"the category name {name} contains a slash" for name in names if "/" in name
    ]
    if len(categories) == 1:
        errors.append(f"it needs several categories, and there is only {names[0]}")
    first_occurrences: dict[str, tuple[str, str]] = {}
    for data in categories:
        for partition, paths in data.split.partitions.items():
            for path in paths:
                qualified_path = qualify_name(data.category.name, path)
                pixel_sha256 = data.image_metadata[path].pixel_sha256
                first_partition, first_path = first_occurrences.setdefault(pixel_sha256, (partition, qualified_path))
                if first_partition != partition:
                    subject = f"{qualified_path} has the same pixels as {first_path},"
                    errors.append(ValidationIssue(subject, "across the split", "Exclude one with --skip."))
    raise_if_errors("--one-model", errors)


def _pool_images(categories: Sequence[PreparedCategory], test_data: PreparedCategory) -> PreparedCategory:
    """Add the training images of the other categories to `test_data`. The result must be split again."""
    source_categories = []
    images = {}
    image_metadata = {}
    groups = {}
    for data in categories:
        name = data.category.name
        unused_paths = set() if data is test_data else {*data.split.test, *data.leaks}
        samples = [sample for sample in data.category.samples if sample.path not in unused_paths]
        source_categories.append(replace(data.category, samples=samples))
        for sample in samples:
            path = qualify_name(name, sample.path)
            image = data.get_hashed_image(sample.path)
            images[path] = replace(
                image,
                path=path,
                given_group=image.given_group and qualify_name(name, image.given_group),
                mask_sha256=image.mask_sha256 if data is test_data else None,
            )
            image_metadata[path] = data.image_metadata[sample.path]
            groups[path] = qualify_name(name, data.groups[sample.path])
    category = pool_categories(source_categories, test_data.category.name)
    return replace(
        test_data,
        manifest=HashedManifest(category, [images[sample.path] for sample in category.samples]),
        image_metadata=image_metadata,
        groups=groups,
        pooled_categories=tuple(sorted(data.category.name for data in categories)),
    )

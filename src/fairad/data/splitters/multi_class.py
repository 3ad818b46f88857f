"""`+one_model`: one fit on the fit images of all categories, tested per category (You et al., 2022)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fairad.data.manifest import Category
from fairad.data.splitters.base import Split, SplitInput, SplitResult, Splitter
from fairad_schemas.digests import compute_short_digest

ALL_CATEGORIES = "(all)"


@dataclass(frozen=True)
class MultiClassSplitter:
    """Joins per-category splits. Its input is the result of `pool_categories`."""

    base_splitter: Splitter
    base_results: Mapping[str, SplitResult]
    """The result of `base_splitter` for each category name."""

    @property
    def required_checks(self) -> tuple[str, ...]:
        return (*self.base_splitter.required_checks, "one_model")

    def split(self, data: SplitInput) -> SplitResult:
        test_category = data.category.name
        test_result = self.base_results[test_category]
        category_names = sorted(self.base_results)
        split = Split(
            fit=[], validation=[], test=[qualify_name(test_category, path) for path in test_result.split.test]
        )
        for name in category_names:
            base_split = self.base_results[name].split
            split.fit.extend(qualify_name(name, path) for path in base_split.fit)
            split.validation.extend(qualify_name(name, path) for path in base_split.validation)
            split.spare.extend(qualify_name(name, path) for path in base_split.spare)
        # Sorted by hash, the order of the fit images does not reveal their categories.
        split.fit.sort(key=lambda path: (data.pixel_hashes[path], path))
        leaks = {
            qualify_name(test_category, path): qualify_name(test_category, other_path)
            for path, other_path in test_result.leaks.items()
        }
        parameters = {"one_model": True, "pool": compute_short_digest(category_names)[:8]}
        return SplitResult(split, test_result.protocol.model_copy(update=parameters), leaks)


def qualify_name(category_name: str, name: str) -> str:
    """Return a path or group id that is unique across categories."""
    return f"{category_name}/{name}"


def pool_categories(categories: Sequence[Category], test_category_name: str) -> Category:
    """Return the test category extended by the other categories' samples, with qualified paths and groups."""
    (test_category,) = (category for category in categories if category.name == test_category_name)
    samples = [
        replace(
            sample,
            path=qualify_name(category.name, sample.path),
            group=sample.group and qualify_name(category.name, sample.group),
            masks=sample.masks if category is test_category else (),
        )
        for category in categories
        for sample in category.samples
    ]
    other_files = [
        replace(entry, image=entry.image and qualify_name(test_category_name, entry.image))
        for entry in test_category.other_files
    ]
    label_reasons = {
        qualify_name(test_category_name, path): reason for path, reason in test_category.label_reasons.items()
    }
    return replace(test_category, samples=samples, other_files=other_files, label_reasons=label_reasons)

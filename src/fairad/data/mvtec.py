"""Recognize the official categories of MVTec AD, whose partitions must stay as published."""

from fairad.data.manifest import Category
from fairad_schemas.protocols import MVTEC_IMAGE_COUNTS


def count_train_and_test_images(category: Category) -> tuple[int, int]:
    test_count = sum(sample.split == "test" for sample in category.samples)
    return len(category.samples) - test_count, test_count


def has_mvtec_name_and_layout(category: Category) -> bool:
    has_test_directory = any(sample.path.casefold().startswith("test/") for sample in category.samples)
    return category.name in MVTEC_IMAGE_COUNTS and category.layout == "folders" and has_test_directory


def has_official_counts(category: Category) -> bool:
    """Return False if the category has an MVTec AD name but other image counts."""
    counts = count_train_and_test_images(category)
    return counts == MVTEC_IMAGE_COUNTS.get(category.name, counts)


def is_official_category(category: Category) -> bool:
    return has_mvtec_name_and_layout(category) and has_official_counts(category)

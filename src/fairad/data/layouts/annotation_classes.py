"""Decide which annotation classes are normal, which are defects, and which only the user can classify."""

from collections.abc import Collection

from fairad.data.annotations.records import ImageAnnotation, is_normal_class
from fairad.data.directory_names import parse_directory_name, strip_negation_prefix, tokenize_name
from fairad.data.label_overrides import LabelOverrides

_BOOLEAN_WORDS = ("true", "false", "yes", "no", "none", "null", "nan")


class AnnotationClasses:
    """The classes of one category. `mask_classes` are the names in its class tables."""

    def __init__(
        self, annotations: Collection[ImageAnnotation], mask_classes: Collection[str], overrides: LabelOverrides
    ) -> None:
        self._shape_classes = {shape.label for annotation in annotations for shape in annotation.shapes}
        tags = {tag for annotation in annotations for tag in annotation.tags}
        self._overrides = {name: overrides.match_path((name,)) for name in {*self._shape_classes, *tags, *mask_classes}}
        self.normal_classes = frozenset(name for name, override in self._overrides.items() if override == "good")
        has_normal_example = any(map(self._is_normal, tags)) or any(
            annotation.image_name and not annotation.annotation_count for annotation in annotations
        )
        has_generic_anomaly_tag = any(
            name.label == "bad" and name.is_label_only for name in map(parse_directory_name, tags)
        )
        # As with directories, other names beside a normal one are defect types, unless one is a plain `bad`.
        self._are_other_tags_defects = has_normal_example and not has_generic_anomaly_tag

    def get_defect_tags(self, annotations: Collection[ImageAnnotation]) -> set[str]:
        tags = {tag for annotation in annotations for tag in annotation.tags}
        has_normal_tag = any(map(self._is_normal, tags))
        return {tag for tag in tags if not self._is_normal(tag) and self._is_defect_tag(tag, has_normal_tag)}

    def is_tagged_normal(self, annotations: Collection[ImageAnnotation]) -> bool:
        tags = {tag for annotation in annotations for tag in annotation.tags}
        return bool(tags) and all(map(self._is_normal, tags))

    def find_ambiguous_classes(self, annotations: Collection[ImageAnnotation]) -> set[str]:
        """Return the classes on which the label of the image with these annotations depends, if any are ambiguous."""
        labels = {shape.label for item in annotations for shape in item.get_defect_shapes(self.normal_classes)}
        if self.get_defect_tags(annotations) or not all(map(self._is_partly_normal, labels)):
            return set()
        return labels | {tag for annotation in annotations for tag in annotation.tags if not self._is_normal(tag)}

    def _is_normal(self, name: str) -> bool:
        return is_normal_class(name, self.normal_classes)

    def _is_partly_normal(self, name: str) -> bool:
        """True for `normal_crack` and `good_weld`, unless the name as a whole has a label."""
        if self._overrides[name] == "bad" or parse_directory_name(name).label:
            return False
        # `free` is normal only as the last word, unlike in `free_end_crack`.
        return any(parse_directory_name(token).label == "good" for token in tokenize_name(name) if token != "free")

    def _is_defect_tag(self, tag: str, has_normal_tag: bool) -> bool:
        name = parse_directory_name(tag)
        if self._overrides[tag] == "bad" or name.label == "bad":
            return True
        is_code = not any(map(str.isalpha, tag)) or tag.casefold() in _BOOLEAN_WORDS
        may_be_normal = name.is_possibly_normal or strip_negation_prefix(tag) or self._is_partly_normal(tag)
        if is_code or has_normal_tag or may_be_normal or name.is_unlabeled_directory or self._overrides[tag]:
            return False
        return self._are_other_tags_defects or tag in self._shape_classes

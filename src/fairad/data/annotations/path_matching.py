"""Match the image paths in an annotation file to files on disk, whose prefix, separators and case may differ."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from fairad.data.annotations.records import AnnotationFile, ImageAnnotation
from fairad.data.directory_names import parse_directory_name, tokenize_name
from fairad.data.images import IMAGE_SUFFIXES
from fairad.data.manifest import normalize_unicode

_Components = tuple[str, ...]


class PathSuffixIndex[Value]:
    """Looks up the values whose path shares the most trailing components with a path, ignoring case."""

    def __init__(self, items: Iterable[tuple[str, Value]]) -> None:
        self._values_by_suffix: dict[_Components, list[Value]] = defaultdict(list)
        for path, value in items:
            key = _get_path_key(path)
            for start in range(len(key)):
                self._values_by_suffix[key[start:]].append(value)

    def find_values(self, path: str) -> list[Value]:
        key = _get_path_key(path)
        suffixes = (key[start:] for start in range(len(key)))
        return next((self._values_by_suffix[suffix] for suffix in suffixes if suffix in self._values_by_suffix), [])

    def find_exact_values(self, path: str) -> list[Value]:
        return self._values_by_suffix.get(_get_path_key(path), [])


@dataclass(frozen=True)
class _Reference:
    """All annotations that one file gives under one image name."""

    path: str
    annotation: ImageAnnotation


class AnnotationMatcher:
    """Matches the annotations of a file that lists its images. All image paths are absolute."""

    def __init__(self, file: Path, annotation_file: AnnotationFile) -> None:
        self._file = file
        self._directories = _split_path(str(file.parent))
        self._references = _merge_annotations(annotation_file.annotations)
        self._index = PathSuffixIndex((reference.path, reference) for reference in self._references)
        self._resolved_index = PathSuffixIndex(
            (self._resolve_path(reference), reference) for reference in self._references
        )

    def match_images(self, images: PathSuffixIndex[str]) -> list[tuple[ImageAnnotation, list[str]]]:
        """Return each annotation with its best images. An image that fits another annotation as well is omitted."""
        matches = []
        for reference in self._references:
            candidates = images.find_exact_values(self._resolve_path(reference)) or images.find_values(reference.path)
            best_images = [image for _, image in self._select_best_pairs([reference], candidates)]
            if len(best_images) == 1 and self.find_annotation(best_images[0]) is not reference.annotation:
                best_images = []
            matches.append((reference.annotation, best_images))
        return matches

    def find_annotation(self, image: str) -> ImageAnnotation | None:
        """Return None unless exactly one annotation fits best."""
        candidates = self._resolved_index.find_exact_values(image) or self._index.find_values(image)
        pairs = self._select_best_pairs(candidates, [image])
        return pairs[0][0].annotation if len(pairs) == 1 else None

    def _resolve_path(self, reference: _Reference) -> str:
        return os.path.normpath(f"{self._file.parent}/{reference.path}")

    def _select_best_pairs(self, references: list[_Reference], images: list[str]) -> list[tuple[_Reference, str]]:
        pairs = [(reference, image) for reference in references for image in images]
        scores = [self._compute_score(*pair) for pair in pairs]
        best_score = max(scores, default=())
        return [pair for pair, score in zip(pairs, scores, strict=True) if score and score == best_score]

    def _compute_score(self, reference: _Reference, image: str) -> tuple[int, ...]:
        """Higher is better. The score is empty if the pair cannot match."""
        *image_directories, image_name = _split_path(image)
        name = reference.path.rpartition("/")[2]
        if name.casefold() not in (image_name.casefold(), _get_stem(image_name).casefold()):
            return ()
        depth = len(os.path.commonprefix([self._directories, tuple(image_directories)]))  # noqa: RUF071
        image_tokens = _get_tokens(tuple(image_directories[depth:]))
        file_tokens = _get_tokens(self._directories[depth:])
        image_splits = _get_splits(image_tokens)
        file_splits = _get_splits(file_tokens)
        if image_splits and file_splits and image_splits.isdisjoint(file_splits):
            return ()
        context_tokens = file_tokens | _get_tokens((self._file.stem, reference.annotation.subset))
        return (depth, len(image_tokens & context_tokens), name == image_name)


def _merge_annotations(annotations: Iterable[ImageAnnotation]) -> list[_Reference]:
    """An image may be listed twice, and a table has one row for each box."""
    merged: dict[tuple[str, str], ImageAnnotation] = {}
    for annotation in annotations:
        key = ("/".join(_split_path(annotation.image_name or "")), annotation.subset)
        first = merged.get(key)
        if first is None:
            merged[key] = annotation
        else:
            merged[key] = replace(first, shapes=first.shapes + annotation.shapes, tags=first.tags + annotation.tags)
    return [_Reference(path, annotation) for (path, _), annotation in merged.items()]


def _split_path(path: str) -> _Components:
    return tuple(name for name in normalize_unicode(path).replace("\\", "/").split("/") if name not in ("", "."))


def _get_path_key(path: str) -> _Components:
    """The key omits the file suffix, as some tools do."""
    components = _split_path(path.casefold())
    return (*components[:-1], _get_stem(components[-1])) if components else ()


def _get_stem(name: str) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem if dot + extension.casefold() in IMAGE_SUFFIXES else name


@lru_cache(maxsize=4096)
def _get_tokens(names: _Components) -> frozenset[str]:
    """Return `{"instances", "validation", "2017"}` for `instances_val2017`."""
    tokens = (token for name in names for token in tokenize_name(name))
    return frozenset(parse_directory_name(token).pairing_key for token in tokens) - {""}


def _get_splits(tokens: frozenset[str]) -> frozenset[str]:
    return tokens & {"train", "validation", "test"}

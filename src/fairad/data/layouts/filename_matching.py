"""Match masks and annotations to images by file name, never by sort order."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from fairad.data.directory_names import MASK_TOKENS, contains_mask_directory, parse_directory_name
from fairad.data.filesystem import FileEntry
from fairad.data.images import IMAGE_SUFFIXES
from fairad.data.label_overrides import PathComponents

_MASK_TOKEN_REGEX = "|".join(sorted({*MASK_TOKENS, "ground[_ -]?truth", "pixellabel"}, key=len, reverse=True))
_MASK_SUFFIX_PATTERN = re.compile(rf"(.*?(?:\d|(?=[_\-. ])))[_\-. ]*(?:{_MASK_TOKEN_REGEX})([_\-. ]?\(?\d+\)?)?")
_MASK_PREFIX_PATTERN = re.compile(rf"(?:{_MASK_TOKEN_REGEX})[_\-. ]+(.+)")
_NUMBERED_STEM_PATTERN = re.compile(r"(.+)[_\-. ]\d+")
_GENERIC_IMAGE_STEMS = ("img", "image", "photo", "rgb")

_DirectoryKey = tuple[str, ...]


class _ImageName(NamedTuple):
    directories: PathComponents
    stem: str
    suffix: str = ""
    """Empty if any suffix matches."""


def has_mask_filename(file: FileEntry) -> bool:
    stem = file.stem.casefold()
    return bool(_MASK_SUFFIX_PATTERN.fullmatch(stem) or _MASK_PREFIX_PATTERN.fullmatch(stem)) or stem in MASK_TOKENS


class ImageNameIndex:
    """Looks up images by name. If a mask matches several, those with the lowest `priority_key` are selected."""

    def __init__(self, images: Iterable[FileEntry], priority_key: Callable[[FileEntry], int]) -> None:
        self._priority_key = priority_key
        self._images_by_key: dict[_DirectoryKey, dict[str, list[FileEntry]]] = defaultdict(lambda: defaultdict(list))
        self._keys_by_token: dict[str, set[_DirectoryKey]] = defaultdict(set)
        for image in images:
            self._images_by_key[_get_directory_key(image.directories)][image.stem.casefold()].append(image)
        for key in self._images_by_key:
            for token in key:
                self._keys_by_token[token].add(key)
        self._get_containing_keys = cache(self._find_containing_keys)

    def find_images_for_mask(self, mask: FileEntry) -> list[FileEntry]:
        """Return the best matches. The caller must report a result that is not exactly one image."""
        for name in _iter_candidate_names(mask):
            matches = [
                image
                for image in self._find_images_by_name(name)
                if image is not mask and name.suffix in ("", image.suffix.casefold())
            ]
            matches = [image for image in matches if image.directories == name.directories] or matches
            if len(matches) > 1:
                best_priority = min(map(self._priority_key, matches))
                return [image for image in matches if self._priority_key(image) == best_priority]
            if matches:
                return matches
        return []

    def _find_images_by_name(self, name: _ImageName) -> list[FileEntry]:
        key = _get_directory_key(name.directories)
        if exact_matches := self._images_by_key.get(key, {}).get(name.stem):
            return exact_matches
        return [
            image
            for containing_key in self._get_containing_keys(key)
            for image in self._images_by_key[containing_key].get(name.stem, ())
        ]

    def _find_containing_keys(self, key: _DirectoryKey) -> list[_DirectoryKey]:
        """Return the indexed keys of which `key` is a subsequence."""
        candidates: Collection[_DirectoryKey] = self._images_by_key
        if key:  # only the keys with its rarest token need to be checked
            candidates = min((self._keys_by_token.get(token, set()) for token in key), key=len)
        return sorted(candidate for candidate in candidates if _is_subsequence(key, candidate))


@lru_cache(maxsize=8192)
def _get_directory_key(directories: PathComponents) -> _DirectoryKey:
    """Return the tokens other than image and mask tokens, which are equal for `test/images` and `ground_truth/test`."""
    return tuple(token for name in directories for token in parse_directory_name(name).pairing_key.split())


def _is_subsequence(tokens: _DirectoryKey, sequence: _DirectoryKey) -> bool:
    remaining = iter(sequence)
    return all(token in remaining for token in tokens)


def _iter_candidate_names(mask: FileEntry) -> Iterator[_ImageName]:
    """Yield the possible names of the mask's image, the most likely first."""
    directories = mask.directories
    mask_stem = mask.stem.casefold()
    is_below_mask_directory = contains_mask_directory(directories)
    if is_below_mask_directory and not parse_directory_name(directories[-1]).is_mask_directory:
        yield _ImageName(directories[:-1], directories[-1].casefold())  # one mask directory per image

    stems = [mask_stem]
    if match := _MASK_SUFFIX_PATTERN.fullmatch(mask_stem):
        stems += [match[1], match[1] + (match[2] or "")]
    if match := _MASK_PREFIX_PATTERN.fullmatch(mask_stem):
        stems.append(match[1])
    for stem in stems:
        yield _ImageName(directories, stem)
        inner_stem, dot, extension = stem.rpartition(".")
        if dot + extension in IMAGE_SUFFIXES:  # as in 1.jpg.png
            yield _ImageName(directories, inner_stem, dot + extension)

    if mask_stem in MASK_TOKENS:
        for stem in _GENERIC_IMAGE_STEMS:
            yield _ImageName(directories, stem)
    match = _NUMBERED_STEM_PATTERN.fullmatch(mask_stem)
    if is_below_mask_directory and match:
        yield _ImageName(directories, match[1])

"""Match the glob patterns of `--good`, `--bad` and `--skip`, which override the labels inferred from names."""

import fnmatch
import glob
import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from fairad.data.manifest import normalize_unicode
from fairad_schemas.errors import InputError, ValidationIssue, raise_if_errors

LabelOverride = Literal["good", "bad", "skip"]
PathComponents = tuple[str, ...]

OVERRIDE_NAMES: tuple[LabelOverride, ...] = ("good", "bad", "skip")


class LabelOverrides:
    """Patterns that match files, directories, table labels or annotation classes. Paths are relative to `data`.

    With `skips_test_set`, a layout also excludes the test images and their masks, without opening them.
    """

    def __init__(
        self,
        data: Path,
        good: Sequence[str] = (),
        bad: Sequence[str] = (),
        skip: Sequence[str] = (),
        skips_test_set: bool = False,
    ) -> None:
        self.skips_test_set = skips_test_set
        root = data if data.is_dir() else data.parent
        self._patterns = [
            _parse_pattern(override, os.fspath(text), root)
            for override, texts in zip(OVERRIDE_NAMES, (good, bad, skip), strict=True)
            for text in texts
        ]
        self._matched_patterns: set[_Pattern] = set()

    def match_path(self, path: PathComponents) -> LabelOverride | None:
        """Return the override for `path`. `--skip` has precedence, and then the most specific pattern."""
        matches = [pattern for pattern in self._patterns if pattern.matches_path(path)]
        if not matches:
            return None
        self._matched_patterns.update(matches)
        if any(pattern.override == "skip" for pattern in matches):
            return "skip"
        max_specificity = max(pattern.specificity for pattern in matches)
        overrides = {pattern.override for pattern in matches if pattern.specificity == max_specificity}
        if len(overrides) > 1:
            raise InputError(f"--good and --bad both match {'/'.join(path)}.")
        return overrides.pop()

    def match_path_or_ancestor(self, path: PathComponents) -> LabelOverride | None:
        """Return the override for `path` or its nearest matching ancestor. `--skip` on any ancestor has precedence."""
        if not self._patterns:
            return None
        overrides = [self.match_path(path[:depth]) for depth in range(len(path), 0, -1)]
        if "skip" in overrides:
            return "skip"
        return next((override for override in overrides if override), None)

    def require_all_patterns_matched(self, data: Path) -> None:
        issues = [
            ValidationIssue(f"--{pattern.override} {pattern.text}", "matches no file, directory or label")
            for pattern in self._patterns
            if pattern not in self._matched_patterns
        ]
        raise_if_errors(str(data), issues, "`fairad scan` lists the directories.")


def format_override_options(override: LabelOverride, path: PathComponents, suffixes: Collection[str] = ()) -> str:
    """Return shell-quoted options that match `path`, or with `suffixes`, only such files directly inside it."""
    if suffixes:
        directory = "/".join([".", *map(glob.escape, path)])
        patterns = [f"{directory}/*{suffix}" for suffix in sorted(suffixes)]
    else:
        patterns = ["/".join(path)]
    options = []
    for pattern in patterns:
        separator = "=" if pattern.startswith("-") else " "
        options.append(f"--{override}{separator}{shlex.quote(pattern)}")
    return " ".join(options)


@dataclass(frozen=True)
class _Pattern:
    override: LabelOverride
    text: str
    components: PathComponents
    is_anchored: bool
    """It matches from the dataset root, not at any depth."""
    is_literal: bool
    """It is an existing path, so its glob characters have no special meaning."""

    @property
    def specificity(self) -> int:
        return len(re.sub(r"[*?]", "", self.text))

    def matches_path(self, path: PathComponents) -> bool:
        if self.is_literal:
            return path == self.components
        return _matches_glob(self.components if self.is_anchored else ("**", *self.components), path)


def _parse_pattern(override: LabelOverride, text: str, root: Path) -> _Pattern:
    posix_text = normalize_unicode(text.replace("\\", "/"))
    components = tuple(name for name in posix_text.split("/") if name not in ("", "."))
    is_absolute = posix_text.startswith("/")
    if not is_absolute and os.path.lexists(root / posix_text):
        return _Pattern(override, text, components, is_anchored=True, is_literal=True)
    # Shell completion gives an absolute path, or one relative to a working directory outside the dataset.
    absolute_path = Path(os.path.abspath(posix_text))  # noqa: PTH100 (resolve would follow symlinks out of the dataset)
    starts_outside_root = is_absolute or not Path.cwd().is_relative_to(root)
    if starts_outside_root and len(components) > 1 and absolute_path.is_relative_to(root):
        components = absolute_path.relative_to(root).parts
        return _Pattern(override, text, components, is_anchored=True, is_literal=absolute_path.exists())
    return _Pattern(override, text, components, is_anchored=posix_text.startswith("./"), is_literal=False)


def _matches_glob(pattern: PathComponents, path: PathComponents) -> bool:
    """`*` matches within one component, and `**` matches any number of components."""
    if set(pattern) == {"**"}:
        return True
    if not pattern or not path:
        return not pattern and not path
    if pattern[-1] == "**":
        return _matches_glob(pattern[:-1], path) or _matches_glob(pattern, path[:-1])
    if pattern[-1] != path[-1] and not _compile_glob(pattern[-1]).match(path[-1]):
        return False
    return _matches_glob(pattern[:-1], path[:-1])


@lru_cache(maxsize=1024)
def _compile_glob(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))

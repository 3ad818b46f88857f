"""Suggest `--good` and `--bad` patterns for unlabeled images whose file names contain a label."""

import fnmatch
import glob
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

from fairad.data.directory_names import BinaryLabel, get_mentioned_label
from fairad.data.label_overrides import format_override_options
from fairad.data.manifest import Category
from fairad_schemas.errors import ValidationIssue

_MAX_PATTERN_COUNT = 6
_IDENTIFIER_PATTERN = re.compile(r"(?<![^\W_])[0-9a-f]{8,}(?![^\W_])|\d+")
_LABELS: tuple[BinaryLabel, ...] = ("good", "bad")


def collect_filename_label_issues(category: Category) -> list[ValidationIssue]:
    """Return one issue if the names of the unlabeled images have both labels. A file name is never applied as one."""
    names = {PurePosixPath(sample.path).name for sample in category.unlabeled_samples}
    labels_by_name = {name: _get_filename_label(name) for name in sorted(names)}
    examples = {label: name for name, label in reversed(labels_by_name.items()) if label}
    if len(examples) < len(_LABELS):
        return []
    labels_by_name |= {
        PurePosixPath(sample.path).name: "bad" if sample.is_anomaly else "good"
        for sample in category.samples
        if PurePosixPath(sample.path).name not in names
    }
    options = _format_options(_create_template_pattern, labels_by_name, names)
    options = options or _format_options(_create_word_pattern, labels_by_name, names)
    hint = f"If so, pass {options}" if options else "If so, pass file name patterns to --good and --bad."
    return [ValidationIssue(f"the names {examples['good']} and {examples['bad']}", "seem to contain labels", hint)]


def _get_filename_label(name: str) -> BinaryLabel | None:
    return get_mentioned_label(_IDENTIFIER_PATTERN.sub(" ", PurePosixPath(name).stem))


def _create_template_pattern(name: str) -> str:
    """Return `test-normal-*.jpg` for `test-normal-1.jpg`."""
    return _IDENTIFIER_PATTERN.sub("*", glob.escape(name))


def _create_word_pattern(name: str) -> str:
    """Return `*-normal-*.jpg` for `lid-normal-left.jpg`. The separators keep it from matching `abnormal`."""
    path = PurePosixPath(name)
    for word in re.finditer(r"[^\W\d_]+", path.stem):
        if get_mentioned_label(word[0]):
            start = max(word.start() - 1, 0)
            end = word.end() + 1
            prefix = "*" if start > 0 else ""
            suffix = "*" if end < len(path.stem) else ""
            return prefix + _create_template_pattern(path.stem[start:end]) + suffix + glob.escape(path.suffix)
    return glob.escape(name)


def _format_options(
    create_pattern: Callable[[str], str], labels_by_name: Mapping[str, BinaryLabel | None], unlabeled_names: set[str]
) -> str:
    """Return an empty string if there are too many patterns, or if one matches a name without its label."""
    patterns_by_label: dict[BinaryLabel, set[str]] = defaultdict(set)
    for name in unlabeled_names:
        if label := labels_by_name[name]:
            patterns_by_label[label].add(create_pattern(name))
    if sum(map(len, patterns_by_label.values())) > _MAX_PATTERN_COUNT:
        return ""
    options = []
    for label in _LABELS:
        for pattern in sorted(patterns_by_label[label]):
            if any(labels_by_name[name] != label for name in fnmatch.filter(labels_by_name, pattern)):
                return ""
            options.append(format_override_options(label, (pattern,)))
    return " ".join(options)

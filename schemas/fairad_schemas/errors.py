"""The exceptions that fairad reports to users, and helpers to format their messages. Any other exception is a bug."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

MAX_MESSAGE_LINE_COUNT = 30
MAX_MESSAGE_LENGTH = 3000
"""With `MAX_MESSAGE_LINE_COUNT`, this is one terminal screen."""

_MAX_LISTED_ERRORS = 25
_MAX_LINE_LENGTH = 900
_MAX_WORD_LENGTH = 300
_TRAILING_LINE_COUNT = 2


class FairadError(Exception):
    """The base class of the errors whose message is written for the user.

    A message that is longer than one screen is truncated. `args` has the full text.

    Attributes:
        exit_status: The exit status of the command line program for this error.
    """

    exit_status = 1

    def __str__(self) -> str:
        return _truncate_message(self._format_message())

    def _format_message(self) -> str:
        return super().__str__()


class InputError(FairadError):
    """Invalid input or usage, detected before anything is fitted."""

    exit_status = 2


class RunError(FairadError):
    """A computation failed, or a stored result failed verification."""


class FairadWarning(UserWarning):
    """A result was returned, but with a caveat that affects its interpretation."""


@dataclass(frozen=True)
class ValidationIssue:
    """An error in one file, directory or row, which `subject` names."""

    subject: str
    cause: str
    hint: str = ""

    def __str__(self) -> str:
        return f"{self.subject} {self.cause}"


class InvalidFileError(InputError):
    """A `ValidationIssue` as an exception."""

    def __init__(self, subject: str, cause: str, hint: str = "") -> None:
        super().__init__(subject, cause, hint)
        self.issue = ValidationIssue(subject, cause, hint)

    def _format_message(self) -> str:
        return str(self.issue)


def create_corrupt_cache_error(file: object) -> RunError:
    return RunError(f"The cache file {file} is corrupt. Delete it; all of cache/ is safe to delete.")


def raise_if_errors(subject: str, errors: Sequence[str | ValidationIssue | InputError], hint: str = "") -> None:
    """Raise one `InputError` that lists all of `errors`, so that the user can fix them in one pass."""
    if not errors:
        return
    lines = [_format_issue_group(issues) for issues in _group_errors(errors)]
    if len(lines) == 1:
        message = f"{subject}: {lines[0]}"
    else:
        listed_lines = lines[:_MAX_LISTED_ERRORS]
        if len(lines) > _MAX_LISTED_ERRORS:
            listed_lines.append(f"and {len(lines) - _MAX_LISTED_ERRORS} more")
        message = f"{subject} has {len(lines)} problems:" + "".join(f"\n  - {line}" for line in listed_lines)
    raise InputError(f"{message}\n{hint}".rstrip())


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def join_with_and(names: Sequence[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def pluralize_count(count: int, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or else lists all `choices`."""
    sorted_choices = sorted(choices)
    if not sorted_choices:
        return "There are none to choose from."
    if close_matches := get_close_matches(word, sorted_choices, n=1):
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(sorted_choices)}."


def _truncate_message(message: str) -> str:
    """Omit the middle of long values, lines and lists: the subject is at the start, and the remedy is at the end."""
    if _fits_screen(message):
        return message
    message = re.sub(r"\S+", lambda match: _truncate_middle(match[0], _MAX_WORD_LENGTH), message)
    lines = [_truncate_middle(line, _MAX_LINE_LENGTH) for line in message.split("\n")]
    message = "\n".join(lines)
    leading_count = min(len(lines) - _TRAILING_LINE_COUNT, MAX_MESSAGE_LINE_COUNT)
    while not _fits_screen(message):
        leading_count -= 1
        omitted_lines = pluralize_count(len(lines) - leading_count - _TRAILING_LINE_COUNT, "line")
        message = "\n".join([*lines[:leading_count], f"  [{omitted_lines} omitted]", *lines[-_TRAILING_LINE_COUNT:]])
    return message


def _fits_screen(message: str) -> bool:
    return len(message) <= MAX_MESSAGE_LENGTH and message.count("\n") < MAX_MESSAGE_LINE_COUNT


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    marker = "[...]"
    end_length = (max_length - len(marker)) // 2
    return f"{text[:end_length]}{marker}{text[-end_length:]}"


def _group_errors(errors: Sequence[str | ValidationIssue | InputError]) -> list[list[ValidationIssue]]:
    """Drop duplicates, and group the issues that have the same hint and the same cause apart from its numbers."""
    unique_errors = dict.fromkeys(error.issue if isinstance(error, InvalidFileError) else error for error in errors)
    groups: dict[object, list[ValidationIssue]] = defaultdict(list)
    for error in unique_errors:
        issue = error if isinstance(error, ValidationIssue) else ValidationIssue("", str(error))
        group_key = (re.sub(r"\d+", "#", issue.cause), issue.hint) if issue.subject else error
        groups[group_key].append(issue)
    return list(groups.values())


def _format_issue_group(issues: Sequence[ValidationIssue]) -> str:
    first_issue, *other_issues = issues
    text = str(first_issue)
    if other_issues:
        other_subjects = format_truncated_list([issue.subject for issue in other_issues])
        text += f" ({len(issues)} in all: also {other_subjects})"
    text = text.strip()
    return f"{text}. {first_issue.hint}" if first_issue.hint else text

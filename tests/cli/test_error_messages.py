"""No error message is longer than a screen."""

import pickle

import pytest

from fairad_schemas.errors import (
    MAX_MESSAGE_LENGTH,
    MAX_MESSAGE_LINE_COUNT,
    InputError,
    InvalidFileError,
    RunError,
)

LONG_TEXTS = {
    "value": "x" * 200_000,
    "list": ", ".join(map(str, range(50_000))),
    "short lines": "\nrow" * 10_000,
    "long lines": ("word " * 1000 + "\n") * 3,
}


@pytest.mark.parametrize("case", LONG_TEXTS)
def test_long_message_fits_screen_and_keeps_subject_and_remedy(case):
    cause = f"has {LONG_TEXTS[case]}. Pass --skip."
    for error in (InputError(f"a.csv {cause}"), RunError(f"a.csv {cause}"), InvalidFileError("a.csv", cause)):
        message = str(pickle.loads(pickle.dumps(error)))
        assert len(message) <= MAX_MESSAGE_LENGTH
        assert len(message.splitlines()) <= MAX_MESSAGE_LINE_COUNT
        assert message.startswith("a.csv has")
        assert message.endswith("Pass --skip.")


def test_message_that_fits_screen_is_unchanged():
    message = f"{'directory/' * 100}1.png is empty.\n  Pass --skip."
    assert str(InputError(message)) == message

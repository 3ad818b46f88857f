"""Source digests of fairad's modules follow the syntax tree; those of user code follow the bytes."""

import ast
import hashlib
import importlib
import sys

import pytest

from fairad.provenance.source_digest import (
    _can_affect_results,
    collect_module_sources,
    compute_source_digest,
    get_syntax_digest,
)
from fairad.provenance.user_code import build_user_code_manifest

SOURCE = '''"""Module docstring."""

import math

SCALE = 1
"""Attribute docstring."""


def scale_value(value, offset=None):
    """Function docstring."""
    if value:
        value = math.floor(value)
    offset = "zero"
    return [value * SCALE], [offset]  # comment
'''


def compute_digest(source, directory):
    file = directory / "module.py"
    file.write_text(source)
    return get_syntax_digest("module", file)


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("# comment", "# another comment"),
        ("Module docstring.", "Two\nlines."),
        ("Attribute docstring.", "Other text."),
        ('    """Function docstring."""\n', ""),
        ("value * SCALE", "\n(value*SCALE),\n"),
        ('"zero"', "'zero'"),
    ],
)
def test_syntax_digest_ignores_comments_docstrings_and_formatting(old_text, new_text, tmp_path):
    assert old_text in SOURCE
    assert compute_digest(SOURCE.replace(old_text, new_text), tmp_path) == compute_digest(SOURCE, tmp_path)


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("SCALE = 1", "SCALE = 2"),
        ("SCALE = 1", "SCALE = 1.0"),
        ("SCALE = 1", "SCALE = True"),
        ("value * SCALE", "value / SCALE"),
        ("value * SCALE", "SCALE * value"),
        ("math.floor", "math.ceil"),
        ("import math", "import cmath as math"),
        ("offset=None", "offset=..."),
        ('"zero"', '"one"'),
        ('"zero"', "zero"),
        ("    offset =", "        offset ="),
        ("SCALE], [offset]", "SCALE, offset], []"),
        ("def ", "syntax error "),
    ],
)
def test_syntax_digest_changes_with_code(old_text, new_text, tmp_path):
    assert old_text in SOURCE
    assert compute_digest(SOURCE.replace(old_text, new_text), tmp_path) != compute_digest(SOURCE, tmp_path)


def test_imports_and_syntax_digest_share_one_parse(tmp_path, monkeypatch):
    file = tmp_path / "parsed_once.py"
    file.write_text(f"DIRECTORY = {str(tmp_path)!r}\n")
    monkeypatch.syspath_prepend(tmp_path)
    parsed_sources = []
    parse = ast.parse

    def record_parse(source):
        parsed_sources.append(source)
        return parse(source)

    monkeypatch.setattr(ast, "parse", record_parse)

    collect_module_sources(["parsed_once"], lambda *_: True)
    get_syntax_digest("parsed_once", file)
    assert parsed_sources == [file.read_bytes()]


@pytest.mark.parametrize("module", ["fairad.detectors.missing", "fairad.missing.module", "missing_package"])
def test_source_digest_raises_for_missing_root_module(module):
    with pytest.raises(ModuleNotFoundError, match=module):
        compute_source_digest("fairad.detectors.base", module)


def test_source_digest_covers_the_modules_that_compute_scores():
    """The filter matches modules by name, so a move can silently change what a fit's id covers."""
    modules = collect_module_sources(["fairad.detectors.patchcore"], _can_affect_results).files.keys()
    assert {"fairad.detectors.backbones", "fairad.neighbors.coreset", "fairad.runtime.tensors"} <= modules
    assert not {"fairad.deploy.onnx.patchcore", "fairad.runtime.progress"} & modules


def test_user_code_is_hashed_by_its_bytes(tmp_path, monkeypatch):
    """Stored fits are verified against these values."""
    source = b"class UserDetector:  # comment\n    pass\n"
    (tmp_path / "user_module.py").write_bytes(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        user_code = build_user_code_manifest(importlib.import_module("user_module").UserDetector)
    finally:
        del sys.modules["user_module"]
    assert user_code.hashes == {"user_module": hashlib.sha256(source).hexdigest()}

"""The generated reference pages, the troubleshooting page, and the navigation of the documentation site."""

import ast
import re
import runpy
import tomllib
from pathlib import Path

import pytest

from fairad_schemas import protocols, settings
from fairad_warehouse.checks import load_checks

ROOT = Path(__file__).parents[1]
GENERATOR = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
MIN_PHRASE_WORD_COUNT = 4


@pytest.mark.parametrize("page", GENERATOR["RENDERERS_BY_PAGE"])
def test_reference_page_is_current(page):
    assert GENERATOR["render_page"](page) == (ROOT / "docs" / page).read_text(), "Run `make docs`."


def test_settings_reference_has_every_settings_class():
    members = [*vars(settings).values(), *vars(protocols).values()]
    classes = {member for member in members if isinstance(member, type) and issubclass(member, settings.Settings)}
    listed_classes = {settings_class for settings_class, *_ in GENERATOR["SETTINGS_SECTIONS"]}
    assert classes - listed_classes == {settings.Settings, protocols.StudyProtocol}


def test_site_navigation_has_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed_pages = [page for section in navigation[1:] for pages in section.values() for page in pages]
    expected_pages = [f"docs/{page.name}" for page in ROOT.glob("docs/*.md")]
    assert sorted(listed_pages) == sorted([*expected_pages, "CHANGELOG.md", "CONTRIBUTING.md"])


@pytest.mark.slow
def test_troubleshooting_quotes_current_messages():
    """Each quotation must contain a whole string of the source, or the rationale of a check."""
    phrases = set()
    for package in ("src", "schemas", "warehouse"):
        for file in (ROOT / package).rglob("*.py"):
            constants = [node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)]
            phrases.update(value.strip(" .:") for value in constants if isinstance(value, str))
    phrases.update(check.why for check in load_checks())
    long_phrases = [phrase for phrase in phrases if len(phrase.split()) >= MIN_PHRASE_WORD_COUNT]
    blocks = re.findall(
        r"^```text\n(.*?)^```", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE | re.DOTALL
    )
    messages = [" ".join(block.split()) for block in blocks]
    assert messages
    assert [message for message in messages if not any(phrase in message for phrase in long_phrases)] == []

"""A suggested command must act on the warehouse of the command that printed it."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fairad_cli.main import app
from fairad_cli.output.suggestions import format_command


@pytest.mark.parametrize(
    ("variable_value", "warehouse_name", "is_named"),
    [
        ("", "fairad-results", False),
        ("", "my results", True),
        ("shared", "fairad-results", True),
        ("shared", "shared", False),
    ],
)
def test_format_command_names_warehouse_unless_default(variable_value, warehouse_name, is_named, monkeypatch):
    monkeypatch.setenv("FAIRAD_WAREHOUSE", variable_value)
    warehouse = Path(warehouse_name).absolute()
    expected_option = ["--warehouse", str(warehouse)] if is_named else []
    assert shlex.split(format_command(warehouse, "models")) == ["fairad", "models", *expected_option]


@pytest.mark.slow
def test_suggested_command_retires_failed_run(washer_dataset):
    runner = CliRunner()
    options = ["--model", "toy_detectors:NanScores", "--image-only", "--warehouse", "my results"]
    failure = runner.invoke(app, ["run", str(washer_dataset), *options])
    assert failure.exit_code == 1
    (command,) = re.findall(r"until `fairad (retire .*)`", failure.stderr)

    retirement = runner.invoke(app, shlex.split(command))

    assert retirement.exit_code == 0, retirement.exception
    assert "is retired" in retirement.stdout

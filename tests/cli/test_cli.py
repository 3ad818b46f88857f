"""The command line's output and exit status."""

import shlex
import subprocess

import pytest
import torch
import typer
from typer.testing import CliRunner

from fairad_cli.help import EXAMPLES
from fairad_cli.main import app
from helpers import SMALL_BASELINE_SETTINGS, build_cli_command, copy_with_hard_links, run_cli


def test_run_prints_metrics_and_verdict(baseline_result, washer_dataset, tmp_path):
    arguments = ["--set", "patchcore.input_size=64"]
    for key, value in SMALL_BASELINE_SETTINGS["cae"].items():
        arguments += ["--set", f"cae.{key}={value}"]
    copy_with_hard_links(baseline_result.warehouse, tmp_path / "fairad-results")

    process = run_cli("run", washer_dataset, *arguments)

    assert process.returncode == 0
    assert process.stderr == ""
    (aupimo_line,) = [line for line in process.stdout.splitlines() if line.startswith("AUPIMO")]
    for aupimo in baseline_result.summary["pixel_aupimo"].to_pylist():
        assert f"{aupimo:.3f} [" in aupimo_line
    assert process.stdout.startswith("washer: 50 good and 12 defective images, 12 masks.")
    assert "34 fit, 6 validation, 22 test images" in process.stdout
    assert "Gate passed: 2 of 2 runs" in process.stdout


def test_input_error_prints_one_line_and_exits_with_2():
    process = run_cli("run", "absent")
    assert process.returncode == 2
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
    assert "absent" in process.stderr


def test_debug_option_prints_traceback():
    assert "Traceback" in run_cli("run", "absent", "--debug").stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without CUDA")
def test_run_rejects_unavailable_device(washer_dataset):
    process = run_cli("run", washer_dataset, "--model", "patchcore", "--device", "cuda")
    assert process.returncode == 2
    assert "--device cuda: torch finds no such device" in process.stderr


@pytest.mark.slow
def test_closed_stdout_does_not_change_exit_status(current_format_archive):
    command = build_cli_command("validate", "--warehouse", current_format_archive.warehouse)
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.wait() == 0


@pytest.mark.parametrize("command_name", EXAMPLES)
def test_help_shows_valid_example_and_no_flag_types(command_name):
    example = EXAMPLES[command_name]
    help_text = CliRunner(env={"COLUMNS": "200"}).invoke(app, [command_name, "--help"]).output
    assert example in help_text
    assert "<bool>" not in help_text

    _, _, *arguments = shlex.split(example)
    command = typer.main.get_command(app).commands[command_name]
    command.make_context(command_name, arguments)  # raises if the example does not parse

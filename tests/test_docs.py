"""Execute the manual's commands, code and queries on small substitutes for the datasets that they name."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import fairad
from fairad_cli.main import app
from fairad_schemas import protocols, settings
from fairad_schemas.tables import STUDY_TABLES, get_run_and_fit_tables
from fairad_warehouse.checks import load_checks
from helpers import copy_with_hard_links
from synthetic_datasets import CLASSIFICATION_OPTIONS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
COMMANDS = typer.main.get_command(app).commands
SMALL_MODEL_SETTINGS = {
    "patchcore": ["patchcore.input_size=64"],
    "cae": ["cae.input_size=32", "cae.steps=60", "cae.width=8", "cae.blur_sigma=1"],
}
SMALL_TUTORIAL_SETTINGS = {
    "fit": ["input_size=64", "bank_size=300"],
    "run": ["patchcore.input_size=64", "padim.input_size=64"],
}
# A command with one of these needs a cluster, a minute or an accurate model. Other tests run it; here it is parsed.
PARSE_ONLY_ARGUMENTS = {"--cluster", "MODEL", "OLD", "--max-escapes", "fusion"}
TUTORIAL_OUTPUTS = {
    "tutorial-photos.md": [
        "least usual photos",
        "false alarms: not shown",
        "every verdict is the same",
        "heatmaps/dent",
    ],
    "tutorial-update.md": [
        "3 corrections and 1 regression case",
        "It is not shown that washer@2 is no worse than washer@1",
        "washer now means washer@1",
        "every verdict is the same",
    ],
    "tutorial-compare.md": ["No group spans two partitions", "2 of 2 runs accepted", "By AUPIMO on washer"],
}


def read_code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"^```(sh|python|sql|toml)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def read_shell_lines(page):
    return [line for language, text in read_code_blocks(page) if language == "sh" for line in text.splitlines()]


def to_set_options(assignments):
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def get_small_model_options(arguments):
    """Return the options that make a command fast."""
    match arguments[0]:
        case "classify":
            protocol = CLASSIFICATION_OPTIONS["settings"]["protocol"]
            return to_set_options(
                [*(f"protocol.{key}={value}" for key, value in protocol.items()), "dinov2.size=small"]
            )
        case "run":
            models = [name for name in SMALL_MODEL_SETTINGS if name in arguments or "--model" not in arguments]
            return to_set_options(setting for name in models for setting in SMALL_MODEL_SETTINGS[name])
        case "fit":
            return ["--model", "toy_detectors:MeanImage"]
        case "class-split":
            return to_set_options(["vae.steps=5", "dinov2.size=small"])
    return []


def list_setting_names(*settings_classes):
    return [name for settings_class in settings_classes for name in settings_class.model_fields]


@pytest.fixture
def docs_workspace(
    baseline_result, washer_dataset, blob_dataset, classification_result, catalog_file, tmp_path, monkeypatch
):
    """Create in the working directory all files that the manual's examples assume."""
    copy_with_hard_links(washer_dataset, tmp_path / "parts/washer")
    shutil.copytree(baseline_result.warehouse, tmp_path / "fairad-results")
    shutil.copytree(classification_result.warehouse / "cache/embeddings", tmp_path / "fairad-results/cache/embeddings")
    shutil.copyfile(blob_dataset, "samples.npz")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    header, *rows = catalog_file.read_text().splitlines()
    header = header.replace("colour", "region").replace("shade", "culture").replace("from,to", "begin_year,end_year")
    lines = [f"{header},role,accession_number,title,source_url", *(f"{row},Painter,,," for row in rows)]
    (copy_with_hard_links(catalog_file.parent, tmp_path / "collection") / "works.csv").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_detector", raising=False)
    original_run = fairad.run

    def run_small_models(*args, **kwargs):
        if isinstance(kwargs["models"], list):
            kwargs.setdefault("settings", SMALL_MODEL_SETTINGS["patchcore"] + SMALL_MODEL_SETTINGS["cae"])
        return original_run(*args, **kwargs)

    monkeypatch.setattr(fairad, "run", run_small_models)


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIAL_OUTPUTS)
def test_tutorial_commands_give_documented_output(page, washer_dataset, capsys):
    """A smaller dataset replaces the one that `fairad demo` writes."""
    copy_with_hard_links(washer_dataset, Path("fairad-demo/synthetic/synthetic_washer"))
    for program, *arguments in map(shlex.split, read_shell_lines(page)):
        if program != "fairad":
            subprocess.run([program, *arguments], check=True)
        elif arguments != ["demo"]:
            arguments += to_set_options(SMALL_TUTORIAL_SETTINGS.get(arguments[0], []))
            status = app(arguments, standalone_mode=False) or 0
            expected_status = 1 if arguments[0] == "diff" or (arguments[0] == "validate" and "2%" in arguments) else 0
            assert status == expected_status, (arguments, capsys.readouterr())
    output = capsys.readouterr().out
    assert [phrase for phrase in TUTORIAL_OUTPUTS[page] if phrase not in output] == []
    assert [phrase for phrase in TUTORIAL_OUTPUTS[page] if phrase not in PAGES[page].read_text()] == []


def test_readme_commands_are_covered_by_tutorials():
    tutorial_lines = {line for page in TUTORIAL_OUTPUTS for line in read_shell_lines(page)}
    assert set(read_shell_lines("README.md")) - tutorial_lines == {"pip install ."}


def run_shell_block(text, run_id, capsys):
    substitutes = {"photos": "parts/washer", "RUN": run_id[:8]}
    for line in re.findall(r"^fairad (.*)", text.replace("\\\n", ""), re.MULTILINE):
        arguments = [substitutes.get(argument, argument) for argument in shlex.split(line, comments=True)]
        COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:])
        if arguments[0] == "import":
            fairad.export(run_id, out="export")
            Path("export/maps").rename("maps")
        if PARSE_ONLY_ARGUMENTS.isdisjoint(arguments):
            status = app(arguments + get_small_model_options(arguments), standalone_mode=False)
            assert not status, (line, capsys.readouterr())
            assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page) and page not in ("README.md", *TUTORIAL_OUTPUTS)]
)
def test_page_examples_run(page, docs_workspace, baseline_result, capsys):
    for language, text in read_code_blocks(page):
        if file_comment := re.match(r"# (\w+\.(py|toml))\n", text):
            Path(file_comment[1]).write_text(text)
        elif language == "sql":
            assert len(fairad.sql(text))
        elif language == "python":
            code = compile(text, page, "exec")
            if "dask_jobqueue" not in text:
                exec(code, {})
        elif language == "sh":
            run_shell_block(text, baseline_result.run_ids[0], capsys)


def test_every_check_table_and_setting_is_documented():
    expected_names = {
        "gate.md": [check.check_id for check in load_checks()],
        "columns.md": [table.get_table_name() for study in STUDY_TABLES for table in get_run_and_fit_tables(study)],
        "protocol.md": list_setting_names(
            protocols.InspectionProtocol, settings.PatchCoreSettings, settings.CaeSettings
        ),
        "first-model.md": list_setting_names(protocols.CalibrationProtocol),
        "detail.md": list_setting_names(settings.FramingSettings, settings.FusionSettings),
        "detectors.md": list_setting_names(settings.AnomalibSettings),
        "groups.md": list_setting_names(settings.AuditSettings),
        "class-split.md": list_setting_names(
            protocols.ClassSplitProtocol, settings.VaeSettings, settings.Dinov2Settings
        ),
        "classification.md": list_setting_names(protocols.ClassificationProtocol, settings.ColumnSettings),
    }
    for page, names in expected_names.items():
        assert [name for name in names if not re.search(rf"[`.]{name}`", PAGES[page].read_text())] == [], page


def test_relative_links_and_anchors_resolve():
    for page in (*PAGES.values(), ROOT / "CONTRIBUTING.md"):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            # The site's build checks only links to pages, and it copies no other files than these.
            is_on_site = target.suffix in (".md", ".cff") or target.resolve().parent.name in ("docs", "examples")
            assert is_on_site, (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                documented_objects = re.findall(r"^::: (.*)", target.read_text(), re.MULTILINE)
                assert anchor in (*slugs, *documented_objects), (page.name, anchor)

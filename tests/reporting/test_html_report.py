"""The HTML report: its rendering in a browser, its output file, and its template environment."""

import shutil

import jinja2
import pytest
from playwright.sync_api import sync_playwright

import fairad
from adversarial_names import HTML_INJECTION_NAME, find_run_id
from fairad.reporting.page import create_template_environment
from helpers import copy_with_hard_links, find_run_directory, merge_into_warehouse
from run_editor import RunEditor

CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MOBILE_VIEWPORT = {"width": 360, "height": 700}


@pytest.mark.slow
def test_report_renders_in_browser_without_injected_scripts_or_requests(
    imported_runs_warehouse, baseline_result, class_split_result, classification_result, tmp_path
):
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        pytest.skip("chromium is not on PATH")
    warehouse = copy_with_hard_links(imported_runs_warehouse, tmp_path / "all")
    for result in (baseline_result, class_split_result, classification_result):
        merge_into_warehouse(result, warehouse)
    # Corrupt two runs, so that they fail the gate.
    twin_run_id = find_run_id(imported_runs_warehouse, "imported:twin")
    RunEditor(find_run_directory(warehouse, twin_run_id)).execute_sql("UPDATE scores SET score = -score")
    (find_run_directory(warehouse, class_split_result.run_ids[0]) / "class_scores.parquet").unlink()
    report_url = fairad.report(max_escapes="90%", warehouse=warehouse).absolute().as_uri()

    unexpected_events = []
    requested_urls = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_OFFLINE_FLAGS).new_page()
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: unexpected_events.append(event))
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_url)
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")

        assert unexpected_events == []
        assert [url for url in requested_urls if not url.startswith("data:")] == [report_url]
        assert page.locator("#verdict h3").inner_text() == "Gate FAILED: 9 of 11 runs accepted"
        assert page.locator("h2").first.inner_text() == "Is it good enough?"
        assert page.locator("#decision .verdict.pass", has_text="At most 90% escapes: met").count() > 0
        assert page.locator("#review option", has_text=HTML_INJECTION_NAME).count() > 0
        assert page.locator("tr.rejected", has_text="imported:twin").count() == 2  # once in each metrics table
        assert "the same for every model. The threshold" in page.locator("#methods").inner_text()
        assert page.locator("script:not(#review > script), img:not([src^='data:'])").count() == 0
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")  # raises for a broken image
        for caption in ("PIMO at", "Leakage: where", "Reliability", "Risk against coverage", "Confusion"):
            assert page.locator("figcaption", has_text=caption).count() > 0
        page.set_viewport_size(MOBILE_VIEWPORT)
        assert page.evaluate("document.documentElement.scrollWidth") == MOBILE_VIEWPORT["width"]


def test_report_overwrites_only_previous_report(image_only_result, tmp_path):
    warehouse = image_only_result.warehouse
    report_path = fairad.report(warehouse=warehouse)
    assert fairad.report(warehouse=warehouse) == report_path

    (tmp_path / "thesis.html").write_text("<h1>Mine</h1>")
    with pytest.raises(fairad.InputError, match="did not write"):
        fairad.report(out="thesis.html", warehouse=warehouse)


@pytest.mark.parametrize("source", ["{{ missing }}", "{{ run.missing }}", "{% if run.missing %}{% endif %}"])
def test_template_environment_rejects_undefined_name(source):
    template = create_template_environment().from_string(source)
    with pytest.raises(jinja2.UndefinedError, match="missing"):
        template.render(run={})

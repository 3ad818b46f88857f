"""The review view: its thresholds, its data and size limit, and its behavior in a browser."""

import csv
import io
import json
import shutil
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import sync_playwright

import fairad
from fairad.data.display_maps import downscale_display_map
from fairad.data.images import encode_jpeg
from fairad.reporting import review_section
from fairad.reporting.operating_points import list_distinct_thresholds
from fairad.reporting.review_images import ImageSource, encode_images
from fairad_warehouse.files import compute_file_sha256
from helpers import copy_with_hard_links, save_image
from quantized_detector import QuantizedScores
from toy_detectors import MeanImage

SCRIPT_FILE_NAME = '<!--<script>alert(1), "é" \'$&.png'
SCORES = st.floats(-1e30, 1e30) | st.integers(0, 4).map(lambda step: 1 + step * 2**-52)


def read_review_data(report_file):
    return json.loads(BeautifulSoup(report_file.read_text(), "html.parser").find(id="review-data").string)


def decode_data_url(url):
    return Image.open(io.BytesIO(b64decode(url.partition(",")[2])))


def query_error_counts(run_id, threshold):
    query = f"""
        SELECT count(*) FILTER (NOT is_anomaly AND score > '{threshold}'::DOUBLE),
            count(*) FILTER (is_anomaly AND score <= '{threshold}'::DOUBLE)
        FROM scores JOIN split_manifest USING (run_id, partition, path)
        WHERE run_id = '{run_id}' AND partition = 'test'
    """
    return tuple(column[0].as_py() for column in fairad.sql(query).columns)


def query_stored_error_counts(run_id):
    (row,) = fairad.sql(f"FROM summary WHERE run_id = '{run_id}'").to_pylist()
    return row["false_positives"], row["false_negatives"]


def read_error_counts(page):
    return tuple(int(page.inner_text(f"[name={name}]")) for name in ("falsePositives", "falseNegatives"))


@given(st.lists(SCORES, min_size=1, max_size=12).map(np.array), st.none() | SCORES)
def test_thresholds_give_each_flagged_set_once(scores, frozen_threshold):
    thresholds, frozen_index = list_distinct_thresholds(scores, frozen_threshold)

    expected_counts = [len(scores), *(sum(scores > score) for score in sorted(set(scores)))]
    assert [sum(scores > threshold) for threshold in thresholds] == expected_counts
    if frozen_threshold is not None:
        assert expected_counts[frozen_index] == sum(scores > frozen_threshold)


def test_display_map_keeps_peak_of_one_pixel():
    anomaly_map = np.zeros((1000, 50), np.float32)
    anomaly_map[999, 7] = 3
    display_map = downscale_display_map(anomaly_map)
    assert display_map.shape == (96, 50)
    assert display_map[95, 7] == display_map.sum() == 3


def test_images_are_reduced_and_then_omitted_to_fit_limit():
    preview = encode_jpeg(np.random.default_rng(0).integers(0, 256, (384, 384, 3), np.uint8))
    sources = [ImageSource(str(index), preview, None) for index in range(12)]
    widths = {}
    for max_bytes in (10**7, 400_000, 20_000, 0):
        urls = encode_images(sources, max_bytes, max_original_count=0)
        assert sum(map(len, urls.values())) <= max_bytes
        assert list(urls) == [str(index) for index in range(len(urls))]
        widths[max_bytes] = [decode_data_url(url).width for url in urls.values()]

    assert widths[10**7] == [384] * 12
    assert len(widths[400_000]) == 12
    assert 128 < widths[400_000][0] < 384
    assert 0 < len(widths[20_000]) < 12
    assert set(widths[20_000]) == {128}


def test_original_is_shown_only_if_unchanged(tmp_path):
    pixels = np.zeros((500, 600, 3), np.uint8)
    file = tmp_path / "original.png"
    save_image(file, pixels)
    sha256 = compute_file_sha256(file)
    preview = encode_jpeg(pixels[:10, :12])
    sources = [
        ImageSource(sha256, preview, file),
        ImageSource("changed", preview, file),
        ImageSource("deleted", preview, tmp_path / "deleted.png"),
    ]
    widths = {key: decode_data_url(url).width for key, url in encode_images(sources, 10**6, 3).items()}
    assert widths == {sha256: 600, "changed": 12, "deleted": 12}


def test_image_only_run_has_heatmaps_at_defects(image_only_result, washer_dataset):
    (run,) = read_review_data(fairad.report(warehouse=image_only_result.warehouse))["runs"]

    assert run["notes"] == []
    assert all(image["overlay"]["heatmap_url"] for image in run["images"])
    image = max(run["images"], key=lambda image: image["score"])
    (mask_file,) = (washer_dataset / "ground_truth" / image["defect_type"]).glob(f"{Path(image['path']).stem}*")
    mask = np.asarray(Image.open(mask_file)) > 0
    opacity = np.asarray(decode_data_url(image["overlay"]["heatmap_url"]))[..., 3]
    assert opacity[mask].mean() > 5 * opacity[~mask].mean()
    x, y = image["overlay"]["peak"]
    assert mask[int(64 * y), int(64 * x)]


@pytest.mark.slow
def test_view_shows_only_newest_runs(imported_runs_warehouse, monkeypatch):
    monkeypatch.setattr(review_section, "_MAX_IMAGE_COUNT", 50)  # a run has 22 test images
    report_file = fairad.report(warehouse=imported_runs_warehouse)

    runs = read_review_data(report_file)["runs"]
    assert [run["title"].split(" on ")[0] for run in runs] == ["imported:twin"] * 2
    assert "one of the other 4" in report_file.read_text()


@pytest.fixture
def page():
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium_path:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path).new_context().new_page()


@pytest.mark.slow
def test_review_in_browser_matches_sql_and_downloads_labels_for_test(page, washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    script_file = (data / "test/good/000.png").rename(data / "test/good" / SCRIPT_FILE_NAME)
    assert fairad.fit(data / "train/good", model=QuantizedScores(), name="washer").ok
    (run_id,) = fairad.test("washer", data, image_only=True).run_ids
    errors = []
    dialog_types = []
    page.on("console", errors.append)
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.goto(fairad.report("washer").absolute().as_uri())
    slider = page.locator("#review-slider")
    cards = page.locator("#review-gallery button")

    # Every position of the slider has the counts that SQL gives for the displayed threshold.
    stored_counts = query_stored_error_counts(run_id)
    assert read_error_counts(page) == stored_counts
    assert page.is_hidden("#review-tuned")
    frozen_index = int(slider.input_value())
    score_counts = fairad.sql("SELECT count(*) FROM scores WHERE partition = 'test' GROUP BY score")[0].to_pylist()
    assert max(score_counts) > 1
    page.select_option("[name=filter]", "errors")
    slider.press("Home")
    seen_counts = set()
    for index in range(len(score_counts) + 1):
        counts = read_error_counts(page)
        assert counts == query_error_counts(run_id, page.inner_text("[name=threshold]"))
        assert cards.count() == sum(counts)
        assert page.is_visible("#review-tuned") == (index != frozen_index)
        seen_counts.add(counts)
        slider.press("ArrowRight")
    assert len(seen_counts) == len(score_counts) + 1
    page.click("[name=resetThreshold]")

    # All images, by distance from the threshold.
    page.select_option("[name=filter]", "all")
    page.locator("#review-viewport").scroll_into_view_if_needed()
    page.focus("#review-viewport")
    score_by_path = dict(
        zip(*fairad.sql("SELECT path, score FROM scores WHERE partition = 'test'").to_pydict().values(), strict=True)
    )
    paths = []
    for _ in score_by_path:
        paths.append(page.inner_text("[name=path]"))
        page.keyboard.press("ArrowRight")
    threshold = float(page.inner_text("[name=threshold]"))
    distances = [abs(score_by_path[path] - threshold) for path in paths]
    assert sorted(paths) == sorted(score_by_path)
    assert distances == sorted(distances)

    # Zoom, and switch the heatmap off.
    heatmap = page.locator("#review-viewport img.review-overlay")
    width = heatmap.bounding_box()["width"]
    page.keyboard.press("z")
    assert heatmap.bounding_box()["width"] == pytest.approx(3 * width, rel=0.1)
    page.keyboard.press("h")
    assert heatmap.is_hidden()

    # Typing in the search field relabels nothing, and a relabel survives a reload.
    page.locator("[name=search]").press_sequentially("d/<!--<script>")
    assert page.inner_text("[name=path]") == f"test/good/{SCRIPT_FILE_NAME}"
    assert page.inner_text("[name=saveStatus]") == ""
    cards.first.click()
    page.keyboard.press("d")
    relabeled_counts = read_error_counts(page)
    assert relabeled_counts != stored_counts
    page.reload()
    assert dialog_types == ["beforeunload"]
    assert read_error_counts(page) == relabeled_counts

    with page.expect_download() as download:
        page.click("[name=download]")
    download.value.save_as(tmp_path / "labels.csv")
    with (tmp_path / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(score_by_path)
    assert [row["image"] for row in rows if row["label"] != row["previous_label"]] == [str(script_file)]
    result = fairad.test("washer", tmp_path / "labels.csv")
    assert result.ok
    assert query_stored_error_counts(result.run_ids[0]) == relabeled_counts
    assert errors == []

    # The next report has only the corrected test, with its heatmaps.
    report_file = fairad.report("washer")
    assert "Changed after scores were seen: 1 label (0 to good, 1 to defective)." in report_file.read_text()
    (run,) = read_review_data(report_file)["runs"]
    assert run["run_id"] == result.run_ids[0]
    assert all(image["overlay"]["heatmap_url"] for image in run["images"])


@pytest.mark.slow
def test_view_works_without_dataset_and_maps(page, washer_dataset, tmp_path):
    data = copy_with_hard_links(washer_dataset, tmp_path / "washer")
    (run_id,) = fairad.run(data, models=MeanImage(), image_only=True).run_ids
    stored_counts = query_stored_error_counts(run_id)
    fairad.retire(run_id, why="replaced")
    fairad.prune(yes=True)
    shutil.rmtree(data)
    page.goto(fairad.report(run_id).absolute().as_uri())

    assert "restore the dataset" in page.inner_text("#review-notes")
    assert "no heatmaps" in page.inner_text("#review-notes")
    assert page.is_disabled("[name=download]")
    assert read_error_counts(page) == stored_counts
    assert page.locator("#review-viewport img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 64

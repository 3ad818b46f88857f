"""Figures for papers: their curves, files and messages, and a LaTeX document of them and the table."""

import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import fairad
from archives import ArchivedWarehouse
from fairad.comparison.chance import load_chance_levels
from fairad.data.synthetic import generate_synthetic_category
from fairad.reporting import paper_figures
from fairad.reporting.curves import Curve, average_curves
from fairad.reporting.heatmap_grid import select_example_images
from fairad.reporting.paper_figures import _format_filename
from fairad_schemas.metric_names import METRIC_NAMES
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.store import Warehouse
from helpers import copy_with_hard_links
from toy_detectors import MeanImage

SPECIAL_NAME = r"_$\frac$ 5% & #1"
RENAMES = {"RandomMaps": "Random", "MeanImage": SPECIAL_NAME}
SETTINGS = {"protocol": {"resolution": 128, "resamples": 200}}
PIXEL_METRICS = [metric for metric in METRIC_NAMES if metric.startswith("pixel_") and "spro" not in metric]
IMAGE_METRICS = [metric for metric in METRIC_NAMES if not metric.startswith("pixel_")]


class RandomMaps(MeanImage):
    """Its maps are a hash of the image, and so are independent of the label."""

    def score(self, images):
        noise = [np.random.default_rng(int(1e4 * image.sum(dtype=float))).random((64, 64)) for image in images]
        maps = gaussian_filter(np.array(noise), (0, 0.5, 0.5), mode="wrap")
        return maps.max(axis=(1, 2)), maps


@pytest.fixture(scope="module")
def warehouse(shared_cache, washer_dataset):
    def create_warehouse(directory):
        options = {"settings": SETTINGS, "warehouse": directory}
        assert fairad.run(washer_dataset, models=MeanImage(), seeds=[1, 2], **options).ok
        assert fairad.run(washer_dataset, models=RandomMaps(), **options).ok
        assert fairad.run(washer_dataset, models=MeanImage(), shots=2, **options).ok
        return directory

    return shared_cache("paper", create_warehouse)


def record_figures(patch):
    """Return a list that receives each Matplotlib figure when it is written."""
    figures = []
    encode_figure = paper_figures.encode_figure
    patch.setattr(paper_figures, "encode_figure", lambda figure: figures.append(figure) or encode_figure(figure))
    return figures


@pytest.fixture(scope="module")
def drawn_figures(warehouse, tmp_path_factory):
    """Return the directory, the result, and the Matplotlib figure of each PDF file."""
    directory = tmp_path_factory.mktemp("figures")
    with pytest.MonkeyPatch.context() as patch, matplotlib.rc_context({"text.usetex": True}):
        figures = record_figures(patch)
        result = fairad.report(figures=directory, rename=RENAMES, warehouse=warehouse)
    pdf_files = [file for file in result.files if file.suffix == ".pdf"]
    return directory, result, dict(zip(pdf_files, figures, strict=True))


def get_full_data_figure(drawn_figures, kind):
    (figure,) = [
        figure
        for file, figure in drawn_figures[2].items()
        if file.stem == f"{kind}-washer" and "shots" not in file.parent.name
    ]
    return figure


def test_mean_curve_preserves_vertical_steps():
    curves = [
        Curve(np.array([0, 0, 1.0]), np.array([0, 1, 1.0])),
        Curve(np.array([0, 0.5, 0.5, 1]), np.array([0, 0, 1, 1.0])),
    ]
    mean_curve = average_curves(curves)
    assert np.trapezoid(mean_curve.y, mean_curve.x) == pytest.approx(0.75)


def test_filenames_are_safe_and_distinct():
    names = ["bottle", "../a", "Cap", "cap", "a b", "a%b", "..", "瓶"]
    filenames = [_format_filename(name, names) for name in names]
    assert filenames[0] == "bottle"
    assert len({filename.casefold() for filename in filenames}) == len(names)
    assert not any(set(filename) & set("/ %") or filename.startswith(".") for filename in filenames)


def test_example_images_cover_defect_types():
    paths = ["good/1", "good/0", "cut/1", "cut/0", "cut/2", "dent/0"]
    rows = [{"path": path, "defect_type": path[:-2], "is_anomaly": "good" not in path} for path in paths]
    assert [row["path"] for row in select_example_images(rows)] == ["cut/0", "dent/0", "cut/1", "good/0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "metric", "limits_sql", "x_span", "tolerance"),
    [
        ("roc", "image_auroc", "[0, 1]", 1, 1e-4),
        ("pro", "pixel_aupro", "[0, 0.3::DOUBLE]", 0.3, 1e-3),
        # As in anomalib, the integral spans the reached bounds, and is divided by the nominal decade.
        ("pimo", "pixel_aupimo", "[log10(reached_fpr_lower), log10(reached_fpr_upper)]", 1, 5e-3),
    ],
)
def test_area_of_drawn_curve_is_stored_metric(warehouse, drawn_figures, kind, metric, limits_sql, x_span, tolerance):
    figure = get_full_data_figure(drawn_figures, kind)
    query = f"""
        SELECT avg({metric}) AS mean, first({limits_sql} ORDER BY seed) AS limits
        FROM summary JOIN pixel_evaluation USING (run_id) WHERE shots IS NULL GROUP BY model ORDER BY model DESC
    """
    expected_areas, limits = fairad.sql(query, warehouse=warehouse).to_pydict().values()
    grids = [np.linspace(*model_limits, 100_001) for model_limits in limits]
    lines = figure.axes[0].lines[-2:]
    areas = [np.trapezoid(np.interp(x, *line.get_data()), x) / x_span for x, line in zip(grids, lines, strict=True)]
    assert areas == pytest.approx(expected_areas, abs=tolerance)
    expected_labels = [f"{name}: {100 * area:.1f}" for name, area in zip(RENAMES.values(), expected_areas, strict=True)]
    assert [text.get_text() for text in figure.legends[0].texts] == expected_labels


@pytest.mark.slow
def test_model_keeps_its_style_in_learning_curve(warehouse, drawn_figures):
    (line,) = get_full_data_figure(drawn_figures, "learning").axes[0].lines
    assert list(line.get_ydata()) == fairad.compare(warehouse=warehouse).curve["mean"].to_pylist()
    assert line.get_color() == get_full_data_figure(drawn_figures, "roc").axes[0].lines[-1].get_color()


@pytest.mark.slow
def test_files_have_column_width_and_truetype_fonts(drawn_figures):
    _, result, figures = drawn_figures
    assert (len(figures), result.messages) == (9, [])
    for file in figures:
        assert b"/FontFile2" in file.read_bytes() and b"/Type3" not in file.read_bytes()
        with Image.open(file.with_suffix(".png")) as image:
            assert image.width == 975


@pytest.mark.slow
def test_random_maps_are_at_chance_for_every_metric(warehouse):
    table, _ = fairad.compare(show=[*IMAGE_METRICS, *PIXEL_METRICS], warehouse=warehouse).paper
    cells = {metric: table.metric_cells["washer", "RandomMaps", metric] for metric in table.metrics}
    assert all(cell.is_at_chance and not cell.is_best for cell in cells.values())
    assert table.metric_cells["washer", "MeanImage", "pixel_auroc"].is_best
    with open_catalog(Warehouse(warehouse)) as catalog:
        (run,) = catalog.query_rows("FROM summary WHERE model = 'RandomMaps'")
        for metric in ("pixel_auroc", "pixel_aupro", "pixel_aupro_05", "pixel_average_precision"):
            assert load_chance_levels(catalog, metric)[run["run_id"]] == pytest.approx(cells[metric].value, rel=0.5)
        assert load_chance_levels(catalog, "pixel_spro")[run["run_id"]] == 1


@pytest.mark.slow
def test_table_and_figures_compile(warehouse, drawn_figures):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    tables = fairad.compare(rename=RENAMES, warehouse=warehouse).paper
    shutil.copytree(drawn_figures[0], "figures")
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\graphicspath{{figures/}}\begin{document}"
        + "".join(table.text("latex") + table.text("latex", uncertainty="sd", columns="models") for table in tables)
        + r"\input{figures/figures}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "paper.tex"]
    log = subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout
    assert "Overfull" not in log
    assert log.replace("\n", "").count("-washer.pdf") >= 9


@pytest.mark.slow
def test_edited_maps_are_not_drawn(warehouse, drawn_figures):
    shutil.copytree(warehouse, "copy")
    shutil.copytree(drawn_figures[0], "figures")
    (run_id,) = fairad.sql("SELECT run_id FROM summary WHERE shots = 2", warehouse="copy")["run_id"].to_pylist()
    (run,) = [run for run in Warehouse("copy").list_runs() if run.id == run_id]
    for file in run.directory.glob("maps/test/*.npy"):
        np.save(file, -np.load(file))
    result = fairad.report(run_id, figures="figures", warehouse="copy")
    assert {file.stem for file in result.files} == {"roc-washer", "pimo-washer", "figures"}
    messages = "\n".join(result.messages)
    assert "No pro figure" in messages and "No heatmaps figure" in messages and "No learning figure" in messages
    assert messages.count("is from an earlier call") == 7


@pytest.mark.slow
def test_user_file_is_kept_and_nothing_is_written(image_only_result):
    options = {"figures": "figures", "warehouse": image_only_result.warehouse}
    Path("figures").mkdir()
    Path("figures/figures.tex").write_text("mine")
    with pytest.raises(fairad.InputError, match="did not write"):
        fairad.report(**options)
    assert [file.read_text() for file in Path().rglob("*") if file.is_file()] == ["mine"]


@pytest.mark.slow
def test_undrawable_figures_have_reasons(image_only_result):
    with pytest.raises(fairad.InputError, match=r"(?s)has no AUPRO.*has no AUPIMO.*--shots.*the font lacks"):
        fairad.report(figures="figures", rename="MeanImage=瓶", warehouse=image_only_result.warehouse)


@pytest.mark.slow
def test_run_that_fails_gate_is_not_drawn(image_only_result):
    shutil.copytree(image_only_result.warehouse, "copy")
    (run,) = Warehouse("copy").list_runs()
    (run.directory / "scores.parquet").unlink()
    with pytest.raises(fairad.InputError, match="fails the gate"):
        fairad.report(figures="figures", warehouse="copy")


@pytest.mark.slow
def test_warehouse_of_first_format_has_figures_and_table(tmp_path):
    warehouse = ArchivedWarehouse(1, tmp_path / "archive").warehouse
    result = fairad.report(figures="figures", warehouse=warehouse)
    assert {file.stem.partition("-")[0] for file in result.files} >= {"roc", "pro", "pimo", "heatmaps"}, result.messages
    assert "Seeds" in fairad.compare(paper=True, warehouse=warehouse).paper[0].text("markdown")


@pytest.mark.slow
def test_results_on_validation_are_labeled_and_not_drawn(washer_dataset):
    dataset = copy_with_hard_links(washer_dataset, Path("washer").absolute())
    sizes = {"train_count": 0, "normal_test_count": 6, "count_per_defect_type": 2, "image_size": 64}
    (generate_synthetic_category(Path("other"), seed=1, **sizes) / "test").rename(dataset / "val")
    assert fairad.run(dataset, models=MeanImage(), image_only=True, evaluate_on="validation").ok
    (table,) = fairad.compare(show="image_auroc").paper
    assert table.text("csv").startswith("Category (validation),")
    assert "not test results" in table.text("latex")
    with pytest.raises(fairad.InputError, match="Runs on validation have no figures"):
        fairad.report(figures="figures")

"""`update` through the public commands. The oracle is a nearest-neighbor detector, recomputed with NumPy."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fairad
from fairad.data.synthetic import generate_synthetic_category
from fairad_cli.main import app
from fairad_warehouse.catalog import open_catalog
from fairad_warehouse.store import Warehouse
from helpers import find_run_directory, get_check_ids, save_image
from nearest_image import NearestImage
from run_editor import RunEditor
from toy_detectors import MeanImage

pytestmark = pytest.mark.slow

ORIGINAL_COUNT = 20


def create_pixels(seed, level=100):
    return np.random.default_rng(seed).integers(level - 20, level + 20, (16, 16, 3), np.uint8)


def write_images(directory, seeds, level=100):
    return [save_image(Path(directory, f"{seed}.png"), create_pixels(seed, level)) for seed in seeds]


def read_rows(query):
    return fairad.sql(query).to_pylist()


def get_roles(version):
    rows = read_rows(f"SELECT path, role FROM version_images WHERE version = {version}")
    return {Path(row["path"]).stem: row["role"] for row in rows if row["role"] != "calibration"}


@pytest.fixture(scope="module")
def updated_directory(tmp_path_factory):
    """`part@2` has the corrections 100 and 101, the second from part `p3`, and the regression cases 200 and 201."""
    directory = tmp_path_factory.mktemp("update")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.delenv("FAIRAD_WAREHOUSE", raising=False)
        files = write_images("photos", range(ORIGINAL_COUNT))
        Path("photos.csv").write_text("path,label,group\n" + "".join(f"{file},good,p{file.stem}\n" for file in files))
        assert fairad.fit("photos.csv", name="part", model=NearestImage()).ok
        write_images("week", [100, 101], level=115)
        write_images("week", [200], level=220)
        write_images("week", [201], level=101)
        rows = ["week/100.png,good,q0", "week/101.png,good,p3", "week/200.png,bad,q1", "week/201.png,bad,q2"]
        Path("week.csv").write_text("\n".join(["path,label,group", *rows]))
        assert fairad.update("part", "week.csv").ok
        shutil.rmtree("week")
    return directory


@pytest.fixture
def updated_warehouse(updated_directory):
    shutil.copytree(updated_directory / "fairad-results", "fairad-results")
    return Path("fairad-results")


def test_threshold_comes_from_original_images_scored_with_corrections(updated_warehouse):
    pixels = {str(seed): create_pixels(seed) / 255 for seed in range(ORIGINAL_COUNT)}
    pixels |= {str(seed): create_pixels(seed, 115) / 255 for seed in (100, 101)}
    fold_rows = read_rows("FROM fold_images JOIN model_versions USING (fit_id) WHERE version = 2")
    folds = {Path(row["path"]).stem: row["fold"] for row in fold_rows if row["role"] == "scored"}
    assert folds.keys() == set(map(str, range(ORIGINAL_COUNT)))
    excluded_folds = folds | {"100": None, "101": folds["3"]}
    trained = {(row["fold"], Path(row["path"]).stem) for row in fold_rows if row["role"] == "learnt"}
    assert trained == {(fold, name) for fold in range(5) for name in pixels if excluded_folds[name] != fold}

    scores = [
        min(np.abs(pixels[name] - pixels[other]).mean() for other in pixels if (fold, other) in trained)
        for name, fold in folds.items()
    ]
    (fit,) = read_rows("FROM fit_summary WHERE label = 'part@2'")
    assert (fit["threshold"], fit["photos"]) == (pytest.approx(max(scores)), ORIGINAL_COUNT)
    (weights_file,) = updated_warehouse.glob(f"fits/{fit['fit_id']}/model/images.npy")
    assert np.sort(np.load(weights_file).sum(axis=(1, 2, 3))) == pytest.approx(sorted(map(np.sum, pixels.values())))
    verdict = fairad.validate(deep=True)
    assert verdict.passed
    assert "dataset_unchanged" not in get_check_ids(verdict, "warn")


def test_lost_case_exits_with_1_until_the_suggested_rate_or_a_rollback(updated_warehouse, capsys):
    defect = create_pixels(200, 220).astype(int)
    noise = np.random.default_rng(0).choice([-1, 1], defect.shape) * (12 + (np.arange(16) < 10))[:, None, None]
    save_image(Path("similar/good/300.png"), (defect + noise).astype(np.uint8))
    arguments = ["update", "part", "similar", "--unlinked"]
    for _ in range(2):  # repeating the command must not turn it green
        assert app(arguments, standalone_mode=False) == 1
        output = capsys.readouterr().out
        assert "part@3 misses 1 defect that the old version caught" in output
    rate = output.partition("with --false-alarms ")[2].split()[0]
    assert float(rate.rstrip("%")) > 5
    assert app([*arguments, "--false-alarms", rate], standalone_mode=False) == 0
    save_image(Path("defect.png"), defect.astype(np.uint8))
    verdicts = [fairad.predict(f"part@{version}", "defect.png").to_pylist()[0] for version in (3, 4)]
    assert [verdict["score"] > verdict["threshold"] for verdict in verdicts] == [False, True]
    assert len({row["fit_id"] for row in read_rows("FROM model_versions WHERE version > 2")}) == 1


def test_concurrent_updates_keep_all_regression_cases(updated_warehouse, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules[NearestImage.__module__].__file__).parent), prepend=":")
    processes = []
    for seed in (400, 401):
        write_images(f"shift{seed}/bad", [seed], level=220)
        command = [sys.executable, "-m", "fairad_cli", "update", "part", f"shift{seed}", "--unlinked"]
        processes.append(subprocess.Popen(command))
    assert [process.wait() for process in processes] == [0, 0]
    assert {name for name, role in get_roles(4).items() if role == "regression"} == {"200", "201", "400", "401"}


def test_newest_label_wins_and_regression_cases_survive_a_rollback(updated_warehouse):
    write_images("labels/bad", [5])
    write_images("labels/bad", [100], level=115)
    write_images("labels/good", [201], level=101)
    write_images("labels/good", [7])
    assert fairad.update("part", "labels", unlinked=True).verdict.passed
    assert get_roles(3) == {
        **dict.fromkeys(["5", "100", "200"], "regression"),
        **dict.fromkeys(["101", "201"], "correction"),
    }

    for version in ("part@3", "part@2"):
        fairad.retire(version, why="rollback")
    write_images("more/good", [102])
    result = fairad.update("part", "more", unlinked=True)
    assert (result.verdict.passed, result.version.label, result.version.predecessor) == (True, "part@4", 1)
    assert get_roles(4) == {**dict.fromkeys(["5", "100", "200"], "regression"), "102": "correction"}
    assert len(list(updated_warehouse.glob("model_versions/*/images/*"))) == 8


def test_seen_images_are_not_tested_also_from_an_export(updated_warehouse):
    write_images("next/good", [1, 400, 401])
    write_images("next/good", [100], level=115)
    write_images("next/bad", [200, 402], level=220)
    fairad.export("part", out="export", onnx=False)
    for model, warehouse in (("part", updated_warehouse), ("export", "other-results")):
        result = fairad.test(model, "next", unlinked=True, warehouse=warehouse)
        assert result.ok
        paths = fairad.sql("SELECT path FROM test_scores ORDER BY path", warehouse=warehouse)["path"].to_pylist()
        assert paths == ["bad/402.png", "good/400.png", "good/401.png"]

    (test,) = read_rows("FROM tested_models")
    (case,) = read_rows("FROM version_images WHERE path LIKE '%201.png'")
    editor = RunEditor(find_run_directory(updated_warehouse, test["run_id"]))
    editor.execute_sql(f"UPDATE split_manifest SET pixel_sha256 = '{case['pixel_sha256']}' WHERE position = 0")
    assert "history_unseen" in get_check_ids(fairad.validate(), "fail")


@pytest.mark.parametrize(
    ("statements", "check_id", "message"),
    [
        (
            "UPDATE fold_images SET pixel_sha256 = (SELECT max(pixel_sha256) FROM split_manifest WHERE is_anomaly) "
            "WHERE path LIKE '%100.png'",
            "update_follows",
            "shows an anomalous part",
        ),
        (
            "UPDATE held_out_scores SET path = (SELECT min(path) FROM fit_images) WHERE position = 0",
            "update_follows",
            "set the threshold",
        ),
        (
            "UPDATE split_manifest SET pixel_sha256 = sha256('') WHERE path LIKE '%/7.png'",
            "update_follows",
            "the predecessor has seen",
        ),
        (
            "UPDATE split_manifest SET is_anomaly = false WHERE path LIKE '%200.png'",
            "update_follows",
            "version_images does not match",
        ),
        (
            "INSERT INTO fold_images SELECT added.* REPLACE (scored.fold AS fold) FROM fold_images AS added, "
            "fold_images AS scored WHERE added.path LIKE '%101.png' AND scored.path LIKE '%/3.png' "
            "AND scored.role = 'scored' LIMIT 1",
            "folds_unseen",
            "was fitted on (added)",
        ),
    ],
    ids=["trained on a defect", "scored a correction", "dropped an image", "relabeled a case", "trained on the group"],
)
def test_gate_detects_fault(statements, check_id, message, updated_warehouse):
    (version,) = pq.read_table(updated_warehouse / "model_versions/part@2/model_versions.parquet").to_pylist()
    RunEditor(find_run_directory(updated_warehouse, version["run_id"])).execute_sql(statements)
    with open_catalog(Warehouse(), [version["run_id"]], load_comparable_only=True) as catalog:
        failures = catalog.query_rows("FROM findings WHERE check_id = $1 AND status = 'fail'", check_id)
    assert any(message in failure["detail"] for failure in failures)


def test_invalid_data_creates_no_version(updated_warehouse):
    write_images("both/good", [500])
    write_images("both/bad", [500])
    with pytest.raises(fairad.InputError, match="have no labels"):
        fairad.update("part", write_images("week2", [100])[0].parent)
    with pytest.raises(fairad.InputError, match="is defective, and its copy"):
        fairad.update("part", "both")
    with pytest.raises(fairad.InputError, match="needs 99 normal images"):
        fairad.update("part", "both/good", good="**", false_alarms="1%", unlinked=True)
    with pytest.raises(fairad.InputError, match="keeps its name"):
        fairad.update("part", "both/good", name="other")
    assert len(fairad.models()) == 2


def test_moved_original_image_is_found_in_the_new_data():
    files = write_images("part/good", range(12))
    fairad.fit("part", model="nearest_image:NearestImage", unlinked=True)
    save_image(files[0], create_pixels(600))
    write_images("week/good", [100])
    with pytest.raises(fairad.InputError, match=r"missing or have changed: good/0\.png\."):
        fairad.update("part", "week")
    write_images("week/good", [0])
    assert fairad.update("part", "week").ok
    shutil.rmtree("week")
    write_images("later/good", [101])
    result = fairad.update("part", "later", detector=NearestImage())
    assert (result.ok, result.summary["photos"][0].as_py()) == (True, 12)


def test_model_from_run_keeps_its_settings_and_withholds_a_repeated_frame_of_a_defect():
    dataset = generate_synthetic_category(Path("washer"), 40, 6, count_per_defect_type=2, image_size=64)
    region = save_image(Path("region.png"), np.pad(np.full((56, 40), 255, np.uint8), [(4, 4), (12, 12)]))
    options = {"settings": {"preprocessing.input_shape": "auto"}, "region": region, "seeds": 7, "image_only": True}
    old = fairad.run(dataset, models=MeanImage(blur=2.0), false_alarms="20%", **options)
    Path("week/good").mkdir(parents=True)
    Path("week/bad").mkdir()
    shutil.copy(dataset / "test/good/000.png", "week/good")
    shutil.copy(dataset / "test/dent/000.png", "week/bad")
    Image.open(dataset / "test/dent/000.png").save("week/good/frame.jpg", quality=95)

    result = fairad.update(old.run_ids[0], "week")

    (fit,) = result.summary.to_pylist()
    assert (result.verdict.passed, fit["label"], fit["photos"]) == (True, "washer@1", 40)
    assert (fit["model"], fit["seed"], fit["promised_false_alarm_rate"]) == (old.outcomes[0].model, 7, 0.2)
    query = "SELECT DISTINCT identity -> ['arguments', 'preprocessing', 'detector'] FROM fit_identities"
    assert len(read_rows(query)) == 1
    assert read_rows("SELECT role FROM version_images WHERE path LIKE '%frame.jpg'") == [{"role": "withheld"}]

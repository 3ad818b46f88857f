"""`fairad.evaluate`, and `fairad.compare` of its results."""

import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.metrics import average_precision_score, f1_score, recall_score, roc_auc_score

import fairad
from fairad import FairadWarning, InputError, RunError
from fairad.metrics import map_spool
from helpers import require_real_data
from metric_oracles import compute_anomalib_aupimo
from toy_detectors import MeanImage

FPR_BOUNDS = (2e-3, 5e-2)
SETTINGS = {"aupimo_fpr_lower": 2e-3, "aupimo_fpr_upper": 5e-2, "aupimo_num_thresholds": 3000, "resamples": 100}
MANUAL_PAGE = Path(__file__).parents[2] / "docs/evaluate.md"


def create_maps_and_masks(seed=0, shape=(32, 40), count=12):
    """Return normal images, then as many with up to two rectangular defects."""
    rng = np.random.default_rng(seed)
    masks = np.zeros((count, *shape), bool)
    for index in 2 * list(range(count // 2, count)):
        top, left, height, width = rng.integers((0, 0, 2, 2), (*np.subtract(shape, 2), 9, 9))
        masks[index, top : top + height, left : left + width] = True
    maps = gaussian_filter(rng.normal(3, 1, masks.shape) + masks * rng.uniform(0.3, 1.5), (0, 0.7, 0.7))
    return maps.astype(np.float32), masks


MAPS, MASKS = create_maps_and_masks()
LABELS = MASKS.any(axis=(1, 2))
SCORES = MAPS.max(axis=(1, 2))
VALIDATION_SCORES = np.linspace(4, 4.6, 20)


def evaluate(*batches, **arguments):
    return fairad.evaluate(*batches, **{"settings": SETTINGS} | arguments)


def replace_element(array, index, value):
    copy = array.astype(np.result_type(array, value))
    copy[index] = value
    return copy


def iter_reused_buffer(array):
    buffer = np.empty_like(array[:4])
    for batch in np.split(array, 3):
        buffer[:] = batch
        yield buffer


@pytest.fixture(scope="module")
def expected():
    return evaluate(maps=MAPS, masks=MASKS)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(0, 10_000), st.tuples(st.integers(24, 48), st.integers(24, 48)), st.integers(6, 14))
def test_evaluate_matches_sklearn_anomalib_and_pyaupro(seed, shape, count):
    from pyaupro import PerRegionOverlap

    maps, masks = create_maps_and_masks(seed, shape, count)
    result = evaluate(maps=maps, masks=masks)
    for level, labels, scores in (
        ("image", masks.any(axis=(1, 2)), maps.max(axis=(1, 2))),
        ("pixel", masks.ravel(), maps.ravel().astype(np.float64)),
    ):
        assert result[f"{level}_auroc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
        assert result[f"{level}_average_precision"] == pytest.approx(average_precision_score(labels, scores))
    expected_aupimo = compute_anomalib_aupimo(maps, masks, FPR_BOUNDS, 3000)
    np.testing.assert_allclose(result.per_image_aupimo, expected_aupimo, atol=1e-9)
    assert result["pixel_aupimo"] == pytest.approx(np.nanmean(expected_aupimo))
    metric = PerRegionOverlap(thresholds=None)
    metric.update(torch.tensor(maps), torch.tensor(masks).int())
    fpr, overlap = (curve.numpy() for curve in metric.compute())
    for name, limit in (("pixel_aupro", 0.3), ("pixel_aupro_05", 0.05)):
        assert result[name] == pytest.approx(np.interp(np.linspace(0, limit, 300_001), fpr, overlap).mean(), abs=1e-4)


@pytest.mark.real_data
def test_evaluate_equals_run_on_bottle(tmp_path):
    """The maps come from the detector, and the masks from the dataset's files, at their own sizes."""
    dataset = require_real_data("mvtec/bottle")
    run_id = fairad.run(dataset, models=MeanImage(), unlinked=True).run_ids[0]
    rows = fairad.sql("FROM scores JOIN split_manifest USING (run_id, partition, position, path) ORDER BY position")
    test, validation = (rows.to_pandas().query(f"partition == '{name}'") for name in ("test", "validation"))
    predictor = fairad.load(run_id)

    def predict_maps(paths):
        return (prediction._map for prediction in predictor.inspect([dataset / path for path in paths]))

    def read_mask(path):
        file = dataset / path.replace("test/", "ground_truth/").replace(".png", "_mask.png")
        return np.asarray(Image.open(file)) if file.exists() else np.zeros((900, 900), np.uint8)

    result = fairad.evaluate(
        scores=test.score,
        maps=predict_maps(test.path),
        masks=map(read_mask, test.path),
        validation_scores=validation.score,
        validation_maps=predict_maps(validation.path),
        resolution=256,
    )

    stored = fairad.sql("FROM metrics WHERE value IS NOT NULL").to_pandas().set_index("metric")
    actual = result.to_pandas().set_index("metric")
    assert result.to_dict() == pytest.approx(stored.value.to_dict(), abs=1e-12)
    limits = ["ci_low", "ci_high"]
    np.testing.assert_allclose(actual.loc[stored.index, limits], stored[limits], atol=0.05)
    analytic_metrics = ["image_auroc", "recall", "precision", "f1_score", "false_alarm_rate"]
    np.testing.assert_allclose(actual.loc[analytic_metrics, limits], stored.loc[analytic_metrics, limits])
    assert fairad.sql("FROM summary")["pixel_aupro"].to_pylist() == [pytest.approx(result["pixel_aupro"])]


@pytest.mark.slow
def test_manual_example_prints_documented_output_without_heavy_imports():
    code, output = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL).groups()
    check = "import sys\nassert not {'torch', 'tensorflow', 'pandera', 'duckdb'} & set(sys.modules)\n"
    code = code.replace("comparison = ", f"{check}comparison = ")
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == output


INPUT_FORMS = {
    "channel first": lambda: {"maps": MAPS[:, None], "masks": MASKS[:, None]},
    "channel last": lambda: {"maps": MAPS[..., None].astype(np.float64), "masks": list(MASKS[..., None])},
    "tensors": lambda: {"maps": torch.tensor(MAPS, requires_grad=True), "masks": torch.tensor(MASKS).float()},
    "0/255": lambda: {"maps": np.asfortranarray(MAPS), "masks": np.asfortranarray(MASKS * np.uint8(255))},
    "class ids": lambda: {"maps": MAPS, "masks": MASKS * (np.arange(40) // 14 + 1)},
    "explicit": lambda: {
        "maps": pd.Series(list(MAPS)),
        "masks": MASKS.tolist(),
        "labels": pd.Series(LABELS.astype(int)),
        "scores": list(torch.tensor(SCORES[:, None], requires_grad=True).split(5)),
    },
    "reused buffers": lambda: {"maps": iter_reused_buffer(MAPS), "masks": iter_reused_buffer(MASKS)},
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_input_forms_give_equal_results(form, expected):
    assert evaluate(**INPUT_FORMS[form]()).metrics == expected.metrics


@pytest.mark.parametrize("indices", [[slice(0, 5), slice(5, 6), slice(6, 12)], range(12)])
def test_batches_in_temporary_file_give_equal_results(indices, expected, monkeypatch):
    monkeypatch.setattr(map_spool, "MAX_MEMORY_BYTES", 2 * MAPS[0].nbytes)
    batches = ({"maps": MAPS[index], "masks": MASKS[index], "labels": LABELS[index].tolist()} for index in indices)
    assert evaluate(batches).metrics == expected.metrics


def test_unwritable_temporary_directory_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(map_spool, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(RunError, match="TMPDIR"):
        evaluate(maps=iter(MAPS), masks=MASKS)


def test_bfloat16_maps_keep_other_metrics_if_aupimo_is_undefined():
    maps = torch.tensor(MAPS).bfloat16()
    maps[0, 0, 0] = maps[-1][MASKS[-1]] = 9
    with pytest.warns(FairadWarning, match="pixel_aupimo has no value"):
        result = evaluate(maps=maps, masks=MASKS, settings={"resamples": 100})
    assert result["pixel_auroc"] == pytest.approx(roc_auc_score(MASKS.ravel(), maps.double().ravel()))
    assert "pixel_aupimo" not in result.to_pandas().metric.tolist()
    with pytest.raises(InputError, match="too few distinct values"):
        result["pixel_aupimo"]


def test_ragged_maps_are_resized_to_their_masks():
    masks = [mask.repeat(index % 2 + 1, axis=1) for index, mask in enumerate(MASKS)]
    coarse_maps = torch.tensor(MAPS[:, None, ::2, ::2])
    resized_maps = [
        torch.nn.functional.interpolate(coarse_map[None], mask.shape, mode="bilinear").ravel()
        for coarse_map, mask in zip(coarse_maps, masks, strict=True)
    ]
    result = evaluate(maps=coarse_maps, masks=masks)
    expected_auroc = roc_auc_score(np.concatenate(masks, axis=None), torch.cat(resized_maps).double())
    assert result["pixel_auroc"] == pytest.approx(expected_auroc, abs=1e-6)
    assert result.resolution == "native sizes"
    assert evaluate(maps=coarse_maps, masks=masks, resolution=48).resolution == "48×48"


def test_soft_masks_are_cut_at_half():
    soft_masks = np.where(MASKS, 1, gaussian_filter(MASKS.astype(float), (0, 1, 1)))
    assert evaluate(maps=MAPS, masks=soft_masks)["pixel_auroc"] == pytest.approx(
        roc_auc_score(soft_masks.ravel() > 0.5, MAPS.ravel())
    )


def test_anomalous_image_with_empty_mask_counts_for_image_metrics_only(expected):
    with pytest.warns(FairadWarning, match="indices 11"):
        result = evaluate(maps=MAPS, masks=replace_element(MASKS, 11, False), labels=LABELS)
    assert result["image_auroc"] == expected["image_auroc"]
    assert result["pixel_auroc"] == pytest.approx(roc_auc_score(MASKS[:11].ravel(), MAPS[:11].ravel()))
    assert np.flatnonzero(~np.isnan(result.per_image_aupimo)).tolist() == [6, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("arguments", "threshold"),
    [
        ({"threshold": torch.tensor(4.5, requires_grad=True)}, 4.5),
        ({"validation_scores": VALIDATION_SCORES}, np.quantile(VALIDATION_SCORES, 0.95)),
        ({"validation_scores": VALIDATION_SCORES, "false_alarms": "10%"}, VALIDATION_SCORES[18]),
        ({"validation_scores": VALIDATION_SCORES, "false_alarms": 0.1, "validation_groups": np.arange(20) // 2}, 4.6),
    ],
)
def test_threshold_metrics_match_sklearn(arguments, threshold):
    result = evaluate(labels=LABELS, scores=SCORES, **arguments)
    assert result.threshold == pytest.approx(threshold)
    assert result["recall"] == pytest.approx(recall_score(LABELS, np.greater(SCORES, threshold)))
    assert result["f1_score"] == pytest.approx(f1_score(LABELS, np.greater(SCORES, threshold)))


def test_discrete_validation_scores_may_equal_test_scores():
    scores = torch.tensor(SCORES).bfloat16()
    assert evaluate(labels=LABELS, scores=scores, validation_scores=scores[3:9]).threshold > scores.min()


def test_validation_maps_set_both_thresholds():
    validation_maps = create_maps_and_masks(seed=1)[0][:6]
    result = evaluate(maps=MAPS, masks=MASKS, validation_maps=iter(validation_maps))
    pixel_threshold = np.quantile(validation_maps, 0.99, method="higher")
    assert result["pixel_f1"] == pytest.approx(f1_score(MASKS.ravel(), MAPS.ravel() > pixel_threshold))
    assert result.threshold == pytest.approx(np.quantile(validation_maps.max(axis=(1, 2)), 0.95))


def test_groups_widen_intervals():
    arguments = {"labels": LABELS.repeat(5), "scores": SCORES.repeat(5)}
    grouped, ungrouped = (
        evaluate(**arguments, groups=groups).metrics["image_auroc"] for groups in (sorted("abcdefghijkl" * 5), None)
    )
    assert grouped.value == ungrouped.value
    assert np.ptp(grouped.interval) > 1.5 * np.ptp(ungrouped.interval)


def test_result_displays_and_survives_pickling(expected):
    result = pickle.loads(pickle.dumps(expected))
    table = result.to_pandas()
    assert list(table) == ["metric", "value", "ci_low", "ci_high"]
    assert dict(zip(table.metric, table.value, strict=True)) == expected.to_dict()
    assert repr(result).startswith(f"<Evaluation: 12 images at 32×40, image_auroc {roc_auc_score(LABELS, SCORES):.3f}")
    assert "<td>pixel_aupro</td>" in result._repr_html_()
    with pytest.raises(InputError, match="Did you mean 'pixel_aupro'"):
        result["pixel_au_pro"]
    with pytest.raises(InputError, match="no validation scores"):
        result["recall"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"maps": MAPS / SCORES[:, None, None]}, "share one maximum"),
        ({"maps": MAPS / SCORES[:, None, None], "resolution": 16}, "share one maximum"),
        ({"maps": MAPS - MAPS.mean(axis=(1, 2), keepdims=True)}, "normalised image by image"),
        ({"validation_maps": MAPS / SCORES[:, None, None]}, "validation_maps share one"),
        ({"maps": replace_element(MAPS, (3, 0, 0), np.nan)}, "index 3 has NaN"),
        ({"scores": replace_element(SCORES, 2, np.inf)}, "got inf at index 2"),
        ({"masks": replace_element(MASKS, (4, 0, 0), np.nan)}, "mask at index 4"),
        ({"maps": MAPS[0]}, r"shape \(32, 40\)"),
        ({"maps": MAPS[:, None].repeat(3, axis=1)}, r"shape \(12, 3, 32, 40\)"),
        ({"maps": "maps.npy"}, "got str"),
        ({"maps": [MAPS[0], None]}, "got object"),
        ({"maps": MAPS.transpose(0, 2, 1)}, "transposed"),
        ({"maps": MAPS[:9]}, "9 in maps, 12 in masks"),
        ({"scores": np.ones((12, 2))}, "one value per image"),
        ({"maps": MASKS, "masks": MAPS}, "not swapped"),
        ({"masks": replace_element(MASKS.astype(np.uint8), (11, 0), 255)}, "ignore index"),
        ({"maps": MAPS[6:], "masks": MASKS[6:]}, "6 of 6 are anomalous"),
        ({"maps": MAPS[:6], "masks": MASKS[:6]}, "0 of 6 are anomalous"),
        ({"maps": iter([]), "masks": []}, "no images"),
        ({"maps": None}, "scores or maps"),
        ({"masks": None}, "labels or masks"),
        ({"labels": 2 * LABELS - 1}, "got -1 at index 0"),
        ({"labels": ~LABELS}, "index 6 has the label 0"),
        ({"labels": np.arange(12) > 2}, "3 of the 9 anomalous images have no defect pixel"),
        ({"groups": ["a"] * 11 + [None]}, "None at index 11"),
        ({"threshold": np.nan}, "threshold must be finite"),
        ({"threshold": SCORES}, "one number"),
        ({"threshold": 1, "validation_scores": VALIDATION_SCORES}, "cannot be combined"),
        ({"validation_scores": SCORES[:6]}, "tuned on the test set"),
        ({"validation_maps": MAPS[:6], "scores": SCORES}, "tuned on the test set"),
        ({"validation_scores": []}, "needs 5 validation_scores"),
        ({"validation_scores": VALIDATION_SCORES, "false_alarms": 0.01}, "needs 99 validation_scores"),
        ({"validation_scores": VALIDATION_SCORES, "validation_groups": [1]}, "1 validation_groups for 20"),
        ({"false_alarms": 0.05}, "need validation_scores"),
        ({"resolution": (64, 64)}, "resolution must be"),
        ({"resolution": 4}, "resolution must be"),
        ({"settings": {"split_seed": 1}}, "there is no 'split_seed'"),
    ],
)
def test_evaluate_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"maps": MAPS, "masks": MASKS} | arguments)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([(MAPS, MASKS)], "must yield dicts"),
        ([{"map": MAPS, "masks": MASKS}], "Did you mean 'maps'"),
        ([{"maps": MAPS, "masks": MASKS}, {"maps": MAPS}], "Batch 1 has the keys"),
        ([{"maps": MAPS[:5], "masks": MASKS[:7]}, {"maps": MAPS[5:], "masks": MASKS[7:]}], "5 in maps, 7 in masks"),
    ],
)
def test_evaluate_rejects_invalid_batches(batches, message):
    with pytest.raises(InputError, match=message):
        evaluate(batches)


def compute_delong_standard_error(labels, first_scores, second_scores):
    first_wins, second_wins = (scores[labels, None] > scores[~labels] for scores in (first_scores, second_scores))
    differences = first_wins.astype(float) - second_wins
    return np.sqrt(sum(means.var(ddof=1) / len(means) for means in (differences.mean(0), differences.mean(1))))


def test_compare_matches_paired_delong_test():
    rng = np.random.default_rng(0)
    labels = np.arange(200) >= 100
    shared_noise = rng.normal(size=200)
    scores = {
        name: shared_noise + shift * labels + rng.normal(0, 0.1, 200) for name, shift in (("worse", 1), ("better", 1.2))
    }
    results = {name: fairad.evaluate(labels=labels, scores=values) for name, values in scores.items()}

    comparison = fairad.compare(results)

    (row,) = comparison.differences.to_pylist()
    difference = roc_auc_score(labels, scores["better"]) - roc_auc_score(labels, scores["worse"])
    assert row["difference"] == pytest.approx(difference)
    standard_error = compute_delong_standard_error(labels, *scores.values())
    assert row["ci_high"] - row["ci_low"] == pytest.approx(2 * 1.96 * standard_error, rel=0.1)
    assert comparison.conclusions == ["By image AUROC on 200 images, better is better than worse."]
    assert comparison.leaderboard["model"].to_pylist() == ["better", "worse"]
    # Seeds that disagree hide the same lead.
    noisy_result = fairad.evaluate(labels=labels, scores=shared_noise + 3 * labels)
    seed_comparison = fairad.compare(results | {"better": [results["better"], noisy_result]})
    assert "cannot tell better from worse" in seed_comparison.conclusions[0]


def test_compare_ranks_lower_false_alarm_rate_first():
    results = {str(value): evaluate(labels=LABELS, scores=SCORES, threshold=value) for value in (0, 99)}
    assert fairad.compare(results, metric="false_alarm_rate").leaderboard["model"].to_pylist() == ["99", "0"]


def test_compare_accepts_renamed_groups_and_other_mask_dtype(expected):
    other = evaluate(maps=MAPS, masks=MASKS * 255, groups=list("lkjihgfedcba"))
    (row,) = fairad.compare({"a": expected, "b": other}, metric="pixel_aupro").differences.to_pylist()
    assert (row["difference"], row["p_value"], row["decided"]) == (0, 1, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"maps": MAPS[::-1], "masks": MASKS[::-1]}, "labels differ, first at index 0"),
        ({"maps": MAPS[1:], "masks": MASKS[1:]}, "12 and 11 images"),
        ({"masks": replace_element(MASKS, (9, 31, 39), True)}, "masks differ, first at index 9"),
        ({"groups": np.arange(12) // 2}, "groups differ, first at index 1"),
        ({"resolution": 48}, "resolutions are 32×40 and 48×48"),
        ({"settings": SETTINGS | {"resamples": 101}}, "resamples=100 and resamples=101"),
        ({"settings": SETTINGS | {"aupimo_fpr_upper": 0.1}}, "aupimo_fpr_upper=0.1"),
        ({"masks": None, "labels": LABELS}, "'b' has no pixel_aupimo"),
    ],
)
def test_compare_refuses_unpaired_results(arguments, message, expected):
    other = evaluate(**{"maps": MAPS, "masks": MASKS} | arguments)
    with pytest.raises(InputError, match=message):
        fairad.compare({"a": expected, "b": other}, metric="pixel_aupimo")


def test_compare_rejects_invalid_arguments(expected):
    results = {"a": expected, "b": expected}
    for runs, options, message in (
        ({"a": expected}, {}, "at least 2"),
        (results | {"b": 0.9}, {}, "must be a result of evaluate"),
        ([expected, expected], {}, "or a dict"),
        (expected, {}, "or a dict"),
        (results, {"metric": "oracle_f1_max"}, "oracle"),
        (results, {"paper": True}, "apply to runs"),
    ):
        with pytest.raises(InputError, match=message):
            fairad.compare(runs, **options)

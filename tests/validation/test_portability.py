"""The gate and stored models do not depend on the stream of NumPy's `Generator`, or on OpenCV's rounding."""

import cv2
import numpy as np
import pytest
from scipy import ndimage

import fairad
from archives import ArchivedWarehouse, ReleaseArchive
from fairad.data.corruptions import Corruption
from fairad.detectors.scoring import create_noise_probe
from fairad.metrics import canonical
from fairad_stats.bootstrap import sample_group_weights
from fairad_stats.classification import BayesianBootstrap
from helpers import find_run_directory, get_check_ids, run_cli
from run_editor import RunEditor
from toy_detectors import NearestNeighbor

NATIVE_PROTOCOL = {"resolution": "native", "aupimo_fpr_lower": 1e-3, "aupimo_fpr_upper": 1e-1, "resamples": 100}
LABELS = np.arange(20) % 2
SEEDED_COMPUTATIONS = {
    "bootstrap": lambda: sample_group_weights(range(20), LABELS.tolist(), 10, seed=0),
    "Bayesian bootstrap": lambda: BayesianBootstrap.from_labels(LABELS, np.arange(20), 10, seed=0).weights,
    "noise corruption": lambda: Corruption("noise", 5).apply_to_image(np.full((8, 8, 3), 99, np.uint8), 255),
}


def replace_generator_stream(monkeypatch):
    create_rng = np.random.default_rng

    def create_advanced_rng(seed=None):
        rng = create_rng(seed)
        rng.random()
        return rng

    monkeypatch.setattr(np.random, "default_rng", create_advanced_rng)


@pytest.fixture
def replaced_generator_stream(monkeypatch):
    replace_generator_stream(monkeypatch)


@pytest.fixture
def disable_ipp(monkeypatch):
    """Return a function after which `cv2.resize` runs without Intel IPP, as it does on ARM."""
    resize = cv2.resize

    def resize_without_ipp(*args, **kwargs):
        uses_ipp = cv2.ipp.useIPP()
        cv2.ipp.setUseIPP(False)  # it applies only to the calling thread
        try:
            return resize(*args, **kwargs)
        finally:
            cv2.ipp.setUseIPP(uses_ipp)

    def patch_resize():
        monkeypatch.setattr(cv2, "resize", resize_without_ipp)
        canonical._is_opencv_equivalent.cache_clear()

    yield patch_resize
    canonical._is_opencv_equivalent.cache_clear()


def create_native_run(dataset):
    result = fairad.run(dataset, models=NearestNeighbor(), settings={"protocol": NATIVE_PROTOCOL})
    assert result.ok
    return RunEditor(find_run_directory(result.warehouse, result.run_ids[0]))


def assert_deep_validation_passes(warehouse=None):
    verdict = fairad.validate(deep=True, warehouse=warehouse)
    assert verdict.passed, verdict.with_status("fail")


@pytest.mark.parametrize("name", SEEDED_COMPUTATIONS)
def test_seeded_computation_is_unchanged_with_replaced_stream(name, monkeypatch):
    expected = SEEDED_COMPUTATIONS[name]()
    replace_generator_stream(monkeypatch)
    np.testing.assert_equal(SEEDED_COMPUTATIONS[name](), expected)


def test_noise_probe_is_unchanged_with_replaced_stream(replaced_generator_stream):
    """Stored anomalib models are verified against their score of it."""
    assert create_noise_probe((1, 1)).ravel().tolist() == pytest.approx([0.85062420, 0.63696164, 0.51113647])


@pytest.mark.parametrize(
    ("source_shape", "shape"),
    [((32, 32), (100, 77)), ((17, 90), (133, 61)), ((28, 28), (28, 300)), ((1, 5), (9, 9))],
)
def test_reproducible_resize_is_bilinear_and_independent_of_ipp(source_shape, shape, disable_ipp):
    scores = np.random.default_rng(0).standard_normal(source_shape, np.float32)
    resized = canonical.resize_anomaly_map_reproducibly(scores, shape)
    expected = ndimage.zoom(scores, np.divide(shape, source_shape), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(resized, expected, atol=1e-6, strict=True)
    if "AVX2" in cv2.ipp.getIppVersion() and cv2.ipp.useIPP() and min(source_shape) > 1:
        np.testing.assert_array_equal(canonical._interpolate_bilinearly(scores, shape), cv2.resize(scores, shape[::-1]))
    disable_ipp()
    np.testing.assert_array_equal(canonical.resize_anomaly_map_reproducibly(scores, shape), resized)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive_class", "version"), [(ArchivedWarehouse, 1), (ArchivedWarehouse, 2), (ReleaseArchive, "0.2.0")]
)
def test_archive_validates_with_replaced_stream_and_without_ipp(
    archive_class, version, tmp_path, replaced_generator_stream, disable_ipp
):
    disable_ipp()
    assert_deep_validation_passes(archive_class(version, tmp_path).warehouse)


@pytest.mark.slow
def test_narrowed_interval_fails_with_replaced_stream(current_format_archive, tmp_path, replaced_generator_stream):
    editor = RunEditor(current_format_archive.copy_study("inspection", tmp_path / "warehouse"))
    assert fairad.validate(warehouse=tmp_path / "warehouse").passed
    editor.execute_sql("UPDATE metrics SET ci_low = ci_low + 1e-4 WHERE metric = 'image_auroc'")
    assert "resamples_agree" in get_check_ids(fairad.validate(warehouse=tmp_path / "warehouse"), "fail")


@pytest.mark.slow
def test_native_run_validates_without_ipp_and_swapped_maps_fail(washer_dataset, disable_ipp):
    editor = create_native_run(washer_dataset)
    disable_ipp()
    assert_deep_validation_passes()
    editor.swap_maps()
    assert "maps_recomputed" in get_check_ids(fairad.validate(deep=True), "fail")


@pytest.mark.slow
def test_native_run_with_local_opencv_rounding_validates(washer_dataset, monkeypatch, disable_ipp):
    """Release 0.2.0 wrote such runs on ARM."""
    disable_ipp()
    with monkeypatch.context() as patch:
        patch.setattr(canonical, "_is_opencv_equivalent", lambda *_: True)
        create_native_run(washer_dataset)
    assert_deep_validation_passes()


@pytest.mark.slow
def test_stress_without_ipp_ignores_cached_hashes_of_rotated_images(washer_dataset, monkeypatch):
    models = ["toy_detectors:MeanImage", "toy_detectors:NormalizedBrightness"]
    first_run_id, second_run_id = fairad.run(washer_dataset, models=models, image_only=True).run_ids
    assert fairad.stress(first_run_id, conditions="turn").ok
    monkeypatch.setenv("OPENCV_IPP", "disabled")
    process = run_cli("stress", second_run_id, "--condition", "turn")
    assert process.returncode == 0, process.stdout + process.stderr

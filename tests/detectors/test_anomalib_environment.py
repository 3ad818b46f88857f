"""anomalib's models without the model hub, in a SLURM job, and on a device without float64."""

import numpy as np
import pytest

from fairad.detectors.registry import resolve_detector_spec
from fairad.runtime.devices import Devices

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

IMAGES = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)


def create_padim():
    from fairad.detectors.anomalib_adapter import AnomalibDetector

    return AnomalibDetector("padim", input_size=32, n_features=4)


def test_stored_model_loads_offline(tmp_path, monkeypatch):
    from huggingface_hub import constants

    detector = create_padim()
    detector.fit(IMAGES, seed=0)
    detector.save(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty-cache"))

    loaded_detector = create_padim()
    loaded_detector.load(tmp_path)

    np.testing.assert_array_equal(loaded_detector.score(IMAGES)[0], detector.score(IMAGES)[0])


def test_slurm_job_does_not_change_fit(tmp_path, monkeypatch):
    reference_detector = create_padim()
    reference_detector.fit(IMAGES, seed=0)
    for name, value in {"NTASKS": "4", "PROCID": "2", "LOCALID": "2", "JOB_NAME": "benchmark"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("the checkpoint of another job")

    detector = create_padim()
    detector.fit(IMAGES, seed=0)

    np.testing.assert_array_equal(detector.score(IMAGES)[0], reference_detector.score(IMAGES)[0])


@pytest.mark.parametrize(("name", "expected_device"), [("dfm", "cpu"), ("padim", "mps")])
def test_float64_model_uses_cpu_instead_of_mps(name, expected_device):
    spec = resolve_detector_spec(f"anomalib:{name}", {"backbone": "resnet18"}, name, Devices("mps", "cpu"), {})
    assert spec.device == expected_device
    assert ("float64" in spec.warning) == (expected_device == "cpu")

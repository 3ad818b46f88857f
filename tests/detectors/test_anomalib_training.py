"""The anomalib adapter trains and preprocesses as anomalib does. Imports are local, so that collection is fast."""

import numpy as np
import pytest

from fairad.detectors.preprocessing import Preprocessing

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
def test_training_matches_engine_batches_and_learning_rates(tmp_path):
    from anomalib_engine_oracle import find_training_differences, generate_noise_images

    image_files = generate_noise_images(tmp_path, count=2)
    assert find_training_differences("supersimplenet", image_files, tmp_path, epochs=3, backbone="resnet18") == []


def test_training_counts_batches_with_several_optimizers_and_prints_duration(capsys):
    from anomalib_engine_oracle import record_training_steps
    from fairad.detectors.anomalib_adapter import AnomalibDetector

    detector = AnomalibDetector("ganomaly", train_steps=5, train_batch_size=2, input_size=32, n_features=4)
    with record_training_steps(detector._model_class) as steps:
        detector.fit(np.random.default_rng(0).random((4, 32, 32, 3), np.float32), 0)
    assert len(steps) == 5
    assert "Training for 5 batches will take about 0:00:" in capsys.readouterr().err


def test_budget_defaults_to_published_value():
    from fairad.detectors.anomalib_adapter import AnomalibDetector

    detector = AnomalibDetector("fastflow")
    assert detector.changed_settings == {}
    assert detector.resolved_settings["train_epochs"] == 500


@pytest.mark.parametrize("shape", [(50, 91), (20, 9)])
def test_padded_bicubic_resize_matches_torchvision_and_map_is_unpadded(shape):
    import torch
    from anomalib.data.transforms.square_pad import SquarePad
    from torchvision.transforms import v2

    pixels = np.random.default_rng(0).random((*shape, 3), np.float32)
    padded_tensor = SquarePad()(torch.tensor(pixels).permute(2, 0, 1))
    expected_pixels = v2.Resize((32, 32), v2.InterpolationMode.BICUBIC)(padded_tensor).permute(1, 2, 0)
    preprocessing = Preprocessing(input_size=32, interpolation="bicubic", pads=True)
    np.testing.assert_allclose(preprocessing.resize_image(pixels), expected_pixels, atol=1e-5)
    np.testing.assert_array_equal(preprocessing.assemble_anomaly_map([padded_tensor[0].numpy()], shape), pixels[..., 0])

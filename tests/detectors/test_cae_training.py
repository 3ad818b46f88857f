"""The autoencoder's optimized training operations, against Keras and SciPy."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from cae_operations import compute_blur_and_gradient, compute_training_state, mask_white_crops
from in_process_worker import create_worker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker():
    with create_worker("cae") as worker:
        yield worker


def test_fused_batch_norm_matches_keras_in_output_gradients_and_moving_statistics(worker):
    fused_state = worker.call(compute_training_state, is_fused=True)
    expected_state = worker.call(compute_training_state, is_fused=False)

    for actual, expected in zip(fused_state, expected_state, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("shape", [(16, 16), (48, 80)])
def test_block_blur_matches_scipy_and_its_gradient_is_the_adjoint(worker, shape):
    maps, upstream_gradient = np.random.default_rng(0).random((2, 1, 2, *shape), np.float32)

    blurred_maps, gradient = worker.call(compute_blur_and_gradient, maps, upstream_gradient)

    np.testing.assert_allclose(blurred_maps, gaussian_filter(maps, 1.5, mode="mirror", axes=(2, 3)), atol=1e-6)
    row_blur, column_blur = (gaussian_filter(np.eye(length), 1.5, mode="mirror", axes=0) for length in shape)
    np.testing.assert_allclose(gradient, row_blur.T @ upstream_gradient @ column_blur, atol=1e-6)


def test_masking_zeroes_a_quarter_of_the_cells_of_a_copy(worker):
    masked_crops, crops = worker.call(mask_white_crops)

    cell_means = masked_crops.reshape(2, 4, 8, 4, 8, 3).mean(axis=(2, 4, 5)).reshape(2, 16)
    assert np.sort(cell_means).tolist() == [[0] * 4 + [1] * 12] * 2
    assert cell_means[0].tolist() != cell_means[1].tolist()
    assert crops.all()

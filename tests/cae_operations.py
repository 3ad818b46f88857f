"""Functions that tests call in a worker, so that the test process does not import TensorFlow."""

import numpy as np

from fairad_stats.rng import StableGenerator


def compute_training_state(is_fused):
    """Return the output, the gradients and the moving statistics after one pass in training mode."""
    from fairad.detectors import cae

    cae.keras.utils.set_random_seed(0)
    network = cae._build_autoencoder(32, 4, 8)
    images = cae.tf.constant(np.random.default_rng(0).random((2, 32, 32, 3), np.float32))
    with cae.tf.GradientTape() as tape:
        output = cae._apply_network_in_training(network, images) if is_fused else network(images, training=True)
        loss = cae.tf.reduce_mean((output - images) ** 2)
    gradients = tape.gradient(loss, network.trainable_variables)
    return [tensor.numpy() for tensor in (output, *gradients, *network.non_trainable_variables)]


def compute_blur_and_gradient(maps, upstream_gradient):
    from fairad.detectors import cae

    variable = cae.tf.Variable(maps)
    with cae.tf.GradientTape() as tape:
        blurred_maps = cae._blur_tensor_in_blocks(variable * 1, 1.5)
    return blurred_maps.numpy(), tape.gradient(blurred_maps, variable, cae.tf.constant(upstream_gradient)).numpy()


def mask_white_crops():
    from fairad.detectors import cae

    crops = np.ones((2, 32, 32, 3), np.float32)
    return cae._mask_random_cells(crops, StableGenerator(0)), crops

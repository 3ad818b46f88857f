"""A denoising convolutional autoencoder in Keras, trained on TensorFlow to reconstruct masked normal images."""

import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

os.environ["KERAS_BACKEND"] = "tensorflow"  # read once, when Keras is imported
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # otherwise TensorFlow allocates all GPU memory
if platform.machine() == "x86_64":  # TensorFlow's default omits oneDNN's faster convolutions on AVX2 processors
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import numpy as np
import tensorflow as tf
from safetensors.numpy import load_file, save_file

from fairad.data.region import CropSlices
from fairad.detectors.anomaly_maps import blur_maps, build_blur_matrix, compute_top_k
from fairad.detectors.base import Detector
from fairad.detectors.tiling import compute_tile_boxes
from fairad.runtime import progress
from fairad_schemas.arrays import Floats
from fairad_schemas.errors import InputError
from fairad_schemas.settings import CaeSettings
from fairad_stats.rng import StableGenerator

if TYPE_CHECKING:
    from onnx import ModelProto

_LEVEL_COUNT = 4
_TOTAL_STRIDE = 1 << _LEVEL_COUNT
_CROP_OVERLAP = 0.5
_MASK_CELL_SIZE = 8
_SSIM_WEIGHT = 0.84
_SSIM_SIGMA = 1.5
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2
_BLUR_BLOCK_SIZE = 32
_TOP_K_FRACTION = 0.002
_MAX_STANDARDIZATION_IMAGES = 256

_NETWORK_FILENAME = "autoencoder.keras"
_ERROR_STATISTICS_FILENAME = "usual_errors.safetensors"


class Cae(Detector):
    """Scores an image by its highest standardized reconstruction errors. The settings are those of `CaeSettings`."""

    def __init__(self, **settings: Any) -> None:
        self.settings = CaeSettings.parse_section(settings, "cae")
        self.input_size = self.settings.input_size

    def fit(self, images: Floats, seed: int) -> None:
        height, width = images.shape[1:3]
        crop_size = min(self.settings.crop_size, height, width) // _TOTAL_STRIDE * _TOTAL_STRIDE
        if not crop_size:
            raise InputError(
                f"The autoencoder needs an input_shape of at least {_TOTAL_STRIDE}x{_TOTAL_STRIDE}, "
                f"got {width}x{height}."
            )
        keras.utils.set_random_seed(seed)
        tf.config.experimental.enable_op_determinism()
        with tf.device(_resolve_tensorflow_device(self.device)):
            self._set_network(_build_autoencoder(crop_size, self.settings.width, self.settings.latent_channels))
            train_on_batch = _compile_training_step(self._network, self.settings)
            batches = self._iter_training_batches(images, StableGenerator(seed))
            for inputs, targets in progress.track_progress(batches, "Training the autoencoder", self.settings.steps):
                train_on_batch(_repeat_single_crop(inputs), _repeat_single_crop(targets))
        self._error_statistics = self._compute_error_statistics(images[:_MAX_STANDARDIZATION_IMAGES])

    def score(self, images: Floats) -> tuple[Floats, Floats]:
        maps = self._standardize_errors(self._compute_error_maps(images))
        top_k = compute_top_k(maps[0].size, _TOP_K_FRACTION)
        top_values = np.sort(maps.reshape(len(maps), -1))[:, -top_k:]
        return top_values.mean(axis=1), maps

    def save(self, directory: Path) -> None:
        self._network.save(directory / _NETWORK_FILENAME)
        save_file(self._error_statistics, directory / _ERROR_STATISTICS_FILENAME)

    def load(self, directory: Path) -> None:
        with tf.device(_resolve_tensorflow_device(self.device)):
            self._set_network(keras.saving.load_model(directory / _NETWORK_FILENAME, compile=False, safe_mode=True))
        self._error_statistics = load_file(directory / _ERROR_STATISTICS_FILENAME)

    def to_onnx(self, shape: tuple[int, int]) -> ModelProto:
        from fairad.deploy.onnx.builder import Value, build_detector_model
        from fairad.deploy.onnx.keras_layers import build_crop_reconstruction

        def blur(maps: Value, sigma: float) -> Any:
            return blur_maps(maps, shape, sigma, "mirror")

        def build_outputs(images: Value) -> tuple[Value, Value]:
            graph = images.graph
            targets = images.transpose(0, 3, 1, 2)
            reconstructions = build_crop_reconstruction(self._network, targets, shape, self._get_crop_boxes(shape))
            error_map = _compute_ssim_error(targets, reconstructions, graph.Abs, blur).reduce("Mean", 0, 1)
            anomaly_map = self._standardize_errors(blur(error_map, self.settings.blur_sigma))
            return anomaly_map.reduce_top_mean(compute_top_k(shape[0] * shape[1], _TOP_K_FRACTION)), anomaly_map

        return build_detector_model(shape, build_outputs)

    def _set_network(self, network: Any) -> None:
        self._network = network
        self._reconstruct_crops = tf.function(lambda crops: network(crops, training=False))

    def _get_crop_boxes(self, shape: tuple[int, ...]) -> list[CropSlices]:
        return compute_tile_boxes((shape[0], shape[1]), self._network.input_shape[1:3], _CROP_OVERLAP)

    def _iter_training_batches(self, images: Floats, rng: StableGenerator) -> Iterator[tuple[Floats, Floats]]:
        """Yield pairs of masked crops and the original crops."""
        boxes = self._get_crop_boxes(images.shape[1:])
        for _ in range(self.settings.steps):
            index_pairs = rng.integers((len(images), len(boxes)), size=(self.settings.batch_size, 2))
            crops = np.stack([images[image_index][boxes[box_index]] for image_index, box_index in index_pairs])
            yield _mask_random_cells(crops, rng), crops

    def _compute_error_maps(self, images: Floats) -> Floats:
        """Return the blurred error maps. Each image is processed separately, so no score depends on the batch size."""
        boxes = self._get_crop_boxes(images.shape[1:])
        error_maps = []
        with tf.device(_resolve_tensorflow_device(self.device)):
            for image in images:
                reconstruction = self._reconstruct_image(image, boxes)
                channel_errors = _compute_reconstruction_error(image[None], reconstruction[None], tf.abs, _blur_tensor)
                blurred_errors = _blur_tensor(tf.reduce_mean(channel_errors, axis=1), self.settings.blur_sigma)
                error_maps.append(blurred_errors.numpy()[0])
        return np.stack(error_maps)

    def _reconstruct_image(self, image: Floats, boxes: list[CropSlices]) -> Floats:
        """Average the reconstructions of overlapping crops."""
        pixel_sums = np.zeros_like(image)
        crop_counts = np.zeros_like(image)
        crops = self._reconstruct_crops(_repeat_single_crop(np.stack([image[box] for box in boxes]))).numpy()
        for box, crop in zip(boxes, crops[: len(boxes)], strict=True):
            pixel_sums[box] += crop
            crop_counts[box] += 1
        return pixel_sums / crop_counts

    def _compute_error_statistics(self, images: Floats) -> dict[str, Floats]:
        if not self.settings.standardise:
            return {"mean": np.zeros(1, np.float32), "spread": np.ones(1, np.float32)}
        error_maps = self._compute_error_maps(images)
        pixel_std = error_maps.std(axis=0)
        # The offset keeps a flat background, where the fit images have almost no error, from dominating the score.
        return {"mean": error_maps.mean(axis=0), "spread": pixel_std + pixel_std.mean() + np.float32(1e-6)}

    def _standardize_errors(self, errors: Any) -> Any:
        """Accept an array or an ONNX value."""
        return (errors - self._error_statistics["mean"]) / self._error_statistics["spread"]


def _resolve_tensorflow_device(name: str) -> str:
    if name == "cpu":
        return "/CPU:0"
    if tf.config.list_physical_devices("GPU"):
        tf.config.experimental.enable_tensor_float_32_execution(False)
        return "/GPU:0"
    raise InputError(f"--device {name}: TensorFlow finds no such device on this machine.")


def _repeat_single_crop(crops: Floats) -> Floats:
    """Avoid a batch of one, which oneDNN convolves with its far slower reference kernel on AVX2 processors.

    The copy changes neither the batch statistics nor the mean loss.
    """
    return crops.repeat(2, axis=0) if len(crops) == 1 else crops


def _build_autoencoder(input_size: int, base_channels: int, latent_channels: int) -> Any:
    level_channels = [base_channels * 2**level for level in range(_LEVEL_COUNT)]
    layers = [keras.Input((input_size, input_size, 3))]
    for channels in level_channels:
        layers += _build_strided_block(keras.layers.Conv2D, channels)
    layers.append(keras.layers.Conv2D(latent_channels, 1))
    layers.append(keras.layers.Conv2D(level_channels[-1], 1, activation="elu"))
    for channels in reversed(level_channels[:-1]):
        layers += _build_strided_block(keras.layers.Conv2DTranspose, channels)
    layers.append(keras.layers.Conv2DTranspose(3, 4, strides=2, padding="same", activation="sigmoid"))
    return keras.Sequential(layers)


def _build_strided_block(convolution_class: Any, channels: int) -> list[Any]:
    return [
        convolution_class(channels, 4, strides=2, padding="same", use_bias=False),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.ELU(),
    ]


def _compile_training_step(network: Any, settings: CaeSettings) -> Callable[[Floats, Floats], None]:
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(settings.learning_rate, settings.steps))
    optimizer.build(network.trainable_variables)

    def train_on_batch(inputs: Floats, targets: Floats) -> None:
        with tf.GradientTape() as tape:
            reconstructions = _apply_network_in_training(network, inputs)
            errors = _compute_reconstruction_error(targets, reconstructions, tf.square, _blur_tensor_in_blocks)
            loss = tf.reduce_mean(errors)
        optimizer.apply(tape.gradient(loss, network.trainable_variables))

    compiled_step: Callable[[Floats, Floats], None] = tf.function(train_on_batch, autograph=False)
    return compiled_step


def _apply_network_in_training(network: Any, features: Any) -> Any:
    """Compute `network(features, training=True)`, with a fused batch norm kernel in place of Keras's many nodes."""
    for layer in network.layers:
        if not isinstance(layer, keras.layers.BatchNormalization):
            features = layer(features)
            continue
        sample_count = features.shape[:-1].num_elements()
        features, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
            features, layer.gamma.value, layer.beta.value, epsilon=layer.epsilon
        )
        variance = unbiased_variance * (1 - 1 / sample_count)
        for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            average.assign(average * layer.momentum + value * (1 - layer.momentum))
    return features


def _compute_reconstruction_error(
    targets: Any, reconstructions: Any, pixel_loss: Callable[[Any], Any], blur: Callable[[Any, float], Any]
) -> Any:
    """Map two NHWC tensors to their NCHW error."""
    targets = tf.transpose(targets, (0, 3, 1, 2))
    reconstructions = tf.transpose(reconstructions, (0, 3, 1, 2))
    return _compute_ssim_error(targets, reconstructions, pixel_loss, blur)


def _compute_ssim_error(x: Any, y: Any, pixel_loss: Callable[[Any], Any], blur: Callable[[Any, float], Any]) -> Any:
    """Return the weighted sum of `1 - SSIM` (Wang et al., 2004) and `pixel_loss(x - y)`, all `(N, 3, H, W)`.

    The inputs are TensorFlow tensors or ONNX values. Each of the two SSIM factors is computed as its distance from 1,
    which avoids catastrophic cancellation in float32.
    """
    difference = x - y
    sum_of_squares = x * x + y * y
    squared_difference = difference * difference
    mean_x = blur(x, _SSIM_SIGMA)
    mean_y = blur(y, _SSIM_SIGMA)
    mean_sum_of_squares = blur(sum_of_squares, _SSIM_SIGMA)
    mean_squared_difference = blur(squared_difference, _SSIM_SIGMA)
    sum_of_squared_means = mean_x * mean_x + mean_y * mean_y
    squared_bias = (mean_x - mean_y) * (mean_x - mean_y)
    luminance_error = squared_bias / (sum_of_squared_means + _SSIM_C1)
    structure_error = (mean_squared_difference - squared_bias) / (mean_sum_of_squares - sum_of_squared_means + _SSIM_C2)
    dissimilarity = luminance_error + structure_error - luminance_error * structure_error
    return _SSIM_WEIGHT * dissimilarity + (1 - _SSIM_WEIGHT) * pixel_loss(difference)


def _blur_tensor(maps: Any, sigma: float) -> Any:
    """Apply a Gaussian blur as two matrix products, whose gradient is much cheaper than that of a convolution."""
    row_blur, column_blur = (build_blur_matrix(length, sigma) for length in maps.shape[-2:])
    return tf.matmul(row_blur, tf.matmul(maps, column_blur, transpose_b=True))


def _blur_tensor_in_blocks(maps: Any, sigma: float) -> Any:
    """Compute `_blur_tensor` without most of the zeros of its banded matrices. This is faster in a compiled graph."""
    row_blur, column_blur = (build_blur_matrix(length, sigma) for length in maps.shape[-2:])

    def compute_gradient(upstream_gradient: Any) -> Any:  # the automatic one pads and adds each block's gradient
        return _multiply_banded(row_blur.T, upstream_gradient, column_blur.T)

    return tf.custom_gradient(lambda maps: (_multiply_banded(row_blur, maps, column_blur), compute_gradient))(maps)


def _multiply_banded(row_matrix: Floats, maps: Any, column_matrix: Floats) -> Any:
    """Return `row_matrix @ maps @ column_matrix.T`."""
    maps = tf.concat([tf.matmul(maps[..., span], block.T) for block, span in _iter_band_blocks(column_matrix)], -1)
    return tf.concat([tf.matmul(block, maps[..., span, :]) for block, span in _iter_band_blocks(row_matrix)], -2)


def _iter_band_blocks(matrix: Floats) -> Iterator[tuple[Floats, slice]]:
    """Yield each block of rows without its leading and trailing zero columns, and the slice of the remaining ones."""
    for start in range(0, len(matrix), _BLUR_BLOCK_SIZE):
        rows = matrix[start : start + _BLUR_BLOCK_SIZE]
        nonzero_columns = np.flatnonzero(rows.any(axis=0)).tolist()
        span = slice(nonzero_columns[0], nonzero_columns[-1] + 1)
        yield rows[:, span], span


def _mask_random_cells(crops: Floats, rng: StableGenerator) -> Floats:
    """Return a copy in which a quarter of each crop's 8×8 cells are zero."""
    cells_per_side = crops.shape[1] // _MASK_CELL_SIZE
    cell_count = cells_per_side**2
    masked_crops = crops.copy()
    for crop in masked_crops:
        rows, columns = np.divmod(np.flatnonzero(rng.permutation(cell_count) < cell_count // 4), cells_per_side)
        crop.reshape(cells_per_side, _MASK_CELL_SIZE, cells_per_side, -1)[rows, :, columns] = 0
    return masked_crops

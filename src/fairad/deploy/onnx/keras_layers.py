"""Translate the autoencoder's Keras layers to ONNX nodes, on channels-first tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fairad.data.region import CropSlices
from fairad.deploy.onnx.builder import Value

_ACTIVATION_OPERATORS = {"linear": "Identity", "elu": "Elu", "sigmoid": "Sigmoid"}
_CONVOLUTION_OPERATORS = {"Conv2D": "Conv", "Conv2DTranspose": "ConvTranspose"}


def build_crop_reconstruction(
    network: Any, images: Value, image_shape: tuple[int, int], crop_slices: Sequence[CropSlices]
) -> Value:
    """Reconstruct each crop of a `(1, 3, height, width)` batch, and average the crops where they overlap."""
    graph = images.graph
    height, width = image_shape
    crops = [
        graph.Slice(images, [rows.start, columns.start], [rows.stop, columns.stop], [2, 3])
        for rows, columns in crop_slices
    ]
    reconstructions = _apply_layers(network, graph.Concat(*crops, axis=0))

    padded_reconstructions = []
    overlap_counts = np.zeros(image_shape, np.float32)
    for index, (rows, columns) in enumerate(crop_slices):
        padding = [0, 0, rows.start, columns.start, 0, 0, height - rows.stop, width - columns.stop]
        padded_reconstructions.append(graph.Pad(reconstructions[[index]], padding))
        overlap_counts[rows, columns] += 1
    return graph.Sum(*padded_reconstructions) / overlap_counts


def _apply_layers(network: Any, features: Value) -> Value:
    graph = features.graph
    for layer in network.layers:
        layer_type = type(layer).__name__
        if layer_type == "BatchNormalization":
            features = graph.BatchNormalization(features, *layer.get_weights(), epsilon=layer.epsilon)
        elif layer_type == "ELU":
            features = graph.Elu(features)
        else:
            features = _apply_convolution(layer, _CONVOLUTION_OPERATORS[layer_type], features)
    return features


def _apply_convolution(layer: Any, operator: str, features: Value) -> Value:
    graph = features.graph
    keras_kernel, *biases = layer.get_weights()
    kernel = keras_kernel.transpose(3, 2, 0, 1)
    padding = (layer.kernel_size[0] - layer.strides[0]) // 2
    (convolved,) = graph.add_node(operator, features, kernel, *biases, strides=layer.strides, pads=[padding] * 4)
    (activated,) = graph.add_node(_ACTIVATION_OPERATORS[layer.activation.__name__], convolved)
    return activated

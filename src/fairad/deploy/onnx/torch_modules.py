"""Export torch modules to ONNX, and inline them in a graph."""

import onnx
import torch
from torch import nn

from fairad.deploy.onnx.builder import OPSET_VERSION, Value
from fairad.runtime.tensors import IMAGENET_MEAN, IMAGENET_STD


def export_torch_module(network: nn.Module, example_input: torch.Tensor) -> onnx.ModelProto:
    with torch.no_grad():
        program = torch.onnx.export(
            network.eval(), (example_input,), opset_version=OPSET_VERSION, dynamo=True, verbose=False
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")  # contains stack traces with local file paths
    return model


def apply_imagenet_normalization(images: Value) -> Value:
    """Convert `(1, height, width, 3)` to channels-first, and standardize it with the ImageNet statistics."""
    mean = [[[value]] for value in IMAGENET_MEAN]
    std = [[[value]] for value in IMAGENET_STD]
    return (images.transpose(0, 3, 1, 2) - mean) / std


def embed_patches(network: nn.Module, pixels: Value, input_shape: tuple[int, int]) -> tuple[Value, tuple[int, int]]:
    """Return the patch embeddings, as `(patch_count, feature_count)`, and the shape of the patch grid."""
    model = export_torch_module(network, torch.zeros(1, 3, *input_shape))
    _, row_count, column_count, feature_count = (
        axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim
    )
    (embeddings,) = pixels.graph.inline_model(model, pixels)
    return embeddings.reshape(row_count * column_count, feature_count), (row_count, column_count)

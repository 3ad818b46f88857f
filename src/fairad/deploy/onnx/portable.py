"""Convert a graph with a fixed input shape to a static one, as OpenCV DNN and TensorRT require."""

import sys

import onnx
from onnxscript import ir, optimizer, rewriter

from fairad_schemas.errors import InputError

_PORTABLE_DTYPES = frozenset({ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL})
"""The integers are indices and shapes."""
_CONTROL_FLOW_OPERATORS = frozenset({"If", "Loop", "Scan"})

_REORDER_GELU_FACTORS = rewriter.RewriteRule(
    lambda op, x, scaled_x, one, half: op.Mul(x, op.Mul(half, op.Add(op.Erf(scaled_x), one))),
    lambda op, x, scaled_x, one, half: op.Mul(op.Mul(x, op.Add(op.Erf(scaled_x), one)), half),
)
"""OpenCV 5.1 crashes with a segmentation fault on GELU as torch exports it. This order gives the same values."""


def convert_to_static_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Evaluate every node that does not depend on pixel values. Raise `InputError` unless the result is portable."""
    ir_model = ir.from_proto(model)
    _REORDER_GELU_FACTORS.apply_to_model(ir_model)
    optimizer.fold_constants(
        ir_model, onnx_shape_inference=True, output_size_limit=sys.maxsize, should_fold=lambda _: True
    )
    passes = ir.passes.common
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateHashedInitializersPass(),
        passes.ClearMetadataAndDocStringPass(),
    )(ir_model)
    for node in ir_model.graph:
        if violation := _describe_violation(node):
            raise InputError(
                f"--portable needs a static float32 graph, but the detector's operator {node.op_type} {violation}. "
                "Export without --portable."
            )
    static_model: onnx.ModelProto = ir.to_proto(ir_model)
    return static_model


def _describe_violation(node: ir.Node) -> str | None:
    if node.op_type in _CONTROL_FLOW_OPERATORS:
        return "is control flow"
    for value in (*node.inputs, *node.outputs):
        if value is None or not value.name or value.is_graph_input():
            continue
        if value.shape is None or value.shape.is_dynamic():
            return "has a dynamic shape"
        if value.dtype not in _PORTABLE_DTYPES:
            return f"uses {value.dtype}"
    return None

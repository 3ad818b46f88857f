"""Build an ONNX graph with Python expressions: `graph.Relu(x * 2.0)` adds a `Mul` node and a `Relu` node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET_VERSION = 18
FLOAT = onnx.TensorProto.FLOAT
DOUBLE = onnx.TensorProto.DOUBLE
INT64 = onnx.TensorProto.INT64
BOOL = onnx.TensorProto.BOOL

IS_PORTABLE = ContextVar("is_portable", default=False)
"""True while a detector builds the graph of a portable file. The public method `to_onnx` takes only a shape."""

Dimensions = Sequence[int | str | None]


def _make_binary_method(operator: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply_operator(value: Value, other: Any) -> Value:
        operands = (other, value) if is_reflected else (value, other)
        return value.graph.add_node(operator, *operands)[0]

    return apply_operator


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic tensor in a graph.

    A Python int operand becomes int64 and a float float32. ONNX never casts implicitly, and `/` truncates integers.
    """

    graph: GraphBuilder
    name: str

    __array_ufunc__ = None  # makes NumPy defer to the reflected methods
    __add__ = _make_binary_method("Add")
    __sub__ = _make_binary_method("Sub")
    __mul__ = _make_binary_method("Mul")
    __truediv__ = _make_binary_method("Div")
    __matmul__ = _make_binary_method("MatMul")
    __gt__ = _make_binary_method("Greater")
    __ge__ = _make_binary_method("GreaterOrEqual")
    __lt__ = _make_binary_method("Less")
    __le__ = _make_binary_method("LessOrEqual")
    __and__ = _make_binary_method("And")
    __rsub__ = _make_binary_method("Sub", is_reflected=True)
    __rmul__ = _make_binary_method("Mul", is_reflected=True)
    __rmatmul__ = _make_binary_method("MatMul", is_reflected=True)

    def __getitem__(self, index: Any) -> Value:
        return self.graph.Gather(self, index)

    def to(self, dtype: int) -> Value:
        return self.graph.Cast(self, to=dtype)

    def reshape(self, *shape: int | Value) -> Value:
        """Reshape as ONNX does: 0 copies the input's dimension, and -1 is inferred."""
        return self.graph.Reshape(self, self.graph.build_vector(*shape))

    def transpose(self, *axes: int) -> Value:
        return self.graph.Transpose(self, perm=axes)

    def reduce(self, reduction: str, *axes: int) -> Value:
        """Apply the operator `Reduce<reduction>`, such as `ReduceMax`, and drop the reduced axes."""
        return self.graph.add_node(f"Reduce{reduction}", self, list(axes), keepdims=0)[0]

    def reduce_top_mean(self, top_count: int) -> Value:
        """Return the mean of the `top_count` largest values, over all axes."""
        top_values, _ = self.graph.add_node("TopK", self.reshape(-1), [top_count], output_count=2)
        return top_values.reduce("Mean", 0)


class GraphOutput(NamedTuple):
    value: Value
    dtype: int
    shape: Dimensions


class GraphBuilder:
    """Collects the nodes of a graph. Each single-output ONNX operator is a method, such as `graph.Concat`.

    Args:
        parent: The enclosing graph, if this is a subgraph such as the body of a `Loop`.
    """

    def __init__(self, parent: GraphBuilder | None = None) -> None:
        self.opset_version: int = parent.opset_version if parent else OPSET_VERSION
        self._name_counter: Iterator[int] = parent._name_counter if parent else count()
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._first_copies: dict[int, tuple[onnx.ModelProto, onnx.GraphProto]] = {}  # by the id of the model

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        # Operator names are capitalized. Without this check, a mistyped method would silently add an invalid node.
        if not operator[:1].isupper():
            raise AttributeError(f"GraphBuilder has no attribute {operator!r}.")
        return lambda *inputs, **attributes: self.add_node(operator, *inputs, **attributes)[0]

    def add_input(self, name: str, dtype: int, shape: Dimensions) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return Value(self, name)

    def add_constant(self, content: Any) -> Value:
        array = np.asarray(content)
        is_python_float = array.dtype.kind == "f" and not isinstance(content, np.ndarray | np.generic)
        if is_python_float:
            array = array.astype(np.float32)
        value = Value(self, self._generate_name("constant"))
        self._constants.append(numpy_helper.from_array(array, value.name))
        return value

    def add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> list[Value]:
        """Add a node and return its outputs. An input may be a `Value`, a constant, or None to omit it."""
        input_names = [self._resolve_input_name(operand) for operand in inputs]
        output_names = [self._generate_name(operator) for _ in range(output_count)]
        self._nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return [Value(self, name) for name in output_names]

    def build_vector(self, *elements: int | Value) -> Value:
        if not any(isinstance(element, Value) for element in elements):
            return self.add_constant(np.array(elements, np.int64))
        return self.Concat(*(self.Reshape(element, [1]) for element in elements), axis=0)

    def resize_bilinear(self, plane: Value, shape: Any) -> Value:
        """Resize a 2-D tensor, as `resize_anomaly_map` does."""
        batch_shape = self.Concat([1, 1], shape, axis=0)
        resized = self.Resize(self.Unsqueeze(plane, [0, 1]), None, None, batch_shape, mode="linear")
        return self.Squeeze(resized, [0, 1])

    def resize_nearest(self, mask: Value, output_shape: Value) -> Value:
        """Resize a 2-D tensor, as `resize_mask_nearest` does."""
        input_shape = self.Shape(mask)
        for axis in (0, 1):
            output_size = output_shape[axis]
            source_indices = (self.Range(0, output_size, 1) * 2 + 1) * input_shape[axis] / (output_size * 2)
            mask = self.Gather(mask, source_indices, axis=axis)
        return mask

    def add_loop(
        self, iteration_count: Value, build_body: Callable[[Value], list[Value]], output_shapes: Sequence[Dimensions]
    ) -> list[Value]:
        """Add a `Loop`, and return each float output of `build_body(index)`, stacked along a new first axis."""
        body = GraphBuilder(self)
        index = body.add_input("index", INT64, ())
        outputs = {"condition_out": GraphOutput(body.add_input("condition_in", BOOL, ()), BOOL, ())}
        for value, shape in zip(build_body(index), output_shapes, strict=False):
            outputs[self._generate_name("scan_output")] = GraphOutput(value, FLOAT, shape)
        body_proto = body.to_graph_proto(outputs)
        return self.add_node("Loop", iteration_count, True, body=body_proto, output_count=len(outputs) - 1)

    def unroll_loop(self, iteration_count: int, build_body: Callable[[Value], list[Value]]) -> list[Value]:
        """Return the same values as `add_loop`, from one copy of the body's nodes per iteration."""
        iterations = [build_body(self.add_constant(index)) for index in range(iteration_count)]
        return [
            self.Concat(*(self.Unsqueeze(value, [0]) for value in values), axis=0)
            for values in zip(*iterations, strict=True)
        ]

    def inline_model(self, model: onnx.ModelProto, model_input: Value) -> list[Value]:
        """Copy a single-input model of the same opset into this graph, and return its outputs.

        All copies of one model share its weights.
        """
        subgraph = onnx.compose.add_prefix(model, f"{self._generate_name('submodel')}/").graph
        _, first_copy = self._first_copies.setdefault(id(model), (model, subgraph))
        self._nodes.append(helper.make_node("Identity", [model_input.name], [subgraph.input[0].name]))
        if subgraph is first_copy:
            self._constants.extend(subgraph.initializer)
        else:
            for source, alias in zip(first_copy.initializer, subgraph.initializer, strict=True):
                self._nodes.append(helper.make_node("Identity", [source.name], [alias.name]))
        self._nodes.extend(map(copy, subgraph.node))  # a reference to a node would retain this copy of the weights
        return [Value(self, output.name) for output in subgraph.output]

    def to_graph_proto(self, outputs: Mapping[str, GraphOutput]) -> onnx.GraphProto:
        nodes = list(self._nodes)
        output_infos = []
        for name, output in outputs.items():
            nodes.append(helper.make_node("Identity", [output.value.name], [name]))
            output_infos.append(helper.make_tensor_value_info(name, output.dtype, output.shape))
        return helper.make_graph(nodes, "fairad", self._inputs, output_infos, self._constants)

    def to_model_proto(self, outputs: Mapping[str, GraphOutput]) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset_version)]
        return helper.make_model_gen_version(self.to_graph_proto(outputs), opset_imports=opsets, producer_name="fairad")

    def _generate_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._name_counter)}"

    def _resolve_input_name(self, operand: Any) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Value):
            return operand.name
        return self.add_constant(operand).name


def build_detector_model(
    input_shape: tuple[int, int], build_outputs: Callable[[Value], tuple[Value, Value]]
) -> onnx.ModelProto:
    """Build the model that `Detector.to_onnx` returns.

    `build_outputs` receives a batch of one image, and returns its score and its 2-D anomaly map.
    """
    graph = GraphBuilder()
    images = graph.add_input("images", FLOAT, (1, *input_shape, 3))
    score, anomaly_map = build_outputs(images)
    anomaly_maps = graph.Unsqueeze(anomaly_map, [0])
    return graph.to_model_proto(
        {
            "scores": GraphOutput(score.reshape(1), FLOAT, [1]),
            "maps": GraphOutput(anomaly_maps, FLOAT, [1, None, None]),
        }
    )

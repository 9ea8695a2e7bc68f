"""Writes a graph as ONNX: channels first, batch size 1, and int8 as QuantizeLinear/DequantizeLinear (QDQ) pairs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from mobilefit.export.decompositions import (
    compute_border_factors,
    decompose_average_pool,
    decompose_hard_sigmoid,
    get_nearest_indices,
    quantize_factors,
)
from mobilefit.export.int8_constraints import PIXEL_QPARAMS, SIGMOID_QPARAMS, TANH_QPARAMS, get_explicit_clamp
from mobilefit.export.lowering import Lowering
from mobilefit.export.runtime_versions import select_onnx_versions
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, Node, QuantizationParams


def write_onnx(graph: Graph, lowering: Lowering, runtime_version: str | None) -> bytes:
    """Serialize `graph` for `lowering`. Raises MobilefitError if ONNX Runtime `runtime_version` cannot load it."""
    ir_version, opset = select_onnx_versions(any(node.is_quantized for node in graph.nodes), runtime_version)
    writer = _Writer(graph, lowering, opset)
    for node in graph.nodes:
        writer.values[node.name] = HANDLERS[type(node.op)](writer, node)
    outputs = []
    for name in graph.outputs:
        value = writer.get_value(name, graph[name].is_quantized)
        if value == writer.nodes[-1].output[0] and len(graph.outputs) == 1:
            writer.nodes[-1].output[0] = name
        else:
            writer.nodes.append(helper.make_node("Identity", [value], [name]))
        shape = graph.shapes[name][:: -1 if isinstance(graph[name].op, ops.PerAnchor) else 1]
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *shape]))
    onnx_graph = helper.make_graph(writer.nodes, "main", writer.inputs, outputs)
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(onnx_graph, ir_version=ir_version, opset_imports=opsets, producer_name="mobilefit")
    writer.model.MergeFrom(model)
    return bytes(writer.model.SerializeToString())


class _QuantizedValue(NamedTuple):
    data: str
    scale: str
    zero_point: str


class _Writer:
    """Collects ONNX nodes and initializers. Methods take and return the names of ONNX values."""

    def __init__(self, graph: Graph, lowering: Lowering, opset: int) -> None:
        self.graph, self.lowering, self.opset = graph, lowering, opset
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.model = ModelProto()  # Initializers are added directly, since each of ONNX's helpers would copy them.
        self.values: dict[str, str] = {}  # By graph tensor name, as is `quantized_values`.
        self.quantized_values: dict[str, _QuantizedValue] = {}

    def emit(self, op_type: str, prefix: str, *inputs: str, **attributes: Any) -> str:
        name = f"{prefix}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_constant(self, value: Any, dtype: Any = np.float32) -> str:
        initializers, array = self.model.graph.initializer, np.asarray(value, dtype)
        name, data_type = f"c{len(initializers)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        initializers.add(name=name, dims=array.shape, data_type=data_type, raw_data=array.tobytes())
        return name

    def add_indices(self, value: Any) -> str:
        return self.add_constant(value, np.int64)

    def add_integers(self, int8_values: Any, dtype: str | None = None) -> str:
        """Add `int8_values`, shifted to the range of `dtype`, which defaults to that of the activations."""
        dtype = dtype or self.lowering.activations
        return self.add_constant(np.asarray(int8_values, int) + np.iinfo(dtype).min + 128, dtype)

    def add_qparams(self, qparams: QuantizationParams, dtype: str | None = None) -> tuple[str, str]:
        return self.add_constant(qparams.scale), self.add_integers(qparams.zero_point, dtype)

    def add_quantized_constant(self, prefix: str, int8_values: Any, scale: float) -> str:
        inputs = self.add_integers(int8_values), *self.add_qparams(QuantizationParams(scale, 0))
        return self.emit("DequantizeLinear", prefix, *inputs)

    def add_float_weight(self, prefix: str, weight: Array) -> str:
        if self.lowering.precision == "float16":
            return self.emit("Cast", prefix, self.add_constant(weight, np.float16), to=TensorProto.FLOAT)
        return self.add_constant(weight)

    def add_quantized_weight(self, prefix: str, weight: Array, scales: Array) -> str:
        zero_points = self.add_constant(np.zeros(len(scales)), weight.dtype)
        inputs = self.add_constant(weight, weight.dtype), self.add_constant(scales), zero_points
        return self.emit("DequantizeLinear", prefix, *inputs, axis=0)

    def emit_quantize(self, prefix: str, x: str, qparams: QuantizationParams | None) -> _QuantizedValue:
        assert qparams
        scale, zero_point = self.add_qparams(qparams)
        return _QuantizedValue(self.emit("QuantizeLinear", prefix, x, scale, zero_point), scale, zero_point)

    def emit_qdq(self, node: Node, x: str, qparams: QuantizationParams | None) -> str:
        """In an int8 `node`, pass the intermediate `x` through `qparams`, so that the ops on both sides fuse."""
        if not node.is_quantized:
            return x
        return self.emit("DequantizeLinear", node.name, *self.emit_quantize(node.name, x, qparams))

    def emit_clamp(self, node: Node, x: str, clamp: ops.Clamp) -> str:
        """Apply `clamp` to `x`. In an int8 `node`, any Clip follows QuantizeLinear, so that the op still fuses."""
        if (clamp := get_explicit_clamp(node, clamp)) == ops.NO_CLAMP:
            return x
        if node.is_quantized and node.quantization:
            value = self.emit_quantize(node.name, x, node.quantization)
            limits = (self.add_integers(node.quantization.quantize(limit)) for limit in clamp)
            self.quantized_values[node.name] = value._replace(data=self.emit("Clip", node.name, value.data, *limits))
            return x
        if clamp == (0, math.inf):
            return self.emit("Relu", node.name, x)
        return self.emit("Clip", node.name, x, *map(self.add_constant, clamp))

    def emit_without_qdq(self, op_type: str, node: Node, *constants: str, **attributes: Any) -> str:
        """Apply an op directly to `node`'s quantized input. In a QDQ group, ONNX Runtime would run it in float."""
        value = self.get_quantized(node.inputs[0])
        output = self.emit(op_type, node.name, value.data, *constants, **attributes)
        self.quantized_values[node.name] = value._replace(data=output)
        return output

    def get_quantized(self, name: str) -> _QuantizedValue:
        if name not in self.quantized_values:
            self.quantized_values[name] = self.emit_quantize(name, self.values[name], self.graph[name].quantization)
        return self.quantized_values[name]

    def get_value(self, name: str, for_int8: bool) -> str:
        """Every consumer gets its own DequantizeLinear, since ONNX Runtime fuses no QDQ group that shares one."""
        if not (for_int8 or self.graph[name].is_quantized):
            return self.values[name]
        return self.emit("DequantizeLinear", name, *self.get_quantized(name))

    def get_inputs(self, node: Node) -> list[str]:
        return [self.get_value(name, node.is_quantized) for name in node.inputs]


def _write_input(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Input)
    if not node.op.pixels:
        writer.inputs.append(helper.make_tensor_value_info(node.name, TensorProto.FLOAT, [1, *node.op.shape]))
        return node.name
    channels, *size = node.op.shape
    writer.inputs.append(helper.make_tensor_value_info(node.name, TensorProto.UINT8, [1, *size, channels]))
    pixels = writer.emit("Transpose", node.name, node.name, perm=[0, 3, 1, 2])
    qparams = writer.add_qparams(node.quantization or PIXEL_QPARAMS, "uint8")
    if node.is_quantized and writer.lowering.activations == "uint8":
        writer.quantized_values[node.name] = _QuantizedValue(pixels, *qparams)
        return pixels
    return writer.emit("DequantizeLinear", node.name, pixels, *qparams)


def _get_window_attributes(writer: _Writer, node: Node, op: ops.Window) -> dict[str, Any]:
    """Padding is always explicit, since runtimes disagree on `auto_pad` and `ceil_mode`."""
    (top, bottom), (left, right) = map(op.compute_pads, writer.graph.shapes[node.inputs[0]][1:])
    attributes = {"kernel_shape": [op.kernel] * 2, "strides": [op.stride] * 2, "pads": [top, left, bottom, right]}
    return attributes | ({"dilations": [op.dilation] * 2} if op.dilation > 1 else {})


def _write_convolution(writer: _Writer, node: Node, window: dict[str, Any] | None = None) -> str:
    assert isinstance(node.op, ops.Convolution)
    if node.is_quantized:
        scales, input_qparams = node.weights["weight_scale"], writer.graph[node.inputs[0]].quantization
        assert input_qparams
        weights = [
            writer.add_quantized_weight(node.name, node.weights["weight"], scales),
            writer.add_quantized_weight(node.name, node.weights["bias"], scales * np.float32(input_qparams.scale)),
        ]
    else:
        roles = (role for role in ("weight", "bias") if role in node.weights)
        weights = [writer.add_float_weight(node.name, node.weights[role]) for role in roles]
    window, group_count = window or _get_window_attributes(writer, node, node.op), writer.graph.count_groups(node)
    x = writer.emit("Conv", node.name, *writer.get_inputs(node), *weights, **window, group=group_count)
    return writer.emit_clamp(node, x, node.op.clamp)


def _write_batch_norm(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.BatchNorm)
    weights = [writer.add_constant(node.weights[role]) for role in ("weight", "bias", "running_mean", "running_var")]
    return writer.emit("BatchNormalization", node.name, *writer.get_inputs(node), *weights, epsilon=node.op.epsilon)


def _write_activation(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Activation)
    if (kind := node.op.kind) in ops.ACTIVATION_CLAMPS:
        return _write_clamp(writer, node, ops.ACTIVATION_CLAMPS[kind])
    if kind == "tanh" and node.is_quantized and node.quantization == TANH_QPARAMS:
        return _write_int8_tanh(writer, node)
    if kind == "hard_sigmoid" and node.is_quantized:
        return _write_convolution(writer, decompose_hard_sigmoid(writer.graph, node))
    (x,) = writer.get_inputs(node)
    if kind in ("sigmoid", "tanh"):
        return writer.emit(kind.title(), node.name, x)
    if kind == "swish":
        gate = writer.emit("Sigmoid", node.name, x)
        return writer.emit("Mul", node.name, *writer.get_inputs(node), writer.emit_qdq(node, gate, SIGMOID_QPARAMS))
    gate = writer.emit("HardSigmoid", node.name, x, alpha=1 / 6, beta=0.5)
    return gate if kind == "hard_sigmoid" else writer.emit("Mul", node.name, x, gate)


def _write_int8_tanh(writer: _Writer, node: Node) -> str:
    """ONNX Runtime has no int8 tanh. Use tanh(x) = 2 sigmoid(2x) - 1, with the affine parts folded into qparams."""
    qparams, (x, _, zero_point) = writer.graph[node.inputs[0]].quantization, writer.get_quantized(node.inputs[0])
    assert qparams
    x = writer.emit("DequantizeLinear", node.name, x, writer.add_constant(2 * qparams.scale), zero_point)
    x = writer.emit_quantize(node.name, writer.emit("Sigmoid", node.name, x), SIGMOID_QPARAMS).data
    writer.quantized_values[node.name] = _QuantizedValue(x, *writer.add_qparams(TANH_QPARAMS))
    return x


def _write_clamp(writer: _Writer, node: Node, clamp: ops.Clamp) -> str:
    if node.is_quantized:
        return _write_offset(writer, replace(node, op=ops.Offset(0.0, clamp=clamp)))
    return writer.emit_clamp(node, writer.get_inputs(node)[0], clamp)


def _write_clip(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Clip)
    return _write_clamp(writer, node, node.op.limits)


def _write_leaky_relu(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.LeakyRelu)
    return writer.emit("LeakyRelu", node.name, *writer.get_inputs(node), alpha=float(node.op.slope))


def _write_softmax(writer: _Writer, node: Node) -> str:
    (x,) = writer.get_inputs(node)
    if writer.opset >= 13 or math.prod(writer.graph.shapes[node.name][1:]) == 1:
        return writer.emit("Softmax", node.name, x, axis=1)
    # Before opset 13, Softmax normalizes over `axis` and all later axes.
    x = writer.emit("Softmax", node.name, writer.emit("Transpose", node.name, x, perm=[0, 2, 3, 1]), axis=3)
    return writer.emit("Transpose", node.name, x, perm=[0, 3, 1, 2])


def _write_max_pool(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.MaxPool)
    (x,), window = writer.get_inputs(node), _get_window_attributes(writer, node, node.op)
    if max(window["pads"]) >= node.op.kernel:  # ONNX Runtime rejects such padding, even with dilation.
        top, left, bottom, right = window.pop("pads")
        pads = writer.add_indices([0, 0, top, left, 0, 0, bottom, right])
        x = writer.emit("Pad", node.name, x, pads, writer.add_constant(np.finfo(np.float32).min))
    return writer.emit_clamp(node, writer.emit("MaxPool", node.name, x, **window), node.op.clamp)


def _write_average_pool(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.AveragePool)
    op, window = node.op, _get_window_attributes(writer, node, node.op)
    factors = compute_border_factors(op, *writer.graph.shapes[node.inputs[0]][1:])
    # AveragePool has no dilation before opset 19, and ONNX Runtime's int8 kernel for it is several times slower.
    if use_convolution := op.dilation > 1 or node.is_quantized:
        depthwise = decompose_average_pool(writer.graph, node, replace(op, clamp=ops.NO_CLAMP))
        x = _write_convolution(writer, depthwise, window)
    else:
        window["count_include_pad"] = int(op.counts_padding)
        x = writer.emit("AveragePool", node.name, *writer.get_inputs(node), **window)
    if (use_convolution or op.counts_padding) and (factors != 1).any():
        if node.is_quantized:
            constant = writer.add_quantized_constant(node.name, *quantize_factors(factors))
        else:
            constant = writer.add_constant(factors)
        x = writer.emit("Mul", node.name, writer.emit_qdq(node, x, node.quantization), constant)
    return writer.emit_clamp(node, x, op.clamp)


def _write_pad(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Pad)
    pads = writer.add_indices([0, 0, node.op.top, node.op.left, 0, 0, node.op.bottom, node.op.right])
    if _keeps_qparams(writer.graph, node):
        return writer.emit_without_qdq("Pad", node, pads, writer.get_quantized(node.inputs[0]).zero_point)
    return writer.emit("Pad", node.name, *writer.get_inputs(node), pads)


def _keeps_qparams(graph: Graph, node: Node) -> bool:
    return node.is_quantized and all(graph[name].quantization == node.quantization for name in node.inputs)


def _write_resize(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Resize)
    op, shape = node.op, writer.graph.shapes[node.name]
    size_pairs = list(zip(writer.graph.shapes[node.inputs[0]][1:], shape[1:], strict=True))
    if op.mode == "nearest" and any(output_size % input_size for input_size, output_size in size_pairs):
        (x,) = writer.get_inputs(node)
        for axis, sizes in enumerate(size_pairs, 2):
            x = writer.emit("Gather", node.name, x, writer.add_indices(get_nearest_indices(*sizes)), axis=axis)
        return x
    omitted = "" if writer.opset >= 13 else writer.add_constant([])
    constants = omitted, omitted, writer.add_indices([1, *shape])  # roi, scales, sizes
    attributes = {"mode": "nearest", "nearest_mode": "floor"} if op.mode == "nearest" else {"mode": "linear"}
    attributes["coordinate_transformation_mode"] = op.coordinates
    if op.mode == "bilinear" and _keeps_qparams(writer.graph, node):
        return writer.emit_without_qdq("Resize", node, *constants, **attributes)
    return writer.emit("Resize", node.name, *writer.get_inputs(node), *constants, **attributes)


def _write_slice(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Slice)
    constants = (writer.add_indices([value]) for value in (node.op.start, node.op.stop, 1))  # starts, ends, axes
    return writer.emit("Slice", node.name, *writer.get_inputs(node), *constants)


def _write_shuffle(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Shuffle)
    channels, height, width = writer.graph.shapes[node.name]
    if node.is_quantized:  # ONNX Runtime runs int8 channels last, where transposing is over ten times slower.
        indices = np.arange(channels).reshape(node.op.groups, -1).T.ravel()
        return writer.emit("Gather", node.name, *writer.get_inputs(node), writer.add_indices(indices), axis=1)
    grouped_shape = writer.add_indices([1, node.op.groups, channels // node.op.groups, height, width])
    x = writer.emit("Reshape", node.name, *writer.get_inputs(node), grouped_shape)
    x = writer.emit("Transpose", node.name, x, perm=[0, 2, 1, 3, 4])
    return writer.emit("Reshape", node.name, x, writer.add_indices([1, channels, height, width]))


def _write_per_anchor(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.PerAnchor)
    skip_qdq = _keeps_qparams(writer.graph, node)
    inputs = [writer.get_quantized(name).data for name in node.inputs] if skip_qdq else writer.get_inputs(node)
    inputs = [writer.emit("Transpose", node.name, x, perm=[0, 2, 3, 1]) for x in inputs]
    shape = writer.add_indices([1, -1, node.op.values])
    output = writer.emit("Concat", node.name, *(writer.emit("Reshape", node.name, x, shape) for x in inputs), axis=1)
    if skip_qdq:
        writer.quantized_values[node.name] = writer.get_quantized(node.inputs[0])._replace(data=output)
    return output


def _write_add(writer: _Writer, node: Node, *constants: str) -> str:
    x = writer.emit("Add", node.name, *writer.get_inputs(node), *constants)
    return writer.emit_clamp(node, x, ops.get_clamp(node.op))


def _write_offset(writer: _Writer, node: Node) -> str:
    assert isinstance(node.op, ops.Offset)
    if not node.is_quantized:
        return _write_add(writer, node, writer.add_constant(node.op.amount))
    assert node.quantization
    value, scale = node.quantization.quantize_constant(node.op.amount)
    return _write_add(writer, node, writer.add_quantized_constant(node.name, value, scale))


def _create_handler(op_type: str, **attributes: Any) -> Callable[[_Writer, Node], str]:
    return lambda writer, node: writer.emit(op_type, node.name, *writer.get_inputs(node), **attributes)


HANDLERS: dict[type[ops.Op], Callable[[_Writer, Node], str]] = {
    ops.Input: _write_input,
    ops.Conv: _write_convolution,
    ops.Depthwise: _write_convolution,
    ops.BatchNorm: _write_batch_norm,
    ops.Activation: _write_activation,
    ops.Dropout: _create_handler("Identity"),
    ops.Add: _write_add,
    ops.Mul: _create_handler("Mul"),
    ops.Offset: _write_offset,
    ops.GlobalPool: _create_handler("GlobalAveragePool"),
    ops.LeakyRelu: _write_leaky_relu,
    ops.Clip: _write_clip,
    ops.Softmax: _write_softmax,
    ops.MaxPool: _write_max_pool,
    ops.AveragePool: _write_average_pool,
    ops.Pad: _write_pad,
    ops.Resize: _write_resize,
    ops.Concat: _create_handler("Concat", axis=1),
    ops.Slice: _write_slice,
    ops.Shuffle: _write_shuffle,
    ops.Flatten: _create_handler("Flatten"),
    ops.PerAnchor: _write_per_anchor,
}

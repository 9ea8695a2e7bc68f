"""Writes a graph as TFLite: channels last, batch size 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mobilefit.export.decompositions import decompose_hard_sigmoid
from mobilefit.export.int8_constraints import PIXEL_QPARAMS, SIGMOID_QPARAMS, get_fixed_qparams
from mobilefit.export.lowering import Lowering
from mobilefit.export.runtime_versions import check_tflite_version
from mobilefit.export.tflite import movement_ops, window_ops
from mobilefit.export.tflite.graph_writer import GraphWriter
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, Node, get_batch_norm_affine


def write_tflite(graph: Graph, lowering: Lowering, runtime_version: str | None) -> bytes:
    """Serialize `graph` for `lowering`. Raises MobilefitError if TFLite `runtime_version` cannot load it."""
    writer = GraphWriter(graph, lowering)
    for node in graph.nodes:
        writer.tensor_indices[node.name, node.is_quantized] = _write_node(writer, node)
    outputs = [writer.get_tensor(name, graph[name].quantization is not None) for name in graph.outputs]
    if runtime_version:
        check_tflite_version(writer.op_versions, runtime_version)
    return writer.serialize(writer.inputs, outputs)


def _write_node(writer: GraphWriter, node: Node) -> int:
    """Some int8 kernels dictate their output's qparams. A QUANTIZE follows if `node` has different ones."""
    if isinstance(node.op, ops.DataMovementOp | ops.Dropout) and not isinstance(node.op, ops.Concat | ops.PerAnchor):
        kernel_node = writer.inherit_qparams(node)
    else:
        kernel_node = replace(node, quantization=get_fixed_qparams(node.op) or node.quantization)
    writer.get_inputs(node)  # Convert the inputs first, so that none of them is renamed below.
    first_new_index = len(writer.tensors)
    output = writer.emit_requantize(node, HANDLERS[type(node.op)](writer, kernel_node))
    if node.inputs and output >= first_new_index:
        writer.tensors[output].name = node.name
    return output


def _write_input(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Input)
    if not node.op.pixels:
        writer.inputs.append(writer.add_output(node))
        return writer.inputs[-1]
    qparams, shape = node.quantization or PIXEL_QPARAMS, writer.get_output_shape(node)
    writer.inputs.append(writer.add_tensor(node.name, shape, "uint8", qparams.scale, qparams.zero_point + 128))
    opcode = "QUANTIZE" if node.is_quantized else "DEQUANTIZE"
    return writer.add_operator(opcode, 1, [writer.inputs[-1]], writer.add_output(node, ".in"))


def _write_batch_norm(writer: GraphWriter, node: Node) -> int:
    gain, shift = get_batch_norm_affine(node)
    inputs = [_emit_float_scale(writer, node, gain), writer.add_floats(f"{node.name}.shift", shift)]
    return writer.emit_fused(node, "ADD", 1, inputs, "Add")


def _emit_float_scale(writer: GraphWriter, node: Node, factor: Array | float) -> int:
    inputs = [*writer.get_inputs(node), writer.add_floats(f"{node.name}.factor", factor)]
    return writer.add_operator("MUL", 1, inputs, writer.add_output(node, ".scaled"), "Mul")


def _write_activation(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Activation)
    (x,), kind = writer.get_inputs(node), node.op.kind
    if kind in ops.ACTIVATION_CLAMPS and node.is_quantized:
        return _write_offset(writer, replace(node, op=ops.Offset(0.0, clamp=ops.ACTIVATION_CLAMPS[kind])))
    if kind == "hard_sigmoid":
        if node.is_quantized:
            return window_ops.write_convolution(writer, decompose_hard_sigmoid(writer.graph, node))
        inputs = [_emit_float_scale(writer, node, 1 / 6), writer.add_floats(f"{node.name}.half", 0.5)]
        return writer.emit_fused(replace(node, op=ops.Add(clamp=(0.0, 1.0))), "ADD", 1, inputs, "Add")
    if kind in ("sigmoid", "tanh"):
        return writer.emit("TANH" if kind == "tanh" else "LOGISTIC", [x], writer.add_output(node))
    if kind == "swish":
        gate = writer.emit("LOGISTIC", [x], writer.add_output(replace(node, quantization=SIGMOID_QPARAMS)))
        return _write_mul(writer, node, gate)
    return writer.add_operator(kind.upper(), 1, [x], writer.add_output(node))


def _write_leaky_relu(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.LeakyRelu)
    return writer.emit("LEAKY_RELU", writer.get_inputs(node), writer.add_output(node), "LeakyRelu", alpha=node.op.slope)


def _write_clip(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Clip)
    return _write_offset(writer, replace(node, op=ops.Offset(0.0, clamp=node.op.limits)))


def _write_softmax(writer: GraphWriter, node: Node) -> int:
    return writer.emit("SOFTMAX", writer.get_inputs(node), writer.add_output(node), "Softmax", beta=1.0)


def _write_add(writer: GraphWriter, node: Node, *extra_inputs: int) -> int:
    return writer.emit_fused(node, "ADD", 1 + node.is_quantized, [*writer.get_inputs(node), *extra_inputs], "Add")


def _write_offset(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Offset)
    if not node.is_quantized:
        return _write_add(writer, node, writer.add_floats(f"{node.name}.amount", node.op.amount))
    assert node.quantization
    value, scale = node.quantization.quantize_constant(node.op.amount)
    return _write_add(writer, node, writer.add_constant(f"{node.name}.amount", np.array([value], np.int8), scale))


def _write_mul(writer: GraphWriter, node: Node, *extra_inputs: int) -> int:
    version, inputs, output = 1, [*writer.get_inputs(node), *extra_inputs], writer.add_output(node)
    if node.is_quantized:
        scales = [writer.tensors[index].quantization.scale[0] for index in (*inputs, output)]
        version = 3 if scales[0] * scales[1] >= scales[2] else 2
    return writer.add_operator("MUL", version, inputs, output, "Mul")


HANDLERS: dict[type[ops.Op], Callable[[GraphWriter, Node], int]] = {
    ops.Input: _write_input,
    ops.Conv: window_ops.write_convolution,
    ops.Depthwise: window_ops.write_depthwise,
    ops.BatchNorm: _write_batch_norm,
    ops.Activation: _write_activation,
    ops.Dropout: lambda writer, node: writer.get_inputs(node)[0],
    ops.Add: _write_add,
    ops.Mul: _write_mul,
    ops.Offset: _write_offset,
    ops.GlobalPool: window_ops.write_global_pool,
    ops.LeakyRelu: _write_leaky_relu,
    ops.Clip: _write_clip,
    ops.Softmax: _write_softmax,
    ops.MaxPool: window_ops.write_max_pool,
    ops.AveragePool: window_ops.write_average_pool,
    ops.Pad: movement_ops.write_pad,
    ops.Resize: movement_ops.write_resize,
    ops.Concat: movement_ops.write_concat,
    ops.Slice: movement_ops.write_slice,
    ops.Shuffle: movement_ops.write_shuffle,
    ops.Flatten: movement_ops.write_flatten,
    ops.PerAnchor: movement_ops.write_per_anchor,
}

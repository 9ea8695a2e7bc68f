"""TFLite handlers for convolutions and pools. Their operators support only SAME and VALID padding."""

from dataclasses import replace
from functools import reduce
from typing import get_args

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from mobilefit.export.decompositions import compute_border_factors, decompose_average_pool, quantize_factors
from mobilefit.export.int8_constraints import get_explicit_clamp
from mobilefit.export.lowering import KernelFamily
from mobilefit.export.tflite.graph_writer import GraphWriter, Pads
from mobilefit.export.tflite.movement_ops import emit_constant_pad, emit_slice
from mobilefit.export.tflite.pixel_packing import can_pair_columns, get_fold_factor, pair_columns
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Node

_MAX_NPU_POOL_WIDTH = 256


def write_convolution(writer: GraphWriter, node: Node, pads: Pads | None = None) -> int:
    assert isinstance(node.op, ops.Convolution)
    (x,), op, weight = writer.get_inputs(node), node.op, node.weights["weight"]
    (_, height, width, channels), (filters, fan_in) = writer.get_shape(x), weight.shape[:2]
    is_depthwise = isinstance(op, ops.Depthwise) or fan_in == 1 < channels
    weight = weight.transpose((1, 2, 3, 0) if is_depthwise else (0, 2, 3, 1))
    like_input, pads = writer.inherit_qparams(node), pads or _get_pads(writer, node, op)
    fields = _get_window_fields(op.stride) | {"dilationHFactor": op.dilation, "dilationWFactor": op.dilation}
    if writer.lowering.paired_stem and can_pair_columns(writer.graph, node):
        weight, column_pads = pair_columns(weight, pads[1], width, op.compute_output_size(width))
        x = writer.emit_reshape(like_input, ".paired", x, [1, height, width // 2, 2 * channels])
        x, fields["strideW"] = writer.emit_zero_pad(like_input, x, (pads[0], column_pads)), 1
    elif _is_same_padding(writer, node, op, pads):
        fields["padding"] = Padding.SAME
    else:  # XNNPACK fuses the PAD into the convolution.
        x = writer.emit_zero_pad(like_input, x, pads)
    bias = node.weights.get("bias", np.zeros(filters, np.float32))
    if node.is_quantized and writer.lowering.backend == "gpu" and not is_depthwise and fan_in < channels:
        return writer.emit_clamp(node, _emit_groups(writer, node, x, weight, bias, fields))
    if node.is_quantized:
        weights = writer.add_int8_weights(node, weight, bias, node.weights["weight_scale"], 3 if is_depthwise else 0)
    else:
        weights = [writer.add_float_weight(node, ".weight", weight), writer.add_float_weight(node, ".bias", bias)]
    if is_depthwise:
        version, fields["depthMultiplier"] = 3 if node.is_quantized else 1 + (op.dilation > 1), filters // channels
        return writer.emit_fused(node, "DEPTHWISE_CONV_2D", version, [x, *weights], "DepthwiseConv2D", **fields)
    version = 6 if fan_in < channels else 3 if node.is_quantized else 1
    if node.is_quantized and fan_in < channels and op.kernel == 1 and writer.lowering.backend != "ethos":
        # An app may enable a GPU for a CPU target's file. GPUs reject version 7 instead of miscomputing the op.
        version = 7
    return writer.emit_fused(node, "CONV_2D", version, [x, *weights], "Conv2D", **fields)


def _emit_groups(writer: GraphWriter, node: Node, x: int, weight: Array, bias: Array, fields: dict[str, int]) -> int:
    """One CONV_2D per group, since LiteRT's GPU accelerator computes an int8 grouped convolution incorrectly."""
    fan_in, outputs = weight.shape[3], []
    group_count = writer.get_shape(x)[3] // fan_in
    groups = (np.split(array, group_count) for array in (weight, bias, node.weights["weight_scale"]))
    for index, (group_weight, group_bias, scales) in enumerate(zip(*groups, strict=True)):
        group_input = emit_slice(writer, writer.inherit_qparams(node), x, 3, index * fan_in, (index + 1) * fan_in)
        inputs = [group_input, *writer.add_int8_weights(node, group_weight, group_bias, scales, axis=0)]
        output = writer.add_output(node, ".group", [*writer.get_output_shape(node)[:3], len(scales)])
        outputs.append(writer.add_operator("CONV_2D", 3, inputs, output, "Conv2D", **fields))
    return writer.emit_concat(node, outputs, axis=3)


def write_depthwise(writer: GraphWriter, node: Node) -> int:
    """On an Arm CPU, an int8 1x1 depthwise convolution over few channels folds several pixels into one."""
    _, height, width, channels = shape = writer.get_output_shape(node)
    clamp, fold = ops.get_clamp(node.op), get_fold_factor(width, channels)
    is_affine = node.op == ops.Depthwise(clamp=clamp) and get_explicit_clamp(node, clamp) == ops.NO_CLAMP
    if not (node.is_quantized and is_affine and writer.lowering.backend in get_args(KernelFamily) and fold > 1):
        return write_convolution(writer, node)
    weight, scales, bias = (np.tile(node.weights[role].ravel(), fold) for role in ("weight", "weight_scale", "bias"))
    folded_shape = [1, height, width // fold, fold * channels]
    x = writer.emit_reshape(writer.inherit_qparams(node), ".folded", writer.get_inputs(node)[0], folded_shape)
    inputs = [x, *writer.add_int8_weights(node, weight.reshape(1, 1, 1, -1), bias, scales, axis=3)]
    output, fields = writer.add_output(node, ".raw", folded_shape), _get_window_fields(stride=1)
    writer.add_operator("DEPTHWISE_CONV_2D", 3, inputs, output, "DepthwiseConv2D", **fields, depthMultiplier=1)
    return writer.emit_reshape(node, ".unfolded", output, shape)


def write_max_pool(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.MaxPool)
    (x,), op, pads = writer.get_inputs(node), node.op, _get_pads(writer, node, node.op)
    if op.dilation == 1 and _is_same_padding(writer, node, op, pads):
        return _emit_pool(writer, node, op, x, Padding.SAME)
    if _is_nonnegative(writer.graph[node.inputs[0]]):
        x = writer.emit_zero_pad(node, x, pads)
    else:
        x = emit_constant_pad(writer, node, x, pads, float(np.finfo(np.float32).min))
    if op.dilation > 1:
        return writer.emit_clamp(node, _emit_dilated_max_pool(writer, node, op, x))
    return _emit_pool(writer, node, op, x, Padding.VALID)


def write_average_pool(writer: GraphWriter, node: Node) -> int:
    """Uses a depthwise convolution in int8, where XNNPACK has no AVERAGE_POOL_2D, and wherever a PAD is needed.

    GPU delegates fold a PAD into the pool after it, which then leaves the zeros out of its mean.
    """
    assert isinstance(node.op, ops.AveragePool)
    (x,), op, pads = writer.get_inputs(node), node.op, _get_pads(writer, node, node.op)
    is_native = not node.is_quantized and op.dilation == 1 and op.stride <= op.kernel
    if is_native and not op.counts_padding and _is_same_padding(writer, node, op, pads):
        return _emit_pool(writer, node, op, x, Padding.SAME)
    factors = compute_border_factors(op, *writer.get_shape(x)[1:3])[None, :, :, None]
    if needs_factors := (factors != 1).any():
        op = replace(op, clamp=ops.NO_CLAMP)
    if is_native and not np.any(pads):
        x = _emit_pool(writer, node, op, x, Padding.VALID)
    else:
        x = write_convolution(writer, decompose_average_pool(writer.graph, node, op), pads)
    if not needs_factors:
        return x
    values, scale = quantize_factors(factors) if node.is_quantized else (factors, None)
    constant = writer.add_constant(f"{node.name}.factors", values, scale)
    return writer.emit_fused(node, "MUL", 1 + node.is_quantized, [x, constant], "Mul")


def write_global_pool(writer: GraphWriter, node: Node) -> int:
    (x,) = writer.get_inputs(node)
    _, height, width, channels = writer.get_shape(x)
    if node.is_quantized and writer.lowering.backend == "ethos" and 1 < width <= _MAX_NPU_POOL_WIDTH:
        # An average pool takes at most half the cycles of MEAN, but rounds to its input's scale. So it reduces only
        # the rows, and MEAN averages out their rounding errors.
        row_means = writer.add_output(writer.inherit_qparams(node), ".rows", [1, height, 1, channels])
        fields = _get_window_fields(stride=1) | {"filterHeight": 1, "filterWidth": width}
        x = writer.emit("AVERAGE_POOL_2D", [x], row_means, "Pool2D", **fields)
    inputs = [x, writer.add_indices(f"{node.name}.axes", [1, 2])]
    return writer.emit("MEAN", inputs, writer.add_output(node), "Reducer", keepDims=True)


def _get_pads(writer: GraphWriter, node: Node, op: ops.Window) -> Pads:
    return [op.compute_pads(size) for size in writer.graph.shapes[node.inputs[0]][1:]]


def _is_same_padding(writer: GraphWriter, node: Node, op: ops.Window, pads: Pads) -> bool:
    return bool(np.any(pads)) and list(pads) == _get_pads(writer, node, replace(op, padding="same"))


def _get_window_fields(stride: int) -> dict[str, int]:
    return {"padding": Padding.VALID, "strideH": stride, "strideW": stride}


def _emit_pool(writer: GraphWriter, node: Node, op: ops.Pool, x: int, padding: int) -> int:
    opcode = "MAX_POOL_2D" if isinstance(op, ops.MaxPool) else "AVERAGE_POOL_2D"
    fields = _get_window_fields(op.stride) | {"padding": padding, "filterHeight": op.kernel, "filterWidth": op.kernel}
    return writer.emit_fused(replace(node, op=op), opcode, 1 + node.is_quantized, [x], "Pool2D", **fields)


def _is_nonnegative(node: Node) -> bool:
    if isinstance(node.op, ops.Activation):
        return node.op.kind in ops.ACTIVATION_CLAMPS
    saturates_at_zero = bool(node.is_quantized and node.quantization and node.quantization.min_value == 0)
    return saturates_at_zero or ops.get_clamp(node.op)[0] >= 0


def _emit_dilated_max_pool(writer: GraphWriter, node: Node, op: ops.MaxPool, x: int) -> int:
    """TFLite's pools have no dilation, so take the maximum of strided slices, along the height and then the width."""

    def emit_tap(axis: int, index: int) -> int:
        begin, end, strides, shape = [0] * 4, writer.get_shape(x), [1] * 4, writer.get_shape(x)
        shape[axis], begin[axis], strides[axis] = writer.get_output_shape(node)[axis], index * op.dilation, op.stride
        end[axis] = begin[axis] + (shape[axis] - 1) * op.stride + 1
        inputs = [x, *(writer.add_indices(f"{node.name}.bounds", values) for values in (begin, end, strides))]
        return writer.emit("STRIDED_SLICE", inputs, writer.add_output(node, ".tap", shape), "StridedSlice")

    def emit_maximum(left: int, right: int) -> int:
        output = writer.add_output(node, ".larger", writer.get_shape(left))
        return writer.emit("MAXIMUM", [left, right], output, "MaximumMinimum")

    for axis in (1, 2):
        x = reduce(emit_maximum, [emit_tap(axis, index) for index in range(op.kernel)])
    return x

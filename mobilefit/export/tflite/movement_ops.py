"""TFLite handlers for data movement ops. In int8, each gets a node with the qparams that its kernel preserves."""

import math

import numpy as np

from mobilefit.export.decompositions import get_nearest_indices
from mobilefit.export.tflite.graph_writer import GraphWriter, Pads
from mobilefit.networks import ops
from mobilefit.networks.graph import Node


def write_pad(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Pad)
    (x,), pads = writer.get_inputs(node), [(node.op.top, node.op.bottom), (node.op.left, node.op.right)]
    feeds_pool = any(isinstance(consumer.op, ops.Pool) for consumer in writer.graph.consumers[node.name])
    if feeds_pool and not node.is_quantized:  # GPU delegates would fold a PAD into the pool, and ignore the zeros.
        return emit_constant_pad(writer, node, x, pads, 0.0)
    return writer.emit_zero_pad(node, x, pads)


def emit_constant_pad(writer: GraphWriter, node: Node, x: int, pads: Pads, value: float) -> int:
    """Pad `x` by `pads` with `value`. It concatenates, since XNNPACK does not support PADV2."""
    for axis, sizes in enumerate(pads, 1):
        shape = writer.get_shape(x)
        before, after = (
            [writer.add_filled(node, ".border", value, [*shape[:axis], size, *shape[axis + 1 :]])] if size else []
            for size in sizes
        )
        x = writer.emit_concat(node, [*before, x, *after], axis)
    return x


def emit_slice(writer: GraphWriter, node: Node, x: int, axis: int, start: int, stop: int) -> int:
    begin, shape = [0] * 4, writer.get_shape(x)
    begin[axis], shape[axis] = start, stop - start
    inputs = [x, writer.add_indices(f"{node.name}.begin", begin), writer.add_indices(f"{node.name}.size", shape)]
    return writer.emit("SLICE", inputs, writer.add_output(node, ".slice", shape), "Slice")


def write_concat(writer: GraphWriter, node: Node) -> int:
    return writer.emit_concat(node, [writer.emit_requantize(node, x) for x in writer.get_inputs(node)], axis=3)


def write_slice(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Slice)
    return emit_slice(writer, node, writer.get_inputs(node)[0], 3, node.op.start, node.op.stop)


def write_shuffle(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Shuffle)
    _, height, width, channels = shape = writer.get_output_shape(node)
    grouped_shape = [1, height * width, node.op.groups, channels // node.op.groups]
    x = writer.emit_reshape(node, ".groups", writer.get_inputs(node)[0], grouped_shape)
    return writer.emit_reshape(node, "", _emit_transpose(writer, node, x, [0, 1, 3, 2]), shape)


def write_flatten(writer: GraphWriter, node: Node) -> int:
    (x,), (channels, *size) = writer.get_inputs(node), writer.graph.shapes[node.inputs[0]]
    if channels > 1 and math.prod(size) > 1:  # Otherwise both layouts have the same element order.
        x = _emit_transpose(writer, node, x, [0, 3, 1, 2])
    return writer.emit_reshape(node, "", x, writer.get_output_shape(node))


def write_per_anchor(writer: GraphWriter, node: Node) -> int:
    row_size, inputs = writer.graph.shapes[node.name][0], []
    for x in writer.get_inputs(node):
        shape = [1, math.prod(writer.get_shape(x)) // row_size, row_size]
        inputs.append(writer.emit_reshape(node, ".rows", writer.emit_requantize(node, x), shape))
    return writer.emit_concat(node, inputs, axis=1)


def write_resize(writer: GraphWriter, node: Node) -> int:
    assert isinstance(node.op, ops.Resize)
    (x,) = writer.get_inputs(node)
    if node.op.mode == "nearest":
        return _emit_nearest_resize(writer, node, _emit_nearest_resize(writer, node, x, axis=2), axis=1)
    is_half_pixel = node.op.coordinates == "half_pixel"
    fields = {"alignCorners": node.op.coordinates == "align_corners", "halfPixelCenters": is_half_pixel}
    inputs = [x, writer.add_indices(f"{node.name}.size", writer.get_output_shape(node)[1:3])]
    version = 3 if is_half_pixel else 1 + node.is_quantized
    return writer.add_operator("RESIZE_BILINEAR", version, inputs, writer.add_output(node), "ResizeBilinear", **fields)


def _emit_nearest_resize(writer: GraphWriter, node: Node, x: int, axis: int) -> int:
    """XNNPACK does not support RESIZE_NEAREST_NEIGHBOR, so an integer factor concatenates `x` with itself."""
    shape = writer.get_shape(x)
    input_size, output_size = shape[axis], writer.get_output_shape(node)[axis]
    output_shape = [*shape[:axis], output_size, *shape[axis + 1 :]]
    if output_size % input_size == 0:
        x = writer.emit_reshape(node, ".lines", x, [1, 1, math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])])
        x = writer.emit_concat(node, [x] * (output_size // input_size), axis=3)
        return writer.emit_reshape(node, ".repeated", x, output_shape)
    indices = get_nearest_indices(input_size, output_size)
    if node.is_quantized and writer.lowering.backend == "gpu":
        # The classic GPU delegate rejects int8 GATHER (version 2), so slice each run of consecutive indices.
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        slices = [emit_slice(writer, node, x, axis, int(run[0]), int(run[-1]) + 1) for run in runs]
        return writer.emit_concat(node, slices, axis)
    inputs = [x, writer.add_indices(f"{node.name}.sources", indices)]
    return writer.emit("GATHER", inputs, writer.add_output(node, ".gathered", output_shape), "Gather", axis=axis)


def _emit_transpose(writer: GraphWriter, node: Node, x: int, permutation: list[int]) -> int:
    output = writer.add_output(node, ".transposed", [writer.get_shape(x)[axis] for axis in permutation])
    return writer.emit("TRANSPOSE", [x, writer.add_indices(f"{node.name}.order", permutation)], output, "Transpose")

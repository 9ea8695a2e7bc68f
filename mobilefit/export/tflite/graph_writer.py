"""Maps a graph's tensors to TFLite tensors, and emits the operators that several op handlers share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mobilefit.export.int8_constraints import get_explicit_clamp
from mobilefit.export.lowering import Lowering
from mobilefit.export.tflite.model_builder import ModelBuilder
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, Node, QuantizationParams

Pads = Sequence[tuple[int, int]]
"""(top, bottom) and (left, right)."""

_FUSED_CLAMPS = {
    ops.NO_CLAMP: schema.ActivationFunctionType.NONE,
    ops.ACTIVATION_CLAMPS["relu"]: schema.ActivationFunctionType.RELU,
    ops.ACTIVATION_CLAMPS["relu6"]: schema.ActivationFunctionType.RELU6,
    (-1.0, 1.0): schema.ActivationFunctionType.RELU_N1_TO_1,
}
_MAX_CONCAT_INPUTS = 5  # XNNPACK's limit.


class GraphWriter(ModelBuilder):
    """A method's `node` argument gives the name prefix, dtype and qparams of the tensors that it adds."""

    def __init__(self, graph: Graph, lowering: Lowering) -> None:
        super().__init__()
        self.graph, self.lowering = graph, lowering
        self.inputs: list[int] = []
        self.tensor_indices: dict[tuple[str, bool], int] = {}  # By graph tensor name and whether it is int8.
        self._qparams: dict[int, QuantizationParams] = {}

    def get_output_shape(self, node: Node) -> list[int]:
        channels, *size = self.graph.shapes[node.name]
        return [1, *size, channels]

    def get_shape(self, x: int) -> list[int]:
        return list(self.tensors[x].shape)

    def get_tensor(self, name: str, as_int8: bool) -> int:
        """The graph's tensor `name`, converted once if its producer's dtype differs from `as_int8`."""
        if (name, as_int8) not in self.tensor_indices:
            opcode, version = ("QUANTIZE", 1) if as_int8 else ("DEQUANTIZE", 2)
            node, x = replace(self.graph[name], is_quantized=as_int8), self.tensor_indices[name, not as_int8]
            output = self.add_output(node, f".{opcode.lower()}")
            self.tensor_indices[name, as_int8] = self.add_operator(opcode, version, [x], output)
        return self.tensor_indices[name, as_int8]

    def get_inputs(self, node: Node) -> list[int]:
        return [self.get_tensor(name, node.is_quantized) for name in node.inputs]

    def inherit_qparams(self, node: Node) -> Node:
        """`node` with the qparams of its first input."""
        return replace(node, quantization=self.graph[node.inputs[0]].quantization)

    def add_output(self, node: Node, suffix: str = "", shape: Sequence[int] = ()) -> int:
        """Add an activation tensor, named with `suffix`. `shape` defaults to `node`'s output shape."""
        name, shape = node.name + suffix, shape or self.get_output_shape(node)
        if not node.is_quantized:
            return self.add_tensor(name, shape, "float32")
        assert node.quantization
        index = self.add_tensor(name, shape, "int8", node.quantization.scale, node.quantization.zero_point)
        self._qparams[index] = node.quantization
        return index

    def add_floats(self, name: str, value: Any) -> int:
        return self.add_constant(name, np.atleast_1d(np.asarray(value, np.float32)))

    def add_indices(self, name: str, value: Any) -> int:
        return self.add_constant(name, np.asarray(value, np.int32))

    def add_filled(self, node: Node, suffix: str, value: float, shape: Sequence[int] = (1,)) -> int:
        if not node.is_quantized:
            return self.add_floats(node.name + suffix, np.full(shape, value))
        assert node.quantization
        values = np.full(shape, node.quantization.quantize(value), np.int8)
        return self.add_constant(node.name + suffix, values, node.quantization.scale, node.quantization.zero_point)

    def add_float_weight(self, node: Node, suffix: str, weight: Array) -> int:
        name = node.name + suffix
        if self.lowering.precision != "float16":
            return self.add_floats(name, weight)
        constant = self.add_constant(f"{name}.float16", weight.astype(np.float16))
        return self.add_operator("DEQUANTIZE", 3, [constant], self.add_tensor(name, weight.shape, "float32"))

    def add_int8_weights(self, node: Node, weight: Array, bias: Array, scales: Array, axis: int) -> list[int]:
        input_qparams = self.graph[node.inputs[0]].quantization
        assert input_qparams
        return [
            self.add_constant(f"{node.name}.weight", weight, scales, axis=axis),
            self.add_constant(f"{node.name}.bias", bias, scales * np.float32(input_qparams.scale)),
        ]

    def emit(self, opcode: str, inputs: Sequence[int], output: int, options: str = "", **fields: Any) -> int:
        """Add an operator at its usual version: 2 if `output` is int8, or else 1."""
        return self.add_operator(opcode, 2 if output in self._qparams else 1, inputs, output, options, **fields)

    def emit_fused(self, node: Node, opcode: str, version: int, inputs: list[int], options: str, **fields: Any) -> int:
        """Add an operator and the clamp of `node`'s op, fused as far as TFLite allows."""
        clamp, output = ops.get_clamp(node.op), self.add_output(node, ".raw")
        fused = clamp if clamp in _FUSED_CLAMPS else ops.ACTIVATION_CLAMPS["relu"] if clamp[0] == 0 else ops.NO_CLAMP
        fields["fusedActivationFunction"] = _FUSED_CLAMPS[fused]
        return self.emit_clamp(node, self.add_operator(opcode, version, inputs, output, options, **fields), fused)

    def emit_clamp(self, node: Node, x: int, applied: ops.Clamp = ops.NO_CLAMP) -> int:
        """Apply the clamp of `node`'s op to `x`, except for the limits in `applied`."""
        clamp = get_explicit_clamp(node, ops.get_clamp(node.op))
        for opcode, limit, applied_limit in zip(("MAXIMUM", "MINIMUM"), clamp, applied, strict=True):
            if math.isfinite(limit) and limit != applied_limit:
                inputs = [x, self.add_filled(node, f".{opcode.lower()}", limit)]
                x = self.emit(opcode, inputs, self.add_output(node, ".limited"), "MaximumMinimum")
        return x

    def emit_requantize(self, node: Node, x: int) -> int:
        if not node.is_quantized or self._qparams[x] == node.quantization:
            return x
        return self.add_operator("QUANTIZE", 1, [x], self.add_output(node, ".requantized", self.get_shape(x)))

    def emit_reshape(self, node: Node, suffix: str, x: int, shape: list[int]) -> int:
        inputs = [x, self.add_indices(f"{node.name}.shape", shape)]
        return self.add_operator("RESHAPE", 1, inputs, self.add_output(node, suffix, shape), "Reshape", newShape=shape)

    def emit_zero_pad(self, node: Node, x: int, pads: Pads) -> int:
        if not np.any(pads):
            return x
        axis_pads = [(0, 0), *pads, (0, 0)]
        shape = [size + sum(pair) for size, pair in zip(self.get_shape(x), axis_pads, strict=True)]
        inputs = [x, self.add_indices(f"{node.name}.pads", axis_pads)]
        return self.emit("PAD", inputs, self.add_output(node, ".padded", shape), "Pad")

    def emit_concat(self, node: Node, inputs: Sequence[int], axis: int) -> int:
        if len(inputs) == 1:
            return inputs[0]
        chunk, remaining = inputs[:_MAX_CONCAT_INPUTS], inputs[_MAX_CONCAT_INPUTS:]
        shape = self.get_shape(chunk[0])
        shape[axis] = sum(self.get_shape(x)[axis] for x in chunk)
        output = self.emit("CONCATENATION", chunk, self.add_output(node, ".joined", shape), "Concatenation", axis=axis)
        return self.emit_concat(node, [output, *remaining], axis)

"""The immutable op graph that training, pruning, quantization and export read. An edit returns a new graph."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobilefit.encoding import encode_literal, stored_as
from mobilefit.networks.ops import BatchNorm, Conv, Convolution, Input, Op, Shape

Array = NDArray[Any]


@stored_as("Grid", "scale zero_point")
@dataclass(frozen=True)
class QuantizationParams:
    """Per-tensor affine int8 quantization: `value = scale * (quantized_value - zero_point)`."""

    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, low: float, high: float) -> QuantizationParams:
        """Cover `low` to `high`, shifted so that zero is exactly representable, as padding requires."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32(max(high - low, 1e-6) / 255))
        return cls(scale, round(-128 - low / scale))

    def quantize(self, value: float) -> int:
        return round(min(max(value, self.min_value), self.max_value) / self.scale) + self.zero_point

    def quantize_constant(self, value: float) -> tuple[int, float]:
        """Return an int8 value and a scale whose product is `value`. Kernels need that scale near `self.scale`."""
        quantized_value = max(-127, min(127, round(value / self.scale))) or int(np.sign(value))
        return quantized_value, value / quantized_value if quantized_value else self.scale

    @property
    def min_value(self) -> float:
        return self.scale * (-128 - self.zero_point)

    @property
    def max_value(self) -> float:
        return self.scale * (127 - self.zero_point)


@stored_as("Node", "name op inputs weights stage block grid integer")
@dataclass(frozen=True, eq=False)
class Node:
    """One op and its single output tensor, which has the node's name."""

    name: str
    op: Op
    inputs: tuple[str, ...] = ()
    weights: Mapping[str, Array] = field(default_factory=dict)
    stage: str = ""
    block: str = ""
    quantization: QuantizationParams | None = None
    """The output's quantization parameters, used wherever it is stored as int8."""
    is_quantized: bool = False
    """Runs in int8. A convolution then holds int8 `weight`, per-channel `weight_scale` and int32 `bias`."""


@stored_as("Graph", "nodes outputs")
@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    """In execution order."""
    outputs: tuple[str, ...]

    def __getitem__(self, name: str) -> Node:
        return self._by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes if isinstance(node.op, Input))

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for node in self.nodes:
            shapes[node.name] = node.op.infer_shape(*[shapes[name] for name in node.inputs])
        return shapes

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        consumers: dict[str, list[Node]] = {node.name: [] for node in self.nodes}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                consumers[name].append(node)
        return consumers

    def get_released_tensors(self, node: Node) -> set[str]:
        """Return the tensors whose last consumer is `node`, which can be freed after it runs."""
        return {name for name in node.inputs if self.consumers[name][-1] is node and name not in self.outputs}

    def replace_nodes(self, replacements: Iterable[Node]) -> Graph:
        """Return a copy in which `replacements` replace the nodes of the same names."""
        by_name = self._by_name | {node.name: node for node in replacements}
        return Graph(tuple(by_name.values()), self.outputs)

    def strip_weights(self) -> Graph:
        """Return a copy without weights, valid only for shapes, MACs and latency."""
        return self.replace_nodes(replace(node, weights={}) for node in self.nodes)

    def extract_subgraph(self, *outputs: str) -> Graph:
        """Return the subgraph that computes the tensors `outputs`."""
        needed = set(outputs)
        for node in reversed(self.nodes):
            if node.name in needed:
                needed.update(node.inputs)
        return Graph(tuple(node for node in self.nodes if node.name in needed), outputs)

    def count_groups(self, node: Node) -> int:
        """Return the group count of the convolution `node`, which is its channel count if it is depthwise."""
        return node.op.groups if isinstance(node.op, Conv) else self.shapes[node.name][0]

    def get_weight_shape(self, node: Node) -> Shape:
        assert isinstance(node.op, Convolution)
        fan_in = self.shapes[node.inputs[0]][0] // self.count_groups(node)
        return self.shapes[node.name][0], fan_in, node.op.kernel, node.op.kernel

    def is_dense(self, node: Node) -> bool:
        """Return whether `node` is an ungrouped convolution whose kernel covers its whole input."""
        op = node.op
        if not isinstance(op, Conv) or op.groups > 1 or self.shapes[node.name][1:] != (1, 1):
            return False
        return self.shapes[node.inputs[0]][1:] == (op.kernel, op.kernel) and op.compute_pads(op.kernel) == (0, 0)

    def count_macs(self, node: Node) -> int:
        """Count `node`'s multiply-accumulates. As in the MobileNet papers, only convolutions and dense layers count."""
        if not isinstance(node.op, Convolution):
            return 0
        return math.prod(self.get_weight_shape(node)) * math.prod(self.shapes[node.name][1:])

    def count_params(self, node: Node) -> int:
        """Count `node`'s trainable parameters, which excludes a batch norm's running statistics."""
        if isinstance(node.op, BatchNorm):
            return 2 * self.shapes[node.name][0]
        return sum(node.weights[key].size for key in ("weight", "bias") if key in node.weights)

    @property
    def macs(self) -> int:
        return sum(map(self.count_macs, self.nodes))

    @property
    def params(self) -> int:
        return sum(map(self.count_params, self.nodes))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the structure and the weights."""
        digest = hashlib.sha256(encode_literal(self.outputs).encode())
        for node in self.nodes:
            structure = node.name, node.op, node.inputs, node.quantization, node.is_quantized
            digest.update(encode_literal(structure).encode())
            for key in sorted(node.weights):
                digest.update(np.ascontiguousarray(node.weights[key]).data)
        return digest.hexdigest()


def replace_weights(node: Node, **weights: Array) -> Node:
    """Return a copy of `node` with `weights` replaced and cast to float32."""
    float_weights = {key: np.asarray(weight, np.float32) for key, weight in weights.items()}
    return replace(node, weights={**node.weights, **float_weights})


def get_batch_norm_affine(node: Node) -> tuple[Array, Array]:
    """Return the per-channel gain and shift that the batch norm `node` applies at inference."""
    assert isinstance(node.op, BatchNorm)
    gain = node.weights["weight"] / np.sqrt(node.weights["running_var"] + np.float32(node.op.epsilon))
    return gain, node.weights["bias"] - node.weights["running_mean"] * gain

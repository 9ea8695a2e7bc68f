"""Rewrites a stored graph into the ops that a runtime executes fastest. Float outputs do not change."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mobilefit.encoding import stored_as
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, Node, get_batch_norm_affine, replace_weights

Format = Literal["tflite", "onnx"]
Precision = Literal["int8", "float16", "float32"]
GateKind = Literal["add", "depthwise", "native"]
ActivationType = Literal["uint8", "int8"]
KernelFamily = Literal["armv8", "dotprod", "i8mm"]
"""The aarch64 int8 kernels that a core selects: SMLAL (ARMv8.0), SDOT or SMMLA."""
Backend = Literal["x86", "gpu", "ethos"] | KernelFamily

LOWERING_VERSION = 1
"""Part of a latency table's key. Increment it when a lowered node is written as different runtime ops."""

HARD_SWISH = ops.Activation("hard_swish")
_SQRT_6 = math.sqrt(6)


@stored_as("Lowering", "format precision gate activations paired_stem backend")
@dataclass(frozen=True)
class Lowering:
    """The options that determine which runtime ops a graph is written as. Latency tables store the field names."""

    format: Format
    precision: Precision
    gate: GateKind = "add"
    """The int8 op that computes a hard-swish's gate, unless accuracy requires a depthwise one.

    "native" keeps TFLite's HARD_SWISH operator. ONNX Runtime has no int8 equivalent.
    """
    activations: ActivationType = "uint8"
    """The dtype of the activations in an int8 ONNX file."""
    paired_stem: bool = True
    """Whether an int8 TFLite stem packs two pixels into one. Slower on kernels that load four channels at a time."""
    backend: Backend = "x86"
    """The kernels that execute the file. They determine which form of an op is the fastest, and which is correct."""

    @property
    def is_arm(self) -> bool:
        """Whether an Arm CPU or NPU executes the file. A depthwise gate is expensive on both."""
        return self.backend not in ("x86", "gpu")

    @property
    def weight_limit(self) -> int:
        """The maximum int8 weight. ONNX Runtime without VNNI adds two products in 16 bits: 2 * 255 * 64 fits."""
        return 64 if self.format == "onnx" else 127

    @property
    def dense_weight_limit(self) -> int:
        """`weight_limit` for dense layers. An Ethos-U waits for their compressed weights: fewer levels save cycles."""
        return 63 if self.backend == "ethos" else self.weight_limit


def create_lowering(format: Format, precision: Precision, backend: Backend) -> Lowering:
    """The default for `format`, `precision` and `backend`, until a latency table has compared the alternatives."""
    gate: GateKind = "native" if backend == "ethos" else "add"
    # ONNX Runtime's SDOT and SMMLA kernels take signed operands, and its ARMv8.0 kernels are faster on unsigned ones.
    activations: ActivationType = "int8" if format == "onnx" and backend in ("dotprod", "i8mm") else "uint8"
    return Lowering(format, precision, gate, activations, backend not in ("armv8", "ethos"), backend)


def lower_graph(graph: Graph, lowering: Lowering, depthwise_gates: Collection[str] = ()) -> Graph:
    """Rewrite `graph` for `lowering` into the float graph to write or to quantize.

    `depthwise_gates` names the hard-swishes and swishes whose channels must be rescalable.
    """
    graph = fuse_ops(graph)
    if lowering.precision != "int8":
        return graph
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        replacements, needs_depthwise = [node], node.name in depthwise_gates
        is_native = node.op == HARD_SWISH and lowering.gate == "native" and not needs_depthwise
        if node.op == ops.Activation("swish"):
            replacements = _lower_swish(graph, node, needs_depthwise)
        elif isinstance(node.op, ops.Activation) and node.op.kind not in ("sigmoid", "tanh") and not is_native:
            replacements = _lower_activation(graph, node, needs_depthwise or lowering.gate == "depthwise")
        nodes |= {replacement.name: replacement for replacement in replacements}
    return Graph(tuple(nodes.values()), graph.outputs)


def fuse_ops(graph: Graph) -> Graph:
    """Fold `graph`'s batch norms, clamps and hard-sigmoids into their producers, and remove dropout."""
    nodes: dict[str, Node] = {}
    new_names: dict[str, str] = {}
    multi_use_names: set[str] = set()
    for node in graph.nodes:
        node = replace(node, inputs=tuple(new_names[name] for name in node.inputs))
        producer = nodes[node.inputs[0]] if node.inputs else None
        new_node = producer if isinstance(node.op, ops.Dropout) and node.name not in graph.outputs else None
        if producer and not new_node and producer.name not in multi_use_names:
            new_node = _fuse_into_producer(producer, node)
        new_node = new_node or _canonicalize_node(graph, node)
        nodes[new_node.name], new_names[node.name] = new_node, new_node.name
        if len(graph.consumers[node.name]) + (node.name in graph.outputs) > 1:
            multi_use_names.add(new_node.name)
    return Graph(tuple(nodes.values()), tuple(new_names[name] for name in graph.outputs))


def _fuse_into_producer(producer: Node, node: Node) -> Node | None:
    # Pools are excluded, since in int8 they keep their input's range.
    if not isinstance(producer.op, ops.Convolution | ops.Add | ops.Offset) or producer.op.clamp != ops.NO_CLAMP:
        return None
    if isinstance(node.op, ops.Clip) and node.op.low == 0:  # A nonzero lower limit would scale with a channel's gain.
        return _replace_clamp(producer, node.op.limits)
    if isinstance(node.op, ops.Activation) and node.op.kind in ops.ACTIVATION_CLAMPS:
        return _replace_clamp(producer, ops.ACTIVATION_CLAMPS[node.op.kind])
    if isinstance(producer.op, ops.Convolution):
        if isinstance(node.op, ops.BatchNorm):
            return rescale_outputs(producer, *get_batch_norm_affine(node))
        if node.op == ops.Activation("hard_sigmoid"):
            return _replace_clamp(rescale_outputs(producer, 1 / 6, 0.5), (0.0, 1.0))
    return None


def _canonicalize_node(graph: Graph, node: Node) -> Node:
    if isinstance(node.op, ops.Dropout):  # A graph output needs its own tensor.
        return replace(node, op=ops.Offset(0.0))
    if isinstance(node.op, ops.Clip):
        return replace(node, op=ops.Offset(0.0, clamp=node.op.limits))
    if isinstance(node.op, ops.AveragePool) and _is_global_pool(node.op, graph.shapes[node.inputs[0]]):
        return replace(node, op=ops.GlobalPool())
    if isinstance(node.op, ops.BatchNorm):
        return _build_channel_affine(graph, node, *get_batch_norm_affine(node))
    if isinstance(node.op, ops.Convolution) and "bias" not in node.weights:
        return replace_weights(node, bias=np.zeros(graph.shapes[node.name][0]))
    return node


def _is_global_pool(op: ops.AveragePool, input_shape: ops.Shape) -> bool:
    return input_shape[1:] == (op.kernel, op.kernel) and (op.padding, op.dilation, op.clamp) == (0, 1, ops.NO_CLAMP)


def _lower_swish(graph: Graph, node: Node, use_depthwise: bool) -> list[Node]:
    """With `use_depthwise`, a layer before the sigmoid can undo the per-channel gains of equalization."""
    gate = replace(node, name=f"{node.name}.gate", op=ops.Activation("sigmoid"))
    product = replace(node, op=ops.Mul(), inputs=(*node.inputs, gate.name))
    if not use_depthwise:
        return [gate, product]
    identity = replace(_build_channel_affine(graph, node, 1.0, 0.0), name=f"{node.name}.gate_input")
    return [identity, replace(gate, inputs=(identity.name,)), product]


def _lower_activation(graph: Graph, node: Node, use_depthwise: bool) -> list[Node]:
    """XNNPACK has no int8 ReLU or hard-swish, so each becomes arithmetic that is clamped by output saturation."""
    assert isinstance(node.op, ops.Activation)
    if node.op.kind in ops.ACTIVATION_CLAMPS:
        return [replace(node, op=ops.Offset(0.0, clamp=ops.ACTIVATION_CLAMPS[node.op.kind]))]
    hard_sigmoid = _replace_clamp(_build_channel_affine(graph, node, 1 / 6, 0.5), (0.0, 1.0))
    if node.op.kind == "hard_sigmoid":
        return [hard_sigmoid]
    producer, gate = graph[node.inputs[0]], replace(hard_sigmoid, name=f"{node.name}.gate")
    product = replace(node, op=ops.Mul(), inputs=(producer.name, gate.name))
    is_single_use = len(graph.consumers[producer.name]) == 1 and producer.name not in graph.outputs
    is_linear = isinstance(producer.op, ops.Convolution) and producer.op.clamp == ops.NO_CLAMP
    if use_depthwise or not (is_single_use and is_linear):
        return [gate, product]
    # With u = x / sqrt(6), hard_swish(x) = u * clamp(u + 3 / sqrt(6), 0, sqrt(6)), with no remaining factor.
    gate = replace(gate, op=ops.Offset(3 / _SQRT_6, clamp=(0.0, _SQRT_6)), weights={})
    return [rescale_outputs(producer, 1 / _SQRT_6), gate, product]


def find_gate(graph: Graph, name: str) -> Node | None:
    """The gate of the lowered hard-swish or swish that is the only consumer of tensor `name`, if there is one."""
    match graph.consumers[name]:
        case [consumer] if consumer.op == HARD_SWISH:  # A native hard-swish is its own gate.
            return consumer
        case [_, product] if product.inputs == (name, f"{product.name}.gate") and isinstance(product.op, ops.Mul):
            return graph[product.inputs[1]]
    return None


def get_swish_name(graph: Graph, source_name: str) -> str:
    """The output name of the lowered hard-swish or swish that consumes tensor `source_name`."""
    return graph.consumers[source_name][-1].name


def get_input_scale(gate: Node) -> float:
    """The factor that lowering applied to the input of the hard-swish or swish with this `gate`."""
    return 1 / _SQRT_6 if isinstance(gate.op, ops.Offset) else 1.0


def rescale_outputs(node: Node, gain: Array | float, shift: Array | float = 0.0) -> Node:
    """Fold `gain * output + shift`, per channel and before any clamp, into the convolution `node`."""
    filter_gains = np.asarray(gain, np.float32).reshape(-1, 1, 1, 1)
    return replace_weights(node, weight=node.weights["weight"] * filter_gains, bias=node.weights["bias"] * gain + shift)


def _build_channel_affine(graph: Graph, node: Node, gain: Array | float, shift: Array | float) -> Node:
    channels = graph.shapes[node.name][0]
    weights = {"weight": np.ones((channels, 1, 1, 1), np.float32), "bias": np.zeros(channels, np.float32)}
    return rescale_outputs(replace(node, op=ops.Depthwise(), weights=weights), gain, shift)


def _replace_clamp(node: Node, clamp: ops.Clamp) -> Node:
    assert isinstance(node.op, ops.Clamped)
    return replace(node, op=replace(node.op, clamp=clamp))

"""Structural edits that make a graph cheaper. They are derived from its ops, for any network family."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mobilefit.encoding import stored_as
from mobilefit.networks.channels import is_full_convolution
from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.ops import Activation, Add, Depthwise, Mul

EditKind = Literal["block", "kernel", "excite", "activation"]
SWISH_ACTIVATIONS = Activation("hard_swish"), Activation("swish")


@stored_as("Edit", "block kind nodes")
@dataclass(frozen=True, order=True)
class Edit:
    """Drop a residual block, shrink its depthwise kernels to 3x3, remove its squeeze-excite, or switch it to ReLU."""

    block: str
    kind: EditKind
    nodes: tuple[str, ...]


def find_edits(graph: Graph) -> list[Edit]:
    """Return the edits that apply to `graph`, at most one per block and kind."""
    nodes_by_edit: dict[tuple[str, EditKind], list[str]] = {}
    for node in graph.nodes:
        for kind in _find_edit_kinds(graph, node) if node.block and node.name not in graph.outputs else ():
            nodes_by_edit.setdefault((node.block, kind), []).append(node.name)
    return [Edit(block, kind, tuple(nodes)) for (block, kind), nodes in nodes_by_edit.items()]


def _find_edit_kinds(graph: Graph, node: Node) -> Iterator[EditKind]:
    op = node.op
    if isinstance(op, Add) and _find_skip_input(graph, node):
        yield "block"
    if isinstance(op, Depthwise) and op.kernel in (5, 7) and op.padding in (op.effective_kernel // 2, "same"):
        yield "kernel"
    if find_excite_gate(graph, node) and all(map(is_full_convolution, graph.consumers[node.name])):
        yield "excite"
    # After global pooling, an activation's cost is negligible.
    if op in SWISH_ACTIVATIONS and graph.shapes[node.name][1:] != (1, 1):
        yield "activation"


def _find_skip_input(graph: Graph, add: Node) -> str | None:
    """Return the input of `add` that comes from outside its block, if the other input is the block's branch."""
    external = [name for name in add.inputs if graph[name].block != add.block]
    return external[0] if len(external) == 1 and graph.shapes[external[0]] == graph.shapes[add.name] else None


def find_excite_gate(graph: Graph, node: Node) -> str | None:
    """Return the per-channel gate input of `node`, or None if it is not a squeeze-excite multiplication in `graph`."""
    if not isinstance(node.op, Mul):
        return None
    gates = [name for name in node.inputs if graph.shapes[name] == (graph.shapes[node.name][0], 1, 1)]
    return gates[0] if len(gates) == 1 else None


def apply_edits(graph: Graph, edits: Iterable[Edit], mean_gates: Mapping[str, Array] | None = None) -> Graph:
    """Apply `edits` to `graph`. `mean_gates`, keyed by `Mul` node, are folded into the consumers of removed gates."""
    nodes = {node.name: node for node in graph.nodes}
    bypassed: dict[str, str] = {}
    for edit in edits:
        for node in map(graph.__getitem__, edit.nodes):
            if edit.kind == "block":
                bypassed[node.name] = _find_skip_input(graph, node) or ""
            elif edit.kind == "kernel":
                nodes[node.name] = _shrink_kernel(node)
            elif edit.kind == "activation":
                nodes[node.name] = replace(node, op=Activation("relu"))
            else:
                bypassed[node.name] = next(name for name in node.inputs if name != find_excite_gate(graph, node))
                for consumer in graph.consumers[node.name] if mean_gates else ():
                    assert mean_gates
                    gains = mean_gates[node.name][:, None, None]
                    nodes[consumer.name] = replace_weights(consumer, weight=consumer.weights["weight"] * gains)

    def resolve_tensor(name: str) -> str:
        return resolve_tensor(bypassed[name]) if name in bypassed else name

    rewired_nodes = (
        replace(node, inputs=tuple(map(resolve_tensor, node.inputs))) if bypassed.keys() & node.inputs else node
        for node in nodes.values()
    )
    return Graph(tuple(rewired_nodes), graph.outputs).extract_subgraph(*graph.outputs)


def _shrink_kernel(node: Node) -> Node:
    """Add each outer kernel tap to the nearest tap of a 3x3 kernel, which preserves the response to smooth inputs."""
    op = node.op
    assert isinstance(op, Depthwise)
    nearest_tap = np.eye(3, dtype=np.float32)[np.clip(np.arange(op.kernel) - op.kernel // 2 + 1, 0, 2)]
    small_op = replace(op, kernel=3, padding="same" if op.padding == "same" else op.dilation)
    return replace_weights(replace(node, op=small_op), weight=nearest_tap.T @ node.weights["weight"] @ nearest_tap)

"""Constraints that int8 kernels put on their tensors' quantization parameters (qparams)."""

import math
from collections.abc import Mapping

from mobilefit.networks.channels import find_connected_tensors
from mobilefit.networks.graph import Graph, Node, QuantizationParams
from mobilefit.networks.ops import Activation, Clamp, DataMovementOp, Input, Op, Softmax, get_clamp

PIXEL_QPARAMS = QuantizationParams(1.0, -128)
SIGMOID_QPARAMS = QuantizationParams(1 / 256, -128)
TANH_QPARAMS = QuantizationParams(1 / 128, 0)
_FIXED_QPARAMS: dict[Op, QuantizationParams] = {
    Softmax(): SIGMOID_QPARAMS,
    Activation("sigmoid"): SIGMOID_QPARAMS,
    Activation("tanh"): TANH_QPARAMS,
}


def get_fixed_qparams(op: Op) -> QuantizationParams | None:
    """The output qparams that TFLite's int8 kernel for `op` requires, or None if it accepts any."""
    return _FIXED_QPARAMS.get(op)


def find_qparams_groups(graph: Graph) -> list[tuple[str, ...]]:
    """Partition `graph`'s tensors into groups that need no requantization if each group shares its qparams.

    A tensor is left out if its qparams are fixed, or if it has an upper clamp that a concatenation's other inputs lack.
    """
    maxima: dict[str, float] = {}
    fixed_names: set[str] = set()
    for node in graph.nodes:
        moves_data = isinstance(node.op, DataMovementOp)
        maxima[node.name] = max(maxima[name] for name in node.inputs) if moves_data else get_clamp(node.op)[1]
        is_pixel_input = isinstance(node.op, Input) and node.op.pixels
        inherits_fixed = moves_data and len(node.inputs) == 1 and node.inputs[0] in fixed_names
        if is_pixel_input or get_fixed_qparams(node.op) or inherits_fixed:
            fixed_names.add(node.name)

    def get_tied_inputs(node: Node) -> tuple[str, ...]:
        names = node.inputs if isinstance(node.op, DataMovementOp) else ()
        same_limit = (name for name in names if maxima[name] == maxima[node.name])
        return tuple(name for name in same_limit if (name in fixed_names) == (node.name in fixed_names))

    return find_connected_tensors(graph, get_tied_inputs)


def unify_qparams(graph: Graph, qparams: Mapping[str, QuantizationParams]) -> dict[str, QuantizationParams]:
    """Give each group of `graph`'s tensors one set of qparams, which covers the `qparams` of the group's sources."""
    unified: dict[str, QuantizationParams] = {}
    for group in find_qparams_groups(graph):
        move_ops = [name for name in group if isinstance(graph[name].op, DataMovementOp)]
        sources = {qparams[name] for name in group if not (name in move_ops and {*graph[name].inputs} <= {*group})}
        low, high = min(source.min_value for source in sources), max(source.max_value for source in sources)
        group_qparams = sources.pop() if len(sources) == 1 else QuantizationParams.from_range(low, high)
        unified |= dict.fromkeys(group, group_qparams)
    return unified


def get_explicit_clamp(node: Node, clamp: Clamp) -> Clamp:
    """The limits of `clamp` that need an operator. Saturation of `node`'s int8 output applies the others."""
    if not (node.is_quantized and (qparams := node.quantization)):
        return clamp
    low, high = clamp
    return (
        low if low - qparams.min_value > qparams.scale / 2 else -math.inf,
        high if qparams.max_value - high > qparams.scale / 2 else math.inf,
    )

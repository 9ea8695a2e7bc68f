"""Cross-layer equalization (Nagel et al., 2019): per-channel gains that leave the network's function unchanged."""

import math
from collections.abc import Mapping

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mobilefit.export.lowering import rescale_outputs
from mobilefit.networks import ops
from mobilefit.networks.channels import find_connected_tensors
from mobilefit.networks.graph import Array, Graph, replace_weights

_GAIN_SOURCES = ops.Convolution | ops.Mul

GainFactors = dict[str, tuple[Array, ...]]
"""For each tensor, the free gains whose product scales it. Each factor holds one gain ID per channel."""


def find_gain_factors(graph: Graph) -> GainFactors:
    """Find the gains that `graph`'s convolutions can apply and undo. A tensor with no factors cannot be rescaled."""
    groups = find_connected_tensors(graph, lambda node: () if isinstance(node.op, _GAIN_SOURCES) else node.inputs)
    tensor_groups = {name: group for group in groups for name in group}
    fixed_groups = {group for group in groups if _has_fixed_gain(graph, group)}
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Mul) and tensor_groups[node.name] in fixed_groups:
            fixed_groups.update(tensor_groups[name] for name in node.inputs)
    gain_ids = _assign_gain_ids(graph)
    factors: GainFactors = {}
    for group in groups:
        producer = graph[group[0]]
        if group in fixed_groups:
            factors |= dict.fromkeys(group, ())
        elif isinstance(producer.op, ops.Mul):
            factors |= dict.fromkeys(group, sum((factors[name] for name in producer.inputs), ()))
        else:
            factors |= {name: (gain_ids[name],) for name in group}
    return factors


def _has_fixed_gain(graph: Graph, group: tuple[str, ...]) -> bool:
    group_ops = [graph[name].op for name in group]
    is_scale_dependent = any(isinstance(op, ops.Input | ops.Offset | ops.Activation | ops.Softmax) for op in group_ops)
    if is_scale_dependent or {*group} & {*graph.outputs}:
        return True
    # A Mul's gain is the product of its operands' gains, so it cannot satisfy a second constraint.
    products = [name for name in group if isinstance(graph[name].op, ops.Mul)]
    is_constrained = any(
        ops.get_clamp(op)[1] < math.inf or isinstance(op, ops.Concat | ops.Slice | ops.Shuffle) for op in group_ops
    )
    return bool(products) and (is_constrained or products != [group[0]])


def _assign_gain_ids(graph: Graph) -> dict[str, Array]:
    """Two channels get the same ID if one is copied, pooled or added into the other."""
    gain_ids: dict[str, Array] = {}
    id_count, added_pairs = 0, [np.zeros((2, 0), int)]
    for node in graph.nodes:
        input_ids = [gain_ids[name] for name in node.inputs]
        match node.op:
            case ops.Input() | ops.Convolution() | ops.Mul() | ops.Flatten() | ops.PerAnchor():
                output_ids = np.arange(graph.shapes[node.name][0]) + id_count
                id_count += len(output_ids)
            case ops.Concat():
                output_ids = np.concatenate(input_ids)
            case ops.Slice(start=start, stop=stop):
                output_ids = input_ids[0][start:stop]
            case ops.Shuffle(groups=groups):
                output_ids = input_ids[0].reshape(groups, -1).T.ravel()
            case _:
                output_ids = input_ids[0]
        if isinstance(node.op, ops.Add):
            added_pairs.append(np.stack(input_ids))
        gain_ids[node.name] = output_ids
    left, right = np.concatenate(added_pairs, 1)
    _, components = connected_components(coo_array((np.ones(len(left)), (left, right)), (id_count, id_count)), False)
    return {name: components[ids].astype(np.int64) for name, ids in gain_ids.items()}


def equalize_layers(graph: Graph, gains: Mapping[str, Array]) -> Graph:
    """Multiply the channels of `graph`'s tensors by `gains`, and divide their consumers' weights by the same.

    Clamps are not rescaled, so under ReLU6 a gain above 1 also clips the channel at 6 / gain.
    """
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Convolution):
            if (gain := gains.get(node.inputs[0])) is not None:
                weight, groups = node.weights["weight"], graph.count_groups(node)
                grouped = weight.reshape(groups, -1, *weight.shape[1:]) / np.reshape(gain, (groups, 1, -1, 1, 1))
                node = replace_weights(node, weight=grouped.reshape(weight.shape))
            nodes.append(rescale_outputs(node, gains.get(node.name, 1.0)))
    return graph.replace_nodes(nodes)

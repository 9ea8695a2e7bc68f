"""Weight initialization for training from scratch."""

import math

import numpy as np

from mobilefit.networks.graph import Graph, Node, replace_weights
from mobilefit.networks.ops import Activation, Add, BatchNorm, Convolution, Mul

_CLASSIFIER_VARIANCE = 0.01


def initialize_weights(graph: Graph, seed: int = 0) -> Graph:
    """Initialize `graph` from `seed`: He initialization, a near-zero classifier and scaled-down residual branches.

    Together the branches add about the variance of one, so activations do not grow with depth. They are not
    zero-initialized, since int8 calibration of an untrained network would then have no range to measure.
    """
    rng = np.random.default_rng(seed)
    *layers, classifier = (node for node in graph.nodes if isinstance(node.op, Convolution))
    variances = {node: 2.0 if _is_rectified(graph, node) else 1.0 for node in layers}
    initialized_nodes = []
    for node, variance in (variances | {classifier: _CLASSIFIER_VARIANCE}).items():
        weight = rng.standard_normal(graph.get_weight_shape(node), np.float32)
        weight *= math.sqrt(variance / weight[0].size)
        initialized_nodes.append(replace_weights(node, weight=weight))
    branch_norms = [_find_branch_norm(graph, node) for node in graph.nodes if isinstance(node.op, Add)]
    for norm in branch_norms:
        initialized_nodes.append(replace_weights(norm, weight=norm.weights["weight"] / math.sqrt(len(branch_norms))))
    return graph.replace_nodes(initialized_nodes)


def _is_rectified(graph: Graph, node: Node) -> bool:
    consumer = graph.consumers[node.name][0]
    if isinstance(consumer.op, BatchNorm):
        return _is_rectified(graph, consumer)
    return isinstance(consumer.op, Activation) and consumer.op.kind in ("relu", "relu6", "swish", "hard_swish")


def _find_branch_norm(graph: Graph, add: Node) -> Node:
    """Return the last batch norm of the residual branch, which is the second input of `add`."""
    last_node = graph[add.inputs[1]]
    return graph[last_node.inputs[0]] if isinstance(last_node.op, Mul) else last_node

"""Channel-wise shifting: centers each channel of a linear bottleneck on zero, with offsets folded into biases."""

import torch
from torch import Tensor

from mobilefit.networks.channels import find_connected_tensors
from mobilefit.networks.graph import Graph, Node, replace_weights
from mobilefit.networks.ops import NO_CLAMP, Add, Conv, Convolution, get_clamp
from mobilefit.quantization.statistics import Statistics


def center_channels(graph: Graph, statistics: Statistics) -> tuple[Graph, Statistics]:
    """Return an equivalent `graph` with centered channels, and its `statistics` shifted to match."""
    shifts: dict[str, Tensor] = {}
    for group in find_connected_tensors(graph, lambda node: node.inputs if isinstance(node.op, Add) else ()):
        if not all(_can_shift(graph, graph[name]) for name in group):
            continue
        for node in map(graph.__getitem__, group):
            channels = statistics[node.name]
            shifts[node.name] = -(channels.minima.quantile(0.2, 0) + channels.maxima.quantile(0.8, 0)) / 2
            if isinstance(node.op, Add):
                # A branch whose only consumer is the Add gets the shift that centers the sum.
                skip, branch = node.inputs
                if isinstance(graph[branch].op, Convolution) and graph.consumers[branch] == [node] and skip != branch:
                    shifts[branch] = shifts[node.name] - shifts[skip]
                shifts[node.name] = shifts[skip] + shifts[branch]

    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Convolution):
            bias = node.weights["bias"] + shifts.get(node.name, torch.zeros(())).numpy()
            if node.inputs[0] in shifts:
                bias = bias - node.weights["weight"][:, :, 0, 0] @ shifts[node.inputs[0]].numpy()
            nodes.append(replace_weights(node, bias=bias))
    return graph.replace_nodes(nodes), statistics | {name: statistics[name].add_shift(shifts[name]) for name in shifts}


def _can_shift(graph: Graph, node: Node) -> bool:
    def can_absorb_shift(consumer: Node) -> bool:
        op = consumer.op  # Zero padding would not be shifted with the input.
        return isinstance(op, Add) or (isinstance(op, Conv) and op.kernel == op.groups == 1 and not op.padding)

    is_linear = isinstance(node.op, Convolution | Add) and get_clamp(node.op) == NO_CLAMP
    return is_linear and node.name not in graph.outputs and all(map(can_absorb_shift, graph.consumers[node.name]))

"""Converts a network that takes BGR into one that takes RGB, so that no later stage depends on the channel order."""

from dataclasses import replace

from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node, QuantizationParams
from mobilefit.networks.network import ImportedScales, Network, PerChannelParams

# Reversing the channels of these ops' inputs, and of their weights, reverses the channels of their output.
_CHANNELWISE_OPS = (
    *(ops.Depthwise, ops.BatchNorm, ops.Offset, ops.Add, ops.Mul, ops.Pad, ops.Resize, ops.Pool, ops.GlobalPool),
    *(ops.Activation, ops.LeakyRelu, ops.Clip, ops.Dropout),
)


def reverse_input_channels(network: Network) -> Network:
    """The same function of an image whose channels, and whose mean and std, are in the reverse order."""
    graph, preprocess = network.graph, network.preprocess
    preprocess = replace(preprocess, mean=preprocess.mean[::-1], std=preprocess.std[::-1])
    if reversed_names := _find_reversed_tensors(graph):
        graph = graph.replace_nodes(_reverse_weights(node, reversed_names) for node in graph.nodes)
    else:
        graph, reversed_names = _insert_channel_swap(graph), set(graph.inputs)
    scales = network.scales and _reverse_scales(network.scales, reversed_names)
    return replace(network, graph=graph, image_preprocess=preprocess, scales=scales)


def _find_reversed_tensors(graph: Graph) -> set[str] | None:
    """The tensors between the input and the first full convolutions, or None if another op mixes their channels."""
    names = set(graph.inputs)
    for node in graph.nodes:
        if names.isdisjoint(node.inputs) or (isinstance(node.op, ops.Conv) and node.op.groups == 1):
            continue
        if not (isinstance(node.op, _CHANNELWISE_OPS) and names.issuperset(node.inputs)):
            return None
        names.add(node.name)
    return names if names.isdisjoint(graph.outputs) else None


def _reverse_weights(node: Node, reversed_names: set[str]) -> Node:
    if node.name in reversed_names:
        return replace(node, weights={role: weight[::-1].copy() for role, weight in node.weights.items()})
    if reversed_names.isdisjoint(node.inputs):
        return node
    return replace(node, weights={**node.weights, "weight": node.weights["weight"][:, ::-1].copy()})


def _insert_channel_swap(graph: Graph) -> Graph:
    """Swap with slices and a concatenation, which are exact in int8 and have no weights for training to change."""
    image = graph[graph.inputs[0]]
    name = f"{image.name}.reversed"
    while name in graph:
        name += ".reversed"
    slices = [Node(f"{name}.{index}", ops.Slice(index, index + 1), (image.name,)) for index in (2, 1, 0)]
    concat = Node(name, ops.Concat(), tuple(node.name for node in slices))
    swap = (replace(node, stage="stem", block="stem") for node in (*slices, concat))
    body = (
        replace(node, inputs=tuple(name if source == image.name else source for source in node.inputs))
        for node in graph.nodes
        if node is not image
    )
    return Graph((image, *swap, *body), graph.outputs)


def _reverse_scales(scales: ImportedScales, reversed_names: set[str]) -> ImportedScales:
    def reverse_params(params: QuantizationParams) -> QuantizationParams:
        return replace(params, channels=params.channels[::-1]) if isinstance(params, PerChannelParams) else params

    activation_params, weight_scales = dict(scales.activation_params), dict(scales.weight_scales)
    for name in reversed_names & activation_params.keys():
        activation_params[name] = tuple(map(reverse_params, activation_params[name]))
    for name in reversed_names & weight_scales.keys():
        weight_scales[name] = weight_scales[name][::-1].copy()
    return ImportedScales(activation_params, weight_scales)

"""Maps the layers that Vela reports to the nodes of the lowered graph."""

from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import Activation, Convolution, Flatten, LeakyRelu, Offset
from mobilefit.profilers.ethos.compiler import CompiledLayer, CompiledModel

_CONVOLUTION_OPERATORS = ("Conv2D", "DepthwiseConv2D", "FullyConnected")


def group_layers_by_node(compiled: CompiledModel, lowered: Graph) -> dict[str, list[CompiledLayer]]:
    """Each layer of `compiled` under exactly one node of `lowered`, in node order."""
    layers: dict[str, list[CompiledLayer]] = {node.name: [] for node in lowered.nodes}
    name = lowered.nodes[0].name
    for layer in compiled.layers:
        # An unrecognized tensor name is attributed to the preceding layer's node.
        name = _find_node_name(layer, lowered) or name
        layers[name].append(layer)
    return layers


def _find_node_name(layer: CompiledLayer, lowered: Graph) -> str | None:
    """The writer and Vela name intermediate tensors by adding a suffix to the node's name."""
    prefixes = (layer.name[:length] for length in range(len(layer.name), 0, -1))
    name = next((prefix for prefix in prefixes if prefix in lowered), None)
    if name is None or layer.operator not in _CONVOLUTION_OPERATORS:
        return name
    # A convolution takes the name of the last op that Vela fused into it.
    producer = lowered[name]
    while isinstance(producer.op, Activation | LeakyRelu | Offset | Flatten):
        producer = lowered[producer.inputs[0]]
    return producer.name if isinstance(producer.op, Convolution) else name

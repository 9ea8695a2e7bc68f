"""Fused networks, as in MFAS (Perez-Rua et al., 2019): extractors, their feature taps, and fusion layers.

Layer l is `h[l] = activation(W [tap of each modality; h[l - 1]])`, and a classifier reads the last one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from mobilefit.data.provenance import EMPTY_PROVENANCE, Provenance
from mobilefit.encoding import stored_as
from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.initialization import initialize_weights
from mobilefit.networks.ops import ActivationKind, Concat, Flatten, GlobalPool, Input, Shape

CLASSIFIER_NODE = "fusion.head.classifier"
_SMALL_CONV_CHANNELS = (16, 32, 64, 96, 128)
_SMALL_DENSE_WIDTHS = (64, 64)


@stored_as("FusionLayer", "taps activation width")
@dataclass(frozen=True, order=True)
class FusionLayer:
    taps: tuple[int, ...]
    """Indices into the taps of all extractors."""
    activation: ActivationKind
    width: int

    @property
    def choices(self) -> tuple[object, ...]:
        """The layer's categorical choices. The width is tagged so that it cannot equal a tap index."""
        return *self.taps, self.activation, ("width", self.width)


FusionArchitecture = tuple[FusionLayer, ...]
HeadWeights = Mapping[str, Mapping[str, Array]]
"""The weights of a fusion architecture's dense layers, by node name."""


@dataclass(frozen=True)
class Extractor:
    modality: str
    name: str
    graph: Graph
    taps: Mapping[str, str]
    """Tap name to tensor name, shallowest first."""
    trained: bool
    provenance: Provenance = EMPTY_PROVENANCE


def build_small_extractor(shape: Shape) -> Graph:
    """Build strided convolutions that reduce an input of `shape` to a few pixels, or two dense layers for a vector."""
    builder = Builder()
    x = builder.add_node("input", Input(shape))
    if is_vector := shape[1:] == (1, 1):
        widths: Sequence[int] = _SMALL_DENSE_WIDTHS
    else:
        widths = _SMALL_CONV_CHANNELS[: max(2, math.ceil(math.log2(max(shape[1:]))) - 1)]
    for stage_number, channels in enumerate(widths, 1):
        with builder.enter_block(f"stage{stage_number}", f"stage{stage_number}"):
            x = builder.add_norm(builder.add_conv("conv", x, channels, *(1, 1) if is_vector else (3, 2)), "relu")
    return initialize_weights(builder.to_graph(builder.add_dense("classifier", x, 2))).extract_subgraph(x)


def build_tap_graph(extractors: Sequence[Extractor]) -> Graph:
    """Merge `extractors` into one graph whose outputs are their taps, pooled and then standardized by a batch norm."""
    nodes = sorted(chain(*map(_prefix_nodes, extractors)), key=lambda node: bool(node.inputs))
    builder, outputs = Builder.from_graph(Graph(tuple(nodes), ())), []
    for extractor in extractors:
        for tap, tensor in extractor.taps.items():
            x = _prefix_tensor_name(extractor, tensor)
            with builder.enter_block("taps", f"{extractor.modality}.{tap}.tap"):
                x = x if extractor.graph.shapes[tensor][1:] == (1, 1) else builder.add_node("pool", GlobalPool(), x)
                outputs.append(builder.add_norm(x, role="norm"))
    return builder.to_graph(*outputs)


def build_fused_graph(
    tap_graph: Graph, layers: FusionArchitecture, classes: int, weights: HeadWeights | None = None
) -> Graph:
    """Append the fusion `layers` and a classifier of `classes` outputs to `tap_graph`, dropping the unused extractor
    layers. Without `weights`, the result is valid only for shapes and latency."""
    taps = tap_graph.outputs
    builder = Builder.from_graph(tap_graph.extract_subgraph(*(taps[index] for layer in layers for index in layer.taps)))
    previous_outputs: list[str] = []
    for depth, layer in enumerate(layers):
        with builder.enter_block("fusion", get_dense_name(depth).removesuffix(".dense")):
            inputs = [*(taps[index] for index in layer.taps), *previous_outputs]
            x = builder.add_node("joined", Concat(), *inputs) if len(inputs) > 1 else inputs[0]
            previous_outputs = [builder.add_activation(builder.add_dense("dense", x, layer.width), layer.activation)]
    with builder.enter_block("fusion", "fusion.head"):
        x = builder.add_dense("classifier", previous_outputs[0], classes)
        graph = builder.to_graph(builder.add_node("logits", Flatten(), x))
    return graph.replace_nodes(replace_weights(graph[name], **arrays) for name, arrays in (weights or {}).items())


def get_dense_name(depth: int) -> str:
    return f"fusion.layer{depth + 1}.dense"


def _prefix_tensor_name(extractor: Extractor, tensor: str) -> str:
    return extractor.modality if tensor in extractor.graph.inputs else f"{extractor.modality}.{tensor}"


def _prefix_nodes(extractor: Extractor) -> list[Node]:
    nodes = []
    for node in extractor.graph.extract_subgraph(*extractor.taps.values()).nodes:
        name, *inputs = (_prefix_tensor_name(extractor, tensor) for tensor in (node.name, *node.inputs))
        stage, block = (tag and f"{extractor.modality}.{tag}" for tag in (node.stage, node.block))
        nodes.append(replace(node, name=name, inputs=tuple(inputs), stage=stage, block=block))
    return nodes

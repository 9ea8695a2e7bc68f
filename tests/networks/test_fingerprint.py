"""Graph fingerprints, which stored files depend on."""

from dataclasses import replace

import numpy as np

from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node, QuantizationParams


def build_released_graph():
    weight = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2)
    nodes = (
        Node("image", ops.Input((3, 4, 4))),
        Node(
            "conv",
            ops.Conv(2, kernel=2, padding="same"),
            ("image",),
            {"weight": weight},
            quantization=QuantizationParams(0.5, 3),
        ),
        Node("depthwise", ops.Depthwise(stride=2), ("conv",), {"weight": weight[:, :1, :1, :1]}),
        Node("relu", ops.Activation("relu"), ("depthwise",)),
        Node("sum", ops.Add(), ("relu", "depthwise")),
        Node("pool", ops.GlobalPool(), ("sum",)),
        Node("logits", ops.Flatten(), ("pool",)),
    )
    return Graph(nodes, ("logits",))


def test_fingerprint_matches_first_release():
    assert build_released_graph().fingerprint == "4b828d9945f592a095239ce995786dde15fa3a7a572e50d2719e466bee169702"


def test_later_fields_change_the_fingerprint_when_they_are_set():
    graph = build_released_graph()
    changes = {}, {"groups": 2}, {"groups": 12}, {"dilation": 2}, {"dilation": 12}
    nodes = (replace(graph["conv"], op=replace(graph["conv"].op, **change)) for change in changes)
    assert len({graph.replace_nodes([node]).fingerprint for node in nodes}) == len(changes)

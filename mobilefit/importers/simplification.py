"""Turns a complete ImportGraph into a Graph without import-only ops."""

from dataclasses import replace

import numpy as np

from mobilefit.importers.import_graph import ImportGraph, reject_unsupported
from mobilefit.importers.math_ops import Affine
from mobilefit.importers.shape_ops import NegativeInfinityPad
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, Node, replace_weights


def simplify_graph(model_name: str, import_graph: ImportGraph, *outputs: str) -> Graph:
    """Return the part of `import_graph` that computes `outputs`, or raise MobilefitError naming `model_name`.

    An Affine folds into an adjacent layer, with its quantization parameters, or becomes an Offset or a Depthwise.
    """
    graph = Graph(tuple(import_graph.nodes.values()), outputs).extract_subgraph(*outputs)
    pads = (node.name.rpartition(" #")[0] for node in graph.nodes if isinstance(node.op, NegativeInfinityPad))
    reject_unsupported(model_name, (("Pad with a nonzero value and no following max pool", name) for name in pads))
    nodes: dict[str, Node] = {}
    new_names: dict[str, str] = {}
    pending_gains: dict[str, Array] = {}
    quantization = import_graph.quantization
    is_quantized = bool(quantization)
    for original in graph.nodes:
        node = replace(original, inputs=tuple(new_names[name] for name in original.inputs))
        if original.name in pending_gains:
            node = replace_weights(node, weight=node.weights["weight"] * pending_gains[original.name])
        if isinstance(node.op, Affine):
            producer, consumer = nodes[node.inputs[0]], _get_sole_consumer(graph, node.name)
            gain, shift = node.weights["gain"], node.weights["shift"]
            is_uniform = gain[0] and np.ptp(gain) == 0 and np.ptp(shift) == 0
            is_foldable = isinstance(producer.op, ops.Convolution | ops.BatchNorm)
            if is_foldable and _get_sole_consumer(graph, original.inputs[0]):
                quantization[f"{producer.name}, before its bias"] = quantization.pop(producer.name, [])
                quantization[producer.name] = quantization.pop(node.name, [])
                node = _fold_affine(producer, gain, shift)
            elif is_uniform and gain[0] == 1:
                node = replace(node, op=ops.Offset(float(shift[0])), weights={})
            elif is_uniform and consumer and isinstance(consumer.op, ops.Convolution) and not is_quantized:
                # An Offset is much faster than a depthwise convolution on a 3-channel image.
                pending_gains[consumer.name] = gain[0]
                node = replace(node, op=ops.Offset(float(shift[0] / gain[0])), weights={}) if shift[0] else producer
            else:
                node = replace(node, op=ops.Depthwise(), weights={})
                node = replace_weights(node, weight=gain.reshape(-1, 1, 1, 1), bias=shift)
        nodes[node.name], new_names[original.name] = node, node.name
    return Graph(tuple(nodes.values()), tuple(new_names[name] for name in outputs))


def _get_sole_consumer(graph: Graph, name: str) -> Node | None:
    return graph.consumers[name][0] if len(graph.consumers[name]) == 1 and name not in graph.outputs else None


def _fold_affine(node: Node, gain: Array, shift: Array) -> Node:
    weight = node.weights["weight"]
    weights = {"bias": node.weights.get("bias", 0) * gain + shift}
    if (gain != 1).any():
        weights["weight"] = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
    if "weight_scale" in node.weights:
        weights["weight_scale"] = node.weights["weight_scale"] * np.abs(gain)
    return replace_weights(node, **weights)

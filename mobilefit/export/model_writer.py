"""The single entry point for serializing a graph to a model file's bytes."""

import math
from dataclasses import replace

import numpy as np

from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.int8_constraints import get_fixed_qparams, unify_qparams
from mobilefit.export.lowering import Lowering
from mobilefit.networks.graph import Array, Graph, Node, QuantizationParams
from mobilefit.networks.ops import Convolution, get_clamp

_FLOAT16_MAX = 65504


def write_model(graph: Graph, lowering: Lowering, runtime_version: str | None = None) -> bytes:
    """Serialize `graph` unchanged in `lowering`'s format. For int8 it must already be quantized, with any qparams.

    Raises MobilefitError if a weight overflows float16, or if `runtime_version` lacks an operator.
    """
    for node in graph.nodes:
        is_float16 = lowering.precision == "float16" and isinstance(node.op, Convolution)
        if is_float16 and any(np.abs(weight).max() > _FLOAT16_MAX for weight in node.weights.values()):
            raise MobilefitError(
                f"{node.name} has weights too large for float16. Use {format_option('precision', 'float32')}."
            )
    if lowering.format == "tflite":
        from mobilefit.export.tflite.writer import write_tflite

        return write_tflite(graph, lowering, runtime_version)
    from mobilefit.export.onnx.writer import write_onnx

    return write_onnx(graph, lowering, runtime_version)


def write_timing_model(lowered: Graph, lowering: Lowering) -> bytes:
    """Serialize `lowered` with the ops, dtypes and shapes of the real export, but arbitrary weights and scales.

    For an Ethos-U `lowering`, any weights that `lowered` has are kept, rounded to int8.
    """
    is_int8 = lowering.precision == "int8"
    rng = np.random.default_rng(0)
    nodes = []
    for node in lowered.nodes:
        weights = {}
        if isinstance(node.op, Convolution):
            shape = lowered.get_weight_shape(node)
            int8_weight = np.frombuffer(rng.bytes(math.prod(shape)), np.int8).reshape(shape) >> 1
            if lowering.backend == "ethos":
                int8_weight = _match_weight_entropy(lowered, node, int8_weight, lowering)
            # Keeps activations near unit magnitude, since denormals slow float kernels down.
            scale = np.float32(1 / 32 / math.sqrt(math.prod(shape[1:])))
            weights = {"weight": int8_weight * scale, "bias": np.full(shape[0], 0.1, np.float32)}
            if is_int8:
                scales = scale * np.linspace(0.9, 1.1, shape[0], dtype=np.float32)
                weights = {"weight": int8_weight, "weight_scale": scales, "bias": np.ones(shape[0], np.int32)}
        low, high = get_clamp(node.op)
        qparams = get_fixed_qparams(node.op) or QuantizationParams.from_range(max(low, -3), min(high, 6))
        nodes.append(replace(node, weights=weights, quantization=qparams if is_int8 else None, is_quantized=is_int8))
    graph = Graph(tuple(nodes), lowered.outputs)
    if is_int8:
        unified = unify_qparams(graph, {node.name: node.quantization for node in nodes if node.quantization})
        graph = graph.replace_nodes(replace(node, quantization=unified[node.name]) for node in nodes)
    return write_model(graph, lowering)


def _match_weight_entropy(lowered: Graph, node: Node, random_weights: Array, lowering: Lowering) -> Array:
    """Vela compresses weights, so use `node`'s if it has any, or else scale `random_weights` to the weight limit."""
    limit = lowering.dense_weight_limit if lowered.is_dense(node) else lowering.weight_limit
    weight = node.weights.get("weight")
    if weight is None or weight.shape != random_weights.shape or not weight.any():
        return random_weights // (127 // limit)
    filter_max = np.abs(weight).max(axis=(1, 2, 3), keepdims=True)
    quantized: Array = np.round(limit * weight / np.where(filter_max > 0, filter_max, 1)).astype(np.int8)
    return quantized

"""Decompositions of ops that a format or its int8 kernels lack. Both writers use them."""

from dataclasses import replace

import numpy as np

from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import AveragePool, Depthwise

_QUANTIZED_WEIGHT = 64


def _build_depthwise(graph: Graph, node: Node, op: Depthwise, gain: float, bias: float = 0.0) -> Node:
    """`node` as the depthwise convolution `op`, with every weight equal to `gain`."""
    channels = graph.shapes[node.name][0]
    shape = channels, 1, op.kernel, op.kernel
    weights: dict[str, Array]
    weights = {"weight": np.full(shape, gain, np.float32), "bias": np.full(channels, bias, np.float32)}
    if node.is_quantized:
        input_qparams, scale = graph[node.inputs[0]].quantization, gain / _QUANTIZED_WEIGHT
        assert input_qparams
        weights = {
            "weight": np.full(shape, _QUANTIZED_WEIGHT, np.int8),
            "weight_scale": np.full(channels, scale, np.float32),
            "bias": np.full(channels, round(bias / scale / input_qparams.scale), np.int32),
        }
    return replace(node, op=op, weights=weights)


def decompose_hard_sigmoid(graph: Graph, node: Node) -> Node:
    return _build_depthwise(graph, node, Depthwise(clamp=(0.0, 1.0)), 1 / 6, 0.5)


def decompose_average_pool(graph: Graph, node: Node, op: AveragePool) -> Node:
    """`node` of `graph` as a depthwise convolution that averages `op`'s full window. The caller pads the input."""
    depthwise = Depthwise(kernel=op.kernel, stride=op.stride, dilation=op.dilation, clamp=op.clamp)
    return _build_depthwise(graph, node, depthwise, 1 / op.kernel**2)


def compute_border_factors(op: AveragePool, height: int, width: int) -> Array:
    """Per output position, the factor from the full window's mean to `op`'s mean, on a `height` x `width` input."""

    def compute_axis_factors(size: int) -> Array:
        taps = np.arange(op.compute_output_size(size))[:, None] * op.stride + np.arange(op.kernel) * op.dilation
        before, after = op.compute_divisor_pads(size)
        taps -= op.compute_pads(size)[0]
        factors: Array = op.kernel / ((taps >= -before) & (taps < size + after)).sum(1).clip(1)
        return factors

    return np.outer(compute_axis_factors(height), compute_axis_factors(width)).astype(np.float32)


def quantize_factors(factors: Array) -> tuple[Array, float]:
    """Positive `factors` as int8 values and a scale. They are simple fractions, so some scale is usually exact."""
    scales = float(factors.max()) / np.arange(127, 63, -1)
    best_scale = min(scales, key=lambda scale: np.abs(np.rint(factors / scale) * scale / factors - 1).max())
    return np.rint(factors / best_scale).astype(np.int8), float(best_scale)


def get_nearest_indices(input_size: int, output_size: int) -> Array:
    """The input index of each output of a nearest-neighbor resize. Runtimes' float arithmetic can be off by one."""
    return np.arange(output_size) * input_size // output_size

"""Keeps each op's requantization scale within what int8 kernels accept: about 2^-8 to 2^8 in XNNPACK.

Only nearly dead tensors approach these limits.
"""

import math

import numpy as np

from mobilefit.export.int8_constraints import find_qparams_groups, get_fixed_qparams
from mobilefit.export.lowering import HARD_SWISH
from mobilefit.networks.graph import Array, Graph, QuantizationParams, replace_weights
from mobilefit.networks.ops import Convolution, Input, Mul, get_clamp

_MAX_SCALE_RATIO = 2.0**7
_MIN_MUL_SCALE_RATIO = 2.0**-15
_MIN_CLAMP_FRACTION = 1 / 16


def limit_scale_ratios(
    graph: Graph, qparams: dict[str, QuantizationParams], weight_limit: int
) -> dict[str, QuantizationParams]:
    """Return `qparams` with wider scales wherever `graph`'s kernels would reject them, given `weight_limit`."""
    qparams = dict(qparams)
    tied_names = {name: names for names in find_qparams_groups(graph) for name in names}

    def widen_scale(name: str, min_scale: float) -> None:
        current, ops = qparams[name], [graph[tied_name].op for tied_name in tied_names[name]]
        if min_scale > current.scale and not any(isinstance(op, Input) or get_fixed_qparams(op) for op in ops):
            max_scale = min(get_clamp(op)[1] for op in ops) / max(127 - current.zero_point, 1)
            scale = min(min_scale, max_scale) if max_scale > 0 else min_scale
            widened = QuantizationParams(float(np.float32(scale)), current.zero_point)
            qparams.update(dict.fromkeys(tied_names[name], widened))

    for node in graph.nodes:
        if (clamp_max := get_clamp(node.op)[1]) < math.inf:
            widen_scale(node.name, clamp_max * _MIN_CLAMP_FRACTION / 255)
    # Widening an input can violate the limit of another consumer.
    for _ in range(2):
        for node in reversed(graph.nodes):
            if isinstance(node.op, Mul):
                for name, other_name in zip(node.inputs, reversed(node.inputs), strict=True):
                    widen_scale(name, _MIN_MUL_SCALE_RATIO * qparams[node.name].scale / qparams[other_name].scale)
            elif not isinstance(node.op, Convolution):
                for name in node.inputs:
                    widen_scale(name, qparams[node.name].scale / _MAX_SCALE_RATIO)
        for node in graph.nodes:
            scales = [qparams[name].scale for name in node.inputs]
            if isinstance(node.op, Convolution):
                max_weight = float(np.abs(node.weights["weight"]).max())
                widen_scale(node.name, scales[0] * max_weight / weight_limit / _MAX_SCALE_RATIO)
            elif node.op == HARD_SWISH:  # Its kernel rejects a ratio of exactly `_MAX_SCALE_RATIO`.
                widen_scale(node.name, 2 * scales[0] / _MAX_SCALE_RATIO)
            elif scales:
                input_scale = math.prod(scales) if isinstance(node.op, Mul) else max(scales)
                widen_scale(node.name, input_scale / _MAX_SCALE_RATIO)
    return qparams


def limit_filter_gains(
    graph: Graph, qparams: dict[str, QuantizationParams], weight_limit: int
) -> tuple[Graph, dict[str, Array]]:
    """Attenuate the filters too large for `qparams` and `weight_limit`. Returns the new `graph` and the gains applied.

    A range that ends at a clamp cannot widen. One input step saturates such a filter, attenuated or not.
    """
    nodes, gains = [], {}
    for node in graph.nodes:
        if isinstance(node.op, Convolution):
            weight, max_step = node.weights["weight"], _MAX_SCALE_RATIO * weight_limit * qparams[node.name].scale
            excess = np.abs(weight).max((1, 2, 3)) * qparams[node.inputs[0]].scale / max_step
            if excess.max() > 1.01:
                gains[node.name] = gain = 1 / np.maximum(excess, 1)
                bias = node.weights["bias"] * gain
                nodes.append(replace_weights(node, weight=weight * gain[:, None, None, None], bias=bias))
    return graph.replace_nodes(nodes), gains

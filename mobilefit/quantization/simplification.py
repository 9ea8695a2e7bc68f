"""Graph simplification: removes constant channels and saturated squeeze-excites, and merges linear 1x1 layers."""

from dataclasses import replace

import numpy as np
import torch

from mobilefit.export.lowering import fuse_ops
from mobilefit.networks.channels import (
    ChannelGroup,
    find_channel_groups,
    get_channel_slices,
    get_kept_channels,
    slice_channels,
)
from mobilefit.networks.edits import find_excite_gate
from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.ops import NO_CLAMP, Activation, Conv, Convolution, Depthwise, GlobalPool, Mul, get_clamp
from mobilefit.quantization.statistics import ChannelStatistics, Statistics
from mobilefit.training.executor import run_op

Interval = tuple[Array, Array]
"""The lower and the upper bound of each channel."""

# Other widths use the kernels' remainder loops, which cost more than the removed channels.
_CHANNEL_MULTIPLE = 8
# A channel is constant if it changes its consumers' outputs by at most this fraction of their calibrated range.
_TOLERANCE = 1e-5
_ACTIVATION_POINT_COUNT = 17


def simplify_graph(graph: Graph, statistics: Statistics) -> tuple[Graph, Statistics]:
    """Fuse and simplify `graph`. `statistics` describe its lowered tensors, and are sliced to match."""
    graph = _remove_saturated_gates(fuse_ops(graph), statistics)
    bounds = _propagate_bounds(graph, statistics)
    kept: dict[ChannelGroup, Array] = {}
    for group in find_channel_groups(graph):
        removed = _find_constant_channels(graph, group, bounds, statistics)
        if len(removed):
            graph = graph.replace_nodes(_fold_channels(graph, group, name, removed, bounds) for name in group.consumers)
            kept[group] = np.delete(np.arange(graph.shapes[group.name][0]), removed)
    statistics = dict(statistics)
    for name, channels in get_kept_channels(graph, kept).items():
        for lowered_name in {name, f"{name}.gate", f"{name}.gate_input"} & statistics.keys():
            statistics[lowered_name] = statistics[lowered_name].select_channels(channels)
    return _merge_pointwise_pairs(slice_channels(graph, kept)), statistics


def _remove_saturated_gates(graph: Graph, statistics: Statistics) -> Graph:
    """Remove each squeeze-excite whose hard-sigmoid is 1 in every channel of every calibration image, with headroom."""
    bypassed: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(node := replace(node, inputs=tuple(bypassed.get(name, name) for name in node.inputs)))
        gate = find_excite_gate(graph, node)
        is_saturated = gate and get_clamp(graph[gate].op)[1] == 1 <= _extrapolate_minimum(statistics[gate])
        if is_saturated and node.name not in graph.outputs:
            bypassed[node.name] = next(name for name in node.inputs if name != gate)
    return Graph(tuple(nodes), graph.outputs).extract_subgraph(*graph.outputs) if bypassed else graph


def _extrapolate_minimum(channels: ChannelStatistics) -> float:
    lowest = channels.minima.amin(0)
    return float((lowest - (channels.minima.median(0).values - lowest) * channels.headroom).min())


def _propagate_bounds(graph: Graph, statistics: Statistics) -> dict[str, Interval]:
    """Interval bound propagation, so a channel that is inactive only on the calibration images is not constant.

    Each channel of a full convolution's input may take any value in that whole tensor's calibrated range.
    """
    bounds: dict[str, Interval] = {}
    calibrated: dict[str, Interval] = {}
    for node in graph.nodes:
        channels, clamp = statistics[node.name], get_clamp(node.op)
        extremes = np.clip([float(channels.minima.min()), float(channels.maxima.max())], *clamp)
        low, high = (np.full(graph.shapes[node.name][0], extreme) for extreme in extremes)
        calibrated[node.name] = low, high
        if isinstance(node.op, Convolution):
            input_bounds = (bounds if isinstance(node.op, Depthwise) else calibrated)[node.inputs[0]]
            low, high = (bound.clip(*clamp) for bound in _compute_convolution_bounds(graph, node, *input_bounds))
        elif isinstance(node.op, Activation):
            inputs = torch.from_numpy(np.linspace(*bounds[node.inputs[0]], _ACTIVATION_POINT_COUNT))
            outputs = run_op(node.op, {}, [inputs]).numpy()
            low, high = outputs.min(0), outputs.max(0)
        elif isinstance(node.op, GlobalPool):
            low, high = bounds[node.inputs[0]]
        elif isinstance(node.op, Mul):
            corners = [left * right for left in bounds[node.inputs[0]] for right in bounds[node.inputs[1]]]
            low, high = np.min(corners, 0), np.max(corners, 0)
        bounds[node.name] = low, high
    return bounds


def _compute_convolution_bounds(graph: Graph, node: Node, low: Array, high: Array) -> Interval:
    if _is_padded(node):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    weight, groups = node.weights["weight"], graph.count_groups(node)
    weight = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].size)
    center = np.einsum("goi,gi->go", weight.sum(3), ((high + low) / 2).reshape(groups, -1)).ravel()
    radius = np.einsum("goi,gi->go", np.abs(weight).sum(3), ((high - low) / 2).reshape(groups, -1)).ravel()
    return center + node.weights["bias"] - radius, center + node.weights["bias"] + radius


def _is_padded(node: Node) -> bool:
    assert isinstance(node.op, Convolution)
    return node.op.padding != 0 and not (node.op.padding == "same" and node.op.kernel == 1)


def _find_constant_channels(
    graph: Graph, group: ChannelGroup, bounds: dict[str, Interval], statistics: Statistics
) -> Array:
    """Return the indices in `group` to remove, so that its width is a positive multiple of `_CHANNEL_MULTIPLE`."""
    width, slices = graph.shapes[group.name][0], get_channel_slices(graph, group)
    max_effect = np.zeros(width)
    for consumer in map(graph.__getitem__, group.consumers):
        columns = slices[consumer.inputs[0]]
        low, high = (bound[columns] for bound in bounds[consumer.inputs[0]])
        if _is_padded(consumer):  # A constant other than zero differs from the padding.
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        outputs = statistics[consumer.name]
        spans = (outputs.maxima.amax(0) - outputs.minima.amin(0)).numpy()
        gains = np.abs(consumer.weights["weight"][:, columns]).sum((2, 3)).max(0)
        max_effect += (high - low) * gains / (np.median(spans) + 1e-12)
    live_count = max(int((max_effect > _TOLERANCE).sum()), 1)
    kept_count = -(-live_count // _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE
    is_removable = group.granularity == 1 and group.consumers
    return np.argsort(max_effect, kind="stable")[: max(width - kept_count, 0) if is_removable else 0]


def _fold_channels(graph: Graph, group: ChannelGroup, name: str, removed: Array, bounds: dict[str, Interval]) -> Node:
    """Fold the `removed` channels of `group` into the bias of its consumer `name`."""
    consumer = graph[name]
    columns = removed + get_channel_slices(graph, group)[consumer.inputs[0]].start
    low, high = bounds[consumer.inputs[0]]
    shift = consumer.weights["weight"][:, columns].sum((2, 3)) @ ((low + high) / 2)[columns]
    return replace_weights(consumer, bias=consumer.weights["bias"] + shift)


def _merge_pointwise_pairs(graph: Graph) -> Graph:
    """Merge two 1x1 convolutions with no activation between them, if the result has fewer weights."""
    for node in graph.nodes:
        if not (_is_pointwise(node) and _is_pointwise(first := graph[node.inputs[0]])):
            continue
        if get_clamp(first.op) != NO_CLAMP or len(graph.consumers[first.name]) > 1 or first.name in graph.outputs:
            continue
        inner, outer = (layer.weights["weight"][:, :, 0, 0] for layer in (first, node))
        if len(outer) * inner.shape[1] < inner.size + outer.size:
            bias = outer @ first.weights["bias"] + node.weights["bias"]
            weight = (outer @ inner)[..., None, None]
            merged = replace_weights(replace(node, inputs=first.inputs), weight=weight, bias=bias)
            return _merge_pointwise_pairs(graph.replace_nodes([merged]).extract_subgraph(*graph.outputs))
    return graph


def _is_pointwise(node: Node) -> bool:
    op = node.op
    return isinstance(op, Conv) and op.kernel == op.stride == op.groups == 1 and not _is_padded(node)

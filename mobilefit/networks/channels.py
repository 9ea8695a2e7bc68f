"""Groups of coupled channels, which can only be pruned together, and their removal."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import Concat, Conv, Flatten, Input, PerAnchor, Shuffle, Slice, Softmax


def find_connected_tensors(graph: Graph, get_coupled: Callable[[Node], tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Partition `graph`'s tensors, in execution order, joining each node with the tensors `get_coupled(node)`."""
    parents = {node.name: node.name for node in graph.nodes}

    def find_root(name: str) -> str:
        while parents[name] != name:
            name = parents[name]
        return name

    for node in graph.nodes:
        for input_name in get_coupled(node):
            parents[find_root(input_name)] = find_root(node.name)
    components: dict[str, list[str]] = {}
    for node in graph.nodes:
        components.setdefault(find_root(node.name), []).append(node.name)
    return [tuple(component) for component in components.values()]


@dataclass(frozen=True)
class ChannelGroup:
    """Channels coupled through depthwise and grouped layers, skip connections, gates and concatenations."""

    tensors: tuple[str, ...]
    """The tensors that contain these channels, alone or concatenated with others."""
    consumers: tuple[str, ...]
    """The ungrouped convolutions that read these channels."""
    granularity: int = 1
    """Channels are pruned in aligned multiples of this, since a grouped convolution loses whole groups."""

    @property
    def name(self) -> str:
        """The first convolution that produces these channels. Lowering preserves its name."""
        return self.tensors[0]


def is_full_convolution(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.groups == 1


def _find_segments(graph: Graph) -> dict[str, tuple[str, ...]]:
    """Map each tensor to its consecutive channel segments, each named after the node that produces it."""
    segments: dict[str, tuple[str, ...]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Concat):
            segments[node.name] = tuple(segment for name in node.inputs for segment in segments[name])
        elif is_full_convolution(node) or _has_fixed_width(graph, node, segments):
            segments[node.name] = (node.name,)
        else:
            segments[node.name] = segments[node.inputs[0]]
    return segments


def _has_fixed_width(graph: Graph, node: Node, segments: Mapping[str, tuple[str, ...]]) -> bool:
    """Return whether pruning channels would change the meaning of `node`."""
    if isinstance(node.op, Input | Slice | Shuffle | Softmax | Flatten | PerAnchor):
        return True
    if is_full_convolution(node) or isinstance(node.op, Concat):
        return False
    segment_widths = {tuple(graph.shapes[segment][0] for segment in segments[name]) for name in node.inputs}
    return segment_widths != {graph.shapes[node.name][:1]} if isinstance(node.op, Conv) else len(segment_widths) > 1


def find_channel_groups(graph: Graph) -> list[ChannelGroup]:
    """Return `graph`'s prunable groups, which excludes the channels of its inputs and outputs, splits and shuffles."""
    segments = _find_segments(graph)
    fixed = {segment for name in graph.outputs for segment in segments[name]}
    coupled_segments: dict[str, list[str]] = {}
    for node in graph.nodes:
        if _has_fixed_width(graph, node, segments):
            fixed.update(segment for name in (node.name, *node.inputs) for segment in segments[name])
        elif not isinstance(node.op, Concat):
            for first, *others in zip(*(segments[name] for name in node.inputs), strict=True):
                coupled_segments.setdefault(first, []).extend(others)
    groups = []
    for component in map(set, find_connected_tensors(graph, lambda node: tuple(coupled_segments.get(node.name, ())))):
        counts = {name: count for name in segments if (count := sum(map(component.__contains__, segments[name])))}
        if counts and max(counts.values()) == 1 and not component & fixed:
            consumers = (node.name for name in counts for node in graph.consumers[name] if is_full_convolution(node))
            ops = (graph[name].op for name in counts)
            granularity = math.lcm(*(op.channels // op.groups for op in ops if isinstance(op, Conv) and op.groups > 1))
            groups.append(ChannelGroup(tuple(counts), tuple(consumers), granularity))
    return groups


def get_channel_slices(graph: Graph, group: ChannelGroup) -> dict[str, slice]:
    """Map each of `group`'s tensors in `graph` to the slice that the group's channels occupy."""
    width, starts = graph.shapes[group.name][0], dict[str, int]()
    for node in map(graph.__getitem__, group.tensors):
        starts[node.name] = 0
        if not is_full_convolution(node):
            input_index = next(index for index, name in enumerate(node.inputs) if name in starts)
            preceding_inputs = node.inputs[:input_index] if isinstance(node.op, Concat) else ()
            offset = sum(graph.shapes[name][0] for name in preceding_inputs)
            starts[node.name] = starts[node.inputs[input_index]] + offset
    return {name: slice(start, start + width) for name, start in starts.items()}


def resize_channels(graph: Graph, widths: Mapping[ChannelGroup, int]) -> Graph:
    """Set each group of `graph` to its count in `widths`. Weights go stale: use only for shapes, MACs and latency."""
    resized_nodes = []
    for group, width in widths.items():
        for node in (graph[name] for name in group.tensors if name in graph):
            if isinstance(op := node.op, Conv):
                groups = max(op.groups * width // op.channels, 1) if op.groups > 1 else op.groups
                resized_nodes.append(replace(node, op=replace(op, channels=width, groups=groups)))
    return graph.replace_nodes(resized_nodes)


def get_kept_channels(graph: Graph, kept_indices: Mapping[ChannelGroup, Array]) -> dict[str, Array]:
    """Map each pruned tensor of `graph` to the channel indices that it keeps, given each group's `kept_indices`."""
    slices = [(name, span, group) for group in kept_indices for name, span in get_channel_slices(graph, group).items()]
    kept_by_tensor: dict[str, Array] = {}
    # Process the last segment first, so that the offsets of earlier segments stay valid.
    for name, span, group in sorted(slices, key=lambda item: -item[1].start):
        current = kept_by_tensor.get(name, np.arange(graph.shapes[name][0]))
        kept = current[span][kept_indices[group]]
        kept_by_tensor[name] = np.concatenate([current[: span.start], kept, current[span.stop :]])
    return kept_by_tensor


def slice_channels(graph: Graph, kept_indices: Mapping[ChannelGroup, Array]) -> Graph:
    """Prune `graph` and its weights to the channels `kept_indices` of each group."""
    channels = get_kept_channels(graph, kept_indices)

    def slice_weights(node: Node) -> Node:
        weights = dict(node.weights)
        if node.name in channels:
            weights = {role: weight[channels[node.name]] for role, weight in weights.items()}
        if is_full_convolution(graph[node.name]) and node.inputs[0] in channels:
            weights["weight"] = weights["weight"][:, channels[node.inputs[0]]]
        return replace(node, weights=weights)

    resized_graph = resize_channels(graph, {group: len(indices) for group, indices in kept_indices.items()})
    return resized_graph.replace_nodes(map(slice_weights, resized_graph.nodes))

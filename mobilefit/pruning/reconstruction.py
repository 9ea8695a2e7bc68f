"""Layer-wise least-squares reconstruction of a parent's activations in an edited and pruned graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mobilefit.data.sample_stores import ImageStore
from mobilefit.encoding import stored_as
from mobilefit.networks.channels import (
    ChannelGroup,
    find_channel_groups,
    get_channel_slices,
    get_kept_channels,
    is_full_convolution,
    slice_channels,
)
from mobilefit.networks.edits import Edit, apply_edits, find_excite_gate
from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import Conv, Convolution
from mobilefit.networks.zoo.ssdlite import HEAD_STAGES
from mobilefit.progress import track_progress
from mobilefit.pruning.least_squares import (
    ChannelConsumer,
    InputMoments,
    fold_pruned_inputs,
    match_output_moments,
    rank_channels,
    recombine_filters,
    reconstruct_weights,
)
from mobilefit.training.batch_sizes import compute_inference_batch_size, count_largest_tensor
from mobilefit.training.executor import Executor, flatten_positions, get_weights, preprocess_images, run_op
from mobilefit.training.layerwise import LayerwiseExecutor
from mobilefit.training.linear_head import get_feature_name, is_linear_head
from mobilefit.training.torch_runtime import retain_freed_memory

_POSITIONS_PER_IMAGE = 64
_MOMENT_MATCHING_IMAGES = 64
# Reconstruction holds one layer's activations for all of its images.
_MAX_LIVE_VALUES, _MIN_IMAGES = 200_000_000, 16
# A detector's feature maps for object sizes absent from the data are pruned to nearly zero. Regression on them
# would give huge weights, which produce large errors on other images.
_DETECTION_HEAD_MIN_RIDGE = 0.01

Widths = dict[str, int]
"""The channel count of each channel group, by name."""


def find_prunable_groups(graph: Graph) -> dict[str, ChannelGroup]:
    return {group.name: group for group in find_channel_groups(graph) if group.consumers}


def get_widths(graph: Graph) -> Widths:
    return {name: graph.shapes[name][0] for name in find_prunable_groups(graph)}


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.kernel == node.op.stride == 1 and not node.op.padding


def _sample_positions(value: Tensor, batch_index: int) -> Tensor:
    """Return (images, positions, channels), at positions that depend only on `batch_index` and the spatial size."""
    flattened = flatten_positions(value)
    positions = torch.randperm(flattened.shape[1], generator=torch.Generator().manual_seed(batch_index))
    return flattened[:, positions[:_POSITIONS_PER_IMAGE]]


def _collect_samples(values: Iterable[Tensor]) -> Tensor:
    return torch.cat([_sample_positions(value, index) for index, value in enumerate(values)]).flatten(0, 1)


class ParentActivations:
    """The regression targets for all graphs derived from one parent at one resolution."""

    @retain_freed_memory()
    def __init__(self, graph: Graph, images: ImageStore, indices: Sequence[int]) -> None:
        indices = indices[: max(_MIN_IMAGES, _MAX_LIVE_VALUES // count_largest_tensor(graph))]
        batch_size = compute_inference_batch_size(graph)
        self.graph, self.preprocess = graph, images.preprocess
        self.batches = list(images.get_batches(batch_size, indices))
        self.moment_batch_count = _MOMENT_MATCHING_IMAGES // batch_size
        moment_image_count = min(len(indices), batch_size * self.moment_batch_count)
        self.outputs = {
            node.name: torch.empty(
                len(indices) if is_full_convolution(node) else moment_image_count,
                min(math.prod(graph.shapes[node.name][1:3]), _POSITIONS_PER_IMAGE),
                graph.shapes[node.name][0],
            )
            for node in graph.nodes
            if isinstance(node.op, Convolution)
        }
        """Each convolution's sampled outputs, as (images, positions, channels)."""
        gate_by_product = {gate: node.name for node in graph.nodes if (gate := find_excite_gate(graph, node))}
        gates = {name: torch.zeros(graph.shapes[name][0]) for name in gate_by_product.values()}
        executor = Executor(graph)
        for index, pixels in enumerate(track_progress(self.batches, "Recording activations")):

            def record_output(node: Node, value: Tensor, index: int = index) -> Tensor:
                if node.name in self.outputs and len(buffer := self.outputs[node.name][index * batch_size :]):
                    buffer[: len(value)] = _sample_positions(value, index)
                if node.name in gate_by_product:
                    gates[gate_by_product[node.name]] += value.sum((0, 2, 3)) / len(indices)
                return value

            executor(preprocess_images(pixels, self.preprocess), visit=record_output)
        self.mean_gates = {name: gate.numpy() for name, gate in gates.items()}

    def apply_edits(self, edits: Sequence[Edit] = ()) -> ReconstructedGraph:
        """Apply `edits` to the parent, without reconstructing weights."""
        graph = apply_edits(self.graph, edits, self.mean_gates)
        channels = {name: np.arange(graph.shapes[name][0]) for name in self.outputs if name in graph}
        return ReconstructedGraph(graph, channels, {})


@stored_as("Student", "graph channels moments")
@dataclass(frozen=True, eq=False)
class ReconstructedGraph:
    graph: Graph
    channels: Mapping[str, Array]
    """The indices of the parent's output channels that each convolution retains."""
    moments: Mapping[str, InputMoments]
    """The input moments of each full convolution. `reconstruct_weights` computes them."""

    @cached_property
    def groups(self) -> dict[str, ChannelGroup]:
        return find_prunable_groups(self.graph)

    @property
    def parent_feature_indices(self) -> tuple[int, ...]:
        """The retained indices of the parent's classifier inputs. Empty if several layers produce those."""
        if not is_linear_head(self.graph):
            return ()
        node = self.graph[get_feature_name(self.graph)]
        width = self.graph.shapes[node.name][0]
        while not isinstance(node.op, Convolution) and len(node.inputs) == 1:
            node = self.graph[node.inputs[0]]
        kept = self.channels.get(node.name, np.empty(0))
        return tuple(kept.tolist()) if len(kept) == width else ()

    def rank_channels(self, sensitivities: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
        """Run `rank_channels` on each group. `sensitivities` is the cost per squared error in the parent's channels."""

        def rank_group(group: ChannelGroup) -> tuple[Array, Array]:
            slices, consumers = get_channel_slices(self.graph, group), []
            for node in map(self.graph.__getitem__, group.consumers):
                retained = torch.tensor(sensitivities[node.name][self.channels[node.name]])
                consumers.append(ChannelConsumer(node, self.moments[node.name], retained, slices[node.inputs[0]]))
            return rank_channels(consumers, group.granularity)

        return {name: rank_group(group) for name, group in self.groups.items()}

    def fold_pruned_inputs(self, kept: Mapping[ChannelGroup, Array]) -> list[Node]:
        """Return the consumers of the groups in `kept`, at full width, with zero weights on the other channels."""
        inputs = get_kept_channels(self.graph, kept)
        consumers = (self.graph[name] for name in dict.fromkeys(name for group in kept for name in group.consumers))
        return [fold_pruned_inputs(node, inputs[node.inputs[0]], self.moments[node.name]) for node in consumers]

    def prune_channels(self, widths: Widths, orders: Mapping[str, Array]) -> ReconstructedGraph:
        """Prune each group to `widths`. `orders` has each group's channels by increasing saliency."""
        kept = {
            group: np.sort(orders[name][-widths[name] :])
            for name, group in self.groups.items()
            if name in widths and widths[name] < len(orders[name])
        }
        graph = slice_channels(self.graph.replace_nodes(self.fold_pruned_inputs(kept)), kept)
        indices = get_kept_channels(self.graph, kept)
        pruned = {name: self.channels[name][indices[name]] for name in indices if name in self.channels}
        return ReconstructedGraph(graph, {**self.channels, **pruned}, {})

    @retain_freed_memory()
    def reconstruct_weights(self, parent: ParentActivations) -> ReconstructedGraph:
        """In topological order, regress each convolution from this graph's activations to the outputs in `parent`."""
        batches = ([preprocess_images(pixels, parent.preprocess)] for pixels in parent.batches)
        executor = LayerwiseExecutor(self.graph, batches)
        nodes, moments, is_modified = [], {}, False
        for node in track_progress(self.graph.nodes, "Reconstructing weights"):
            is_modified = is_modified or not _is_same_node(node, parent.graph[node.name])
            if is_full_convolution(node):
                inputs = _collect_samples(executor.iterate_inputs(node))
                min_ridge = _DETECTION_HEAD_MIN_RIDGE * (node.stage in HEAD_STAGES)
                moments[node.name] = InputMoments.from_samples(inputs, min_ridge)
            if is_modified and node.name in self.channels:
                targets = parent.outputs[node.name].flatten(0, 1)[:, self.channels[node.name]]
                if is_full_convolution(node) and _is_pointwise(node):
                    node = reconstruct_weights(node, inputs, targets, moments[node.name])
                else:
                    node = _reconstruct_from_outputs(node, executor, targets, parent.moment_batch_count)
            executor.run_node(node, get_weights(node))
            nodes.append(node)
        return replace(self, graph=self.graph.replace_nodes(nodes), moments=moments)


def _is_same_node(node: Node, other: Node) -> bool:
    same_weights = all(np.array_equal(weight, other.weights[role]) for role, weight in node.weights.items())
    return node.op == other.op and node.inputs == other.inputs and same_weights


def _reconstruct_from_outputs(
    node: Node, executor: LayerwiseExecutor, targets: Tensor, moment_batch_count: int
) -> Node:
    weights, is_full = get_weights(node), is_full_convolution(node)
    batches = islice(executor.iterate_inputs(node), len(executor) if is_full else moment_batch_count)
    outputs = _collect_samples(run_op(node.op, weights, [value]) for value in batches)
    if is_full:
        return recombine_filters(node, outputs, targets)
    return match_output_moments(node, outputs.mean(0), outputs.std(0), targets.mean(0), targets.std(0))

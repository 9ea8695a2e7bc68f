"""Estimates the divergence from the parent that each edit and width causes, without running an edited network.

An edited block runs on the parent's activations. Its output error is projected on the gradients of random probes of
the predictions, which gives a second-order estimate of the divergence.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice

import numpy as np
import torch
from torch import Tensor

from mobilefit.data.sample_stores import ImageStore
from mobilefit.encoding import stored_as
from mobilefit.networks.channels import is_full_convolution
from mobilefit.networks.edits import Edit, apply_edits, find_edits
from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import Offset
from mobilefit.progress import track_progress
from mobilefit.pruning.least_squares import InputMoments
from mobilefit.pruning.reconstruction import ParentActivations, ReconstructedGraph
from mobilefit.tasks import Task
from mobilefit.training.batch_sizes import compute_batch_size
from mobilefit.training.executor import Executor, flatten_positions, get_weights, preprocess_images, run_op
from mobilefit.training.torch_runtime import retain_freed_memory

_PROBE_COUNT = 2

Gradients = Mapping[str, Sequence[Tensor]]


@stored_as("Scores", "edits prices orders errors weights moments")
@dataclass(frozen=True)
class SensitivityScores:
    edit_divergences: Mapping[Edit, float]
    channel_sensitivities: Mapping[str, Array]
    """The cost per squared error in each output channel of each full convolution."""
    channel_orders: Mapping[str, Array]
    """Each group's channels by increasing saliency."""
    pruning_errors: Mapping[str, Array]
    """Each group's sensitivity-weighted squared error, indexed by the number of pruned channels."""
    divergence_per_error: Mapping[str, float]
    """For each group, calibrated by pruning half of its channels."""
    moments: Mapping[str, InputMoments]
    """The input moments of each full convolution in the parent."""

    def compute_divergence_by_width(self, group: str, errors: Array | None = None) -> Array:
        """Return the divergence of pruning only `group`, indexed by width. `errors` overrides its `pruning_errors`."""
        return (self.pruning_errors[group] if errors is None else errors)[::-1] * self.divergence_per_error[group]


@retain_freed_memory()
def compute_sensitivity_scores(
    parent: ParentActivations, images: ImageStore, indices: Sequence[int], task: Task
) -> SensitivityScores:
    """Score every edit and channel group of `parent` on the `images` at `indices`, with the probes of `task`."""
    reconstruction = parent.apply_edits().reconstruct_weights(parent)
    batches = images.get_batches(compute_batch_size(parent.graph), indices)
    inputs = (preprocess_images(pixels, parent.preprocess) for pixels in islice(batches, max(1, len(batches) // 3)))
    sensitivities = _compute_channel_sensitivities(task, parent.graph, inputs)
    ranking = reconstruction.rank_channels(sensitivities)
    edits = find_edits(parent.graph)
    trials: list[_BlockTrial | _WidthTrial] = [_BlockTrial(parent, edit) for edit in edits]
    half_widths = {
        name: len(ranking[name][0]) // (2 * group.granularity) * group.granularity
        for name, group in reconstruction.groups.items()
    }
    trials += [_WidthTrial(reconstruction, name, ranking[name][0][half:]) for name, half in half_widths.items()]
    probed_names = {name for trial in trials for name in trial.output_names}
    divergences, generator = np.zeros(len(trials)), torch.Generator().manual_seed(0)
    for pixels in track_progress(batches, "Scoring edits"):
        batch = preprocess_images(pixels, parent.preprocess)
        values, gradients = _probe_gradients(task, parent.graph, batch, probed_names, generator, _PROBE_COUNT)
        trial_errors = (trial.compute_errors(values) for trial in trials)
        divergences += [_estimate_divergence(errors, gradients) / len(indices) for errors in trial_errors]
        del values, gradients  # Before the next batch allocates its own.
    orders = {name: order for name, (order, _) in ranking.items()}
    errors = {name: errors for name, (_, errors) in ranking.items()}
    divergence_per_error = {
        name: (divergence + 1e-7) / float(errors[name][half] + 1e-12)
        for (name, half), divergence in zip(half_widths.items(), divergences[len(edits) :].tolist(), strict=True)
    }
    by_edit = dict(zip(edits, divergences.tolist(), strict=False))
    return SensitivityScores(by_edit, sensitivities, orders, errors, divergence_per_error, reconstruction.moments)


@torch.enable_grad()
def _probe_gradients(
    task: Task, graph: Graph, batch: Tensor, names: set[str], generator: torch.Generator, probe_count: int
) -> tuple[dict[str, Tensor], Gradients]:
    """Return all activations, and the gradients of `probe_count` random probes of the predictions at `names`."""
    values: dict[str, Tensor] = {}
    inputs = batch.detach().requires_grad_()
    outputs = Executor(graph)(inputs, visit=lambda node, value: values.setdefault(node.name, value))
    tensors = [values[name] for name in names]
    probe = task.sample_curvature_probe
    per_probe = [torch.autograd.grad(probe(outputs, generator), tensors, retain_graph=True) for _ in range(probe_count)]
    gradients = dict(zip(names, zip(*per_probe, strict=True), strict=True))
    return {name: value.detach() for name, value in values.items()}, gradients


def _compute_channel_sensitivities(task: Task, graph: Graph, batches: Iterable[Tensor]) -> dict[str, Array]:
    totals = {node.name: torch.zeros(graph.shapes[node.name][0]) for node in graph.nodes if is_full_convolution(node)}
    generator = torch.Generator().manual_seed(1)
    for batch in batches:
        for name, (gradient,) in _probe_gradients(task, graph, batch, set(totals), generator, 1)[1].items():
            totals[name] += flatten_positions(gradient).square().sum((0, 1))
    return {name: (total + 0.1 * total.mean() + 1e-20).numpy() for name, total in totals.items()}


def _estimate_divergence(errors: Mapping[str, Tensor], gradients: Gradients) -> float:
    """Return the second-order estimate for `errors`, summed over the batch."""
    changes = [[(error * gradient).flatten(1).sum(1) for gradient in gradients[name]] for name, error in errors.items()]
    return float(torch.stack(list(map(torch.stack, changes))).sum(0).square().mean(0).sum() / 2)


class _BlockTrial:
    def __init__(self, parent: ParentActivations, edit: Edit) -> None:
        graph = parent.graph
        block = [node for node in graph.nodes if node.block == edit.block]
        self.output_names = [block[-1].name]
        # An identity consumer tracks which tensor is the block's output after the edit bypasses nodes.
        consumer = Node(f"{block[-1].name}.reader", Offset(0.0), (block[-1].name,), block=edit.block)
        edited = apply_edits(Graph((*graph.nodes, consumer), (consumer.name,)), [edit], parent.mean_gates)
        *kept, consumer = (node for node in edited.nodes if node.block == edit.block)
        self._edited_output = consumer.inputs[0]
        self._nodes = [(node, get_weights(node)) for node in dropwhile(lambda node: node is graph[node.name], kept)]

    def compute_errors(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        edited_values = dict(values)
        for node, weights in self._nodes:
            edited_values[node.name] = run_op(node.op, weights, [edited_values[name] for name in node.inputs])
        (name,) = self.output_names
        return {name: _compute_affine_residual(edited_values[self._edited_output], values[name])}


def _compute_affine_residual(actual: Tensor, target: Tensor) -> Tensor:
    """Return the error after the least-squares gain and shift per channel, which reconstruction would apply."""
    axes = (0, *range(2, actual.dim()))
    actual, target = actual - actual.mean(axes, keepdim=True), target - target.mean(axes, keepdim=True)
    gain = (actual * target).sum(axes, keepdim=True) / (actual.square().sum(axes, keepdim=True) + 1e-12)
    return actual * gain - target


class _WidthTrial:
    def __init__(self, reconstruction: ReconstructedGraph, group: str, kept: Array) -> None:
        consumers = reconstruction.fold_pruned_inputs({reconstruction.groups[group]: np.sort(kept)})
        self._nodes = [(node, get_weights(node)) for node in consumers]
        self.output_names = [node.name for node, _ in self._nodes]

    def compute_errors(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = {node.name: run_op(node.op, weights, [values[node.inputs[0]]]) for node, weights in self._nodes}
        return {name: output - values[name] for name, output in outputs.items()}

"""The passes before weight rounding: channel shifting, range optimization and cross-layer equalization."""

from dataclasses import dataclass, replace

import torch

from mobilefit.export.int8_constraints import get_fixed_qparams, unify_qparams
from mobilefit.networks.graph import Graph, QuantizationParams
from mobilefit.networks.ops import Flatten, Input
from mobilefit.quantization.channel_shifting import center_channels
from mobilefit.quantization.equalization import equalize_layers
from mobilefit.quantization.gate_selection import GatedGraph
from mobilefit.quantization.kernel_limits import limit_filter_gains, limit_scale_ratios
from mobilefit.quantization.ranges import optimize_ranges
from mobilefit.quantization.statistics import Statistics, get_logit_names
from mobilefit.quantization.swish_rescaling import Rescalings
from mobilefit.tasks import DEFAULT_TASK, Task


@dataclass(frozen=True)
class QuantizationPlan:
    """An equalized float graph with quantization parameters on every tensor."""

    graph: Graph
    statistics: Statistics
    divergences: dict[str, float]
    """The expected KL divergence from quantizing each tensor."""
    rescalings: Rescalings
    """The swishes that `graph` only approximates."""

    def rank_tensors(self) -> list[str]:
        """Return the tensor names by decreasing divergence."""
        return sorted(self.divergences, key=self.divergences.__getitem__, reverse=True)


def create_plan(gated: GatedGraph, weight_limit: int, iterations: int, task: Task = DEFAULT_TASK) -> QuantizationPlan:
    """Equalize `gated` and set its ranges in `iterations` optimizer steps, for weights up to `weight_limit`."""
    graph, statistics = center_channels(gated.graph, gated.statistics)
    ranges = optimize_ranges(graph, statistics, weight_limit, iterations)
    qparams = unify_qparams(graph, ranges.qparams | _compute_constrained_qparams(graph, statistics, task))
    graph = equalize_layers(graph, ranges.gains)
    qparams = limit_scale_ratios(graph, qparams, weight_limit)
    graph, attenuations = limit_filter_gains(graph, qparams, weight_limit)
    gains = {name: torch.from_numpy(gain * attenuations.get(name, 1)) for name, gain in ranges.gains.items()}
    graph = graph.replace_nodes(replace(node, quantization=qparams[node.name]) for node in graph.nodes)
    statistics = {name: channels.apply_gain(gains[name]) for name, channels in statistics.items()}
    return QuantizationPlan(graph, statistics, ranges.divergences, gated.rescalings)


def _compute_constrained_qparams(graph: Graph, statistics: Statistics, task: Task) -> dict[str, QuantizationParams]:
    """For an output vector, whose range `task` sets, for raw pixel inputs and for kernels with a fixed output scale."""
    qparams: dict[str, QuantizationParams] = {}
    for node in map(graph.__getitem__, get_logit_names(graph)):
        is_flatten = isinstance(node.op, Flatten)
        if is_flatten or (node.name not in graph.outputs and graph.shapes[node.name][1:] == (1, 1)):
            names = (node.name, *node.inputs) if is_flatten else (node.name,)
            output_range = task.compute_output_range(statistics[node.name].means)
            qparams |= dict.fromkeys(names, QuantizationParams.from_range(*output_range))
    for name, floor in task.get_logit_floors(graph).items():
        max_logit = float(statistics[name].maxima.max())
        qparams |= dict.fromkeys((name, *graph[name].inputs), QuantizationParams.from_range(floor, max_logit + 0.5))
    for node in graph.nodes:
        if isinstance(node.op, Input) and node.op.pixels:
            qparams[node.name] = QuantizationParams(1.0, -128)
        elif fixed_qparams := get_fixed_qparams(node.op):
            qparams[node.name] = fixed_qparams
    return qparams

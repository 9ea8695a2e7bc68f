"""Jointly optimizes activation ranges and equalization gains, for minimum expected KL divergence.

A higher gain lowers a channel's rounding noise, and raises its clipping error. The convolutions that undo the gains
lose weight precision. Each error is weighted by the channel's curvature, its second-order effect on the divergence.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mobilefit.export.int8_constraints import find_qparams_groups
from mobilefit.export.lowering import find_gate
from mobilefit.networks.graph import Array, Graph, QuantizationParams
from mobilefit.networks.ops import Activation, Clamp, Conv, DataMovementOp, Offset, Op, Resize, get_clamp
from mobilefit.quantization.equalization import find_gain_factors
from mobilefit.quantization.statistics import Statistics
from mobilefit.training.executor import to_tensor

_MAX_LOG_GAIN = math.log(256)
# A channel's tail is modeled by one extrapolated peak and these order statistics of its per-image peaks.
_PEAK_RANKS = (0, 1, 3, 7, 15, 31, 63)
_IMAGES_PER_PEAK = (0.5, 1, 1.5, 3, 6, 12, 24, 200)
# The curvatures assume independent errors, and these factors account for their correlation. They were tuned on
# MobileNetV3 with ImageNet training images, and the result is insensitive to them over a wide range.
_MAX_CORRELATED_POSITIONS = 16
_CLIPPED_POSITIONS_EXPONENT = 0.4
_CLOSED_GATE_FACTOR = 50
_WEIGHT_PEAK_TO_MEAN_SQUARE = 30
_SATURATING_DIVERGENCE = 0.06
# The input magnitudes above which the int8 output saturates.
_SATURATION_INPUTS: dict[Op, float] = {Activation("sigmoid"): 6.5, Activation("tanh"): 3.25}


@dataclass(frozen=True)
class RangeSolution:
    """Per tensor: its quantization parameters after equalization, its gains, and its expected KL divergence."""

    qparams: dict[str, QuantizationParams]
    gains: dict[str, Array]
    divergences: dict[str, float]


def optimize_ranges(graph: Graph, statistics: Statistics, weight_limit: int, iterations: int) -> RangeSolution:
    """Solve for `graph`'s ranges and gains from `statistics` in `iterations` steps, given `weight_limit`."""
    objective = _RangeObjective(graph, statistics, weight_limit)
    variables = minimize_with_rprop(objective.compute_divergences, objective.lower, objective.upper, iterations)
    return objective.build_solution(variables)


@torch.enable_grad()
def minimize_with_rprop(loss: Callable[[Tensor], Tensor], lower: Tensor, upper: Tensor, iterations: int) -> Tensor:
    """Minimize the sum of `loss` between the bounds `lower` and `upper`, in `iterations` steps from zero.

    Rprop, because the gradients span many orders of magnitude and only their signs are comparable.
    """
    variables = torch.zeros_like(lower)
    step_sizes, previous_signs = torch.full_like(variables, 0.1), torch.zeros_like(variables)
    for iteration in range(iterations):
        variables = variables.clamp(lower, upper).requires_grad_()
        signs = torch.autograd.grad(loss(variables).sum(), variables)[0].sign()
        agreement = signs * previous_signs
        # Steps grow where the loss is flat, until one overshoots into clipping, so their limit decays toward the end.
        max_step_size = min(0.2, 0.002 + 0.3 * (1 - iteration / iterations))
        step_sizes = (step_sizes * (1 + 0.2 * (agreement > 0) - 0.4 * (agreement < 0))).clamp(1e-3, max_step_size)
        variables, previous_signs = variables.detach() - signs * step_sizes, signs
    return variables.clamp(lower, upper)


def compute_clipping_divergence(peak_costs: Tensor, image_count: int) -> Tensor:
    """Average `peak_costs`, each tensor's clipping cost at each modeled peak, over `image_count` images."""
    # A severely clipped image is still only one misprediction, so its cost grows logarithmically.
    saturated = _SATURATING_DIVERGENCE * (peak_costs / _SATURATING_DIVERGENCE).log1p()
    return saturated @ torch.tensor(_IMAGES_PER_PEAK) / image_count


class _RangeObjective:
    """The variables are logarithms: of each range's lower end, of each upper end, and then of the free gains.

    Per-channel arrays concatenate the channels of all tensors.
    """

    def __init__(self, graph: Graph, statistics: Statistics, weight_limit: int) -> None:
        self.names = names = [node.name for node in graph.nodes]
        self.widths = [graph.shapes[name][0] for name in names]
        self.tensor_indices = torch.repeat_interleave(torch.tensor(self.widths))
        tails = [[compute_tail(graph, statistics, name, is_upper) for name in names] for is_upper in (False, True)]
        self.peaks = torch.stack([torch.cat([peaks for peaks, _ in side]) for side in tails])
        self.clipping_costs = torch.stack([torch.cat([costs for _, costs in side]) for side in tails])
        self.image_count = len(statistics[names[0]].maxima)
        tied_groups = find_qparams_groups(graph)
        range_count = len(tied_groups)
        range_indices = {name: index for index, group in enumerate(tied_groups) for name in group}
        self.range_indices = torch.tensor([range_indices[name] for name in names])
        ends = torch.tensor([[float(peaks[:, 1].max()) for peaks, _ in side] for side in tails])
        self.min_max = torch.zeros(2, range_count).scatter_reduce(1, self.range_indices.expand(2, -1), ends, "amax")
        self.noise_costs = torch.cat([compute_noise_cost(graph, statistics, name) for name in names])
        self.weight_costs = torch.cat([_compute_weight_cost(graph, statistics, name, weight_limit) for name in names])
        self.variance = torch.cat([statistics[name].variance for name in names])

        factors, pairs = find_gain_factors(graph), [np.zeros((2, 0), np.int64)]
        for name, channels in zip(names, torch.split(torch.arange(sum(self.widths)), self.widths), strict=True):
            pairs += [np.stack([channels.numpy(), factor]) for factor in factors[name]]
        self.scaled_channels, gain_ids = torch.from_numpy(np.concatenate(pairs, 1))
        unique_ids, gain_indices = gain_ids.unique(return_inverse=True)
        self.gain_variables = gain_indices + 2 * range_count

        self.upper = torch.full((2 * range_count + len(unique_ids),), _MAX_LOG_GAIN)
        self.lower = -self.upper
        for index, name in enumerate(names):
            # The range implements the clamp, so in every channel it must end at or below the clamp's maximum.
            if 0 < (clamp_max := get_clamp(graph[name].op)[1]) < math.inf:
                observed_max = max(float(self.min_max[1, range_indices[name]]), 1e-9)
                self.upper[range_count + range_indices[name]] = math.log(clamp_max / observed_max)
                self.lower[self.gain_variables[self.tensor_indices[self.scaled_channels] == index]] = 0

    def _decode_variables(self, variables: Tensor) -> tuple[Tensor, Tensor]:
        """Return each channel's gain, and the magnitudes of both ends of each tensor's range."""
        log_gains = variables.index_select(0, self.gain_variables)
        gains = torch.zeros(len(self.tensor_indices)).index_add(0, self.scaled_channels, log_gains).exp()
        ends = self.min_max * variables[: self.min_max.numel()].view(2, -1).exp()
        return gains, ends.index_select(1, self.range_indices)

    def _sum_per_tensor(self, values: Tensor) -> Tensor:
        return torch.zeros(len(self.names), *values.shape[1:]).index_add(0, self.tensor_indices, values)

    def compute_divergences(self, variables: Tensor) -> Tensor:
        gains, ends = self._decode_variables(variables)
        thresholds = ends.index_select(1, self.tensor_indices) / gains
        noise = self.noise_costs * (thresholds.sum(0) / 255).square()
        peak_costs = (self.clipping_costs[..., None] * (self.peaks - thresholds[..., None]).relu().square()).sum(0)
        clipping = compute_clipping_divergence(self._sum_per_tensor(peak_costs), self.image_count)
        weight_costs = self._sum_per_tensor(self.weight_costs / gains**2)
        weight_noise = weight_costs * self._sum_per_tensor(self.variance * gains**2)
        return self._sum_per_tensor(noise) + clipping + weight_noise

    def build_solution(self, variables: Tensor) -> RangeSolution:
        gains, ends = self._decode_variables(variables)
        qparams = (QuantizationParams.from_range(-low, high) for low, high in ends.T.tolist())
        return RangeSolution(
            dict(zip(self.names, qparams, strict=True)),
            {name: gain.numpy() for name, gain in zip(self.names, torch.split(gains, self.widths), strict=True)},
            dict(zip(self.names, self.compute_divergences(variables).tolist(), strict=True)),
        )


def compute_tail(graph: Graph, statistics: Statistics, name: str, is_upper: bool) -> tuple[Tensor, Tensor]:
    """Return the channels' peak magnitudes in one tail of tensor `name`, and their cost per squared clipping error."""
    channels = statistics[name]
    extremes = (channels.maxima if is_upper else -channels.minima).sort(0, descending=True).values
    extrapolated = extremes[0] + (extremes[0] - extremes[len(extremes) // 2]) * channels.headroom
    peaks = torch.cat([extrapolated[None], extremes[[min(rank, len(extremes) - 1) for rank in _PEAK_RANKS]]]).T
    position_count = math.prod(graph.shapes[name][1:])
    # A peak is clipped together with its neighbors, and with other channels' peaks in the same image.
    multiplicity = position_count**_CLIPPED_POSITIONS_EXPONENT * len(peaks)
    low, high = _get_effective_clamp(graph, name)
    if not is_upper and (gate := find_gate(graph, name)):
        # A swish is zero below the input that closes its gate, and whole regions may lie there.
        low = -gate.op.amount if isinstance(gate.op, Offset) else -_SATURATION_INPUTS.get(gate.op, 3.0)
        multiplicity *= _CLOSED_GATE_FACTOR
    # A channel that is insensitive on these images may not be on others, so the cost has a lower bound.
    span = channels.maxima.amax(0).clamp(0, high) - channels.minima.amin(0).clamp(low, 0)
    min_cost = 1 / len(peaks) / (span + 0.05 * span.mean() + 1e-6).square()
    return peaks.clamp(0, high if is_upper else -low), channels.curvature / position_count * multiplicity / 2 + min_cost


def _get_effective_clamp(graph: Graph, name: str) -> Clamp:
    """Return the limits beyond which the tensor is clamped, or saturates all of its consumers."""
    low, high = get_clamp(graph[name].op)
    limit = max((_SATURATION_INPUTS.get(consumer.op, math.inf) for consumer in graph.consumers[name]), default=math.inf)
    limit = math.inf if name in graph.outputs else limit
    return min(max(low, -limit), 0), max(min(high, limit), 0)


def compute_noise_cost(graph: Graph, statistics: Statistics, name: str) -> Tensor:
    """Return the KL divergence per squared quantization step, for each channel of tensor `name`."""
    op, (width, *spatial_shape) = graph[name].op, graph.shapes[name]
    is_interpolating = isinstance(op, Resize) and op.mode == "bilinear"
    if isinstance(op, DataMovementOp) and not is_interpolating:  # It does not requantize.
        return torch.zeros(width)
    # Flat regions of a large feature map have correlated rounding errors, which cost more than independent noise.
    return statistics[name].active_curvature * min(math.prod(spatial_shape), _MAX_CORRELATED_POSITIONS) / 24


def _compute_weight_cost(graph: Graph, statistics: Statistics, name: str, weight_limit: int) -> Tensor:
    """A consumer filter's scale follows its largest weight, which is modeled as a multiple of the RMS weight."""
    cost = torch.zeros(graph.shapes[name][0])
    for consumer in graph.consumers[name]:
        if isinstance(consumer.op, Conv):
            weight, groups = consumer.weights["weight"], consumer.op.groups
            squares = to_tensor(np.einsum("oiyx,oiyx->oi", weight, weight)).view(groups, -1, weight.shape[1])
            curvature = statistics[consumer.name].active_curvature.view(groups, 1, -1)
            cost += (curvature @ squares).flatten() / weight.shape[1]
    return cost * _WEIGHT_PEAK_TO_MEAN_SQUARE / weight_limit**2 / 24

"""Approximate cross-layer equalization through a hard-swish or swish whose gate is the same for all channels.

No per-channel gain commutes with such a gate. But f(gain * x + shift) is close to a multiple of f(x) for a channel
that stays where f is nearly linear, or whose range is far wider than f's nonlinear region. So each channel gets the
gain that balances its approximation error against its quantization noise. The pass adds no ops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mobilefit.export.lowering import HARD_SWISH, find_gate, get_input_scale, get_swish_name, rescale_outputs
from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import NO_CLAMP, Activation, Convolution, Offset, get_clamp
from mobilefit.quantization import ranges
from mobilefit.quantization.equalization import GainFactors, equalize_layers, find_gain_factors
from mobilefit.quantization.statistics import ChannelStatistics, Statistics
from mobilefit.training.executor import ACTIVATIONS, Executor

_ITERATIONS = 80
_QUANTILE_COUNT = 24
_MAX_LOG_GAIN = math.log(64)
# The cost of approximation error relative to quantization noise of the same variance. It is higher because the error
# correlates with the signal. Tuned on MobileNetV3 with ImageNet training images, where 4 to 16 are equivalent.
_APPROXIMATION_WEIGHT = 8.0
# The probability of each extreme of a channel, which random samples of a large feature map would miss.
_EXTREME_PROBABILITY = 0.002
_SWISH = Activation("swish")
# The input at which each activation has its minimum, and the input below which it is zero in int8.
_ARGMIN = {HARD_SWISH: -1.5, _SWISH: -1.278}
_CUTOFF = {HARD_SWISH: -3.0, _SWISH: -6.5}


@dataclass(frozen=True)
class SwishRescaling:
    """Per channel, `activation(input_gain * x + input_shift)` replaces `output_gain * activation(x)`."""

    activation: Activation
    input_gain: Tensor
    input_shift: Tensor
    output_gain: Tensor
    divergence: float
    """The expected KL divergence that the approximation adds."""

    def select_channels(self, channels: Array) -> SwishRescaling:
        gain, shift, output_gain = self.input_gain[channels], self.input_shift[channels], self.output_gain[channels]
        return replace(self, input_gain=gain, input_shift=shift, output_gain=output_gain)

    def compute_exact_output(self, rescaled_input: Tensor, input_scale: float) -> Tensor:
        """Return `output_gain * activation(x)` for `rescaled_input = input_scale * (input_gain * x + input_shift)`."""
        gain, shift = self.input_gain.view(-1, 1, 1), self.input_shift.view(-1, 1, 1)
        x = torch.addcmul(-shift / gain, rescaled_input, 1 / (gain * input_scale))
        return ACTIVATIONS[self.activation.kind](x).mul_(self.output_gain.view(-1, 1, 1))


Rescalings = dict[str, SwishRescaling]
"""Keyed by the name of the convolution before the swish."""


def fit_rescalings(graph: Graph, statistics: Statistics) -> Rescalings:
    """Fit each swish that allows a rescaling. `graph` has only depthwise gates, and `statistics` describe it."""
    factors = find_gain_factors(graph)
    sources: dict[Activation, list[str]] = {}
    for node in graph.nodes:
        is_linear = isinstance(node.op, Convolution) and get_clamp(node.op) == NO_CLAMP
        if is_linear and factors[node.name] and (gate := find_gate(graph, node.name)):
            sources.setdefault(_SWISH if isinstance(gate.op, Activation) else HARD_SWISH, []).append(node.name)
    rescalings: Rescalings = {}
    for activation, names in sources.items():
        rescalings |= _fit_swishes(graph, statistics, activation, names)
    return rescalings


@torch.enable_grad()
def _fit_swishes(graph: Graph, statistics: Statistics, activation: Activation, sources: list[str]) -> Rescalings:
    """The variables are each tensor's log range, then each channel's log gain, then its shift before that gain."""
    outputs = [get_swish_name(graph, name) for name in sources]
    widths = [graph.shapes[name][0] for name in sources]
    tensor_indices = torch.repeat_interleave(torch.tensor(widths))
    quantiles = [_sample_quantiles(statistics[name]) for name in sources]
    x, probabilities = (torch.cat(parts) for parts in zip(*quantiles, strict=True))
    activate = ACTIVATIONS[activation.kind]
    exact = activate(x)
    weighted_exact, std = probabilities * exact, torch.cat([statistics[name].variance for name in sources]).sqrt()
    input_cost = torch.cat([ranges.compute_noise_cost(graph, statistics, name) for name in sources])
    output_cost = torch.cat([ranges.compute_noise_cost(graph, statistics, name) for name in outputs])
    tails = [ranges.compute_tail(graph, statistics, name, is_upper=True) for name in sources]
    peaks, clipping_cost = (torch.cat(parts) for parts in zip(*tails, strict=True))
    initial_high = torch.stack([tail[:, 1].quantile(0.9).clamp(min=0.1) for tail, _ in tails])
    image_count = len(statistics[sources[0]].maxima)

    def sum_per_tensor(values: Tensor) -> Tensor:
        return torch.zeros(len(sources), *values.shape[1:]).index_add(0, tensor_indices, values)

    def evaluate_loss(variables: Tensor) -> tuple[Tensor, ...]:
        log_high, log_gain, shift = torch.split(variables, [len(sources), len(x), len(x)])
        gain, high = log_gain.exp(), (initial_high * log_high.exp())[tensor_indices]
        shift = gain * shift * std
        actual = activate(gain[:, None] * x + shift[:, None])
        # The least-squares factor from the actual output to the exact one. It is 1 for a channel that is always 0.
        factor = ((weighted_exact * actual).sum(1) + 1e-8) / ((probabilities * actual.square()).sum(1) + 1e-8)
        factor = factor.clamp(math.exp(-_MAX_LOG_GAIN), math.exp(_MAX_LOG_GAIN))
        squared_error = (probabilities * (factor[:, None] * actual - exact).square()).sum(1)
        approximation = sum_per_tensor(12 * _APPROXIMATION_WEIGHT * output_cost * squared_error)
        noise = input_cost * ((high - _CUTOFF[activation]) / gain).square() + output_cost * (high * factor).square()
        clipped = clipping_cost[:, None] * (peaks - ((high - shift) / gain)[:, None]).relu().square()
        clipping = ranges.compute_clipping_divergence(sum_per_tensor(2 * clipped), image_count)
        total = approximation.sum() + noise.sum() / 255**2 + clipping.sum()
        return total, approximation, gain, shift, 1 / factor

    bound = torch.full((len(sources) + 2 * len(x),), _MAX_LOG_GAIN)
    solution = ranges.minimize_with_rprop(lambda variables: evaluate_loss(variables)[0], -bound, bound, _ITERATIONS)
    _, divergences, *per_channel = evaluate_loss(solution)
    per_tensor = zip(*(torch.split(values, widths) for values in per_channel), divergences.tolist(), strict=True)
    return {name: SwishRescaling(activation, *fields) for name, fields in zip(sources, per_tensor, strict=True)}


def _sample_quantiles(channels: ChannelStatistics) -> tuple[Tensor, Tensor]:
    """Return each channel's quantiles, denser in the tails, and their probabilities. Both are (channels, n)."""
    samples = channels.samples.sort(0).values
    edges = (1 - torch.linspace(0, math.pi, _QUANTILE_COUNT + 1).cos()) / 2
    values = samples[((edges[1:] + edges[:-1]) / 2 * len(samples)).long()]
    extremes = channels.minima.median(0).values, channels.maxima.median(0).values
    values = torch.cat([values, torch.stack(extremes)]).T
    probabilities = torch.cat([edges.diff(), torch.full((2,), _EXTREME_PROBABILITY)])
    return values, probabilities.expand_as(values)


def apply_rescalings(
    graph: Graph, statistics: Statistics, rescalings: Rescalings, factors: GainFactors
) -> tuple[Graph, Statistics]:
    """Apply `rescalings` to `graph` and its `statistics`. `factors` are those of the all-depthwise graph."""
    max_id = max((int(ids.max()) for tensor_factors in factors.values() for ids in tensor_factors), default=0)
    gains_by_id = np.ones(max_id + 1, np.float32)
    for name, rescaling in rescalings.items():
        gains_by_id[factors[name][0]] = rescaling.output_gain.numpy()
    gains = {
        name: np.prod([gains_by_id[ids] for ids in tensor_factors], 0)
        for name, tensor_factors in factors.items()
        if tensor_factors and name in graph and name not in rescalings
    }
    graph = equalize_layers(graph, gains)
    statistics = statistics | {name: statistics[name].apply_gain(torch.from_numpy(gains[name])) for name in gains}
    nodes = []
    for name, rescaling in rescalings.items():
        gate, output_name = find_gate(graph, name), get_swish_name(graph, name)
        assert gate
        inputs = statistics[name].apply_gain(rescaling.input_gain).add_shift(rescaling.input_shift)
        at_minimum = torch.tensor(_ARGMIN[rescaling.activation]).clamp(inputs.minima, inputs.maxima)
        minima, *endpoints = map(ACTIVATIONS[rescaling.activation.kind], (at_minimum, inputs.minima, inputs.maxima))
        statistics[output_name] = replace(statistics[output_name], minima=minima, maxima=torch.maximum(*endpoints))
        if isinstance(gate.op, Offset):
            minima, maxima = inputs.minima / 6 + 0.5, inputs.maxima / 6 + 0.5
            statistics[gate.name] = replace(statistics[gate.name], minima=minima, maxima=maxima)
        statistics[name], shift = inputs, rescaling.input_shift.numpy() * get_input_scale(gate)
        nodes.append(rescale_outputs(graph[name], rescaling.input_gain.numpy(), shift))
    return graph.replace_nodes(nodes), statistics


class ExactSwishExecutor(Executor):
    """Runs `graph` without the approximation error of its `rescalings`. Block outputs keep their gains."""

    def __init__(self, graph: Graph, rescalings: Rescalings) -> None:
        super().__init__(graph)
        self._swishes = {}
        for name, rescaling in rescalings.items():
            gate = find_gate(graph, name)
            assert gate
            self._swishes[get_swish_name(graph, name)] = rescaling, get_input_scale(gate)

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        if node.name in self._swishes:
            rescaling, input_scale = self._swishes[node.name]
            return rescaling.compute_exact_output(inputs[0], input_scale)
        if node.name.removesuffix(".gate") in self._swishes:
            return inputs[0]  # The exact output does not read the gate.
        return super().run_node(node, inputs)

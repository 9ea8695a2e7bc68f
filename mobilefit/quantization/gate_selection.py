"""Selects the swishes and hard-swishes that get a depthwise gate, the only form that allows exact equalization."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from mobilefit.export.lowering import Lowering, find_gate, get_input_scale, get_swish_name, lower_graph
from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import Activation, Depthwise, Offset
from mobilefit.quantization.equalization import find_gain_factors
from mobilefit.quantization.ranges import optimize_ranges
from mobilefit.quantization.statistics import Statistics
from mobilefit.quantization.swish_rescaling import Rescalings, apply_rescalings, fit_rescalings

# A gate's benefit is the KL divergence that it removes, divided by its fraction of all activation elements.
_MIN_BENEFIT, _MIN_BENEFIT_ARM = 1.0, 6.0
# Without distillation, Arm backends accept a lower benefit, for up to this fraction of the activation elements.
_MIN_BENEFIT_UNDISTILLED, _MAX_FRACTION_UNDISTILLED = 2.0, 0.09
_RANGE_ITERATIONS = 40


@dataclass(frozen=True)
class GatedGraph:
    """A graph lowered with one choice of gates, and the statistics of its tensors."""

    graph: Graph
    statistics: Statistics
    rescalings: Rescalings


def lower_with_depthwise_gates(graph: Graph, lowering: Lowering) -> Graph:
    """Apply `lowering` to `graph` with every gate depthwise. The result has the tensors of any choice of gates."""
    return lower_graph(graph, lowering, {node.name for node in graph.nodes if isinstance(node.op, Activation)})


class GateSelector:
    def __init__(self, graph: Graph, lowering: Lowering, statistics: Statistics) -> None:
        """`statistics` describe `lower_with_depthwise_gates(graph, lowering)`."""
        self._graph, self._lowering, self._statistics = graph, lowering, statistics
        self._all_depthwise = lower_with_depthwise_gates(graph, lowering)
        self._factors = find_gain_factors(self._all_depthwise)

    @cached_property
    def _rescalings(self) -> Rescalings:
        return fit_rescalings(self._all_depthwise, self._statistics) if self._lowering.is_arm else {}

    def apply_gates(self, depthwise_gates: Collection[str]) -> GatedGraph:
        """Lower the graph with `depthwise_gates`. On Arm backends, rescale the other swishes."""
        graph = lower_graph(self._graph, self._lowering, depthwise_gates)
        statistics = {node.name: self._statistics[node.name] for node in graph.nodes}
        rescalings = {name: self._rescalings[name] for name in _find_shared_gates(graph) if name in self._rescalings}
        if rescalings:
            graph, statistics = apply_rescalings(graph, statistics, rescalings, self._factors)
        for node in graph.nodes:
            if (gate := find_gate(graph, node.name)) and isinstance(gate.op, Offset):
                statistics[node.name] = statistics[node.name].apply_gain(get_input_scale(gate))
                statistics[gate.name] = statistics[gate.name].apply_gain(gate.op.clamp[1])
        return GatedGraph(graph, statistics, rescalings)

    def select_depthwise_gates(self, will_distill: bool) -> frozenset[str]:
        """Return the swishes whose depthwise gate justifies its latency. On Arm, `will_distill` selects fewer."""
        is_arm, selected, total_fraction = self._lowering.is_arm, set(), 0.0
        for benefit, fraction, name in sorted(self._estimate_benefits(), reverse=True):
            in_budget = is_arm and not will_distill and total_fraction + fraction <= _MAX_FRACTION_UNDISTILLED
            if benefit > (_MIN_BENEFIT_UNDISTILLED if in_budget else _MIN_BENEFIT_ARM if is_arm else _MIN_BENEFIT):
                selected.add(name)
                total_fraction += fraction
        return frozenset(selected)

    def _estimate_benefits(self) -> list[tuple[float, float, str]]:
        """Return (benefit, fraction of activation elements, name) for each swish that can have a depthwise gate."""
        gated = self.apply_gates(())
        if not (sources := _find_shared_gates(gated.graph)):
            return []
        before, after = (
            optimize_ranges(graph, statistics, self._lowering.weight_limit, _RANGE_ITERATIONS).divergences
            for graph, statistics in ((gated.graph, gated.statistics), (self._all_depthwise, self._statistics))
        )
        gain_ids = {name: set().union(*(ids.tolist() for ids in factors)) for name, factors in self._factors.items()}
        element_count = sum(map(math.prod, gated.graph.shapes.values()))
        benefits = []
        for source in sources:
            swish = get_swish_name(gated.graph, source)
            freed_ids = gain_ids[source] | gain_ids[f"{swish}.gate"]
            affected = {name for name in gain_ids if gain_ids[name] & freed_ids} | {f"{swish}.gate_input"}
            reduction = sum(before.get(name, 0) - after[name] for name in sorted(affected & after.keys()))
            reduction += gated.rescalings[source].divergence if source in gated.rescalings else 0
            fraction = math.prod(gated.graph.shapes[source]) / element_count
            benefits.append((reduction / fraction, fraction, swish))
        return benefits


def _find_shared_gates(lowered: Graph) -> list[str]:
    """Return the inputs of the swishes whose gate is the same function for all channels."""
    gates = {name: find_gate(lowered, name) for name in lowered.shapes}
    return [name for name, gate in gates.items() if gate and not isinstance(gate.op, Depthwise)]

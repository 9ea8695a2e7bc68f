"""Predicts an unlowered graph's latency on one target. It holds no device connection, so workers can receive it."""

from dataclasses import dataclass

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph
from mobilefit.profilers.costs import CostModel


@dataclass(frozen=True)
class LatencyEstimator:
    lowering: Lowering
    cost_model: CostModel
    depthwise_gates: frozenset[str] = frozenset()
    """The gates selected for the parent's export. Its pruned graphs reuse them, so that latencies are comparable."""

    def lower_graph(self, graph: Graph) -> Graph:
        return lower_graph(graph, self.lowering, self.depthwise_gates)

    def predict_ms(self, graph: Graph) -> float:
        return self.cost_model.predict_ms(self.lower_graph(graph))

    def build_timing_model(self, graph: Graph) -> bytes:
        """Serialize a model with the same ops and latency as `graph`'s export, without calibration."""
        return write_timing_model(self.lower_graph(graph), self.lowering)

"""Latency estimators with analytic cost models."""

from mobilefit.export.lowering import Lowering
from mobilefit.profilers.latency_estimator import LatencyEstimator


class MacCostModel:
    """Predicts 1 ms per million MACs, plus `get_extra_ms(node, graph)`."""

    source = "table"

    def __init__(self, get_extra_ms):
        self._get_extra_ms = get_extra_ms

    def predict_node_ms(self, graph):
        return {node.name: graph.count_macs(node) / 1e6 + self._get_extra_ms(node, graph) for node in graph.nodes}

    def predict_ms(self, graph):
        return sum(self.predict_node_ms(graph).values())


def create_estimator(get_extra_ms=lambda node, graph: 0, precision="float32"):
    return LatencyEstimator(Lowering("tflite", precision), MacCostModel(get_extra_ms))

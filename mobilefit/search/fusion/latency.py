"""Predicts the latency of fusion architectures on one target."""

from collections.abc import Sequence
from functools import cache

from mobilefit.export.lowering import Format, Precision, lower_graph
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.fusion import FusionArchitecture, FusionLayer, build_fused_graph, build_tap_graph
from mobilefit.networks.graph import Graph
from mobilefit.profilers.costs import get_fastest_lowering
from mobilefit.profilers.target_profiler import find_cost_model, prepare_cost_model
from mobilefit.profilers.targets import Target
from mobilefit.search.fusion.request import FusionRequest
from mobilefit.search.options import ImpossibleBudget


class FusionLatencyEstimator:
    """Depends only on shapes. A budget requires a cost model; otherwise a stored one is used if it exists."""

    def __init__(
        self, request: FusionRequest, target: Target, file_type: tuple[Format, Precision], budget_ms: float | None
    ) -> None:
        self.target, self._class_count = target, len(request.labels)
        taps, extremes = build_tap_graph(request.extractors), _list_extreme_architectures(request)
        cost_model = None
        if budget_ms or target.npu:  # For an NPU this also rejects CPU fallbacks before any training.
            graphs = [build_fused_graph(taps, architecture, self._class_count) for architecture in extremes]
            cost_model = prepare_cost_model(target, *file_type, graphs)
        self.lowering = get_fastest_lowering(target, *file_type)
        # Lowered once, because a search predicts thousands of architectures.
        self._taps = lower_graph(taps, self.lowering)
        self._deepest_taps = [self._taps.outputs[tap_range[-1]] for tap_range in request.taps_by_modality]
        self.cost_model = cost_model or find_cost_model(self.lower_architecture(extremes[-1]), target, *file_type)
        self.predict_ms = cache(self._predict_ms)
        if budget_ms and budget_ms < (min_ms := min(self.predict_ms((layer,)) or 0 for layer in extremes[0])):
            raise ImpossibleBudget(
                f"{budget_ms:.3g} ms is out of reach on {target.name}: one layer on the earliest taps is predicted to "
                f"take {min_ms:.3g} ms.\nRaise the budget, or set earlier `taps:` or smaller extractors."
            )

    def lower_architecture(self, architecture: FusionArchitecture) -> Graph:
        return lower_graph(build_fused_graph(self._taps, architecture, self._class_count), self.lowering)

    def lower_full_extractors(self, architecture: FusionArchitecture) -> Graph:
        """Lower `architecture` with every extractor running to its deepest tap."""
        graph = self.lower_architecture(architecture)
        remainder = self._taps.extract_subgraph(*(name for name in self._deepest_taps if name not in graph))
        unused_nodes = (node for node in remainder.nodes if node.name not in graph)
        return Graph((*graph.nodes, *unused_nodes), graph.outputs + remainder.outputs)

    def build_timing_model(self, lowered: Graph) -> bytes:
        return write_timing_model(lowered, self.lowering)

    def _predict_ms(self, architecture: FusionArchitecture) -> float | None:
        return self.cost_model.predict_ms(self.lower_architecture(architecture)) if self.cost_model else None


def _list_extreme_architectures(request: FusionRequest) -> Sequence[FusionArchitecture]:
    """Return the narrowest layers on the earliest taps and the widest on the deepest, each with every activation."""
    space, taps = request.config.space, request.taps_by_modality
    return [
        tuple(FusionLayer(tuple(indices[end] for indices in taps), kind, width) for kind in space.activations)
        for end, width in ((0, min(space.widths)), (-1, max(space.widths)))
    ]

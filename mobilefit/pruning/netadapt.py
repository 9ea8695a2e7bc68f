"""NetAdapt's greedy width selection: repeatedly accept the proposal with the least divergence per millisecond saved."""

from bisect import bisect_left
from collections.abc import Mapping

from mobilefit.networks.channels import resize_channels
from mobilefit.networks.graph import Array, Graph
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.pruning.edit_plan import get_min_width, get_width_step
from mobilefit.pruning.history import PruningStep, WidthChange
from mobilefit.pruning.reconstruction import Widths, find_prunable_groups, get_widths


class NetAdapt:
    def __init__(self, graph: Graph, estimator: LatencyEstimator) -> None:
        self._lowered, self._cost_model = estimator.lower_graph(graph), estimator.cost_model
        self._groups = find_prunable_groups(graph)
        self.initial_ms = self.predict_latency_ms({})
        min_widths = {name: min(width, get_min_width(self._groups[name])) for name, width in get_widths(graph).items()}
        self.min_latency_ms = self.predict_latency_ms(min_widths)

    def _resize_graph(self, widths: Widths) -> Graph:
        return resize_channels(self._lowered, {self._groups[name]: width for name, width in widths.items()})

    def predict_latency_ms(self, widths: Widths) -> float:
        return self._cost_model.predict_ms(self._resize_graph(widths))

    def generate_proposals(self, widths: Widths, target_ms: float) -> dict[WidthChange, float]:
        """Map each group's smallest reduction of `widths` that saves 1% of `initial_ms` to the ms that it saves."""
        current_ms = self.predict_latency_ms(widths)
        step_target_ms = max(target_ms, current_ms - self.initial_ms / 100)
        savings_ms = {}
        for name, width in widths.items():
            change = WidthChange(name, width, self._find_max_width(widths, name, step_target_ms))
            savings_ms[change] = current_ms - self.predict_latency_ms(widths | {name: change.after})
        # Savings beyond `target_ms` earn no credit.
        excess_ms = current_ms - target_ms
        return {change: min(ms, excess_ms) for change, ms in savings_ms.items() if ms > 0 and current_ms > target_ms}

    def create_step(self, widths: Widths, change: WidthChange) -> PruningStep:
        widths = widths | {change.layer: change.after}
        return PruningStep(change, self.predict_latency_ms(widths), self._resize_graph(widths).macs)

    def select_widths(
        self, widths: Widths, divergences: Mapping[str, Array], target_ms: float
    ) -> tuple[Widths, list[PruningStep]]:
        """Reduce `widths` to `target_ms`, or until no proposal saves time. `divergences` is by group, then width."""
        steps = []
        while proposals := self.generate_proposals(widths, target_ms):
            costs = {
                change: (divergences[change.layer][change.after] - divergences[change.layer][change.before]) / saved_ms
                for change, saved_ms in proposals.items()
            }
            change = min(costs, key=costs.__getitem__)
            steps.append(self.create_step(widths, change))
            widths = widths | {change.layer: change.after}
        return widths, steps

    def _find_max_width(self, widths: Widths, name: str, max_ms: float) -> int:
        """Return the largest width of group `name` that meets `max_ms`, but prune at most about half of it."""
        step = get_width_step(self._groups[name])
        options = range((widths[name] - 1) // step * step, get_min_width(self._groups[name]) - 1, -step)
        options = options[: len(options) // 2 + 1]
        if not options:
            return widths[name]
        index = bisect_left(options, True, key=lambda width: self.predict_latency_ms(widths | {name: width}) <= max_ms)
        return options[min(index, len(options) - 1)]

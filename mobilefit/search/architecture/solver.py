"""Minimizes divergence under a latency budget, as a multiple-choice knapsack problem over a target's cost model.

Each block is one decision: remove it, or apply a subset of its edits with one multiplier on its inner widths. Each
channel group that links blocks is another: its width. Their latencies interact, so the problem is linearized again
around each solution.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

import numpy as np

from mobilefit.networks.channels import resize_channels
from mobilefit.networks.edits import Edit, apply_edits
from mobilefit.networks.graph import Graph
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.pruning.edit_plan import EditPlan, get_min_width, get_width_step
from mobilefit.pruning.reconstruction import Widths, find_prunable_groups
from mobilefit.pruning.sensitivity import SensitivityScores

_INNER_MULTIPLIERS = (1.0, 0.85, 0.7, 0.58, 0.47, 0.38, 0.3, 0.22, 0.15, 0.08, 0.0)
_LINK_MULTIPLIERS = (1.0, 0.8, 0.65, 0.5, 0.35, 0.2, 0.0)
_LATENCY_BIN_COUNT = 1000
_LINEARIZATION_COUNT = 3


class Solver:
    def __init__(self, graph: Graph, scores: SensitivityScores, estimator: LatencyEstimator) -> None:
        self._graph, self._scores, self._estimator = graph, scores, estimator
        self._groups = find_prunable_groups(graph)
        self._lowered: dict[tuple[Edit, ...], Graph] = {}
        self._inner_groups: dict[str, list[str]] = {edit.block: [] for edit in scores.edit_divergences}
        self._link_groups: list[str] = []
        for name, group in self._groups.items():
            blocks = {graph[tensor].block for tensor in (*group.tensors, *group.consumers)}
            if len(blocks) == 1 and "" not in blocks:
                self._inner_groups.setdefault(min(blocks), []).append(name)
            else:
                self._link_groups.append(name)
        self.unpruned_ms = self.predict_latency_ms(EditPlan())

    def predict_latency_ms(self, plan: EditPlan) -> float:
        return sum(self._predict_block_ms(plan.edits, plan.widths).values())

    def solve(self, budget_ms: float) -> EditPlan:
        """Return the plan of least divergence within `budget_ms`, or the fastest plan if none is feasible."""
        plans, base = [EditPlan(ms=self.unpruned_ms)], EditPlan()
        for _ in range(_LINEARIZATION_COUNT if budget_ms < self.unpruned_ms else 0):
            decisions = [*self._list_block_decisions(base), *self._iterate_link_decisions(base)]
            # An option's latency is meaningful only relative to the other options of its decision.
            base_ms = sum(_find_current_option(decision, base).ms for decision in decisions)
            offset_ms = self.predict_latency_ms(base) - base_ms
            plans += self._refine_plans(ParetoFront(decisions), budget_ms, budget_ms - offset_ms)
            base = _select_best_plan(plans, budget_ms)
        return _select_best_plan(plans, budget_ms)

    def _refine_plans(self, front: ParetoFront, budget_ms: float, allowed_ms: float) -> Iterator[EditPlan]:
        """Yield plans of `front` with their exact predicted latency, correcting `allowed_ms` toward `budget_ms`."""
        for _ in range(3):
            plan = front.get_best_plan(allowed_ms)
            exact_ms = self.predict_latency_ms(plan)
            yield EditPlan(tuple(sorted(plan.edits)), plan.widths, plan.divergence, exact_ms)
            allowed_ms = plan.ms + (budget_ms - exact_ms) * (1.2 if exact_ms > budget_ms else 0.8)

    def _predict_block_ms(self, edits: Collection[Edit], widths: Widths) -> dict[str, float]:
        key = tuple(sorted(edits))
        if key not in self._lowered:
            # Hundreds of graphs are cached, and latency does not depend on their weights.
            self._lowered[key] = self._estimator.lower_graph(apply_edits(self._graph, key)).strip_weights()
        resized = resize_channels(self._lowered[key], {self._groups[name]: width for name, width in widths.items()})
        totals: dict[str, float] = defaultdict(float)
        for name, ms in self._estimator.cost_model.predict_node_ms(resized).items():
            totals[resized[name].block] += ms
        return totals

    def _scale_width(self, name: str, multiplier: float) -> int:
        full_width, step = self._graph.shapes[name][0], get_width_step(self._groups[name])
        # Wide layers use twice the step, for which more kernels have a fast path.
        step *= 2 if full_width * multiplier > 6 * step else 1
        width = max(get_min_width(self._groups[name]), round(full_width * multiplier / step) * step)
        return full_width if multiplier == 1 else min(full_width, width)

    def _create_option(self, edits: Sequence[Edit], widths: Widths, ms: float) -> EditPlan:
        divergence = sum(self._scores.edit_divergences[edit] for edit in edits)
        divergence += sum(self._scores.compute_divergence_by_width(name)[width] for name, width in widths.items())
        return EditPlan(tuple(edits), widths, divergence, ms)

    def _list_block_decisions(self, base: EditPlan) -> list[list[EditPlan]]:
        """List each block's options. One latency prediction covers one option of every block."""
        decisions: dict[str, list[EditPlan]] = {block: [] for block in self._inner_groups}
        link_widths = {name: width for name, width in base.widths.items() if name in self._link_groups}
        for edits in self._iterate_edit_sets():
            edited = apply_edits(self._graph, edits)
            inner_names = [name for names in self._inner_groups.values() for name in names if name in edited]
            for multiplier in _INNER_MULTIPLIERS:
                widths = {name: self._scale_width(name, multiplier) for name in inner_names}
                block_ms = self._predict_block_ms(edits, link_widths | widths)
                for block, names in self._inner_groups.items():
                    block_edits = [edit for edit in edits if edit.block == block]
                    block_widths = {name: widths[name] for name in names if name in widths}
                    decisions[block].append(self._create_option(block_edits, block_widths, block_ms[block]))
        return list(decisions.values())

    def _iterate_edit_sets(self) -> Iterator[list[Edit]]:
        kinds = sorted({edit.kind for edit in self._scores.edit_divergences})
        inner_kinds = [kind for kind in kinds if kind != "block"]
        subsets = [subset for count in range(len(inner_kinds) + 1) for subset in combinations(inner_kinds, count)]
        for subset in [*subsets, *([("block",)] * ("block" in kinds))]:
            yield [edit for edit in self._scores.edit_divergences if edit.kind in subset]

    def _iterate_link_decisions(self, base: EditPlan) -> Iterator[list[EditPlan]]:
        for name in self._link_groups:
            options = {self._scale_width(name, multiplier) for multiplier in _LINK_MULTIPLIERS}
            yield [
                self._create_option((), {name: width}, self.predict_latency_ms(base + EditPlan(widths={name: width})))
                for width in sorted(options, reverse=True)
            ]


def _find_current_option(decision: Sequence[EditPlan], plan: EditPlan) -> EditPlan:
    """Return the option of `decision` that `plan` uses: the consistent one with the most edits."""
    consistent = (
        option
        for option in decision
        if {*option.edits} <= {*plan.edits}
        and all(plan.widths.get(name, width) == width for name, width in option.widths.items())
    )
    return max(consistent, key=lambda option: len(option.edits))


def _select_best_plan(plans: Sequence[EditPlan], budget_ms: float) -> EditPlan:
    return min(plans, key=lambda plan: (max(plan.ms, budget_ms), plan.divergence))


class ParetoFront:
    """The Pareto front over all choices of one option per decision, with at most one plan per latency bin."""

    def __init__(self, decisions: Sequence[Sequence[EditPlan]]) -> None:
        range_ms = sum(float(np.ptp([option.ms for option in decision])) for decision in decisions)
        bin_ms = range_ms / _LATENCY_BIN_COUNT or 1.0
        ms, divergence, choices = np.zeros(1), np.zeros(1), np.zeros((1, 0), int)
        for decision in decisions:
            ms = (ms[:, None] + [option.ms for option in decision]).ravel()
            divergence = (divergence[:, None] + [option.divergence for option in decision]).ravel()
            order = np.lexsort((divergence, ms // bin_ms))
            kept = order[divergence[order] < np.minimum.accumulate(np.append(np.inf, divergence[order]))[:-1]]
            ms, divergence = ms[kept], divergence[kept]
            choices = np.column_stack([choices[kept // len(decision)], kept % len(decision)])
        self._decisions, self._ms, self._choices = decisions, ms, choices

    def get_best_plan(self, allowed_ms: float) -> EditPlan:
        choices = self._choices[max(int(np.searchsorted(self._ms, allowed_ms, "right")) - 1, 0)]
        return sum((decision[choice] for decision, choice in zip(self._decisions, choices, strict=True)), EditPlan())

"""One target's search: solve for a latency budget at every parent and resolution, then build and evaluate the best."""

import math
from dataclasses import dataclass
from functools import cache

from mobilefit.encoding import stored_as
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_runner import StepRunner
from mobilefit.networks.edits import Edit
from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import Activation, Window
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.pruning.candidates import Candidate, build_candidate
from mobilefit.pruning.edit_plan import EditPlan
from mobilefit.pruning.history import ArchitectureChange
from mobilefit.search.architecture.context import SearchContext
from mobilefit.search.architecture.solver import Solver
from mobilefit.tasks.metrics import SelectionMetrics

# Supervised fine-tuning recovers the loss from pruning about twice as well as the loss from a lower resolution.
_RECOVERABLE_LOSS_WEIGHT = 0.5


@stored_as("Recipe", "parent resolution design")
@dataclass(frozen=True)
class ArchitectureSpec:
    parent_index: int
    resolution: int
    edit_plan: EditPlan


@dataclass(frozen=True)
class SearchResult:
    spec: ArchitectureSpec
    candidate: Candidate


class ArchitectureSearch:
    def __init__(
        self, name: str, context: SearchContext, estimators: list[LatencyEstimator], runner: StepRunner, trains: bool
    ) -> None:
        self._name, self._context, self._estimators, self._runner = name, context, estimators, runner
        is_supervised = trains and context.evaluator.objective.ground_truth is not None
        self._pruning_loss_weight = _RECOVERABLE_LOSS_WEIGHT if is_supervised else 1
        self._get_solver = cache(self._create_solver)

    def find_candidates(self, label: str, budget_ms: float, count: int, deadline: Deadline) -> list[SearchResult]:
        """Build up to `count` candidates for `budget_ms`, best first. After `deadline`, only the first is built."""
        name, context, runner = f"{self._name} {label}", self._context, self._runner
        specs = runner.cache.get_or_compute(f"{name} recipes", lambda: self._select_specs(budget_ms, count))

        @cache
        def build_result(index: int) -> SearchResult:
            spec = specs[index]
            parent, estimator = context.parents[spec.parent_index], self._estimators[spec.parent_index]
            arguments = parent.network.set_resolution(spec.resolution), parent.sensitivity, spec.edit_plan
            candidate = runner.run_step(f"{name} {index}", build_candidate, context.evaluator, *arguments, estimator)
            return SearchResult(spec, candidate)

        def compute_loss(index: int) -> float:
            if index and deadline.is_expired:
                return math.inf
            spec = specs[index]
            return self.estimate_loss(spec.parent_index, spec.resolution, build_result(index).candidate.metrics)

        losses = runner.cache.get_or_compute(
            f"{name} losses", lambda: runner.workers.map_items(compute_loss, range(len(specs)))
        )
        ranked = sorted(zip(losses, range(count), strict=False))
        return [build_result(index) for loss, index in ranked if loss < math.inf]

    def list_changes(self, spec: ArchitectureSpec) -> list[ArchitectureChange]:
        original, parent = self._context.evaluator.original, self._context.parents[spec.parent_index].network
        graph, edits, widths = parent.graph, spec.edit_plan.edits, spec.edit_plan.widths
        removed = {edit.block for edit in edits if edit.kind == "block"}
        changes = [
            ArchitectureChange("parent", "", original.name, parent.name),
            ArchitectureChange("resolution", "", str(original.preprocess.size), str(spec.resolution)),
            *(_describe_edit(edit, graph) for edit in edits if edit.kind == "block" or edit.block not in removed),
            *(ArchitectureChange("width", name, str(graph.shapes[name][0]), str(widths[name])) for name in widths),
        ]
        return [change for change in changes if change.before != change.after]

    def estimate_loss(self, parent_index: int, resolution: int, metrics: SelectionMetrics) -> float:
        """Estimate the loss after fine-tuning from `metrics`, to rank untrained candidates."""
        unpruned_loss = self._get_unpruned_loss(parent_index, resolution)
        return unpruned_loss + self._pruning_loss_weight * (metrics.loss - unpruned_loss)

    def _get_unpruned_loss(self, parent_index: int, resolution: int) -> float:
        return self._context.parents[parent_index].metrics_by_resolution[resolution].loss

    def _create_solver(self, parent_index: int, resolution: int) -> Solver:
        parent, estimator = self._context.parents[parent_index], self._estimators[parent_index]
        return Solver(parent.network.set_resolution(resolution).graph, parent.sensitivity, estimator)

    def _select_specs(self, budget_ms: float, count: int) -> list[ArchitectureSpec]:
        def get_sort_key(spec: ArchitectureSpec) -> tuple[float, float]:
            pruning_loss = self._pruning_loss_weight * spec.edit_plan.divergence
            loss = self._get_unpruned_loss(spec.parent_index, spec.resolution) + pruning_loss
            return max(spec.edit_plan.ms, budget_ms), loss

        specs = []
        for parent_index, parent in enumerate(self._context.parents):
            for resolution in parent.metrics_by_resolution:
                solver = self._get_solver(parent_index, resolution)
                specs.append(ArchitectureSpec(parent_index, resolution, solver.solve(budget_ms)))
                if solver.unpruned_ms <= budget_ms:
                    break
        specs.sort(key=get_sort_key)
        feasible = [spec for spec in specs if spec.edit_plan.ms <= budget_ms] or specs[:1]
        # Estimates are more comparable within a parent than across parents, so each parent's best goes first.
        best_per_parent = list({spec.parent_index: spec for spec in reversed(feasible)}.values())
        return sorted(feasible, key=lambda spec: spec not in best_per_parent)[:count]


def _describe_edit(edit: Edit, graph: Graph) -> ArchitectureChange:
    op = graph[edit.nodes[0]].op
    if isinstance(op, Window) and edit.kind == "kernel":
        return ArchitectureChange(edit.kind, edit.block, f"{op.kernel}x{op.kernel}", "3x3")
    if isinstance(op, Activation):
        return ArchitectureChange(edit.kind, edit.block, op.kind, "relu")
    return ArchitectureChange(edit.kind, edit.block, "kept", "removed")

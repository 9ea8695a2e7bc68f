from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import spearmanr

from mobilefit.networks.edits import Edit
from mobilefit.networks.ops import Activation, Mul
from mobilefit.pruning import candidates
from mobilefit.pruning.edit_plan import EditPlan
from mobilefit.pruning.reconstruction import get_widths
from mobilefit.search.architecture.solver import ParetoFront, Solver
from tests.latency_estimators import create_estimator


def build_candidate(evaluator, sensitivity, plan, estimator=None):
    return candidates.build_candidate(evaluator, evaluator.original, sensitivity, plan, estimator or create_estimator())


@pytest.mark.parametrize("seed", range(5))
def test_pareto_front_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    decisions = [[EditPlan(divergence=rng.random(), ms=float(rng.integers(20))) for _ in range(4)] for _ in range(5)]
    totals, front = [sum(choice, EditPlan()) for choice in product(*decisions)], ParetoFront(decisions)
    for budget_ms in {total.ms for total in totals}:
        best = min(total.divergence for total in totals if total.ms <= budget_ms)
        assert front.get_best_plan(budget_ms).divergence == pytest.approx(best)


def test_solver_latency_matches_built_candidate(evaluator, sensitivity):
    estimator = create_estimator(lambda node, graph: 0.002, "int8")
    solver, divergences = Solver(evaluator.original.graph, sensitivity, estimator), []
    for fraction in (1, 0.8, 0.5, 0.3):
        plan = solver.solve(fraction * solver.unpruned_ms)
        assert 0.85 * fraction < plan.ms / solver.unpruned_ms <= fraction
        divergences.append(plan.divergence)
    assert divergences == sorted(divergences)
    candidate = build_candidate(evaluator, sensitivity, plan, estimator)
    assert estimator.predict_ms(candidate.network.graph) == pytest.approx(plan.ms)


@pytest.mark.parametrize(
    ("kind", "is_slow"),
    [
        ("activation", lambda op: op == Activation("hard_swish")),
        ("excite", lambda op: isinstance(op, Mul)),
        ("kernel", lambda op: getattr(op, "kernel", 0) == 5),
    ],
)
def test_solver_removes_slow_ops(evaluator, sensitivity, kind, is_slow):
    solver = Solver(evaluator.original.graph, sensitivity, create_estimator(lambda node, graph: 100 * is_slow(node.op)))
    plan = solver.solve(solver.unpruned_ms - 90)
    assert kind in {edit.kind for edit in plan.edits} or [edit.kind for edit in plan.edits] == ["block"]
    assert plan.ms <= solver.unpruned_ms - 90
    assert all(width == evaluator.original.graph.shapes[name][0] for name, width in plan.widths.items())


def test_sensitivity_scores_correlate_with_measured_divergence(evaluator, sensitivity):
    plans = [EditPlan((edit,), divergence=score) for edit, score in sensitivity.edit_divergences.items()]
    plans += [
        EditPlan(widths={name: width // 2}, divergence=sensitivity.compute_divergence_by_width(name)[width // 2])
        for name, width in get_widths(evaluator.original.graph).items()
    ]
    activations = candidates.record_activations(evaluator, evaluator.original)

    def measure_divergence(plan):
        edited = replace(activations.apply_edits(plan.edits), moments=sensitivity.moments)
        graph = edited.prune_channels(plan.widths, sensitivity.channel_orders).reconstruct_weights(activations).graph
        return evaluator.evaluate_network(replace(evaluator.original, graph=graph)).divergence

    assert spearmanr([plan.divergence for plan in plans], list(map(measure_divergence, plans))).statistic > 0.6


def test_build_candidate_is_deterministic_and_preserves_parent(evaluator, sensitivity):
    fingerprint, estimator = evaluator.original.fingerprint, create_estimator(precision="int8")
    width_plan = EditPlan(widths={"stage2.block1.expand": 32})
    block_plan = EditPlan((Edit("stage2.block2", "block", ("stage2.block2.skip",)),), {"head.conv": 48})
    first, other, repeated = (
        build_candidate(evaluator, sensitivity, plan, estimator) for plan in (width_plan, block_plan, width_plan)
    )
    assert first.metrics == repeated.metrics != other.metrics
    assert first.network.fingerprint == repeated.network.fingerprint
    assert evaluator.original.fingerprint == fingerprint

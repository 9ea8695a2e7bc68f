"""The selection of a speedup for `max_drop`, with a simulated compressor whose true accuracy drops are known."""

import math
from dataclasses import dataclass
from random import Random
from statistics import median
from types import SimpleNamespace

import pytest

from mobilefit.deploy.compression import CompressedNetwork, CompressionResult
from mobilefit.deploy.drop_curve import DropCurve, DropObservation, check_drop_limit, propose_speedup
from mobilefit.deploy.fit_config import FitConfig
from mobilefit.deploy.selection import select_network
from mobilefit.execution.deadline import Deadline
from mobilefit.search.options import Constraints, SearchOptions
from mobilefit.tasks.metrics import SelectionMetrics


def compute_untrained_drop(speedup):
    return 2 * math.log(speedup) ** 1.5


@dataclass(frozen=True)
class SimulatedNetwork:
    speedup: float
    true_drop: float


class SimulatedCompressor:
    """A trial's training multiplies the drop by `residuals[0]`, and the final one by `residuals[1]`, or fails at 0."""

    original_ms = 1.0

    def __init__(self, seed, residuals=(0.5, 0.55), error=0.4, compute_drop=compute_untrained_drop, should_train=True):
        options = SearchOptions(fast=not should_train)
        self.request = SimpleNamespace(constraints=Constraints(max_drop=1), options=options, config=FitConfig())
        self.rng, self.residuals, self.error, self.compute_drop = Random(seed), residuals, error, compute_drop
        self.shared_noise = self.rng.gauss(0, 0.7)  # All networks are evaluated on the same images.
        self.baseline, self.trial_count = self.create_result(1, 1).compressed, 0

    def create_result(self, speedup, residual, **fields):
        drop = residual * self.compute_drop(speedup)
        observed_drop = drop + self.error * (self.shared_noise + self.rng.gauss(0, 0.7)) * (speedup > 1)
        metrics = SelectionMetrics(0, (0, 0), 0.2 + drop / 40, 0, observed_drop, self.error)
        return CompressionResult(CompressedNetwork(SimulatedNetwork(speedup, drop), 0, metrics, **fields))

    def predict_ms(self, compressed):
        return 1 / compressed.network.speedup

    def search_finalists(self, label, budget_ms, max_count, deadline):
        return [self.create_result(1 / budget_ms, 1)]

    def compress_to_latency(self, label, budget_ms, deadline, training_fraction):
        self.trial_count += 1
        untrained = self.create_result(1 / budget_ms, 1)
        if not self.request.options.should_train:
            return untrained
        metrics = untrained.compressed.metrics
        return self.create_result(1 / budget_ms, self.residuals[0], epochs=1, untrained_metrics=metrics)

    def fine_tune_selected(self, selected, fallback, deadline):
        if not self.residuals[1]:
            return CompressionResult(fallback)
        return self.create_result(selected.network.speedup, math.prod(self.residuals), epochs=4)


def select_for_seeds(**settings):
    return [select_network(SimulatedCompressor(seed, **settings), Deadline()).compressed.network for seed in range(200)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"should_train": False}, {"residuals": (0.95, 1)}, {"residuals": (0.2, 0.55)}, {"residuals": (0.4, 0)}],
    ids=str,
)
def test_selection_usually_meets_and_approaches_drop_limit(settings):
    drops = sorted(network.true_drop for network in select_for_seeds(**settings))
    assert drops[160] <= 1
    assert drops[-1] < 2
    assert median(drops) > 0.4


def test_noiseless_selection_approaches_limit_in_two_trials():
    compressor = SimulatedCompressor(0, residuals=(0.7, 0.7), error=0)
    assert 0.8 < select_network(compressor, Deadline()).compressed.network.true_drop <= 1
    assert compressor.trial_count == 2


@pytest.mark.parametrize(("drop", "expected"), [(0.5, True), (0.9, True), (1.1, False)])
def test_retry_at_lower_speedup_tolerates_noise(drop, expected):
    failed = DropObservation(4.6, 0.9, 0.35)
    assert check_drop_limit([failed, DropObservation(propose_speedup([failed], 1)[1], drop, 0.35)], 1)[1] == expected


def test_selection_stays_below_accuracy_discontinuity():
    networks = select_for_seeds(compute_drop=lambda speedup: 30 * (speedup >= 2.5))
    assert all(network.speedup < 2.5 for network in networks)


@pytest.mark.parametrize(("observed_drop", "expected"), [(0, 0.3), (0.6, pytest.approx(0.85, abs=0.05)), (30, 30)])
def test_upper_bound_is_clamped_to_observed_error(observed_drop, expected):
    others = [DropObservation(speedup, 0.3 * math.log(speedup) ** 1.5, 0.3) for speedup in (2, 3, 5)]
    assert (
        DropCurve([*others, observation := DropObservation(4, observed_drop, 0.3)]).estimate_upper_bound(observation)
        == expected
    )


@pytest.mark.parametrize("failing_drop", [1.01, 2, 50])
@pytest.mark.parametrize("passed", [[], [DropObservation(1.2, 0, 0)], [DropObservation(2.9, 0.5, 0.3)]])
def test_proposed_speedup_is_between_last_pass_and_first_failure(passed, failing_drop):
    best_speedup, speedup = propose_speedup([*passed, DropObservation(3, failing_drop, 0.3)], 1)
    assert max(passed, default=DropObservation(1, 0, 0)).speedup == best_speedup < speedup < 3

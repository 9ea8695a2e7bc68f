"""Measure the verdict's error rates on simulated logits, by validation size. It needs no data.

Each population has a known accuracy drop and disagreement rate. A trial draws a validation set from it and calls
`compare_accuracy`. A cell is the worst rate over the disagreement rates.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import brentq

from mobilefit.export.accuracy import SelectionDrops, compare_accuracy
from mobilefit.networks.graph import Array
from mobilefit.tasks.classification.metrics import compare_logits

SIZES = (40, 100, 200, 500, 1000, 2000)
LIMITS = (1, 2, 5)
DISAGREEMENTS = (2, 7, 10, 20)
"""In percent: two of int8, and two of pruned networks."""
MAX_FALSE_PASS_PERCENT, MAX_FALSE_FAIL_PERCENT = 5, 10
_MAX_SELECTION_COUNT = 200


@dataclass(frozen=True)
class Scenario:
    class_frequencies: tuple[float, ...]
    top1: float
    has_heavy_tails: bool = False
    """Whether the samples' noise levels and the classes' difficulties vary."""
    pools_selection: bool = False


SCENARIOS = {
    "balanced": Scenario((1,) * 5, 85),
    "long-tailed": Scenario(tuple(1 / rank for rank in range(1, 21)), 75, has_heavy_tails=True, pools_selection=True),
    "binary 9:1": Scenario((9, 1), 88),
}


@dataclass(frozen=True)
class Population:
    reference: Array
    candidate: Array
    ground_truth: Array


@cache
def create_population(scenario: Scenario, drop: float, disagreement: float, size: int = 50_000) -> Population:
    """Logits are a signal on the true class plus noise. The candidate's signal is weaker by `drop` points of top-1.

    The two noises are correlated so that `disagreement` percent of the predictions differ, or as few as `drop` allows.
    """
    rng, class_count = np.random.default_rng(0), len(scenario.class_frequencies)
    ground_truth = rng.choice(
        class_count, size, p=np.divide(scenario.class_frequencies, sum(scenario.class_frequencies))
    )
    signal = np.eye(class_count, dtype=np.float32)[ground_truth]
    noise, other_noise = rng.standard_normal((2, size, class_count), np.float32)
    if scenario.has_heavy_tails:
        signal *= rng.uniform(0.75, 1.25, class_count).astype(np.float32)
        signal *= np.sqrt(rng.chisquare(4, (size, 1)) / 4).astype(np.float32)

    def add_signal(noise: Array, top1: float) -> Array:
        true_noise, margins = noise[np.arange(size), ground_truth], noise.max(1, where=signal == 0, initial=-np.inf)
        logits: Array = noise + signal * np.percentile((margins - true_noise) / signal.max(1), top1)
        return logits

    reference = add_signal(noise, scenario.top1)

    def create_candidate(angle: float) -> Array:
        return add_signal(float(np.cos(angle)) * noise + float(np.sin(angle)) * other_noise, scenario.top1 - drop)

    def compute_excess(angle: float) -> float:
        return float(100 * (create_candidate(angle).argmax(1) != reference.argmax(1)).mean() - disagreement)

    angle = 0 if compute_excess(0) >= 0 else brentq(compute_excess, 0, 2, xtol=2e-3)
    return Population(reference, create_candidate(angle), ground_truth)


def simulate_verdicts(
    scenario: Scenario, drop: float, disagreement: float, size: int, limit: float, trial_count: int
) -> dict[str, float]:
    """The percentage of `trial_count` trials with each verdict, on `size` samples and at `limit` points."""
    population = create_population(scenario, drop, disagreement)
    rng, verdicts = np.random.default_rng([size, round(limit), round(disagreement), round(drop)]), Counter[str]()

    def draw_samples(count: int) -> tuple[Array, Array, Array]:
        indices = rng.integers(len(population.ground_truth), size=count)
        return population.reference[indices], population.candidate[indices], population.ground_truth[indices]

    for _ in range(trial_count):
        selection, selection_count = None, min(round(0.8 * size), _MAX_SELECTION_COUNT)
        if scenario.pools_selection:
            selection = SelectionDrops(compare_logits(*draw_samples(selection_count)).drops, selection_count)
        verdicts[compare_accuracy(*draw_samples(size), limit, "", selection=selection).verdict] += 1
    return {verdict: 100 * verdicts[verdict] / trial_count for verdict in ("pass", "inconclusive", "fail")}


def print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trial_count, miss_count = parser.parse_args().trials, 0
    print(f"Percentages at limits of {', '.join(map(str, LIMITS))} points.\n")
    print_row(
        ["Scenario", "Samples", "Twice the limit: pass", "No drop: fail", "Twice the limit: fail", "No drop: pass"]
    )
    print_row(["---"] * 6)
    for name, scenario in SCENARIOS.items():
        for size in SIZES:
            cells, is_missed = [], False
            for limit in LIMITS:
                lossy, lossless = (
                    [simulate_verdicts(scenario, drop, rate, size, limit, trial_count) for rate in DISAGREEMENTS]
                    for drop in (2 * limit, 0)
                )
                false_pass, false_fail = max(r["pass"] for r in lossy), max(r["fail"] for r in lossless)
                is_missed |= false_pass > MAX_FALSE_PASS_PERCENT or false_fail > MAX_FALSE_FAIL_PERCENT
                true_fails, true_passes = [r["fail"] for r in lossy], [r["pass"] for r in lossless]
                ranges = (f"{min(rates):.0f}-{max(rates):.0f}" for rates in (true_fails, true_passes))
                cells.append((f"{false_pass:.1f}", f"{false_fail:.1f}", *ranges))
            miss_count += is_missed
            print_row(
                [
                    f"**{name}**" if is_missed else name,
                    size,
                    *(" / ".join(column) for column in zip(*cells, strict=True)),
                ]
            )
    raise SystemExit(f"{miss_count} rows, in bold, miss a target" if miss_count else 0)


if __name__ == "__main__":
    main()

"""Checks of a latency against its budget, for `fit` and `fuse`."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from mobilefit.encoding import stored_as
from mobilefit.profilers.latency import Latency
from mobilefit.search.options import Constraints


@dataclass(frozen=True)
class BudgetConfig:
    margin: float
    """The fraction of the budget to aim for. Two timings of one file differ by about the rest, and both must pass."""
    max_attempts: int = 4


FIT_BUDGET, FUSION_BUDGET = BudgetConfig(margin=0.975), BudgetConfig(margin=0.95)


@stored_as("Timed", "latency unpruned others")
@dataclass(frozen=True)
class LatencyComparison:
    """A network and the unpruned original: timed interleaved if the device is connected, or else both predicted."""

    latency: Latency
    unpruned: Latency
    others: tuple[Latency, ...] = ()
    """Of further files that were timed with them."""

    def compute_budget_ratio(self, constraints: Constraints) -> float:
        """The latency as a multiple of the budget in `constraints`, or 0 if there is none."""
        budget_ms = constraints.get_budget_ms(self.unpruned.ms)
        return 0.0 if budget_ms is None else self.latency.ms / budget_ms


def retry_until_within_budget[T](attempts: Iterable[tuple[T, bool]], config: BudgetConfig) -> T:
    """The first result that meets its budget, or else the last. `attempts` lazily yields (result, meets budget)."""
    for attempt in islice(attempts, config.max_attempts):
        result, meets_budget = attempt
        if meets_budget:
            break
    return result


def find_budget_error(latency: Latency | None, budget_ms: float | None, hint: str) -> str | None:
    """An error message that ends in `hint` if `latency` exceeds `budget_ms`."""
    if not (latency and budget_ms and latency.ms > budget_ms):
        return None
    return (
        f"The lowest latency reached is {latency.ms:.3g} ms ({latency.source}), over the budget of "
        f"{budget_ms:.3g} ms. {hint}"
    )

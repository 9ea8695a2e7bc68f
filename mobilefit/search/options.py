"""The user's constraints and options for compression."""

import math
from dataclasses import dataclass
from typing import Literal

from mobilefit.encoding import stored_as
from mobilefit.errors import MobilefitError, format_option


@stored_as("Goal", "budget_ms speedup max_drop")
@dataclass(frozen=True)
class Constraints:
    """A latency budget or a speedup, within `max_drop` points. With neither, the fastest model within `max_drop`."""

    budget_ms: float | None = None
    speedup: float | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if self.budget_ms is not None and self.speedup is not None:
            raise MobilefitError(f"Pass either {format_option('budget')} or {format_option('speedup')}, not both.")
        if self.budget_ms is not None and not 0 < self.budget_ms < math.inf:
            raise MobilefitError(f"{format_option('budget')} is in milliseconds and must be above 0.")
        if self.speedup is not None and not 1 <= self.speedup < math.inf:
            raise MobilefitError(f"{format_option('speedup')} must be 1 or more: 2 requests half the latency.")
        check_max_drop(self.drop_limit)

    @property
    def has_latency_budget(self) -> bool:
        return self.budget_ms is not None or self.speedup is not None

    @property
    def drop_limit(self) -> float:
        return self.max_drop if self.max_drop is not None else 5.0 if self.has_latency_budget else 1.0

    def get_budget_ms(self, unpruned_ms: float) -> float | None:
        return unpruned_ms / self.speedup if self.speedup else self.budget_ms


def check_max_drop(max_drop: float) -> None:
    if not 0 <= max_drop <= 100:
        raise MobilefitError(f"{format_option('max_drop')} is in points of top-1 or mAP@0.5, from 0 to 100.")


@stored_as("Effort", "stages fast seed epochs short_finetune time_limit_minutes keeps_resolution")
@dataclass(frozen=True)
class SearchOptions:
    """The stages to run and their limits. The fields are hashed by position, so adding one changes stored hashes."""

    stages: Literal["fit", "search", "prune"] = "fit"
    fast: bool = False
    seed: int = 0
    epochs: float | None = None
    """Of fine-tuning. If None, derived from the dataset's size, or 0 with `fast`."""
    short_finetune: int | None = None
    time_limit_minutes: float | None = None
    keeps_resolution: bool = False

    def __post_init__(self) -> None:
        check_schedule(self.epochs, self.time_limit_minutes, self.seed)
        if self.short_finetune is not None and self.short_finetune < 1:
            raise MobilefitError(f"{format_option('short_finetune')} is a number of steps, 1 or more.")

    @property
    def should_train(self) -> bool:
        return not self.fast if self.epochs is None else self.epochs > 0


def check_schedule(epochs: float | None, time_limit_minutes: float | None, seed: int) -> None:
    if epochs is not None and not 0 <= epochs < math.inf:
        raise MobilefitError(f"{format_option('epochs')} must be 0 or more.")
    if time_limit_minutes is not None and not time_limit_minutes > 0:
        raise MobilefitError(f"{format_option('time_limit')} is in minutes and must be above 0.")
    if seed < 0:
        raise MobilefitError(f"{format_option('seed')} must be 0 or more.")


class ImpossibleBudget(MobilefitError):
    """No architecture edit or pruning meets the latency budget."""

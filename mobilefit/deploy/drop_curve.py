"""Accuracy drop as a function of speedup, fitted to one target's networks with the same amount of training.

A few hundred labels resolve one network's drop only to about a point, which corresponds to a third of its latency.
The drops lie on a smooth curve, so pooling them reduces that error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

# The drop grows about as log(speedup) to this power, with 5 classes and with 1,000.
_EXPONENT = 1.5
_ERROR_FLOOR = 0.2
# Trials are proposed with a margin of one standard error and accepted with less, so that noise seldom rejects one.
_ACCEPTANCE_MARGIN = 0.5
_SPEEDUP_DISCOUNT = 0.95


@dataclass(frozen=True, order=True)
class DropObservation:
    speedup: float
    drop: float
    standard_error: float


class DropCurve:
    """Lies `margin` standard errors above `observations`, whose errors are correlated because they share images."""

    def __init__(self, observations: Sequence[DropObservation], margin: float = 1) -> None:
        terms = [
            (
                _transform_speedup(point.speedup),
                point.drop + margin * point.standard_error,
                (point.standard_error + _ERROR_FLOOR) ** -2,
            )
            for point in observations
        ]
        denominator = sum(weight * x**2 for x, _, weight in terms) or 1
        self._slope = sum(weight * x * y for x, y, weight in terms) / denominator

    def estimate_upper_bound(self, point: DropObservation) -> float:
        """The curve's drop at `point`, clamped to between its observed drop and one standard error more."""
        return min(max(self._slope * _transform_speedup(point.speedup), point.drop), point.drop + point.standard_error)

    def find_max_speedup(self, max_drop: float) -> float:
        return math.exp(min((max_drop / self._slope) ** (1 / _EXPONENT), 10)) if self._slope > 0 else math.inf


def check_drop_limit(observations: Sequence[DropObservation], max_drop: float) -> list[bool]:
    """Whether each of `observations` is within `max_drop` points."""
    curve = DropCurve(observations, _ACCEPTANCE_MARGIN)
    return [curve.estimate_upper_bound(point) <= max_drop for point in observations]


def propose_speedup(observations: Sequence[DropObservation], max_drop: float) -> tuple[float, float]:
    """The highest speedup within `max_drop` points so far, and the next to try, below the first that failed."""
    best = max(compress(observations, check_drop_limit(observations, max_drop)), default=None)
    lower = best.speedup if best else 1.0
    upper = min((point.speedup for point in observations if point.speedup > lower), default=math.inf)
    pooled_estimate = _SPEEDUP_DISCOUNT * DropCurve(observations).find_max_speedup(max_drop)
    if upper == math.inf:
        return lower, min(max(pooled_estimate, lower / _SPEEDUP_DISCOUNT), 2 * lower)
    # A discontinuity beyond `best` biases the pooled curve, so also extrapolate from `best` alone.
    local_estimate = _SPEEDUP_DISCOUNT * DropCurve([best]).find_max_speedup(max_drop) if best else 0
    local_estimate = min(max(local_estimate, lower / _SPEEDUP_DISCOUNT), math.sqrt(lower * upper))
    return lower, max(min(pooled_estimate, _SPEEDUP_DISCOUNT * upper), local_estimate)


def _transform_speedup(speedup: float) -> float:
    return float(max(math.log(speedup), 0) ** _EXPONENT)

"""The test of one accuracy drop against its limit. `benchmarks/verdicts.py` measures its error rates."""

import math
from dataclasses import dataclass
from typing import Literal

from mobilefit.tasks.metrics import Z_ONE_SIDED_95, Z_TWO_SIDED_95, Drop

Verdict = Literal["pass", "fail", "inconclusive"]

_MIN_RESOLUTION_POINTS = 0.1
# The shrinkage thresholds, in standard errors. A lossless model fails its primary metric at most 5% of the time and
# any other at most 2.5%, which keeps the verdict's rate of false failures below 10%.
_PRIMARY_THRESHOLDS, _SECONDARY_THRESHOLDS = (Z_ONE_SIDED_95, Z_TWO_SIDED_95), (Z_TWO_SIDED_95, 2.326)


@dataclass(frozen=True)
class DropCheck:
    """The drop in `metric` against `max_drop`. Values are in points."""

    metric: str
    drop: float
    """On the validation split."""
    standard_error: float
    best_estimate: float
    """From all the evidence, less the part that sampling noise explains. The check fails if it exceeds `max_drop`."""
    max_drop: float
    verdict: Verdict
    required_count: int | None
    """For "inconclusive", about how many validation samples would decide."""


def check_drop(
    drop: Drop,
    sample_count: int,
    max_drop: float,
    selection_drop: Drop | None = None,
    selection_count: int = 0,
    *,
    is_primary: bool = True,
) -> DropCheck:
    """Test `drop`, on `sample_count` validation samples, against `max_drop` points.

    `selection_drop`, on `selection_count` other samples, adds to the best estimate. It never contributes to a pass,
    because the search chose the model for its results on those samples.
    Unless `is_primary`, a failure needs more evidence.
    """
    pooled = _pool_drops(drop, sample_count, selection_drop, selection_count) if selection_drop else drop
    margin = Z_ONE_SIDED_95 * drop.standard_error
    thresholds = _PRIMARY_THRESHOLDS if is_primary else _SECONDARY_THRESHOLDS
    best_estimate = drop.points - thresholds[0] * drop.standard_error
    if not drop.is_upper_bound:
        best_estimate = max(
            best_estimate, _shrink_drop(pooled.points, *(z * pooled.standard_error for z in thresholds))
        )
    verdict: Verdict = "inconclusive"
    # The tolerance absorbs the rounding error of a drop that equals the limit.
    if not best_estimate <= max_drop + 1e-9:
        verdict = "fail"
    elif drop.points + margin <= max_drop + 1e-9:
        verdict = "pass"
    required_count = _compute_required_count(drop, sample_count, max_drop) if verdict == "inconclusive" else None
    return DropCheck(drop.metric, drop.points, drop.standard_error, best_estimate, max_drop, verdict, required_count)


def _shrink_drop(points: float, lower: float, upper: float) -> float:
    """Firm shrinkage of `points`: 0 up to `lower`, unchanged from `upper`, and linear between.

    On 40 samples one changed prediction is 2.5 points, so the raw drop of a lossless model often exceeds the limit.
    The thresholds bound the rate of such failures at any sample count, with no assumption on the logits. A prior from
    the logits cannot: it counts every changed prediction as a risk.
    """
    if abs(points) <= lower:
        return 0.0
    return math.copysign(upper * (abs(points) - lower) / (upper - lower), points) if abs(points) < upper else points


def round_up_count(count: float) -> int:
    """`count`, rounded up to two significant digits."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 2)
    return int(step * math.ceil(count / step))


def _pool_drops(first: Drop, first_count: int, second: Drop, second_count: int) -> Drop:
    """Weighted by count. Inverse-variance weights would favor the set with fewer errors."""
    weight = first_count / (first_count + second_count)
    standard_error = math.hypot(weight * first.standard_error, (1 - weight) * second.standard_error)
    return Drop(first.metric, weight * first.points + (1 - weight) * second.points, standard_error)


def _compute_required_count(drop: Drop, sample_count: int, max_drop: float) -> int:
    """The count at which the 95% margin equals the distance of `drop` from the limit, or a quarter of the limit."""
    distance = max(min(abs(max_drop - drop.points), max_drop), max_drop / 4, _MIN_RESOLUTION_POINTS)
    return round_up_count(sample_count * max(1.5, (Z_ONE_SIDED_95 * drop.standard_error / distance) ** 2))

"""Converts the reference model's latency into the slowdown of a table's networks.

The two are not proportional: a lower clock or a busy sibling thread slows a small float model and a large int8 one
by different factors. So some of the table's networks are timed again at each new speed.
"""

import statistics
from collections.abc import Sequence

import numpy as np

from mobilefit.profilers.timing import Timing

_MAX_POINT_RATIO = 1.1


class SlowdownCurve:
    def __init__(self) -> None:
        self._slowdowns_per_ms: dict[float, float] = {}
        """The slowdown divided by the reference latency, at each calibrated reference latency."""

    def is_calibrated_for(self, timings: Sequence[Timing]) -> bool:
        """Whether the curve has a point near the speed of `timings`."""
        reference_ms = _get_reference_ms(timings)
        return any(1 / _MAX_POINT_RATIO < reference_ms / point < _MAX_POINT_RATIO for point in self._slowdowns_per_ms)

    def add_first_point(self, timings: Sequence[Timing]) -> None:
        """If the curve is empty, define the speed of `timings` as the table's."""
        reference_ms = _get_reference_ms(timings)
        self._slowdowns_per_ms = self._slowdowns_per_ms or {reference_ms: 1 / reference_ms}

    def add_point(self, timings: Sequence[Timing], stored_ms: Sequence[float]) -> None:
        """Calibrate on `timings` of models whose latencies in the table are `stored_ms`."""
        if not self.is_calibrated_for(timings):
            fastest_rounds = (min(zip(timing.references_ms, timing.rounds_ms, strict=True)) for timing in timings)
            self._slowdowns_per_ms[_get_reference_ms(timings)] = statistics.median(
                round_ms / latency_ms / reference_ms
                for (reference_ms, round_ms), latency_ms in zip(fastest_rounds, stored_ms, strict=True)
            )

    def get_slowdowns(self, timing: Timing) -> list[float]:
        """The interpolated slowdown in each round of `timing`."""
        points_ms, slowdowns_per_ms = zip(*sorted(self._slowdowns_per_ms.items()), strict=True)
        return [ms * float(np.interp(ms, points_ms, slowdowns_per_ms)) for ms in timing.references_ms]


def _get_reference_ms(timings: Sequence[Timing]) -> float:
    return statistics.median_low(min(timing.references_ms) for timing in timings)

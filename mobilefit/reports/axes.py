"""Chart geometry. Positions are percentages, so a chart stretches to any width while its text does not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_MAX_TICK_INTERVALS = 6
_MAX_LINEAR_RATIO = 30


@dataclass(frozen=True)
class Axis:
    ticks: tuple[float, ...]
    logarithmic: bool = False

    def to_percent(self, value: float) -> float:
        """The position of `value` on the axis, in percent."""
        first, last, position = map(math.log if self.logarithmic else float, (self.ticks[0], self.ticks[-1], value))
        return round(100 * (position - first) / (last - first), 2)


def create_axis(values: Iterable[float], min_step: float = 1e-3) -> Axis:
    """A linear axis that covers `values`, with round ticks at least `min_step` apart."""
    sorted_values = sorted(values)
    raw_step = max((sorted_values[-1] - sorted_values[0]) / _MAX_TICK_INTERVALS, min_step)
    power = 10.0 ** math.floor(math.log10(raw_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= raw_step)
    first = math.floor(sorted_values[0] / step)
    last = max(math.ceil(sorted_values[-1] / step), first + 1)
    return Axis(tuple(index * step for index in range(first, last + 1)))


def create_cost_axis(values: Iterable[float]) -> Axis:
    """A zero-based axis for `values`, or a logarithmic one if their range would compress the small values."""
    sorted_values = sorted(values)
    low, high = sorted_values[0], sorted_values[-1]
    if low <= 0 or high / low <= _MAX_LINEAR_RATIO:
        return create_axis([0, high])
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)
    ticks = [factor * 10.0**power for power in powers for factor in ((1, 3) if high / low < 300 else (1,))]
    first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
    return Axis(tuple(tick for tick in ticks if first <= tick <= last), logarithmic=True)


def create_bar_axis(values: Iterable[float | None]) -> Axis:
    """An axis from zero to the maximum of `values`, ignoring None."""
    return Axis((0, max(filter(None, values), default=1)))


def enumerate_points(values: Iterable[float | None]) -> list[tuple[int, float]]:
    """The (1-based index, value) pairs of `values`, skipping None."""
    return [(number, value) for number, value in enumerate(values, 1) if value is not None]

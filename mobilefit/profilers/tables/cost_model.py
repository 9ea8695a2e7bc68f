"""Predicts a network's latency as the sum of its kernels' fitted costs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.networks.graph import Array, Graph
from mobilefit.profilers.latency import Latency, LatencySource
from mobilefit.profilers.tables.kernels import Kernel, extract_kernels
from mobilefit.profilers.tables.terms import TermEvaluator

Rates = Mapping[str, Mapping[str, float]]
"""Milliseconds per unit of each term, by kernel kind. An unlisted kind falls back to its family's rates."""


def scale_rates(rates: Rates, factor: float) -> Rates:
    return {kind: {term: cost * factor for term, cost in kind_rates.items()} for kind, kind_rates in rates.items()}


class MissingKernel(MobilefitError):
    """The network has a kernel kind that is not in the latency table."""


@dataclass(frozen=True)
class HeldOutError:
    """Statistics of the absolute relative error on latencies that were excluded from the fit."""

    count: int
    mean_percent: float
    p95_percent: float
    worst_percent: float
    percent_within_5: float
    percent_within_10: float

    @classmethod
    def from_predictions(cls, predicted_ms: Array, actual_ms: Array) -> HeldOutError:
        errors = 100 * np.abs(predicted_ms / actual_ms - 1)
        p95 = np.quantile(errors, 0.95, method="higher")
        metrics = errors.mean(), p95, errors.max(), 100 * np.mean(errors <= 5), 100 * np.mean(errors <= 10)
        return cls(len(errors), *(round(float(metric), 2) for metric in metrics))

    def __str__(self) -> str:
        return (
            f"mean {self.mean_percent:.1f}%, worst {self.worst_percent:.1f}%, "
            f"{self.percent_within_5:.0f}% within 5% and {self.percent_within_10:.0f}% within 10%"
        )


class KernelCosts:
    """A linear model of each kernel's latency, with the coefficients `rates`."""

    def __init__(self, rates: Rates) -> None:
        terms = list(dict.fromkeys(term for kind_rates in rates.values() for term in kind_rates))
        self._evaluator = TermEvaluator(terms)
        self._row_by_kind = {kind: row for row, kind in enumerate(rates)}
        self._rates = np.array([[kind_rates.get(term, 0.0) for term in terms] for kind_rates in rates.values()], float)

    def predict_kernel_ms(self, kernels: Sequence[Kernel]) -> Array:
        """The latency of each of `kernels`. Raises MissingKernel if one has no rates."""
        rows = self._row_by_kind
        try:
            indices = [rows[kind] if (kind := kernel.kind) in rows else rows[kernel.family] for kernel in kernels]
        except KeyError:
            missing_kind = next(kernel.kind for kernel in kernels if not rows.keys() & {kernel.kind, kernel.family})
            raise MissingKernel(
                f"The latency table has no {missing_kind!r} kernel.\n"
                "Attach the device and run `mobilefit profile --target TARGET --model MODEL` for this network."
            ) from None
        latencies_ms: Array = np.einsum("kt,kt->k", self._evaluator.evaluate(kernels), self._rates[indices])
        return latencies_ms


@dataclass
class FittedCostModel:
    """The `CostModel` of measured, imported, simulated and compiled latencies alike."""

    source: LatencySource
    kernel_costs: KernelCosts
    interval: tuple[float, float]
    """The lower and upper bound, as multiples of a prediction."""
    notes: tuple[str, ...]
    get_kernels: Callable[[Graph], list[Kernel]] = extract_kernels

    def predict_ms(self, lowered: Graph) -> float:
        return float(self.kernel_costs.predict_kernel_ms(self.get_kernels(lowered)).sum())

    def predict_node_ms(self, lowered: Graph) -> dict[str, float]:
        latencies_ms = self.kernel_costs.predict_kernel_ms(self.get_kernels(lowered)).tolist()
        return {node.name: ms for node, ms in zip(lowered.nodes, latencies_ms, strict=True)}

    def estimate_latency(self, lowered: Graph) -> Latency:
        ms = self.predict_ms(lowered)
        return Latency(ms, self.source, (ms * self.interval[0], ms * self.interval[1]))

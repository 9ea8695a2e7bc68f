"""Fits per-kernel cycle costs to compiled networks, by non-negative least squares on their layers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from mobilefit.networks.graph import Array
from mobilefit.profilers.ethos.samples import CompiledSample
from mobilefit.profilers.tables.cost_model import HeldOutError, KernelCosts, Rates, scale_rates
from mobilefit.profilers.tables.kernels import Kernel
from mobilefit.profilers.tables.terms import TermEvaluator, multiply_terms

_FOLD_COUNT = 5
_RIDGE = 1e-4
# A layer is weighted as if it took at least this fraction of its network's cycles.
_MIN_LAYER_FRACTION = 1e-3

# The NPU computes blocks of 2x2 or 4x4 pixels, stores channels in bricks of 16, and streams weights from memory.
_PIXELS = "pixels rows:2*rows:2 rows:4*rows:4"
_OUTPUTS = "outputs:8 outputs:16 outputs:32"
_ELEMENTWISE_TERMS = [
    *("call", "outputs", "outputs:16", "read", "written", "input_pixels", "input_pixels*inputs:16"),
    *("input_pixels*inputs:32", "touched>32000", "touched>128000", "touched>384000"),
    *multiply_terms(_PIXELS, f"call {_OUTPUTS}"),
]
_CONVOLUTION_TERMS = [
    *_ELEMENTWISE_TERMS,
    *("weights", "weights>8000", "weights>128000", "taps*groups*group_inputs:16*group_outputs:16"),
    *("read*outputs:32", "read*outputs>32"),
    *multiply_terms(_PIXELS, "taps", "group_inputs:8 group_inputs:16 group_inputs:32 group_inputs>32", _OUTPUTS),
    *multiply_terms("outputs%16 outputs%32 inputs%16", "pixels written"),
]
_WINDOW_TERMS = [*_ELEMENTWISE_TERMS, "taps*outputs:16", *multiply_terms(_PIXELS, "taps", "call outputs:8 outputs:16")]
_TERMS_BY_FAMILY = {
    **dict.fromkeys(("conv", "pointwise", "dense", "grouped"), _CONVOLUTION_TERMS),
    **dict.fromkeys(("depthwise", "maxpool", "averagepool"), _WINDOW_TERMS),
}


class _Observation(NamedTuple):
    kernel: Kernel
    cycles: int
    network_cycles: int


def fit_cycle_rates(samples: Sequence[CompiledSample]) -> Rates:
    """Cycles per unit of each term, for every kernel kind in `samples`, and for its family as the fallback."""
    observations = defaultdict(list)
    for sample in samples:
        network_cycles = sum(sample.cycles)
        for kernel, cycles in zip(sample.kernels, sample.cycles, strict=True):
            for key in dict.fromkeys((kernel.kind, kernel.family)):
                observations[key].append(_Observation(kernel, cycles, network_cycles))
    rates = {key: _fit_kind(kind_observations) for key, kind_observations in observations.items()}
    # Weighted least squares underestimates skewed layer costs, which would bias every total.
    scale = float(np.median(_get_cycles(samples) / _predict_cycles(rates, samples)))
    return scale_rates(rates, scale)


def cross_validate(samples: Sequence[CompiledSample], extra_samples: Sequence[CompiledSample]) -> HeldOutError:
    """The error on each of `samples` of a fit that excludes its fold. `extra_samples` are only trained on."""
    predicted = np.zeros(len(samples))
    for fold in range(_FOLD_COUNT):
        training_samples = [sample for index, sample in enumerate(samples) if index % _FOLD_COUNT != fold]
        rates = fit_cycle_rates([*training_samples, *extra_samples])
        predicted[fold::_FOLD_COUNT] = _predict_cycles(rates, samples[fold::_FOLD_COUNT])
    return HeldOutError.from_predictions(predicted, _get_cycles(samples))


def _fit_kind(observations: Sequence[_Observation]) -> dict[str, float]:
    terms = _TERMS_BY_FAMILY.get(observations[0].kernel.family, _ELEMENTWISE_TERMS)
    cycles, network_cycles = np.array([(row.cycles, row.network_cycles) for row in observations], float).T
    # The geometric mean of the weights for the layer's relative error and for its contribution to the network's.
    weights = 1 / np.sqrt(network_cycles * np.maximum(cycles, _MIN_LAYER_FRACTION * network_cycles))
    design = TermEvaluator(terms).evaluate([row.kernel for row in observations]) * weights[:, None]
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    regularized = np.vstack([design / norms, np.sqrt(_RIDGE) * np.eye(len(terms))])
    solution = nnls(regularized, np.pad(cycles * weights, (0, len(terms))), maxiter=100 * len(terms))[0] / norms
    return {"call": 0.0} | {term: cost for term, cost in zip(terms, solution.tolist(), strict=True) if cost > 0}


def _predict_cycles(rates: Rates, samples: Sequence[CompiledSample]) -> Array:
    """A family that `rates` lacks has zero cost, which counts as prediction error."""
    zero_rates = {kernel.family: {"call": 0.0} for sample in samples for kernel in sample.kernels}
    costs = KernelCosts({**zero_rates, **rates})
    return np.array([costs.predict_kernel_ms(sample.kernels).sum() for sample in samples])


def _get_cycles(samples: Sequence[CompiledSample]) -> Array:
    return np.array([sum(sample.cycles) for sample in samples], float)

"""Fits each kernel's instruction cost to the counts of whole models."""

from collections.abc import Sequence

import numpy as np
from arm_samples import SYNTHETIC, Sample
from scipy.optimize import nnls

from mobilefit.networks.graph import Array
from mobilefit.profilers.simulated.kernels import extract_arm_kernels
from mobilefit.profilers.tables.cost_model import Rates
from mobilefit.profilers.tables.fitting import DesignMatrix
from mobilefit.profilers.tables.kernels import count_kernels
from mobilefit.profilers.tables.terms import multiply_terms

# An L1 penalty on the coefficients, in units of relative error. Counts have no noise, so it only breaks ties.
_L1_PENALTY = 0.002
# Kind-specific terms are penalized more, so that a family's shared rates can predict unseen kernel sizes.
_KIND_PENALTY = 2

_COMMON_TERMS = ["call", "rows", "read", "written", "outputs", "capped*written"]
_FLOAT_TILES = (
    "wide_tiles*pixels:6*group_outputs:8 wide_tiles*pixels:7*group_outputs:8 narrow_tiles*pixels:4*group_outputs:2"
)
_ELEMENTWISE_TERMS = [*_COMMON_TERMS, *multiply_terms("pixels", "call outputs:16 outputs%4 outputs%8 outputs%16")]
_POOLING_TERMS = [
    *_ELEMENTWISE_TERMS,
    *multiply_terms("pixels*taps", "call outputs outputs:4 outputs:8 outputs:16 outputs%8 outputs%16"),
    *multiply_terms("padded even_rows*padded", "read input_pixels rows"),
]
_DEPTHWISE_TERMS = [
    *_COMMON_TERMS,
    *multiply_terms("pixels pixels*taps", "call outputs outputs:4 outputs:8 outputs:16"),
    *multiply_terms("pixels pixels*taps", "outputs%4 outputs%8 outputs%16 outputs=16", "call outputs outputs:8"),
    *multiply_terms("call rows unpadded_pixels", "taps taps*outputs"),
]
_TERMS_BY_FAMILY = {
    "pointwise": [
        *_COMMON_TERMS,
        *multiply_terms(
            "pixels pixels:2 pixels:4 pixels:8", "call inputs inputs:4 inputs:8 inputs:16", "call outputs:8 outputs:16"
        ),
        *multiply_terms(_FLOAT_TILES, "call inputs inputs%2 inputs%4 inputs%8"),
        *multiply_terms(
            "pixels:4",
            "inputs%4 inputs%8 inputs%16 outputs%4 outputs%8 outputs%16",
            "call inputs outputs:16 inputs*outputs:16",
        ),
        *multiply_terms("inputs=4*outputs=4*pixels:4", "call inputs inputs:8", "call outputs:16"),
        "weights",
    ],
    "conv": [
        *_COMMON_TERMS,
        *multiply_terms(
            "indirect*pixels:2 indirect*pixels:4 not_indirect*pixels:4",
            "call taps taps*inputs",
            "call outputs:8 outputs:16",
        ),
        *multiply_terms("rows pixels unpadded_pixels", "taps taps*inputs taps*inputs*outputs:8"),
        *multiply_terms(
            "pixels:2 pixels:4 pixels:6 pixels:7 pixels:8",
            "call taps taps*inputs taps*inputs:4 taps*inputs:8",
            "call outputs:8 outputs:16",
        ),
        *multiply_terms(
            "pixels:4",
            "inputs%4 inputs%8 outputs%4",
            "taps taps*inputs outputs:16 taps*outputs:16 taps*inputs*outputs:16",
        ),
        "weights",
    ],
    "stem": [
        "call",
        *multiply_terms(
            "pixels:4 pixels:6 pixels:7 odd_rows*pixels",
            "call taps",
            "call outputs outputs:8 outputs:16 outputs%4 outputs%16",
        ),
    ],
    "grouped": [
        *_COMMON_TERMS,
        *multiply_terms(
            "groups*pixels:4 groups*pixels:6 groups*pixels:7",
            "call taps taps*group_inputs taps*group_inputs:4 taps*group_inputs:8 taps*group_inputs:16",
            "call group_outputs:8 group_outputs:16",
        ),
        *multiply_terms("groups", _FLOAT_TILES, "call group_inputs taps*group_inputs"),
        *("groups", "weights"),
    ],
    "depthwise": _DEPTHWISE_TERMS,
    "wide_depthwise": [*_DEPTHWISE_TERMS, *multiply_terms("pixels:4 pixels:6 pixels:7", "outputs taps*outputs")],
    "folded_depthwise": [
        *_COMMON_TERMS,
        *multiply_terms("pixels", "call outputs:8 outputs:16 outputs%16"),
        *multiply_terms("pixels*groups", "call group_outputs:8 group_outputs:16 group_outputs%8 group_outputs%16"),
    ],
    "dense": [
        *multiply_terms("call inputs inputs:4 inputs:8 inputs:16", "call outputs outputs:8 outputs:16"),
        *multiply_terms(
            "wide_tiles*outputs:8 narrow_tiles*outputs:2 inputs%4*outputs outputs%4*outputs", "call inputs"
        ),
    ],
    "globalpool": multiply_terms(
        "call input_pixels input_pixels:7", "call outputs outputs:8 outputs:16 outputs:32 outputs:64 outputs%16"
    ),
    "maxpool": _POOLING_TERMS,
    "averagepool": _POOLING_TERMS,
    "shuffle": [
        "call",
        *multiply_terms(
            "pixels", "call groups outputs group_outputs:8 group_outputs:16 group_outputs:32 groups*group_outputs:32"
        ),
    ],
    "gate": ["call"],
    "flatten": ["call"],
}


class CountFit:
    """Non-negative instruction rates with the least squared relative error on `counts`."""

    def __init__(self, samples: Sequence[Sample], counts: Sequence[int]) -> None:
        kernel_counts = [count_kernels(extract_arm_kernels(sample.lowered)) for sample in samples]
        self._design = DesignMatrix(kernel_counts, lambda family: _TERMS_BY_FAMILY.get(family, _ELEMENTWISE_TERMS))
        self._relative_features = self._design.features / np.array(counts)[:, None]
        self._network_families = np.array([sample.network_family for sample in samples])
        # With this, `convert_to_rates` also returns each family's shared rates.
        self._design.family_by_kind |= {family: family for family in self._design.family_by_kind.values()}

    @property
    def network_families(self) -> list[str]:
        return sorted(set(self._network_families.tolist()) - {SYNTHETIC})

    def solve_rates(self, held_out_family: str | None = None) -> Rates:
        features = self._relative_features[self._network_families != held_out_family]
        scales: Array = np.where(features.any(axis=0), features.max(axis=0), 1)
        is_shared = [self._design.family_by_kind[scope] == scope for scope, _ in self._design.columns]
        penalties = _L1_PENALTY * np.where(is_shared, 1, _KIND_PENALTY)
        matrix, targets = np.vstack([features / scales, penalties]), np.append(np.ones(len(features)), 0)
        return self._design.convert_to_rates(nnls(matrix, targets, maxiter=100_000)[0] / scales)

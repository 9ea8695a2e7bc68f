"""The features of the cost models: a kernel's latency is a weighted sum of terms. Stored files contain their names.

A term is a product of factors, such as `pixels:4*inputs*outputs:16`. `name:N` is rounded up to a multiple of
N, as a tiled loop does. `name%N` is 0 at multiples of N and otherwise 1, as when only aligned sizes have a
fast path, and `name=N` is the reverse. `name>N` is the part above N, as when a tensor exceeds a cache.
The fit identifies a device's tile and cache sizes by giving the other terms zero coefficients.
"""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.profilers.tables.kernels import Kernel

_FULL_CONVOLUTIONS = ("conv", "pointwise", "dense", "grouped")


def _compute_quantities(kernels: Sequence[Kernel]) -> dict[str, Array]:
    """The value of each factor name for each of `kernels`, which must be those of one whole model."""
    families, *attributes = zip(*kernels, strict=True)
    columns = np.array(attributes, float)
    kernel_size, stride, inputs, input_height, input_width, outputs, height, width, clamp, groups = columns
    pixels, input_pixels, border = height * width, input_height * input_width, (kernel_size - 1) / stride
    weights = inputs / groups * outputs * kernel_size**2 * [family in _FULL_CONVOLUTIONS for family in families]
    # XNNPACK's aarch64 float GEMM switches to a slower kernel of 2 channels where tiles of 8 would waste over 1%.
    wasted_channels = -(outputs / groups) % 8
    uses_narrow_tiles = (wasted_channels > 1) & (100 * wasted_channels > outputs / groups)
    # ONNX Runtime on aarch64 uses indirect convolution only for large, aligned channel counts.
    is_indirect = (inputs >= 64) & (inputs % 8 == 0) & (outputs % 8 == 0)
    return {
        "call": np.ones(len(kernels)),
        "inputs": inputs,
        "outputs": outputs,
        "groups": groups,
        "group_inputs": inputs / groups,
        "group_outputs": outputs / groups,
        "rows": height,
        # TFLite copies the feature map to pad a stride-2 pool only if its height is even.
        "even_rows": input_height % 2 == 0,
        "odd_rows": input_height % 2 == 1,
        "narrow_tiles": uses_narrow_tiles,
        "wide_tiles": ~uses_narrow_tiles,
        "indirect": is_indirect,
        "not_indirect": ~is_indirect,
        "padded": (height - 1) * stride + kernel_size > input_height,
        "pixels": pixels,
        "input_pixels": input_pixels,
        "unpadded_pixels": np.maximum(height - border, 0) * np.maximum(width - border, 0),
        "taps": kernel_size**2,
        "clamped": clamp > 0,
        "capped": clamp > 1,
        "read": input_pixels * inputs,
        "written": pixels * outputs,
        "touched": input_pixels * inputs + pixels * outputs,
        "weights": weights,
        # Weights stay cached between inferences only if all of the model's weights fit in the cache.
        "model_weights": np.full(len(kernels), weights.sum()),
        "weight_share": weights / max(weights.sum(), 1),
    }


def multiply_terms(*choices: str) -> list[str]:
    """Every product of one factor from each of `choices`, which list their factors separated by spaces."""
    return ["*".join(factors) for factors in product(*map(str.split, choices))]


_OUTPUTS = "outputs outputs:8 outputs:16 outputs:32"
_CLAMP_TERMS = ["clamped*written", "capped*written"]
_CACHE_SPILLS = [f"touched>{size}" for size in (8_000, 32_000, 128_000, 512_000)]
_WEIGHT_SPILLS = [
    *(f"weights>{size}" for size in (8_000, 32_000, 128_000, 512_000)),
    *(f"weight_share*model_weights>{size}" for size in (125_000, 500_000, 2_000_000, 4_000_000, 6_000_000)),
]
_ELEMENTWISE_TERMS = ["pixels", "outputs", "pixels*outputs:16", "pixels*outputs%16", *_CACHE_SPILLS]
_POOLING_TERMS = ["pixels", "pixels*taps", "pixels*taps*outputs:16", "even_rows*read", *_CACHE_SPILLS]
_TERMS_BY_FAMILY = {
    "pointwise": [
        *("pixels", "pixels*outputs>16", *_CLAMP_TERMS, *_CACHE_SPILLS, *_WEIGHT_SPILLS),
        *multiply_terms("pixels pixels:3 pixels:4 pixels:6 pixels:8", "inputs", _OUTPUTS),
        *multiply_terms("pixels pixels*inputs:16", _OUTPUTS),
        *multiply_terms("outputs%16 inputs%16", "pixels*inputs*outputs written read pixels"),
    ],
    "conv": [
        *("rows", "pixels", "read", "weights", "pixels*taps*inputs", "rows*outputs", *_CLAMP_TERMS, *_CACHE_SPILLS),
        *multiply_terms("pixels*taps*inputs pixels", _OUTPUTS),
        *multiply_terms("pixels", "outputs>16 outputs%16"),
        # Except in the stem, which has three input channels, a convolution is tiled like a pointwise one.
        *multiply_terms("pixels pixels:3 pixels:6 unpadded_pixels", "taps*inputs>4", "outputs:8 outputs:16"),
        *("pixels*taps*inputs>4", "weights>32000", "weights>512000", "weight_share*model_weights>4000000"),
    ],
    "grouped": [
        *("pixels*groups", "pixels*taps*groups", "groups", "read", "weights", *_CLAMP_TERMS, *_CACHE_SPILLS),
        *multiply_terms("pixels*taps*groups", "group_inputs group_inputs:8", "group_outputs:8 group_outputs:16"),
        *multiply_terms("pixels*groups", "group_outputs:8 group_outputs:16"),
    ],
    "maxpool": _POOLING_TERMS,
    "averagepool": _POOLING_TERMS,
    "depthwise": [
        *("pixels", *_CLAMP_TERMS, *_CACHE_SPILLS),
        *multiply_terms("call rows unpadded_pixels", "taps*outputs"),
        *multiply_terms("pixels*taps", _OUTPUTS + " call outputs>8 outputs>24 outputs>64 outputs>256"),
        *multiply_terms("pixels", _OUTPUTS),
        *multiply_terms("outputs%16 outputs%32", "pixels*taps*outputs written pixels*taps"),
    ],
    "dense": ["inputs", "outputs", "inputs*outputs:16", "outputs*inputs>64", *_WEIGHT_SPILLS],
    "globalpool": ["outputs", "input_pixels", "input_pixels*outputs:16", *_CACHE_SPILLS],
    "flatten": ["written"],
}

# Assumed costs on a typical mobile core, in MACs of a 1x1 convolution. They are the default where measurements
# are missing, and give the lower bound that keeps every kernel's cost positive.
_PRIOR_RATES: dict[str, dict[str, float]] = {
    "pointwise": {"call": 20_000, "pixels*inputs*outputs:8": 1, "written": 8, "read": 4, "weights": 4},
    "conv": {"call": 20_000, "pixels*taps*inputs*outputs:8": 1.5, "written": 8},
    "depthwise": {"call": 20_000, "pixels*taps*outputs:8": 2.5, "written": 8, "read": 4},
    "dense": {"call": 20_000, "weights": 8},
    "globalpool": {"call": 20_000, "read": 6},
    "flatten": {"call": 5_000},
    "grouped": {"call": 20_000, "pixels*taps*groups*group_inputs*group_outputs:8": 1.5, "written": 8},
    "maxpool": {"call": 20_000, "pixels*taps*outputs": 1.5, "read": 4},
    "averagepool": {"call": 20_000, "pixels*taps*outputs": 2.5, "read": 4},
}
_ELEMENTWISE_PRIOR_RATES = {"call": 20_000, "written": 8.0}


def get_prior_rates(family: str) -> dict[str, float]:
    return dict(_PRIOR_RATES.get(family, _ELEMENTWISE_PRIOR_RATES))


def get_family_terms(family: str) -> list[str]:
    return list(dict.fromkeys([*get_prior_rates(family), *_TERMS_BY_FAMILY.get(family, _ELEMENTWISE_TERMS)]))


def remove_conditions(term: str) -> str:
    """`term` without its thresholds, and with every `name%N` factor set to 1."""
    return re.sub(r">\d+", "", re.sub(r"\w+%\d+", "call", term))


class TermEvaluator:
    """Evaluates `terms` on all of a model's kernels at once."""

    def __init__(self, terms: Sequence[str]) -> None:
        products = [term.split("*") for term in terms]
        factors = list(dict.fromkeys(["call", *(factor for term_factors in products for factor in term_factors)]))
        self._quantity_names, *settings = zip(*map(_parse_factor, factors), strict=True)
        self._tile_sizes, self._unaligned, self._aligned, self._thresholds = np.array(settings)[:, :, None]
        # Short products are padded with the first factor, which is 1.
        self._factor_indices = np.zeros((len(terms), max(map(len, products))), int)
        for row, term_factors in zip(self._factor_indices, products, strict=True):
            row[: len(term_factors)] = list(map(factors.index, term_factors))

    def evaluate(self, kernels: Sequence[Kernel]) -> Array:
        """A matrix with a row for each of `kernels` and a column for each term."""
        quantities = _compute_quantities(kernels)
        exact = np.array([quantities[name] for name in self._quantity_names])
        rounded = np.where(self._tile_sizes > 1, np.ceil(exact / self._tile_sizes) * self._tile_sizes, exact)
        factors = np.where(self._unaligned, rounded != exact, np.maximum(rounded - self._thresholds, 0))
        factors = np.where(self._aligned, rounded == exact, factors)
        values: Array = factors[self._factor_indices].prod(axis=1).T
        return values


def _parse_factor(factor: str) -> tuple[str, int, bool, bool, int]:
    match = re.fullmatch(r"([a-z_]+)(?:([:%=])([1-9]\d{0,8})|>(\d{1,9}))?", factor)
    if not match:
        raise ValueError(f"{factor[:80]!r} is not a factor")
    return match[1], int(match[3] or 1), match[2] == "%", match[2] == "=", int(match[4] or 0)

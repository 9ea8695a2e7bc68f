"""Fits kernel costs to a table's entries by robust non-negative least squares, and cross-validates them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.networks.graph import Array
from mobilefit.profilers.tables.cost_model import HeldOutError, Rates
from mobilefit.profilers.tables.kernels import expand_kernel_counts
from mobilefit.profilers.tables.table import CostFit, Entry, count_rounds
from mobilefit.profilers.tables.terms import TermEvaluator, get_family_terms, get_prior_rates, remove_conditions

MIN_VALIDATION_ENTRIES = 20
_FOLD_COUNT = 6
_MIN_PRIOR_FRACTION = 0.03  # Lower bound of each rate, as a fraction of its prior scaled to the device.
_RIDGE = 0.003
_CAUCHY_SCALE = 0.02  # Larger relative errors are down-weighted, because interference causes outliers.
_IRLS_ITERATIONS = 3


class DesignMatrix:
    """`features` has a row for each of `kernel_counts`, and a column for each term of each kernel kind.

    A family of several kinds also has shared columns, so that a rare kind is regularized towards its family.
    """

    def __init__(
        self, kernel_counts: Sequence[Mapping[str, int]], get_terms: Callable[[str], Sequence[str]] = get_family_terms
    ) -> None:
        kernel_lists = list(map(expand_kernel_counts, kernel_counts))
        self.family_by_kind = dict(sorted({(kernel.kind, kernel.family) for kernel in chain(*kernel_lists)}))
        # A scope is the kind or the family whose kernels a column sums over.
        family_by_scope = self.family_by_kind | {family: family for family in self.family_by_kind.values()}
        self.columns = [(scope, term) for scope, family in family_by_scope.items() for term in get_terms(family)]
        self.prior_rates = np.array(
            [get_prior_rates(scope).get(term, 0) * (family_by_scope[scope] == scope) for scope, term in self.columns]
        )
        terms = [term for _, term in self.columns]
        terms += map(remove_conditions, terms.copy())
        unique_terms = list(dict.fromkeys(terms))
        evaluator = TermEvaluator(unique_terms)
        term_indices = np.reshape([unique_terms.index(term) for term in terms], (2, -1))
        column_masks = {
            kind: np.array([scope in (kind, family) for scope, _ in self.columns])
            for kind, family in self.family_by_kind.items()
        }
        rows = []
        for kernels in kernel_lists:
            totals = np.array([column_masks[kernel.kind] for kernel in kernels]).T @ evaluator.evaluate(kernels)
            rows.append(totals[np.arange(len(self.columns)), term_indices])
        self.features, self._unconditional_features = np.transpose(rows, (1, 0, 2))

    def compute_column_scales(self, latencies_ms: Array, rows: Array) -> Array:
        """Each column's maximum over `rows`, relative to `latencies_ms`.

        Thresholds are ignored. Otherwise a term that one model barely activates would escape the ridge penalty.
        """
        maxima = (self._unconditional_features[rows] / latencies_ms[rows, None]).max(axis=0)
        return np.where(maxima > 0, maxima, 1)

    def solve_coefficients(self, latencies_ms: Array, held_out_rows: Sequence[int] = ()) -> Array:
        """The non-negative coefficients that minimize the relative error on `latencies_ms`, except `held_out_rows`."""
        # SciPy takes longer to import than a float export takes to run.
        from scipy.linalg import cholesky, solve_triangular
        from scipy.optimize import nnls

        rows = np.setdiff1d(np.arange(len(latencies_ms)), held_out_rows)
        matrix, scales = self.features[rows] / latencies_ms[rows, None], self.compute_column_scales(latencies_ms, rows)
        lower_bounds = _MIN_PRIOR_FRACTION * self.prior_rates / np.median(matrix @ self.prior_rates)
        is_active = matrix.any(axis=0)
        targets, matrix, scales = 1 - matrix @ lower_bounds, (matrix / scales)[:, is_active], scales[is_active]
        row_weights = np.ones(len(matrix))
        for _ in range(_IRLS_ITERATIONS):
            weighted_transpose = matrix.T * row_weights
            cholesky_factor = cholesky(weighted_transpose @ matrix + _RIDGE * np.eye(len(scales)))
            projected_targets = solve_triangular(cholesky_factor, weighted_transpose @ targets, trans="T")
            solution = nnls(cholesky_factor, projected_targets, maxiter=50 * len(scales))[0]
            row_weights = 1 / (1 + ((matrix @ solution - targets) / _CAUCHY_SCALE) ** 2 / 2)
        coefficients: Array = lower_bounds.copy()
        coefficients[is_active] += solution / scales
        return coefficients

    def predict_out_of_fold(self, latencies_ms: Array, rows: Array) -> Array:
        """Predict each of `rows` from a fit on `latencies_ms` that excludes its fold."""
        folds = np.array_split(rows, _FOLD_COUNT)
        predictions = [self.features[fold] @ self.solve_coefficients(latencies_ms, fold.tolist()) for fold in folds]
        return np.concatenate(predictions)

    def convert_to_rates(self, coefficients: Array) -> Rates:
        """For each kind, the sum of its own and its family's `coefficients`, to five significant digits."""
        rates: dict[str, dict[str, float]] = {kind: {} for kind in self.family_by_kind}
        for (scope, term), coefficient in zip(self.columns, coefficients.tolist(), strict=True):
            for kind, family in self.family_by_kind.items():
                if coefficient > 0 and scope in (kind, family):
                    rates[kind][term] = float(f"{rates[kind].get(term, 0.0) + coefficient:.5g}")
        return rates


def fit_entries(entries: Sequence[Entry]) -> CostFit:
    """Fit all `entries`, and cross-validate on those that are not stacks. Raises MobilefitError if they are too few."""
    entries = sorted(entries, key=lambda entry: entry.key)
    validation_rows = np.flatnonzero([entry.role != "stack" for entry in entries])
    if len(validation_rows) < MIN_VALIDATION_ENTRIES:
        raise MobilefitError(
            f"{len(validation_rows)} timed networks or blocks are too few to fit a cost model. "
            f"Provide a table with at least {MIN_VALIDATION_ENTRIES}."
        )
    design, latencies_ms = _create_regression(entries)
    predicted_ms = design.predict_out_of_fold(latencies_ms, validation_rows)
    error = HeldOutError.from_predictions(predicted_ms, latencies_ms[validation_rows])
    return CostFit(design.convert_to_rates(design.solve_coefficients(latencies_ms)), error, count_rounds(entries))


def compute_relative_residuals(entries: Sequence[Entry]) -> Array:
    """The fraction by which the latency of each of `entries` exceeds its out-of-fold prediction."""
    design, latencies_ms = _create_regression(entries)
    residuals: Array = latencies_ms / design.predict_out_of_fold(latencies_ms, np.arange(len(entries))) - 1
    return residuals


def select_by_uncertainty(entries: Sequence[Entry], candidates: Sequence[Mapping[str, int]], count: int) -> list[int]:
    """The indices of `count` `candidates`, greedily by predictive variance given `entries` and earlier selections."""
    design = DesignMatrix([*(entry.kernels for entry in entries), *candidates])
    prior_costs = design.features @ design.prior_rates
    scales = design.compute_column_scales(prior_costs, np.arange(len(prior_costs)))
    timed, untimed = np.split(design.features / prior_costs[:, None] / scales, [len(entries)])
    covariance = untimed @ np.linalg.solve(timed.T @ timed + _RIDGE * np.eye(timed.shape[1]), untimed.T)
    selected_indices: list[int] = []
    for _ in range(min(count, len(candidates))):
        variances = covariance.diagonal().copy()
        variances[selected_indices] = -np.inf
        selected_indices.append(index := int(variances.argmax()))
        covariance -= np.outer(covariance[index], covariance[index]) / (1 + covariance[index, index])
    return selected_indices


def _create_regression(entries: Sequence[Entry]) -> tuple[DesignMatrix, Array]:
    return DesignMatrix([entry.kernels for entry in entries]), np.array([entry.latency_ms for entry in entries])

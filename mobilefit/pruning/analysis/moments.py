"""Streaming channel statistics, in memory that is independent of the sample count."""

import numpy as np

from mobilefit.networks.graph import Array

# Relative to a channel's variance. It keeps the regression from fitting float32 rounding noise.
_RIDGE = 1e-5


class StreamingMoments:
    """Sums, squares and cross-products of output and input channels, for each of two cross-validation folds."""

    def __init__(self, output_count: int, input_count: int) -> None:
        self._output_count = output_count
        self._origin: Array | None = None
        self._counts = np.zeros(2)
        self._sums, self._squares = np.zeros((2, output_count + input_count)), np.zeros((2, output_count + input_count))
        self._products = np.zeros((2, output_count, output_count + input_count))

    def add_samples(self, fold: int, samples: Array) -> None:
        """Add `samples` to `fold`, 0 or 1. Each row has the output channels followed by the input channels."""
        if self._origin is None:  # Shifted sums avoid cancellation, and are exactly 0 for a constant channel.
            self._origin = np.median(samples[:: 1 + len(samples) // 64], axis=0)
        samples = samples - self._origin
        self._counts[fold] += len(samples)
        self._sums[fold] += samples.sum(0, np.float64)
        self._squares[fold] += np.square(samples).sum(0, np.float64)
        self._products[fold] += samples[:, : self._output_count].T @ samples

    def compute_correlations(self) -> Array:
        """Return the correlation matrix of the non-constant outputs."""
        varying, covariances = self._standardize_moments(self._sums.sum(0) / self._counts.sum(), slice(None))[:2]
        return covariances[:, : varying[: self._output_count].sum()]

    def compute_r_squared(self) -> float | None:
        """Return the two-fold cross-validated R squared of predicting the standardized inputs from the outputs."""
        residual = variance = 0.0
        for train_fold, test_fold in (slice(0, 1), slice(1, 2)), (slice(1, 2), slice(0, 1)):
            center = self._sums[train_fold].sum(0) / self._counts[train_fold].sum()
            varying, train_products, _ = self._standardize_moments(center, train_fold)
            _, test_products, squares = self._standardize_moments(center, test_fold)
            outputs, inputs = slice(len(train_products)), slice(len(train_products), None)
            ridge = _RIDGE * np.eye(len(train_products))
            weights = np.linalg.solve(train_products[:, outputs] + ridge, train_products[:, inputs])
            explained = (weights * (2 * test_products[:, inputs] - test_products[:, outputs] @ weights)).sum(0)
            # A sparse channel's error is unbounded, so clip it to its variance.
            residual += np.clip(squares[inputs] - explained, 0, squares[inputs]).sum()
            variance += squares[inputs].sum()
        return 1 - float(residual / variance) if varying[self._output_count :].any() else None

    def _standardize_moments(self, center: Array, folds: slice) -> tuple[Array, Array, Array]:
        """Return the mask of non-constant columns, and their standardized second moments about `center` in `folds`."""
        total_count = self._counts.sum()
        variances = self._squares.sum(0) / total_count - (self._sums.sum(0) / total_count) ** 2
        varying = variances > 0
        count, outputs = self._counts[folds].sum(), self._output_count
        mean = self._sums[folds].sum(0) / count
        offset = mean - center
        covariances = self._products[folds].sum(0) / count - np.outer(mean[:outputs], mean)
        products = covariances + np.outer(offset[:outputs], offset)
        squares = self._squares[folds].sum(0) / count - mean**2 + offset**2
        std = np.sqrt(variances[varying])
        products = products[varying[:outputs]][:, varying]
        return varying, products / np.outer(std[: len(products)], std), squares[varying] / std**2


def compute_mean_correlation(correlations: Array) -> float | None:
    width = len(correlations)
    return float((np.abs(correlations).sum() - np.trace(correlations)) / (width * (width - 1))) if width > 1 else None


def compute_effective_rank(correlations: Array) -> float:
    if not len(correlations):
        return 0.0
    eigenvalues = np.linalg.eigvalsh(correlations)
    probabilities = eigenvalues[eigenvalues > 0] / eigenvalues[eigenvalues > 0].sum()
    return float(np.exp(-(probabilities * np.log(probabilities)).sum()))

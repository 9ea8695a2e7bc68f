"""A linear probe whose leave-one-out predictions have a closed form, so that every sample serves as a held-out one."""

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.training.class_balance import compute_balancing_weights

# Relative to the mean squared norm of the centered features.
_RIDGE = 0.1


class RidgeProbe:
    """Class-balanced ridge regression from `features` to the one-hot encoding of `classes`, which count from 0."""

    def __init__(self, features: Array, classes: Array) -> None:
        self._mean = features.mean(0, np.float64)
        self._centered = features - self._mean
        self._variance = float(self._centered.var(0).sum()) or 1.0
        gram = self._compute_kernel(features) + np.diag(_RIDGE / compute_balancing_weights(classes))
        self._inverse = np.linalg.inv(gram)
        self._coefficients = self._inverse @ (classes[:, None] == np.arange(classes.max() + 1))

    def predict_left_out(self, features: Array) -> Array:
        """The class scores for each row of `features`, from the probe that is fitted without that row's sample."""
        kernel = self._compute_kernel(features)
        leverage = (kernel * self._inverse).sum(1) / self._inverse.diagonal()
        scores: Array = kernel @ self._coefficients - leverage[:, None] * self._coefficients
        return scores

    def _compute_kernel(self, features: Array) -> Array:
        kernel: Array = (features - self._mean) @ self._centered.T / self._variance + 1  # The 1 is the intercept.
        return kernel

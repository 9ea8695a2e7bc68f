"""Per-class recall, balanced accuracy, and the defects that they reveal."""

import math

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.tasks.defects import ChanceLevel, Defect, find_unpredicted_classes
from mobilefit.tasks.metrics import Z_ONE_SIDED_95, Metric

BALANCED_ACCURACY = "balanced accuracy"

# A model must exceed chance at the 0.1% level to pass.
_Z_ABOVE_CHANCE = 3.09
# As fractions of the range from chance to 100%: a gain that counts as none, and the gain of a useful model.
_NEGLIGIBLE_GAIN, _USEFUL_GAIN = 0.02, 0.5


class ClassRecalls:
    """The recall of `predictions`, which are indices below `class_count`, for each class that `ground_truth` has."""

    def __init__(self, predictions: Array, ground_truth: Array, class_count: int) -> None:
        self._class_count, self._sample_count = class_count, len(predictions)
        is_known = ground_truth >= 0
        self.indices, self.counts = np.unique(ground_truth[is_known], return_counts=True)
        self._hits = np.bincount(ground_truth[predictions == ground_truth], minlength=class_count)[self.indices]
        self._prediction_counts = np.bincount(predictions, minlength=class_count)[self.indices]
        self.values: list[float] = (100 * self._hits / self.counts).tolist()

    @property
    def balanced_accuracy(self) -> Metric:
        return Metric(BALANCED_ACCURACY, float(np.mean(self.values)))

    def find_defects(self) -> tuple[Defect, ...]:
        is_predicted = self._prediction_counts > 0
        # Laplace's rule keeps the recall of a few samples away from 0 and 1.
        recall = float((self._hits[is_predicted].sum() + 1) / (self.counts[is_predicted].sum() + 2))
        counts = dict(zip(self.indices.tolist(), self.counts.tolist(), strict=True))
        unpredicted = find_unpredicted_classes(counts, self.indices[~is_predicted].tolist(), recall, self._sample_count)
        return *unpredicted, *self._check_chance_level()

    def _check_chance_level(self) -> tuple[Defect, ...]:
        """Chance is the balanced accuracy of the same predictions in a random order.

        Failing to exceed it confirms the defect only if the samples also rule out a useful model.
        """
        present_count, value = len(self.indices), self.balanced_accuracy.value / 100
        # With one class present, every order scores the same, so chance is a uniform guess.
        rates = self._prediction_counts / self._sample_count if present_count > 1 else np.array([1 / self._class_count])
        chance, null_error = float(rates.mean()), self._compute_standard_error(rates, self.counts)
        if self._class_count < 2:
            return ()
        gain = value - chance if value - chance > _NEGLIGIBLE_GAIN * (1 - chance) else 0
        if gain > _Z_ABOVE_CHANCE * null_error:
            return ()
        # Price and Bonett's interval for a mean of proportions: two successes and two failures, shared by the classes.
        counts = self.counts + 4 / present_count
        recalls = (self._hits + 2 / present_count) / counts
        upper_bound = recalls.mean() + Z_ONE_SIDED_95 * self._compute_standard_error(recalls, counts)
        is_confirmed = gain <= Z_ONE_SIDED_95 * null_error and upper_bound < chance + _USEFUL_GAIN * (1 - chance)
        scale = max(2, (_Z_ABOVE_CHANCE * null_error / gain) ** 2) if gain > Z_ONE_SIDED_95 * null_error else 4
        required_count = None if is_confirmed else math.ceil(scale * self._sample_count)
        return (ChanceLevel(BALANCED_ACCURACY, 100 * value, 100 * chance, required_count),)

    @staticmethod
    def _compute_standard_error(proportions: Array, counts: Array) -> float:
        return math.sqrt((proportions * (1 - proportions) / counts).sum()) / len(counts)

"""Scores classifiers on the selection split."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.tasks.base import SelectionScorer
from mobilefit.tasks.classification.metrics import (
    compare_logits,
    compute_expected_drops,
    compute_kl_divergence,
    compute_top1,
    softmax,
)
from mobilefit.tasks.metrics import SelectionMetrics
from mobilefit.training.class_balance import compute_balancing_weights

_INVERSE_TEMPERATURES = np.geomspace(0.25, 4, 25)
# Calibrated logits times this give a probability near 0 or 1 for the true class, except near a tie.
_SHARPNESS = 2.5
_PRIOR_SCALE, _PRIOR_RELATIVE_STD = 0.8, 0.3


class ClassificationScorer(SelectionScorer):
    """The loss is the cross-entropy against the mean of the labels and the teacher's probabilities.

    With labels, the drop is the larger of those in top-1 and balanced accuracy, and the loss weights the two equally.
    """

    def score_outputs(self, outputs: Array, network: Network) -> SelectionMetrics:
        reference = self.original_outputs
        if self.ground_truth is None:
            classes, targets = reference.argmax(1), softmax(reference)
            drop = _estimate_drop(compute_expected_drops(reference, outputs))
        else:
            classes, (one_hot, original_logits, teacher_logits) = self.ground_truth, self._calibrated_references
            targets = _weight_targets((one_hot + softmax(teacher_logits)) / 2, classes)
            candidate, original = (
                softmax(_SHARPNESS * x) for x in (_calibrate_logits(outputs, one_hot), original_logits)
            )
            observed, expected = (
                ((original - candidate) * one_hot).sum(1),
                compute_expected_drops(original_logits, outputs),
            )
            drop = max(
                _apply_prior(_estimate_drop(weights * observed), _estimate_drop(weights * expected))
                for weights in (1, compute_balancing_weights(classes))
            )
        loss, divergence = _compute_calibrated_loss(outputs, targets), compute_kl_divergence(reference, outputs)
        observed_drops = compare_logits(reference, outputs, self.ground_truth).drops
        return SelectionMetrics(*compute_top1(outputs.argmax(1) == classes), loss, divergence, *drop, observed_drops)

    def compute_label_loss(self, outputs: Array, network: Network) -> float:
        assert self.ground_truth is not None
        return compute_calibrated_label_loss(outputs, self.ground_truth)

    @cached_property
    def _calibrated_references(self) -> tuple[Array, Array, Array]:
        assert self.ground_truth is not None
        one_hot = _encode_one_hot(self.ground_truth, self.original.class_count)
        return (
            one_hot,
            _calibrate_logits(self.original_outputs, one_hot),
            _calibrate_logits(self.teacher_outputs, one_hot),
        )


class _DropEstimate(NamedTuple):
    points: float
    standard_error: float


def _estimate_drop(drops: Array) -> _DropEstimate:
    return _DropEstimate(100 * float(drops.mean()), 100 * float(drops.std()) / math.sqrt(len(drops)))


def _apply_prior(observed: _DropEstimate, expected: _DropEstimate) -> _DropEstimate:
    """Combine the drop `observed` on labels with the drop `expected` by the original, weighted by precision.

    A few hundred labels give a standard error of about a point. The expected drop has low variance but is biased
    upward: it counts every changed prediction as a risk, although a fine-tuned network may be the correct one.
    """
    prior, error = _PRIOR_SCALE * expected.points, observed.standard_error
    prior_variance = (_PRIOR_RELATIVE_STD * expected.points) ** 2 + expected.standard_error**2
    label_weight = prior_variance / (prior_variance + error**2 or 1)
    # The labels prevail where they contradict the prior, as when another parent is more accurate than the original.
    correction = np.clip((1 - label_weight) * (prior - observed.points), -2 * error, 2 * error)
    return _DropEstimate(observed.points + float(correction), math.sqrt(label_weight) * error)


def compute_calibrated_label_loss(logits: Array, ground_truth: Array) -> float:
    one_hot = _encode_one_hot(ground_truth, logits.shape[1])
    return _compute_calibrated_loss(logits, _weight_targets(one_hot, ground_truth))


def _weight_targets(targets: Array, ground_truth: Array) -> Array:
    """Scale `targets` so that their cross-entropy is the mean of the plain and the class-balanced one."""
    weighted: Array = targets * (1 + compute_balancing_weights(ground_truth)[:, None]) / 2
    return weighted


def _encode_one_hot(ground_truth: Array, class_count: int) -> Array:
    one_hot: Array = (ground_truth[:, None] == np.arange(class_count)).astype(np.float32)
    return one_hot


def _compute_calibrated_loss(logits: Array, targets: Array) -> float:
    return _compute_cross_entropy(_calibrate_logits(logits, targets), targets)


def _compute_cross_entropy(logits: Array, targets: Array) -> float:
    return float(-(targets * np.log(softmax(logits) + 1e-12)).sum(1).mean())


def _calibrate_logits(logits: Array, targets: Array) -> Array:
    """Temperature scaling against `targets`, so that confidence alone does not lower the loss."""
    scaled: Array = logits * min(_INVERSE_TEMPERATURES, key=lambda x: _compute_cross_entropy(x * logits, targets))
    return scaled

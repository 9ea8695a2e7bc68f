"""Top-1 accuracy, balanced accuracy and divergences, from logits of shape (samples, classes)."""

import math
from collections.abc import Sequence

import numpy as np

from mobilefit.data.datasets import Sample
from mobilefit.data.labels import match_classes
from mobilefit.networks.graph import Array
from mobilefit.tasks.classification.recall import BALANCED_ACCURACY, ClassRecalls
from mobilefit.tasks.metrics import Z_TWO_SIDED_95, ClassComparison, Drop, Interval, Metric, MetricComparison
from mobilefit.tasks.splits import UNKNOWN_CLASS, collect_classes
from mobilefit.training.class_balance import compute_balancing_weights

TOP1 = "top-1"


def encode_class_labels(samples: Sequence[Sample], labels: tuple[str, ...]) -> Array:
    """Each sample's index into `labels`, or UNKNOWN_CLASS."""
    indices = match_classes(collect_classes(samples), labels)
    return np.array([indices.get(sample.label or "", UNKNOWN_CLASS) for sample in samples])


def compute_wilson_interval(correct_count: int, count: int) -> Interval:
    """The 95% interval, in percent, of the proportion `correct_count` / `count`."""
    z = Z_TWO_SIDED_95
    center = (correct_count + z**2 / 2) / (count + z**2)
    radius = z * math.sqrt(correct_count * (count - correct_count) / count + z**2 / 4) / (count + z**2)
    return 100 * max(center - radius, 0), 100 * min(center + radius, 1)


def compute_top1(is_correct: Array) -> tuple[float, Interval]:
    correct_count, count = int(is_correct.sum()), len(is_correct)
    return 100 * correct_count / count, compute_wilson_interval(correct_count, count)


def softmax(logits: Array) -> Array:
    exponentials: Array = np.exp(logits - logits.max(-1, keepdims=True))
    exponentials /= exponentials.sum(-1, keepdims=True)
    return exponentials


def compute_kl_divergence(reference: Array, candidate: Array) -> float:
    p, q = (softmax(logits.astype(np.float64)) + 1e-30 for logits in (reference, candidate))
    return float((p * np.log(p / q)).sum(-1).mean())


def compute_expected_drops(reference: Array, candidate: Array) -> Array:
    probabilities = softmax(reference)
    drops: Array = probabilities.max(1) - probabilities[np.arange(len(candidate)), candidate.argmax(1)]
    return drops


def compare_logits(reference: Array, candidate: Array, ground_truth: Array | None) -> MetricComparison:
    reference_classes, classes = reference.argmax(1), candidate.argmax(1)
    if ground_truth is not None:
        return compare_classes(reference_classes, classes, ground_truth, candidate.shape[1])
    # Two pseudo-observations keep a few error-free samples from giving a standard error of zero.
    drops = compute_expected_drops(reference, candidate)
    standard_error = 100 * float(np.append(drops, [0, 1]).std()) / math.sqrt(len(drops) + 2)
    agreement = 100 * float((reference_classes == classes).mean())
    return MetricComparison((), (), agreement, 100 * float(drops.mean()), standard_error)


def compare_classes(reference: Array, candidate: Array, ground_truth: Array, class_count: int) -> MetricComparison:
    """Compare the class indices that `candidate` and `reference` predict, of `class_count`, on `ground_truth`."""
    is_reference_correct, is_correct = reference == ground_truth, candidate == ground_truth
    baseline, recalls = (ClassRecalls(classes, ground_truth, class_count) for classes in (reference, candidate))
    drops = is_reference_correct.astype(float) - is_correct
    rows = zip(recalls.indices.tolist(), recalls.counts.tolist(), recalls.values, baseline.values, strict=True)
    return MetricComparison(
        metrics=(Metric(TOP1, *compute_top1(is_correct)), recalls.balanced_accuracy),
        reference_metrics=(Metric(TOP1, *compute_top1(is_reference_correct)), baseline.balanced_accuracy),
        agreement=100 * float((reference == candidate).mean()),
        drop=100 * float(drops.mean()),
        drop_standard_error=_compute_standard_error(drops, 1),
        secondary_drops=_list_balanced_drops(drops, ground_truth),
        classes=tuple(ClassComparison(*row) for row in rows),
        defects=recalls.find_defects(),
        reference_defects=baseline.find_defects(),
    )


def _list_balanced_drops(drops: Array, ground_truth: Array) -> tuple[Drop, ...]:
    """Empty if the classes have equal counts, where balanced accuracy is top-1."""
    weights = compute_balancing_weights(ground_truth)
    if not np.ptp(weights):
        return ()
    standard_error = _compute_standard_error(weights * drops, weights.max())
    return (Drop(BALANCED_ACCURACY, 100 * float((weights * drops).mean()), standard_error),)


def _compute_standard_error(drops: Array, max_weight: float) -> float:
    """A lost and a gained pseudo-observation keep a few error-free samples from giving a standard error of zero."""
    return 100 * float(np.append(drops, [-max_weight, max_weight]).std()) / math.sqrt(len(drops) + 2)

import numpy as np
import pytest
from scipy import stats

from mobilefit.export.accuracy import compare_accuracy
from mobilefit.tasks.classification.metrics import compute_kl_divergence, compute_wilson_interval, softmax


def compare_synthetic_logits(count, lost=0, gained=0, labelled=True, max_drop=2.0):
    ground_truth = np.zeros(count, int)
    reference, candidate = ground_truth.copy(), ground_truth.copy()
    candidate[:lost], reference[count - gained :] = 1, 1
    logits = 20 * np.eye(3)
    return compare_accuracy(
        logits[reference], logits[candidate], ground_truth if labelled else None, max_drop, "a runtime"
    )


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (10, 10), (1, 1), (450, 600)])
def test_wilson_interval_matches_scipy(hits, count):
    interval = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert compute_wilson_interval(hits, count) == pytest.approx((100 * interval.low, 100 * interval.high), abs=0.01)


def test_drop_is_paired_per_sample():
    accuracy = compare_synthetic_logits(1000, lost=30, gained=10)
    assert (accuracy.top1, accuracy.float_top1, accuracy.agreement, accuracy.drop) == pytest.approx((97, 99, 96, 2))
    assert accuracy.drop_standard_error == pytest.approx(100 * stats.sem([1] * 30 + [-1] * 10 + [0] * 960), rel=0.03)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("count", "lost", "verdict"),
    [(1000, 5, "pass"), (1000, 20, "inconclusive"), (1000, 50, "fail"), (10, 0, "inconclusive"), (1, 1, "fail")],
)
def test_verdict_depends_on_sample_count(count, lost, verdict, labelled):
    assert compare_synthetic_logits(count, lost, labelled=labelled).verdict == verdict


def test_low_agreement_fails_despite_equal_top1():
    accuracy = compare_synthetic_logits(10, lost=3, gained=3, max_drop=100)
    assert (accuracy.drop, accuracy.verdict) == (0, "fail")


def test_unlabelled_drop_is_probability_difference_of_changed_predictions():
    reference, candidate = np.log([[0.6, 0.4], [0.9, 0.1]]), np.log([[0.4, 0.6], [0.8, 0.2]])
    accuracy = compare_accuracy(reference, candidate, None, 2, "")
    assert (accuracy.top1, accuracy.drop) == (None, pytest.approx(10))


def test_divergence_matches_scipy_for_large_logits():
    reference, candidate = np.random.default_rng(0).normal(0, 3, (2, 20, 5))
    expected = stats.entropy(softmax(reference), softmax(candidate), axis=1).mean()
    assert compute_kl_divergence(reference + 1e4, candidate) == pytest.approx(expected)


def test_low_agreement_fails_unless_labels_prove_the_file_better():
    ground_truth = np.arange(200) % 4
    correct, incorrect = np.eye(4)[ground_truth], np.eye(4)[(ground_truth + 1) % 4]
    assert compare_accuracy(incorrect, correct, ground_truth, 1, "").verdict == "pass"
    assert compare_accuracy(incorrect, correct, None, 100, "").verdict == "fail"
    assert compare_accuracy(correct, incorrect, ground_truth, 100, "").verdict == "fail"

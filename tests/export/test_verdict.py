"""The verdict on synthetic predictions: per-class metrics, defects, pooled evidence and error rates."""

import numpy as np
import pytest

from benchmarks import verdicts
from mobilefit.export.accuracy import SelectionDrops, compare_accuracy
from mobilefit.networks.detector import DetectionSpec
from mobilefit.tasks import get_task
from mobilefit.tasks.metrics import Drop

LABELS = ("ok", "defect", "dent")


def compare_classes(reference, candidate, ground_truth, max_drop=5, class_count=3, **options):
    reference, candidate = (10.0 * (np.c_[classes] == np.arange(class_count)) for classes in (reference, candidate))
    return compare_accuracy(reference, candidate, ground_truth, max_drop, "", labels=LABELS, **options)


def compare_lost_samples(count, lost_count, gained_count=0, **options):
    ground_truth = np.arange(count) % 2
    reference, candidate = ground_truth.copy(), ground_truth.copy()
    candidate[:lost_count] ^= 1
    reference[count - gained_count :] ^= 1
    return compare_classes(reference, candidate, ground_truth, **options)


def test_majority_class_predictor_fails_and_names_the_class():
    ground_truth, predictions = np.repeat([0, 1], [60, 3]), np.zeros(63, int)
    accuracy = compare_classes(predictions, predictions, ground_truth, max_drop=100, class_count=2)
    assert (accuracy.verdict, accuracy.top1, accuracy.balanced_accuracy) == ("fail", pytest.approx(95.2, abs=0.1), 50)
    assert [(row.label, row.count, row.value) for row in accuracy.classes] == [("ok", 60, 100), ("defect", 3, 0)]
    assert accuracy.findings[0].message == "The model never predicts the class 'defect' (3 samples)."
    assert accuracy.findings[0].affects_float_model


def test_loss_in_a_rare_class_fails_although_top1_is_within_the_limit():
    ground_truth = np.repeat([0, 1], [950, 50])
    accuracy = compare_classes(ground_truth, np.repeat([0, 1], [970, 30]), ground_truth)
    checks = [(check.metric, check.drop, check.verdict) for check in accuracy.checks]
    assert checks == [("top-1", 2, "pass"), ("balanced accuracy", pytest.approx(20), "fail")]
    assert accuracy.verdict == "fail"


@pytest.mark.parametrize(("rare_count", "verdict"), [(1, "inconclusive"), (2, "inconclusive"), (3, "fail")])
@pytest.mark.parametrize("common_counts", [[60], [30, 30]])
def test_unpredicted_class_never_passes_and_fails_from_three_samples(common_counts, rare_count, verdict):
    counts = [*common_counts, rare_count]
    ground_truth = np.repeat(range(len(counts)), counts)
    predictions = np.where(ground_truth == len(common_counts), 0, ground_truth)
    accuracy = compare_classes(predictions, predictions, ground_truth, is_float_copy=True)
    assert (accuracy.verdict, accuracy.findings[0].cause) == (verdict, "unpredicted_class")


@pytest.mark.parametrize(("count", "top1"), [(300, 0.35), (600, 0.8), (5000, 0.8)])
def test_thousand_class_model_passes_although_it_misses_classes(count, top1):
    rng = np.random.default_rng(0)
    ground_truth, recalls = rng.integers(1000, size=count), rng.beta(6 * top1, 6 * (1 - top1), 1000)
    predictions = np.where(rng.random(count) < recalls[ground_truth], ground_truth, rng.integers(1000, size=count))
    assert set(ground_truth) - set(predictions)
    assert compare_classes(predictions, predictions, ground_truth, class_count=1000).verdict == "pass"


@pytest.mark.parametrize("present_count", [1, 2, 300])
def test_zero_percent_fails_at_any_limit(present_count):
    ground_truth, predictions = np.arange(300) % present_count, np.arange(300) + 500
    accuracy = compare_classes(predictions, predictions, ground_truth, 100, 1000, is_float_copy=True)
    assert accuracy.verdict == "fail" and "chance" in [finding.cause for finding in accuracy.findings]


@pytest.mark.parametrize(("class_count", "count"), [(2, 60), (5, 40), (100, 200)])
def test_random_guesses_never_pass_and_usually_fail(class_count, count):
    ground_truth, guesses = (
        np.arange(count) % class_count,
        np.random.default_rng(0).integers(0, class_count, (60, count)),
    )
    results = [compare_classes(row, row, ground_truth, 100, class_count).verdict for row in guesses]
    assert "pass" not in results and results.count("fail") >= 54


def test_selection_samples_turn_a_large_uncertain_drop_into_a_failure():
    assert compare_lost_samples(40, 9, 3).verdict == "inconclusive"
    accuracy = compare_lost_samples(40, 9, 3, selection=SelectionDrops((Drop("top-1", 12.9, 4.0),), 32))
    assert (accuracy.drop, accuracy.drop_standard_error) == pytest.approx((15, 8.6), abs=0.1)
    assert (accuracy.verdict, accuracy.checks[0].best_estimate) == ("fail", pytest.approx((40 * 15 + 32 * 12.9) / 72))
    assert "best estimate with the 32 selection samples is 14.1, over the limit of 5" in accuracy.findings[0].message


@pytest.mark.parametrize(("count", "lost_count", "verdict"), [(40, 1, "inconclusive"), (400, 60, "fail")])
def test_selection_samples_cannot_improve_a_decision(count, lost_count, verdict):
    selection = SelectionDrops((Drop("top-1", -10, 0.1),), 500)
    assert compare_lost_samples(count, lost_count, selection=selection).verdict == verdict


def test_best_estimate_just_over_the_limit_fails():
    assert [compare_lost_samples(1000, lost_count).verdict for lost_count in (50, 51)] == ["inconclusive", "fail"]


@pytest.mark.parametrize(("lost_count", "gained_count", "verdict"), [(4, 3, "pass"), (6, 3, "fail")])
def test_required_count_decides_the_same_drop(lost_count, gained_count, verdict):
    accuracy = compare_lost_samples(100, lost_count, gained_count, max_drop=2)
    scale = -(-accuracy.required_count // 100)
    assert accuracy.verdict == "inconclusive" and 20 <= scale <= 30
    assert f"About {accuracy.required_count:,} validation samples would decide" in accuracy.explain_inconclusive()[-1]
    assert compare_lost_samples(100 * scale, lost_count * scale, gained_count * scale, max_drop=2).verdict == verdict


def test_float_copy_passes_on_few_samples_only_with_full_agreement():
    results = [compare_lost_samples(20, lost_count, max_drop=0, is_float_copy=True).verdict for lost_count in (0, 1)]
    assert results == ["pass", "inconclusive"]


@pytest.mark.parametrize(("missed_classes", "cause"), [([1], "unpredicted_class"), ([0, 1], "chance")])
def test_detector_fails_for_undetected_classes(missed_classes, cause):
    ground_truth = np.array([[(0, 0, 0.5, 0.4, index % 2, 0)] for index in range(20)], np.float32)
    detections = ground_truth + np.float32([0, 0, 0, 0, 0, 0.9])
    detections[np.isin(ground_truth[:, 0, 4], missed_classes), 0, :4] = 0.6, 0.6, 1, 1
    accuracy = compare_accuracy(detections, detections, ground_truth, 100, "", get_task(DetectionSpec(())))
    assert (accuracy.verdict, accuracy.findings[0].cause, accuracy.classes[1].value) == ("fail", cause, 0)


@pytest.mark.parametrize("size", [40, 200, 2000])
@pytest.mark.parametrize(("scenario", "limit", "disagreement"), [("balanced", 2, 7), ("binary 9:1", 1, 20)])
def test_error_rates_meet_their_bounds(scenario, limit, disagreement, size):
    lossy, lossless = (
        verdicts.simulate_verdicts(verdicts.SCENARIOS[scenario], drop, disagreement, size, limit, 150)
        for drop in (2 * limit, 0)
    )
    assert lossy["pass"] <= 5 and lossless["fail"] <= 10

import numpy as np
import pytest
import torch

from mobilefit.export.accuracy import compare_accuracy
from mobilefit.networks import ops
from mobilefit.networks.detector import DetectionSpec
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.tasks import get_task
from mobilefit.tasks.detection.boxes import stack_rows
from mobilefit.tasks.detection.metrics import CocoEvaluation
from tests import scenes
from tests.export.checks import build_single_op_graph, check_float

TASK = get_task(DetectionSpec(()))
LEFT, RIGHT = (0, 0, 0.5, 0.4), (0.5, 0.6, 1, 1)


def test_coco_evaluation_matches_worked_example():
    ground_truth = stack_rows([np.array([(*LEFT, 0, 0), (*RIGHT, 0, 0)]), np.array([(*LEFT, 1, 0), (*RIGHT, 1, 1)])])
    detections = [[(*LEFT, 0, 0.9), (*LEFT, 0, 0.8), (*RIGHT, 0, 0.7)], [(*RIGHT, 1, 0.9), (0, 0, 0.5, 0.29, 1, 0.5)]]
    evaluation = CocoEvaluation(stack_rows(list(map(np.array, detections))), ground_truth)
    # Class 0 has a duplicate between its hits. Class 1 finds an ignored box, then one at an IoU of 0.725.
    first = (51 * 100 + 50 * 200 / 3) / 101
    assert evaluation.ap50 == pytest.approx({0: first, 1: 100})
    assert (evaluation.map50, evaluation.map) == pytest.approx(((first + 100) / 2, (first + 50) / 2))


def create_detections(count, error_count, seed=0):
    rng = np.random.default_rng(seed)
    ground_truth = np.array([[(*LEFT, label, 0)] for label in rng.integers(2, size=count)], np.float32)
    detections = ground_truth.copy()
    detections[:error_count, 0, :4], detections[:, 0, 5] = RIGHT, rng.uniform(0.5, 1, count)
    return detections, ground_truth


def test_bootstrap_map_matches_evaluation_of_resampled_images():
    detections, ground_truth = create_detections(40, 12)
    draws = (np.repeat(range(40), counts) for counts in np.random.default_rng(0).multinomial(40, [1 / 40] * 40, 3))
    assert CocoEvaluation(detections, ground_truth, 3).resampled_map50 == pytest.approx(
        [CocoEvaluation(detections[d], ground_truth[d]).map50 for d in draws]
    )


@pytest.mark.parametrize(
    ("count", "error_count", "verdict"), [(200, 0, "pass"), (200, 30, "fail"), (5, 0, "inconclusive")]
)
@pytest.mark.parametrize("labelled", [True, False])
def test_detection_verdict_depends_on_drop_and_sample_count(count, error_count, verdict, labelled):
    (reference, ground_truth), (detections, _) = create_detections(count, 0), create_detections(count, error_count)
    accuracy = compare_accuracy(reference, detections, ground_truth if labelled else None, 2, "", TASK)
    assert (accuracy.verdict, accuracy.top1, bool(accuracy.map)) == (verdict, None, labelled)


def test_scores_below_threshold_add_no_divergence():
    reference = np.zeros((1, 500, 5), np.float32)
    reference[0, 1:, 4] = -15
    moved = reference.copy()
    moved[0, 0, 0] = 1
    assert TASK.compute_divergence(reference, reference.clip(min=-6)) == 0 < TASK.compute_divergence(reference, moved)


@pytest.mark.filterwarnings("error")
def test_detector_calibration_handles_partial_probe_batch():
    graph, batches = (
        scenes.build_untrained_detector().graph,
        torch.randn(3, 1, 3, 3, 64, 64, generator=torch.manual_seed(0)),
    )
    ragged, whole = (collect_statistics(graph, batches, 9, probed, task=TASK) for probed in (4, 6))
    assert torch.equal(ragged["boxes"].curvature, whole["boxes"].curvature) and whole["boxes"].curvature.min() > 0


def test_per_anchor_op_matches_across_runtimes():
    check_float(build_single_op_graph(ops.PerAnchor(3), (6, 3, 4), (9, 2, 2), *[(3, 1, 1)] * 4))

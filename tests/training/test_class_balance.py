import math

import numpy as np
import pytest

from mobilefit.networks.fusion import FusionLayer
from mobilefit.search.fusion.heads import FusionHeads, TapFeatures
from mobilefit.search.fusion.objective import ExtractorObjective
from mobilefit.tasks import DEFAULT_TASK
from mobilefit.tasks.classification.objective import ClassificationObjective
from mobilefit.tasks.detection.boxes import stack_rows
from mobilefit.tasks.detection.objective import DetectionObjective
from mobilefit.training.class_balance import compute_class_margins
from mobilefit.training.linear_head import fit_linear_head, get_classifier_node
from mobilefit.training.ridge_probe import RidgeProbe
from mobilefit.training.trainer import TrainingConfig, TrainingState, advance_training
from tests.samples import TINY

IMBALANCED = np.repeat([0, 1], [300, 15])


def sample_features(classes, width, seed):
    """The class means are 3 standard deviations apart, so the best recall of both is 93%."""
    noise = np.random.default_rng(seed).normal(size=(len(classes), width))
    return (noise + classes[:, None] * 3 / math.sqrt(width)).astype(np.float32)


def test_linear_head_recalls_rare_class():
    graph = DEFAULT_TASK.reset_head(TINY.build(32, 2), 2)
    weights = get_classifier_node(fit_linear_head(graph, sample_features(IMBALANCED, 96, 0), IMBALANCED)).weights
    for index in 0, 1:
        logits = sample_features(np.full(500, index), 96, 1) @ weights["weight"][:, :, 0, 0].T + weights["bias"]
        assert (logits.argmax(1) == index).mean() > 0.7


def test_fusion_layers_recall_rare_class():
    features = TapFeatures((sample_features(IMBALANCED, 2, 0),), (0,), IMBALANCED, 2, len(IMBALANCED))
    heads = FusionHeads([(FusionLayer((0,), "relu", 8),)], features, seed=0).train(100)
    for index in 0, 1:
        assert (heads.compute_logits([sample_features(np.full(500, index), 2, 1)])[0].argmax(1) == index).mean() > 0.7


@pytest.mark.parametrize(
    "objective", [ClassificationObjective(None, 315, IMBALANCED), ExtractorObjective(None, 315, IMBALANCED, None)]
)
def test_training_draws_classes_equally_often(tiny_network, objective, monkeypatch):
    recorded = []

    def record_indices(_, step):
        recorded.extend(step.indices)
        return sum(weight.sum() for weight in step.model.get_muon_parameters())

    monkeypatch.setattr(type(objective), "compute_loss", record_indices)
    advance_training(objective, TrainingState(tiny_network), TrainingConfig(3, 315, 1e-3, False, False, 0), math.inf)
    assert IMBALANCED[recorded].mean() == pytest.approx(0.5, abs=0.01)


def test_margin_grows_with_rarity_and_vanishes_with_many_samples():
    assert compute_class_margins(IMBALANCED, 3).tolist() == pytest.approx([0, 3, 0], abs=0.01)
    assert compute_class_margins(IMBALANCED.repeat(100), 2).tolist() == pytest.approx([0, 0.3], abs=0.01)


def test_detector_repeats_images_with_rare_class():
    common, rare = [0, 0, 1, 1, 0, 0], [0, 0, 1, 1, 1, 0]
    ground_truth = stack_rows([np.array(rows) for rows in ([common, rare], [common] * 5, [common], [common], [])])
    assert DetectionObjective(None, 5, ground_truth).sample_weights.tolist() == [2, 1, 1, 1, 1]


def test_probe_prediction_ignores_own_label():
    classes = np.arange(200) % 2
    noise = np.random.default_rng(0).normal(size=(200, 500))
    assert (RidgeProbe(noise, classes).predict_left_out(noise).argmax(1) == classes).mean() < 0.6
    features = sample_features(classes, 8, 0)
    assert (RidgeProbe(features, classes).predict_left_out(features).argmax(1) == classes).mean() > 0.8

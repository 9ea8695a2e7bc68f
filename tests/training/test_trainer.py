import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from mobilefit.data.images import load_batch
from mobilefit.data.sample_stores import ImageStore
from mobilefit.tasks.classification.objective import ClassificationObjective
from mobilefit.training.augmentation import CenterCropStore, remove_crop
from mobilefit.training.executor import Executor, preprocess_images
from mobilefit.training.muon import Muon
from mobilefit.training.torch_runtime import select_device
from mobilefit.training.trainable import TrainableGraph
from mobilefit.training.trainer import TrainingConfig, TrainingState, advance_training
from tests.samples import CLASSES, PREPROCESS

CONFIG = TrainingConfig(steps=12, batch_size=16, learning_rate=1e-3, from_scratch=False, horizontal_flip=True, seed=0)


@pytest.fixture(scope="module")
def paths(image_directory):
    return sorted(image_directory.glob("train/*/*.png"))[::3]


@pytest.fixture(scope="module")
def objective(paths, tiny_network):
    ground_truth = np.array([CLASSES.index(path.parent.name) for path in paths])
    return ClassificationObjective(ImageStore(paths, remove_crop(PREPROCESS)), len(paths), ground_truth, tiny_network)


def test_center_crop_store_matches_inference_preprocessing(paths, objective):
    actual = CenterCropStore(objective.images, PREPROCESS).load(range(len(paths)))
    assert np.abs(actual.astype(int) - load_batch(paths, PREPROCESS)).mean() < 1


def test_folded_norms_change_neither_outputs_nor_the_stored_graph(tiny_network, paths):
    images = preprocess_images(load_batch(paths[:8], PREPROCESS), PREPROCESS)
    model = TrainableGraph(tiny_network.graph, torch.device("cpu"), update_batch_norms=False).eval()
    torch.testing.assert_close(model(images), Executor(tiny_network.graph)(images), atol=1e-3, rtol=1e-3)
    assert model.to_graph().fingerprint == tiny_network.graph.fingerprint


def test_trainable_graph_gradients_match_executor(tiny_network, paths):
    def compute_gradient(model):
        images = preprocess_images(load_batch(paths[:8], PREPROCESS), PREPROCESS).requires_grad_()
        return torch.autograd.grad(model(images)[0].square().sum(), images)[0]

    actual = compute_gradient(TrainableGraph(tiny_network.graph, torch.device("cpu"), update_batch_norms=False).eval())
    expected = compute_gradient(Executor(tiny_network.graph))
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.skipif(select_device().type != "cpu", reason="GPU kernels do not repeat bit for bit")
@pytest.mark.parametrize("config", [CONFIG, replace(CONFIG, echoes=True)])
def test_training_depends_on_seed_but_not_on_segment_boundaries(tiny_network, objective, config):
    uninterrupted, resumed, segment_count = (
        advance_training(objective, TrainingState(tiny_network), config, math.inf),
        TrainingState(tiny_network),
        0,
    )
    while not resumed.is_done:
        resumed, segment_count = advance_training(objective, resumed, config, 1e-9), segment_count + 1
    assert (segment_count, resumed.steps_done) == (3, 12)
    assert resumed.network.fingerprint == uninterrupted.network.fingerprint != tiny_network.fingerprint
    other = advance_training(objective, TrainingState(tiny_network), replace(config, seed=1), math.inf)
    assert other.network.fingerprint != uninterrupted.network.fingerprint


def test_training_compresses_schedule_when_time_is_short(tiny_network, objective):
    state = advance_training(
        objective, TrainingState(tiny_network), replace(CONFIG, steps=10_000), math.inf, remaining_s=0
    )
    assert state.is_done
    assert state.steps_done == 5


def test_training_leaves_frozen_layers_unchanged(tiny_network, objective):
    frozen = frozenset(node.name for node in tiny_network.graph.nodes if node.stage != "head")
    graph = advance_training(
        objective, TrainingState(tiny_network), replace(CONFIG, steps=2, frozen=frozen), math.inf
    ).network.graph
    for node in tiny_network.graph.nodes:
        is_unchanged = all(
            np.array_equal(weight, graph[node.name].weights[role]) for role, weight in node.weights.items()
        )
        assert is_unchanged == (node.name in frozen or not node.weights)


def test_student_cycles_resolutions_while_teacher_keeps_its_own(tiny_network, objective, monkeypatch):
    recorded, forward = [], TrainableGraph.forward
    monkeypatch.setattr(
        TrainableGraph, "forward", lambda m, x, **kwargs: recorded.append(x.shape[2]) or forward(m, x, **kwargs)
    )
    config = replace(CONFIG, steps=3, resolutions=(48, 32), teacher_resolution=40)
    assert (
        advance_training(objective, TrainingState(tiny_network), config, math.inf).network.preprocess
        == tiny_network.preprocess
    )
    assert recorded == [40, 48, 40, 32, 40, 48]


def test_echo_flips_batch_and_reuses_teacher_outputs(tiny_network, objective, monkeypatch):
    recorded, forward = {True: [], False: []}, TrainableGraph.forward
    monkeypatch.setattr(
        TrainableGraph, "forward", lambda m, x, **kwargs: recorded[m.training].append(x) or forward(m, x, **kwargs)
    )
    advance_training(objective, TrainingState(tiny_network), replace(CONFIG, steps=16, echoes=True), math.inf)
    students, teachers = (torch.cat(recorded[is_training]) for is_training in (True, False))
    assert torch.equal(students, torch.cat([teachers, teachers.flip(3)]))


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (700, 900)])
def test_muon_step_descends_with_relative_norm_of_learning_rate(shape):
    weight = torch.randn(*shape, 1, 1, generator=torch.Generator().manual_seed(0))
    optimizer, before = Muon([weight], peak_lr=0.01), weight.detach().clone()
    optimizer.param_groups[0]["lr"], weight.grad = 0.01, 1000 * before.flip(0)
    optimizer.step()
    assert float((before - weight.detach()).norm() / before.norm()) == pytest.approx(0.01, rel=0.25)
    assert torch.cosine_similarity((before - weight).flatten(), weight.grad.flatten(), 0) > 0.9


def test_training_samples_every_index_once_per_epoch(tiny_network):
    recorded = []

    class RecordingObjective:
        sample_count, sample_weights, teacher = 100, None, None

        def compute_loss(self, step):
            recorded.extend(step.indices)
            return sum(weight.sum() for weight in step.model.get_muon_parameters())

    advance_training(RecordingObjective(), TrainingState(tiny_network), replace(CONFIG, steps=25), math.inf)
    assert all(sorted(recorded[start : start + 100]) == list(range(100)) for start in range(0, 400, 100))
    assert recorded[:100] != recorded[100:200]

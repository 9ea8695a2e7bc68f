import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from mobilefit.data.datasets import open_dataset
from mobilefit.data.sample_stores import ImageStore
from mobilefit.deploy.heads import reset_classes, reset_head_for_dataset
from mobilefit.pruning.flips import find_unflipped_classes
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.tasks import get_task
from mobilefit.tasks.detection.boxes import stack_rows
from mobilefit.training.trainable import TrainableGraph
from mobilefit.training.trainer import TrainingConfig, TrainingState, advance_training
from tests import scenes
from tests.samples import PREPROCESS

ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)])
SHAPES = {
    "down": ARROW[:, ::-1],
    "left": -ARROW,
    "right": ARROW,
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "up": -ARROW[:, ::-1],
}


def draw_shape(name, rng):
    image = Image.new("RGB", (48, 48), tuple(rng.integers(170, 256, 3)))
    points = SHAPES[name] * rng.uniform(10, 16) + rng.uniform(20, 28, 2)
    ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=tuple(rng.integers(0, 110, 3)))
    return image


def test_only_classes_that_face_left_or_right_are_unflipped(tiny_network):
    rng = np.random.default_rng(0)
    for name in SHAPES:
        Path("shapes", name).mkdir(parents=True)
        for index in range(20):
            draw_shape(name, rng).save(f"shapes/{name}/{index}.png")
    dataset = open_dataset(Path("shapes"))
    network = reset_head_for_dataset(tiny_network, dataset)  # Its zero weights cannot tell the classes apart.
    split = TrainingSplit.from_dataset(dataset, network, 0, fast=False, seed=0)
    assert {network.labels[index] for index in find_unflipped_classes(split, network)} == {"left", "right"}


def test_detector_classes_are_tested_inside_their_boxes():
    rng, network = np.random.default_rng(0), reset_classes(scenes.build_untrained_detector(), 2, ("square", "left"))
    rows = [np.hstack([draw_shape("square", rng), draw_shape("left", rng)]) for _ in range(16)]
    images = ImageStore.from_pixels(
        np.pad(rows, ((0, 0), (0, 48), (0, 0), (0, 0))), replace(network.preprocess, size=96)
    )
    ground_truth = stack_rows([np.array([[0, 0, 0.5, 0.5, 0, 0], [0, 0.5, 0.5, 1, 1, 0]])] * 16)
    split = TrainingSplit(images, range(16), range(0), ground_truth, False, get_task(network))
    assert find_unflipped_classes(split, network) == {1}


def test_unlabelled_images_are_tested_by_predicted_class(evaluator):
    """The stripes of classes 1 and 3 are diagonal, and those of 0 and 2 are vertical and horizontal."""
    split = replace(evaluator.training_split, ground_truth=None)
    assert find_unflipped_classes(split, evaluator.original) == {1, 3}


@pytest.mark.parametrize("has_teacher", [False, True])
def test_training_never_flips_unflipped_classes(tiny_network, monkeypatch, has_teacher):
    recorded, forward = [], TrainableGraph.forward
    monkeypatch.setattr(TrainableGraph, "forward", lambda m, x, **kwargs: recorded.append(x) or forward(m, x, **kwargs))
    pixels, ground_truth = np.zeros((16, 32, 32, 3), np.uint8), np.arange(16) % 2
    pixels[..., 0] = np.arange(32) * 8  # Red rises to the right, and green encodes the class.
    pixels[..., 1] = 255 * ground_truth[:, None, None]
    objective = get_task(tiny_network).create_objective(ImageStore.from_pixels(pixels, PREPROCESS), 16, ground_truth)
    objective = replace(objective, teacher=tiny_network if has_teacher else None, unflipped_classes=frozenset({1}))
    config = TrainingConfig(10, 16, 1e-3, from_scratch=False, horizontal_flip=True, seed=0, echoes=has_teacher)
    advance_training(objective, TrainingState(tiny_network), config, math.inf)
    rows = torch.cat(recorded)[:, :, 0]
    is_class_1, slopes = rows[:, 1] > 0, rows[:, 0].diff()
    is_flipped = slopes < -1e-3
    # CutMix leaves a step between two images, so a flip is a negative slope at three pixels in a row.
    is_flipped = is_flipped[:, :-2] & is_flipped[:, 1:-1] & is_flipped[:, 2:]
    assert not is_flipped[is_class_1[:, 1:-2]].any()
    assert is_flipped[~is_class_1[:, 1:-2]].float().mean() > 0.2

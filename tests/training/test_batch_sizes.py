import math
from dataclasses import replace

import numpy as np
import pytest

from mobilefit.data.sample_stores import ImageStore
from mobilefit.pruning.reconstruction import ParentActivations
from mobilefit.tasks import DEFAULT_TASK
from mobilefit.training.batch_sizes import compute_batch_size
from mobilefit.training.trainer import TrainingConfig, TrainingState, advance_training

CONFIG = TrainingConfig(steps=1, batch_size=32, learning_rate=1e-3, from_scratch=False, horizontal_flip=False, seed=0)


class BatchSizeProbe(ImageStore):
    """Reports the size of the first batch without allocating it."""

    def load(self, indices):
        raise MemoryError(f"{len(indices)} images")


@pytest.mark.parametrize(("resolution", "forward", "backward", "training"), [(32, 16, 8, 32), (1024, 1, 1, 3)])
def test_batches_shrink_at_high_resolution(tiny_network, resolution, forward, backward, training):
    network = tiny_network.set_resolution(resolution)
    images = BatchSizeProbe([], network.preprocess)
    assert compute_batch_size(network.graph) == backward
    with pytest.raises(MemoryError, match=f"^{forward} images"):
        ParentActivations(network.graph, images, range(64))
    objective = DEFAULT_TASK.create_objective(images, 64, np.arange(64) % 4)
    with pytest.raises(MemoryError, match=f"^{training} images"):
        advance_training(objective, TrainingState(network), CONFIG, math.inf)


def test_sharded_batch_accumulates_same_gradient(tiny_network, evaluator):
    objective = evaluator.training_split.objective
    nodes = [
        replace(node, op=replace(node.op, rate=0.0))
        for node in tiny_network.graph.nodes
        if node.name.endswith("dropout")
    ]
    state = TrainingState(replace(tiny_network, graph=tiny_network.graph.replace_nodes(nodes)))
    whole, sharded = (
        advance_training(objective, state, replace(CONFIG, steps=4, max_activation_elements=limit), math.inf)
        for limit in (10**9, 10**6)
    )
    assert sharded.loss == pytest.approx(whole.loss, rel=0.03)

"""The training hyperparameters of each phase, derived from the training split and its task."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from mobilefit.networks.graph import Graph
from mobilefit.networks.network import Network
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.tasks.base import PhaseConfig, TrainingPhase
from mobilefit.training.trainer import TrainingConfig

_MIN_BATCH_SIZE_PER_PROCESS = 16
_FROM_SCRATCH = PhaseConfig(32, 3e-3, 100_000, (30, 100))
_FROZEN_MAC_FRACTION, _MIN_IMAGES_TO_UNFREEZE = 0.38, 10_000
# On a log scale, from a network's own resolution (0) to the lowest that the search may select (1).
_RESOLUTION_CYCLE = (0, 0.8, 0.33, 0, 0.55, 1)


def _create_config(
    phase: PhaseConfig, split: TrainingSplit, horizontal_flip: bool, seed: int, epochs: float | None
) -> TrainingConfig:
    image_count, (min_epochs, max_epochs) = len(split.train_indices), phase.epoch_range
    epochs = epochs or min(max_epochs, max(min_epochs, phase.sample_count / image_count))
    steps = max(1, math.ceil(epochs * image_count / phase.batch_size))
    echoes = phase.allows_echoing and horizontal_flip and epochs >= 2  # One epoch would skip half of the images.
    return TrainingConfig(steps, phase.batch_size, phase.learning_rate, False, horizontal_flip, seed, echoes=echoes)


def count_epochs(config: TrainingConfig, split: TrainingSplit, steps: int) -> float:
    return round(steps * config.batch_size / len(split.train_indices), 1)


def create_fine_tuning_config(
    network: Network,
    split: TrainingSplit,
    horizontal_flip: bool,
    seed: int,
    epochs: float | None = None,
    phase: TrainingPhase = "fine_tuning",
) -> TrainingConfig:
    """For a pretrained network with a fitted head."""
    frozen = _find_early_layers(network.graph) if len(split.train_indices) < _MIN_IMAGES_TO_UNFREEZE else frozenset()
    config = _create_config(split.task.get_training_config(phase, network), split, horizontal_flip, seed, epochs)
    return replace(config, frozen=frozen)


def create_multi_resolution_config(
    network: Network, split: TrainingSplit, horizontal_flip: bool, seed: int, resolutions: Sequence[int]
) -> TrainingConfig:
    """For a parent, so that it predicts the trained accuracy at all `resolutions` and can teach at the lower ones."""
    if len(resolutions) == 1:
        return create_fine_tuning_config(network, split, horizontal_flip, seed)
    requested = (resolutions[0] * (resolutions[-1] / resolutions[0]) ** position for position in _RESOLUTION_CYCLE)
    config = create_fine_tuning_config(network, split, horizontal_flip, seed, phase="multi_resolution")
    return replace(
        config, resolutions=tuple(find_nearest_resolution(resolutions, resolution) for resolution in requested)
    )


def find_nearest_resolution(resolutions: Sequence[int], requested: float) -> int:
    return min(resolutions, key=lambda resolution: abs(resolution - requested))


def create_from_scratch_config(
    split: TrainingSplit, horizontal_flip: bool, seed: int, epochs: float | None = None
) -> TrainingConfig:
    return replace(_create_config(_FROM_SCRATCH, split, horizontal_flip, seed, epochs), from_scratch=True)


def create_recovery_config(
    network: Network,
    divergence: float,
    split: TrainingSplit,
    horizontal_flip: bool,
    seed: int,
    epochs: float | None = None,
) -> TrainingConfig:
    """For a pruned `network` whose outputs differ from the original's by `divergence`."""
    return _create_config(
        split.task.get_training_config("recovery", network, divergence), split, horizontal_flip, seed, epochs
    )


def _find_early_layers(graph: Graph) -> frozenset[str]:
    """A few images cannot improve their edge and texture filters, and their large feature maps dominate the time."""
    cumulative_macs = zip(graph.nodes, accumulate(map(graph.count_macs, graph.nodes)), strict=True)
    return frozenset(node.name for node, macs in cumulative_macs if macs <= _FROZEN_MAC_FRACTION * graph.macs)


def scale_to_processes(config: TrainingConfig, process_count: int) -> TrainingConfig:
    """Take fewer, larger steps where needed, so that every process has enough images for its batch norms."""
    batch_multiplier = math.ceil(
        process_count * min(_MIN_BATCH_SIZE_PER_PROCESS, config.batch_size) / config.batch_size
    )
    steps = math.ceil(config.steps / batch_multiplier)
    learning_rate = config.learning_rate * math.sqrt(batch_multiplier)
    return replace(config, batch_size=config.batch_size * batch_multiplier, steps=steps, learning_rate=learning_rate)

"""The objective for untrained extractors: an auxiliary classifier on every tap, and a joint one on the deepest taps.

Deep supervision makes early taps informative. The joint loss teaches features that predict the label only together.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mobilefit.data.modalities import ModalityKind
from mobilefit.data.sample_stores import PairedStore
from mobilefit.networks.builder import Builder, randomize_weights
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.ops import Concat, Flatten, Input
from mobilefit.training.class_balance import compute_balancing_weights
from mobilefit.training.objectives import TrainingStep

_JOINT_WIDTH = 128
_LABEL_SMOOTHING = 0.1
# As fractions of the height or width.
_MAX_IMAGE_SHIFT, _MAX_TIME_SHIFT, _MAX_MASK = 0.04, 0.15, 0.2
_MAX_GAIN = 0.4


def add_training_heads(taps: Graph, deepest: Sequence[str], frozen_width: int, class_count: int) -> Graph:
    """Add classifiers to `taps`. The last output is the joint one, on `deepest` and `frozen_width` frozen features."""
    builder = Builder.from_graph(taps)

    def add_classifier(name: str, source: str) -> str:
        dense = builder.add_dense(f"{name}.classifier", source, class_count)
        return builder.add_node(f"{name}.logits", Flatten(), dense)

    outputs = [add_classifier(name, name) for name in taps.outputs]
    frozen = [builder.add_node(".given", Input((frozen_width, 1, 1)))] if frozen_width else []
    joint = builder.add_dense(".joint", builder.add_node(".joined", Concat(), *deepest, *frozen), _JOINT_WIDTH)
    graph = builder.to_graph(*outputs, add_classifier(".joint", builder.add_activation(joint, "relu")))
    return randomize_weights(graph).replace_nodes(taps.nodes)


@dataclass(frozen=True)
class ExtractorObjective:
    samples: PairedStore
    sample_count: int
    ground_truth: Array
    frozen_features: Array
    """The pretrained extractors' features, as (samples, features). It may have no columns."""
    teacher: None = None

    @property
    def sample_weights(self) -> Array:
        return compute_balancing_weights(self.ground_truth[: self.sample_count])

    def compute_loss(self, step: TrainingStep) -> Tensor:
        records = self.samples.load(step.indices)
        inputs = [
            _augment_batch(member.kind, member.recipe.normalize(records[member.name]), step.rng)
            for member in self.samples.input_transform.members
            if member.name in step.model.graph.inputs
        ]
        frozen = [self.frozen_features[step.indices][:, :, None, None]] * bool(self.frozen_features.shape[1])
        step.seed_dropout()
        labels = torch.from_numpy(self.ground_truth[step.indices]).to(step.device)
        outputs = step.run_model(step.model, [*inputs, *frozen])
        *auxiliary, joint = (F.cross_entropy(logits, labels, label_smoothing=_LABEL_SMOOTHING) for logits in outputs)
        return joint + len(inputs) * torch.stack(auxiliary).mean()


def _augment_batch(kind: ModalityKind, batch: Array, rng: np.random.Generator) -> Array:
    """Apply a random shift to images, and SpecAugment-style time shift, gain and masking to spectrograms."""
    if kind == "vector":
        return batch
    count, _, *sizes = batch.shape
    max_shifts, coordinates = (_MAX_IMAGE_SHIFT,) * 2 if kind == "image" else (0, _MAX_TIME_SHIFT), []
    for size, max_shift in zip(sizes, max_shifts, strict=True):
        shifts = np.rint(rng.uniform(-max_shift, max_shift, (count, 1)) * size).astype(int)
        coordinates.append((np.arange(size) + shifts).clip(0, size - 1))
    sample_indices, (rows, columns) = np.arange(count)[:, None, None], coordinates
    augmented: Array = batch.transpose(0, 2, 3, 1)[sample_indices, rows[:, :, None], columns[:, None]]
    if kind == "audio":
        augmented += rng.uniform(-_MAX_GAIN, _MAX_GAIN, (count, 1, 1, 1)).astype(np.float32)
        bands, frames = (
            np.abs(np.linspace(0, 1, size) - rng.random((count, 1))) > rng.uniform(0, _MAX_MASK / 2, (count, 1))
            for size in sizes
        )
        augmented *= (bands[:, :, None] & frames[:, None])[..., None]
    return augmented.transpose(0, 3, 1, 2)

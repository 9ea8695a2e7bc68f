"""The interface between the training loop and a loss: hyperparameters, one step's state, and objectives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from mobilefit.data.preprocess import Preprocess
from mobilefit.data.sample_stores import ImageStore
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.training.executor import ForwardHook
from mobilefit.training.trainable import TrainableGraph

_ECHO_DELAY = 8


@dataclass(frozen=True)
class TrainingConfig:
    steps: int
    batch_size: int
    learning_rate: float
    from_scratch: bool
    """If False, batch norm statistics are frozen and convolution filters are optimized by Muon."""
    horizontal_flip: bool
    seed: int
    frozen: frozenset[str] = frozenset()
    teacher_features: tuple[int, ...] = ()
    """For feature distillation: the teacher's channel index for each channel of the student's last features."""
    resolutions: tuple[int, ...] = ()
    """Input resolutions that successive batches cycle through. Empty selects the network's own."""
    teacher_resolution: int | None = None
    echoes: bool = False
    """Data echoing: every batch is repeated a few steps later, flipped, to halve the teacher's forward passes."""
    max_activation_elements: int = 700_000_000
    """A batch with more activations runs in shards. This allows 32 images for MobileNetV2 at 224 pixels."""

    def get_batch_index(self, step: int) -> tuple[int, bool]:
        """The index of the batch for `step`, and whether `step` is that batch's echo."""
        if not self.echoes:
            return step, False
        block, offset = divmod(step, _ECHO_DELAY)
        return block // 2 * _ECHO_DELAY + offset, bool(block % 2)


@dataclass(frozen=True)
class TrainingStep:
    index: int
    """The batch index."""
    is_echo: bool
    indices: list[int]
    """The sample indices of this shard of the batch."""
    config: TrainingConfig
    shard: slice
    """A batch is divided among the processes, and within one if its activations would not fit in memory."""
    network: Network
    model: TrainableGraph
    teacher: TrainableGraph | None
    device: torch.device
    autocast_dtype: torch.dtype | None
    teacher_cache: dict[int, tuple[Tensor, Tensor]]
    """The teacher's outputs for this shard by batch index, kept until that batch's echo."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """Seeded identically for every shard."""
        return np.random.default_rng([self.config.seed, self.index])

    @property
    def preprocess(self) -> Preprocess:
        resolutions = self.config.resolutions or (self.network.preprocess.size,)
        return replace(self.network.preprocess, size=resolutions[self.index % len(resolutions)])

    def seed_dropout(self) -> None:
        torch.manual_seed(int(self.rng.integers(2**62)) + 2 * self.shard.start + self.is_echo)

    def run_model(
        self, model: TrainableGraph, inputs: Sequence[Array], visit: ForwardHook | None = None
    ) -> list[Tensor]:
        with torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
            outputs = model(*(torch.from_numpy(array).to(self.device) for array in inputs), visit=visit)
        return [output.float() for output in outputs]


@runtime_checkable
class TrainingObjective(Protocol):
    @property
    def sample_count(self) -> int:
        """Training uses the first `sample_count` samples."""

    @property
    def sample_weights(self) -> Array | None:
        """How often each sample is drawn, relative to the others. None draws each once per epoch."""

    @property
    def teacher(self) -> Network | None: ...

    def compute_loss(self, step: TrainingStep) -> Tensor: ...


@dataclass(frozen=True)
class ImageObjective(ABC):
    """The base of each task's objective. It needs `ground_truth`, a `teacher` or both."""

    images: ImageStore
    sample_count: int
    ground_truth: Array | None
    teacher: Network | None = None
    unflipped_classes: frozenset[int] = frozenset()
    """The classes that a horizontal flip changes."""

    @property
    def sample_weights(self) -> Array | None:
        return None

    @abstractmethod
    def compute_loss(self, step: TrainingStep) -> Tensor: ...

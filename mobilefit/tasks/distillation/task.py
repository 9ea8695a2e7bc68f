"""The base of the tasks whose networks keep their heads, and recover from pruning by distillation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from mobilefit.data.datasets import Sample
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.tasks.base import PhaseConfig, SelectionScorer, Task, TrainingPhase
from mobilefit.tasks.inference import ModelRunner, run_image_files
from mobilefit.tasks.metrics import Z_TWO_SIDED_95, SelectionMetrics

if TYPE_CHECKING:
    from torch import Tensor

    from mobilefit.data.sample_stores import ImageStore
    from mobilefit.training.objectives import ImageObjective

_BATCH_SIZE, _LEARNING_RATE = 32, 3e-4
# The learning rate's multiplier after pruning, by divergence. Large steps would move a close student off its teacher.
_RECOVERY_MULTIPLIERS = {0.002: 0.1, 0.04: 0.5, 0.1: 1.5, 2: 5}


@dataclass(frozen=True)
class DistillationScorer(SelectionScorer):
    """The loss is the divergence from the original."""

    task: Task

    def score_outputs(self, outputs: Array, network: Network) -> SelectionMetrics:
        comparison = self.task.compare_predictions(self.original_outputs, outputs, self.ground_truth)
        divergence = self.task.compute_divergence(self.original_outputs, outputs)
        score = comparison.metrics[0].value if comparison.metrics else comparison.agreement
        margin = Z_TWO_SIDED_95 * comparison.drop_standard_error
        interval = max(score - margin, 0), min(score + margin, 100)
        drops = comparison.drops
        drop = max(drops, key=lambda drop: drop.points)
        return SelectionMetrics(score, interval, divergence, divergence, drop.points, drop.standard_error, drops)


class DistillationTask(Task):
    """Its predictions are its raw outputs. Class directories are not its labels, unless a subclass reads them."""

    trains_on_labels = False
    min_class_count = 2
    head_regression_sample_count = 1024
    quantizers: ClassVar[tuple[str, ...]] = ("mobilefit", "nncf")

    def encode_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array:
        raise self._create_label_error()

    def encode_known_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array | None:
        return None

    def reset_head(self, *arguments: object, **keywords: object):  # type: ignore[no-untyped-def]
        raise self._create_label_error()

    def fit_head(self, *arguments: object, **keywords: object):  # type: ignore[no-untyped-def]
        raise self._create_label_error()

    def _create_label_error(self) -> MobilefitError:
        return MobilefitError(
            f"A {self.name} head cannot be fitted to labels. Use models with the same outputs, "
            f"or pass {format_option('output_kind', 'classes')} to replace the head with a classifier's."
        )

    def create_scorer(self, original: Network, outputs: Array, ground_truth: Array | None) -> SelectionScorer:
        return DistillationScorer(original, outputs, outputs, ground_truth, self)

    def create_objective(self, images: ImageStore, sample_count: int, ground_truth: Array | None) -> ImageObjective:
        from mobilefit.tasks.distillation.objective import DistillationObjective

        return DistillationObjective(images, sample_count, None, compute_batch_loss=self.compute_batch_loss)

    def compute_batch_loss(self, reference: Tensor, candidate: Tensor) -> Tensor:
        """The distillation loss of the `candidate` outputs on one batch, whose teacher gave `reference`."""
        return self.compute_divergence_loss([reference], [candidate]).mean()

    def get_training_config(self, phase: TrainingPhase, network: Network, divergence: float = 0) -> PhaseConfig:
        if phase != "recovery":
            return PhaseConfig(_BATCH_SIZE, _LEARNING_RATE, 5_000, (2, 10))
        multiplier = float(np.interp(divergence, list(_RECOVERY_MULTIPLIERS), list(_RECOVERY_MULTIPLIERS.values())))
        return PhaseConfig(_BATCH_SIZE, _LEARNING_RATE * multiplier, 24_000, (2, 20))


def run_inputs(model: ModelRunner, inputs: Sequence[str]) -> list[tuple[Path, Array]]:
    """Each image path among the command-line `inputs`, with the outputs of `model` for it."""
    if not inputs:
        raise MobilefitError("Give at least one image.")
    paths = [Path(name).expanduser() for name in inputs]
    return list(zip(paths, run_image_files(model, paths, "Predicting"), strict=True))

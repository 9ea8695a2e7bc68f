"""What `eval` and `predict` pass to a task, and what they get back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mobilefit.data.images import iterate_batches
from mobilefit.data.modalities import Records
from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.graph import Array
from mobilefit.progress import track_progress
from mobilefit.tasks.metrics import Metric

_BATCH_SIZE = 32


class ModelRunner(Protocol):
    """A model file in its runtime."""

    @property
    def labels(self) -> tuple[str, ...]: ...

    @property
    def preprocess(self) -> Preprocess: ...

    def describe_runtime(self) -> str: ...

    def run_batches(self, batches: Iterable[Records], worker_count: int | None = None) -> Array:
        """Each sample's predictions, decoded by the task."""

    def compute_probabilities(self, scores: Array) -> Array | None:
        """None for integer `scores` whose scale the file does not state."""


class Printable(Protocol):
    def format_lines(self) -> Iterable[str]:
        """The text that the CLI prints for this result."""


class Evaluation(Printable, Protocol):
    @property
    def metrics(self) -> tuple[Metric, ...]: ...

    @property
    def failure(self) -> str | None:
        """Why the model is unusable, such as chance-level predictions. None if it has no such defect."""


@dataclass(frozen=True)
class PredictOptions:
    """The options of `predict`. Each task reads those that apply to it."""

    top: int
    min_score: float
    output_directory: Path | None
    force: bool


def run_image_files(model: ModelRunner, paths: Sequence[Path], description: str) -> Array:
    """The predictions of `model` for the images at `paths`, under a progress bar titled `description`."""
    loaded = iterate_batches(paths, model.preprocess, _BATCH_SIZE)
    return model.run_batches(next(loaded) for _ in track_progress(range(0, len(paths), _BATCH_SIZE), description))


def format_unknown_classes(names: Sequence[str]) -> list[str]:
    return [f"Counted as wrong, since the model has no such class: {', '.join(names)}"] if names else []

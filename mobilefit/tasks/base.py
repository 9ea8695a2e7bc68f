"""The interface of a task. Importing a task must not import torch or SciPy: methods import them when called.

"Outputs" are a graph's raw values for each sample, and "predictions" are those after `get_output_decoder`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from mobilefit.data.datasets import Dataset, Sample, open_dataset, open_evaluation_dataset
from mobilefit.data.layouts import find_image_layout
from mobilefit.data.modalities import InputTransform, Records
from mobilefit.data.provenance import EMPTY_PROVENANCE, UNKNOWN_PROVENANCE, Provenance
from mobilefit.data.sample_stores import ImageStore
from mobilefit.data.splits import Layout
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.network import Network
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.tasks.error_analysis import ErrorAnalysis
from mobilefit.tasks.inference import Evaluation, ModelRunner, PredictOptions, Printable
from mobilefit.tasks.metrics import MetricComparison, SelectionMetrics
from mobilefit.tasks.splits import DatasetSplits, covers_classes
from mobilefit.tasks.synthetic_inputs import SampleInput, create_sample_image, create_test_pattern

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from mobilefit.training.objectives import ImageObjective

type GraphRunner = Callable[[Graph, Iterable[Records], InputTransform], Array]
type TrainingPhase = Literal["fine_tuning", "multi_resolution", "recovery"]
type ScoreKind = Literal["logits", "probabilities"]


@dataclass(frozen=True)
class PhaseConfig:
    """A training phase runs for `sample_count` samples, limited to `epoch_range`."""

    batch_size: int
    learning_rate: float
    sample_count: int
    epoch_range: tuple[float, float]
    allows_echoing: bool = False
    """Whether a batch may be repeated, flipped, against the teacher's cached outputs."""


@dataclass(frozen=True)
class Instances:
    """The labelled objects of some samples, one per row."""

    samples: Array
    """Indices into the samples."""
    classes: Array
    boxes: Array
    """(top, left, bottom, right), in fractions of the image."""


@dataclass(frozen=True)
class HeadComparison:
    """Balanced accuracies in percent: of a network's own head, and of a new one by cross-validation."""

    own_score: float
    restricted_score: float
    """Of the own head, if it chooses only among the dataset's classes."""
    new_score: float
    standard_error: float
    """Of `new_score` minus `restricted_score`."""
    image_count: int


@dataclass(frozen=True)
class PostprocessOp:
    """A TFLite custom op that reads the float outputs, with a sigmoid on the class scores, and then `constants`."""

    name: str
    output_shapes: dict[str, list[int]]
    constants: dict[str, Array]
    options: dict[str, Any]


@dataclass(frozen=True)
class SelectionScorer(ABC):
    """Scores networks on the selection split, against its labels and the outputs of the original and the teacher."""

    original: Network
    original_outputs: Array
    teacher_outputs: Array
    ground_truth: Array | None

    @abstractmethod
    def score_outputs(self, outputs: Array, network: Network) -> SelectionMetrics: ...

    def compute_label_loss(self, outputs: Array, network: Network) -> float:
        """The loss by which a teacher is chosen. Requires `ground_truth`."""
        return self.score_outputs(outputs, network).loss


@dataclass(frozen=True)
class Task(ABC):
    """The behavior for one `spec_type`. The defaults suit a network with one image input.

    Snippets come from `python_snippet.jinja` and `kotlin_snippet.jinja` beside the subclass's module, if they exist.
    """

    spec: TaskSpec

    spec_type: ClassVar[type[TaskSpec]]
    name: ClassVar[str]
    metric_key: ClassVar[str]
    """The stored name of the primary metric."""
    scorer_type: ClassVar[type[SelectionScorer]]
    expected_metric: ClassVar[str] = "expected accuracy"
    """What `compute_expected_drops` gives drops in."""
    comparison_group: ClassVar[str] = ""
    """The name of another task with whose models `report` compares this one's."""
    trains_on_labels: ClassVar[bool] = True
    """If False, the head is never replaced, and training needs a teacher."""
    labelling_hint: ClassVar[str] = "Add labels"
    min_class_count: ClassVar[int] = 1
    """A dataset with fewer classes counts as unlabelled."""
    max_downscale: ClassVar[int] = 3
    """The search divides the resolution by at most this."""
    head_regression_sample_count: ClassVar[int] = 0
    """On this many images, a pruned network's linear head is regressed onto the teacher's outputs."""
    calibration_source: ClassVar[str] = "photos"
    """The manifest's noun for calibration samples."""
    quantizers: ClassVar[tuple[str, ...]] = ("mobilefit",)
    target_divergence: ClassVar[float] = 0.008
    """Below this divergence from the float model, int8 distillation gains nothing."""

    # The kind of output

    def identify_outputs(
        self, network: Network, samples: Sequence[Sample], compute_outputs: Callable[[], Array], is_required: bool
    ) -> Network:
        """`network` with the task that `compute_outputs`, its outputs on `samples`, shows if it was unknown.

        Raises MobilefitError if it stays unknown and `is_required`.
        """
        return network

    def identify_for_training(self, network: Network, dataset: Dataset) -> Network:
        """`network` with the task that it is trained for on `dataset`. Raises MobilefitError if that is unknown."""
        return network

    def get_class_names(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        """The name of each class index in the ground truth and the metrics of a network with `labels`."""
        return labels

    # Datasets

    def find_layout(self, path: Path, /) -> Layout:
        """The files at `path` with their labels, by split."""
        return find_image_layout(path)

    def open_dataset(self, path: Path, seed: int, provenance: Provenance = EMPTY_PROVENANCE) -> Dataset:
        """The dataset at `path`, split by `seed`, with no validation sample that `provenance` was trained on."""
        return open_dataset(path, seed, provenance, self.find_layout)

    def open_evaluation_dataset(self, path: Path, provenance: Provenance = UNKNOWN_PROVENANCE) -> Dataset:
        """The validation split at `path`, or else all its samples, less those that `provenance` was trained on."""
        return open_evaluation_dataset(path, provenance, self.find_layout)

    def open_splits(self, network: Network, path: Path, seed: int) -> DatasetSplits:
        """The dataset at `path`, split by `seed` and decoded for exporting `network`."""
        network.require_preprocess()
        dataset = self.open_dataset(path, seed, network.provenance)
        if network.has_backbone:
            self.validate_dataset(dataset, network)
        return DatasetSplits.from_dataset(dataset, network, seed)

    def validate_dataset(self, dataset: Dataset, network: Network) -> None:  # noqa: B027
        """Raise MobilefitError if `network` cannot be trained on `dataset`."""

    def adapt_dataset(self, dataset: Dataset, labels: tuple[str, ...], seed: int) -> Dataset:
        """`dataset`, opened with `seed` for another model, for comparing one with `labels`. Raises MobilefitError."""
        return dataset

    @abstractmethod
    def encode_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array:
        """The ground truth of `samples`, with classes as indices into `labels`."""

    def encode_known_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array | None:
        """`encode_labels`, or None unless `labels` has every class of `samples`."""
        return self.encode_labels(samples, labels) if covers_classes(labels, samples) else None

    def list_instances(self, ground_truth: Array) -> Instances:
        """By default, each sample is one instance that fills its image."""
        return Instances(np.arange(len(ground_truth)), ground_truth, np.tile([0, 0, 1, 1], (len(ground_truth), 1)))

    # Training

    @abstractmethod
    def reset_head(self, graph: Graph, class_count: int) -> Graph:
        """`graph` with an untrained head for `class_count` classes."""

    @abstractmethod
    def fit_head(
        self, network: Network, images: ImageStore, ground_truth: Array, sample_count: int, run_graph: GraphRunner
    ) -> Network:
        """Fit the head of `network` to `ground_truth` on the first `sample_count` `images`, using `run_graph`."""

    def compare_heads(
        self, network: Network, images: ImageStore, ground_truth: Array, run_graph: GraphRunner
    ) -> HeadComparison | None:
        """Score the head of `network` and a new one on `images` and `ground_truth`. None if a fit is too expensive."""
        return None

    @abstractmethod
    def create_objective(self, images: ImageStore, sample_count: int, ground_truth: Array | None) -> ImageObjective:
        """The loss on the first `sample_count` `images`. Without `ground_truth` it needs a teacher."""

    @abstractmethod
    def get_training_config(self, phase: TrainingPhase, network: Network, divergence: float = 0) -> PhaseConfig:
        """The hyperparameters of `phase` for `network`, whose pruning caused `divergence`."""

    def flip_predictions(self, predictions: Array) -> Array:
        """Map `predictions` for horizontally flipped images back to the unflipped images."""
        return predictions

    def create_pseudo_labels(self, predictions: Array, /) -> Array | None:
        """Ground truth from a teacher's `predictions`, or None if they have no classes."""
        return None

    # Metrics

    def create_scorer(self, original: Network, outputs: Array, ground_truth: Array | None) -> SelectionScorer:
        """The scorer for a selection split with `ground_truth`, on which `original` gave `outputs`."""
        return self.scorer_type(original, outputs, outputs, ground_truth)

    def calibrate_outputs(self, compute_outputs: Callable[[], Array]) -> Self:
        """The task with any statistics of `compute_outputs()`, on typical samples, that its loss and its probe need."""
        return self

    def get_output_decoder(self) -> Callable[[list[Array]], Array] | None:
        """Maps one sample's output tensors to its predictions. None selects the flattened score tensor."""
        return None

    @abstractmethod
    def compare_predictions(self, reference: Array, candidate: Array, ground_truth: Array | None) -> MetricComparison:
        """The metrics of the `candidate` and `reference` predictions on `ground_truth`, and the drop between them."""

    @abstractmethod
    def compute_divergence(self, reference: Array, candidate: Array) -> float:
        """The mean KL divergence of the `candidate` outputs from the `reference` outputs."""

    @abstractmethod
    def compute_expected_drops(self, reference: Array, candidate: Array) -> Array:
        """Per sample, the accuracy (0 to 1) that the `candidate` outputs lose if `reference` is calibrated."""

    @abstractmethod
    def compute_divergence_loss(self, reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
        """Per sample, a differentiable divergence of the `candidate` output tensors from the `reference` ones."""

    @abstractmethod
    def sample_curvature_probe(self, outputs: Sequence[Tensor], generator: Generator) -> Tensor:
        """A random scalar whose expected squared gradient is the curvature of `compute_divergence_loss`.

        An error of variance v in an element then adds about v * gradient^2 / 2 to the divergence.
        """

    def analyze_errors(
        self,
        samples: Sequence[Sample],
        labels: Sequence[str],
        ground_truth: Array | None,
        reference: Array,
        candidate: Array,
    ) -> ErrorAnalysis | None:
        """Compare the `candidate` and `reference` predictions on `ground_truth`, by `labels` and on `samples`."""
        return None

    # Export

    def compute_output_range(self, outputs: Tensor) -> tuple[float, float]:
        """The int8 range of an output vector, from its `outputs` on the calibration samples."""
        return float(outputs.min()), float(outputs.max())

    def find_output_scaling(self, compute_outputs: Callable[[], Array], max_drop: float) -> tuple[Array, Array] | None:
        """The means and standard deviations of `compute_outputs()`, if one int8 scale costs over `max_drop` points."""
        return None

    def normalize_outputs(self, outputs: Array, reference: Array) -> Array:
        """`outputs` in a form that correlates with that of `reference` unless the model is broken."""
        return outputs

    def get_logit_floors(self, graph: Graph) -> dict[str, float]:
        """By output name, the value below which an int8 range need not resolve that output."""
        return {}

    def compute_synthesis_loss(self, outputs: Tensor, labels: Tensor) -> Tensor | float:
        """The term that steers a synthetic calibration image's first `outputs` tensor to its random `labels`."""
        return 0.0

    def require_synthetic_calibration(self, network: Network) -> None:
        """Raise MobilefitError if `network` cannot be calibrated without data."""
        network.require_preprocess()

    def create_check_records(self, network: Network, sample_count: int) -> Records:
        """`sample_count` synthetic samples, on which a written file of `network` is checked."""
        return create_test_pattern(network.preprocess.size, sample_count)

    def create_sample_input(self, network: Network) -> SampleInput:
        return create_sample_image(network.preprocess, network.knows_preprocess)

    def get_score_kind(self, graph: Graph) -> ScoreKind | None:
        """What the output holds if it is one vector of class scores, and otherwise None."""
        return None

    def get_output_labels(self, network: Network) -> tuple[str, ...]:
        """The labels that are embedded in a file and that snippets print."""
        return network.labels

    def build_metadata(self, outputs: list[Array]) -> dict[str, Any]:
        """Additional manifest fields for a file that returned `outputs`."""
        return {}

    def list_top_predictions(self, network: Network, outputs: list[Array], count: int) -> list[dict[str, Any]] | None:
        """The `count` best predictions in the `outputs` of `network`, as manifest fields with a class "index"."""
        return None

    def get_snippet_variables(self, network: Network) -> dict[str, Any]:
        return {}

    def get_postprocess_op(self, network: Network) -> PostprocessOp:
        raise MobilefitError(
            f"{format_option('postprocess', True)} adds TFLite's detection op, "
            f"so it needs a detector and {format_option('format', 'tflite')}."
        )

    # Written files

    def accepts_output_sizes(self, sizes: list[int | None], label_count: int) -> bool:
        """Whether a file with `label_count` labels can have output tensors of `sizes` elements per sample."""
        return sizes == [math.prod(shape) for shape in self.spec.get_output_shapes(label_count)]

    @abstractmethod
    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> Evaluation:
        """The result of `eval`: the metrics of `model` on the validation split of `dataset`."""

    @abstractmethod
    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[Printable, ...]:
        """The result of `predict`: the predictions of `model` for the command-line `inputs`, under `options`."""

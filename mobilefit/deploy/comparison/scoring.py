"""Evaluation on the comparison's dataset."""

from dataclasses import dataclass, field, replace

from mobilefit.data.datasets import Dataset
from mobilefit.deploy.export import ExportOptions, convert_network
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.files.predictor import Predictor
from mobilefit.export.lowering import Lowering
from mobilefit.export.serialized_model import AccuracyError
from mobilefit.networks.network import Network
from mobilefit.profilers.targets import Target
from mobilefit.reports.comparison_schema import Score, format_dataset_name
from mobilefit.tasks import Task


@dataclass(frozen=True)
class ScoredModel:
    score: Score
    content: bytes
    float_layers: tuple[str, ...]


@dataclass(frozen=True)
class Scorer:
    """Evaluates on the validation split of `fit` and `export`, so no model is scored on its training samples."""

    task: Task
    dataset: Dataset
    fast: bool
    seed: int
    _cache: dict[tuple[object, ...], ScoredModel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.dataset.classes and self.dataset.val):
            raise MobilefitError(f"{self.dataset.root} has no labelled validation samples. {self.task.labelling_hint}.")

    @property
    def dataset_name(self) -> str:
        return format_dataset_name(str(self.dataset.root), self.dataset.split, self.dataset.fingerprint)

    def can_score(self, task: Task) -> bool:
        return (task.comparison_group or task.name) == (self.task.comparison_group or self.task.name)

    def score_file(self, predictor: Predictor) -> Score:
        """Raises AccuracyError if the model of `predictor` is at chance level or never predicts a class."""
        if not self.can_score(predictor.task):
            raise MobilefitError("Its task differs from the first model's.")
        if not predictor.labels:
            raise MobilefitError(f"It has no class labels. Pass {format_option('labels')}.")
        dataset = predictor.task.adapt_dataset(self.dataset, predictor.labels, self.seed)
        evaluation = predictor.task.evaluate_model(predictor, dataset)
        if evaluation.failure:
            raise AccuracyError(evaluation.failure)
        score = Score.from_metrics(evaluation.metrics, (), len(dataset.val), self.dataset_name)
        assert score
        return score

    def score_network(self, network: Network, target: Target, lowering: Lowering) -> ScoredModel:
        """Convert `network` with `lowering` as `export` does, and evaluate it. The result is cached across targets."""
        key = network.fingerprint, lowering, target.integer_only, target.tflite_version, target.onnxruntime_version
        if key not in self._cache:
            options = ExportOptions(data=self.dataset.root, fast=self.fast, seed=self.seed)
            network = replace(network, provenance=self.dataset.inherited_provenance)  # This gives the same split.
            result = convert_network(network, target, lowering, options)
            model, accuracy = result.model, result.accuracy
            score = accuracy and Score.from_metrics(
                accuracy.metrics, accuracy.float_metrics, accuracy.count, self.dataset_name
            )
            if not score:
                raise MobilefitError(f"The model's labels do not match the classes of {self.dataset.root}.")
            float_layers = model.quantization.float_layers if model.quantization else ()
            self._cache[key] = ScoredModel(score, model.content, float_layers)
        return self._cache[key]

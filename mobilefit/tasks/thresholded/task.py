"""The binary and multi-label tasks.

An output with the logit z is a two-class problem with the logits (0, z), so the classification metrics apply to it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mobilefit.data.datasets import Dataset, Sample
from mobilefit.data.labels import match_classes
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.network import Network
from mobilefit.networks.output_spec import BinarySpec, MultiLabelSpec, ThresholdSpec
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.tasks.base import ScoreKind
from mobilefit.tasks.classification import evaluation, metrics
from mobilefit.tasks.classification.evaluation import ClassificationEvaluation, ClassScore, rank_classes
from mobilefit.tasks.defects import UnpredictedClasses
from mobilefit.tasks.distillation.task import DistillationTask, run_inputs
from mobilefit.tasks.error_analysis import ErrorAnalysis
from mobilefit.tasks.inference import Evaluation, ModelRunner, PredictOptions, run_image_files
from mobilefit.tasks.metrics import MetricComparison
from mobilefit.tasks.splits import collect_classes

if TYPE_CHECKING:
    from torch import Generator, Tensor

# An int8 sigmoid rounds to steps of 1/256, so it cannot resolve a probability closer to 0 or 1 than this.
_MIN_PROBABILITY = 1 / 512
_MAX_RESOLVED_LOGIT = 8.0
# A decision that the file never makes is a defect if the float model makes it this often, by this margin in logits.
_MIN_LOST_COUNT, _MIN_LOST_MARGIN = 3, 1.0


@dataclass(frozen=True)
class ThresholdPrediction:
    image: Path
    guesses: tuple[ClassScore, ...]
    """By descending probability. For a binary output, its predicted class is first."""
    positives: tuple[int, ...]
    """The indices of the outputs whose probability exceeds `threshold`."""
    threshold: float

    def format_lines(self) -> Iterator[str]:
        yield f"{self.image}: {', '.join(map(str, self.guesses))}"


@dataclass(frozen=True)
class MultiLabelPrediction(ThresholdPrediction):
    def format_lines(self) -> Iterator[str]:
        marked = (f"{guess} ({'yes' if guess.index in self.positives else 'no'})" for guess in self.guesses)
        yield f"{self.image}: {', '.join(marked)}"


class ThresholdTask(DistillationTask):
    spec: ThresholdSpec

    metric_key = "top1"
    comparison_group = "classification"

    @property
    def _threshold_logit(self) -> float:
        return math.log(self.spec.threshold / (1 - self.spec.threshold))

    @property
    def _min_probability(self) -> float:
        return min(_MIN_PROBABILITY, self.spec.threshold / 2, (1 - self.spec.threshold) / 2)

    def compute_probabilities(self, outputs: Array) -> Array:
        is_normalized = self.spec.scores == "probabilities"
        return outputs if is_normalized else np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))

    def to_class_logits(self, outputs: Array) -> Array:
        """(samples, outputs, 2): the logits of the negative and the positive class, equal at the threshold."""
        logits = outputs.astype(np.float64)
        if self.spec.scores == "probabilities":
            probabilities = logits.clip(self._min_probability, 1 - self._min_probability)
            logits = np.log(probabilities / (1 - probabilities))
        return np.stack([np.zeros_like(logits), logits - self._threshold_logit], -1)

    def _to_class_tensors(self, outputs: Sequence[Tensor], min_probability: float) -> list[Tensor]:
        """(samples, 2, outputs) for each of `outputs`. The divergence is that of the probabilities at any threshold."""
        import torch

        logits = (x.logit(min_probability) if self.spec.scores == "probabilities" else x for x in outputs)
        return [torch.stack([torch.zeros_like(x), x], 1) for x in logits]

    def compare_predictions(self, reference: Array, candidate: Array, ground_truth: Array | None) -> MetricComparison:
        """The agreement and the drop of the worst output, so that no other output can hide its errors."""
        references, candidates = (self.to_class_logits(x).swapaxes(0, 1) for x in (reference, candidate))
        comparisons = [metrics.compare_logits(x, y, None) for x, y in zip(references, candidates, strict=True)]
        worst = max(range(len(comparisons)), key=lambda index: comparisons[index].drop)
        return replace(
            comparisons[worst],
            agreement=min(comparison.agreement for comparison in comparisons),
            drop_metric=f"expected accuracy of output {worst}" if len(comparisons) > 1 else None,
            defects=self._find_lost_decisions(references, candidates),
        )

    def _find_lost_decisions(self, references: Array, candidates: Array) -> tuple[UnpredictedClasses, ...]:
        """A rare label costs less than any limit in accuracy, even if the file never predicts it."""
        margins, candidate_margins = map(self._get_class_margins, (references, candidates))
        is_lost = ((margins > _MIN_LOST_MARGIN).sum(1) >= _MIN_LOST_COUNT) & (candidate_margins <= 0).all(1)
        counts = {index: int((margins[index] > 0).sum()) for index in np.flatnonzero(is_lost).tolist()}
        return (UnpredictedClasses(counts),) if counts else ()

    def _get_class_margins(self, logits: Array) -> Array:
        """(classes, samples) from `logits` of (outputs, samples, 2). A positive margin predicts the class."""
        return logits[..., 1]

    def compute_divergence(self, reference: Array, candidate: Array) -> float:
        pair = (self.to_class_logits(x) + np.array([0, self._threshold_logit]) for x in (reference, candidate))
        return float(metrics.compute_kl_divergence(*pair) * reference.shape[1])

    def compute_expected_drops(self, reference: Array, candidate: Array) -> Array:
        pair = (self.to_class_logits(x).reshape(-1, 2) for x in (reference, candidate))
        drops = metrics.compute_expected_drops(*pair).reshape(reference.shape)
        return drops[:, drops.mean(0).argmax()]

    def compute_divergence_loss(self, reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
        from mobilefit.tasks.classification.objective import compute_divergence_loss

        return compute_divergence_loss(*(self._to_class_tensors(x, _MIN_PROBABILITY) for x in (reference, candidate)))

    def compute_batch_loss(self, reference: Tensor, candidate: Tensor) -> Tensor:
        from mobilefit.tasks.classification.objective import compute_divergence_loss

        # Barely clamped, or a confidently wrong student would get no gradient.
        return compute_divergence_loss(*(self._to_class_tensors([x], 1e-6) for x in (reference, candidate))).mean()

    def sample_curvature_probe(self, outputs: Sequence[Tensor], generator: Generator) -> Tensor:
        from mobilefit.tasks.classification.objective import sample_curvature_probe

        return sample_curvature_probe(self._to_class_tensors(outputs, 1e-6), generator)

    def compute_output_range(self, outputs: Tensor) -> tuple[float, float]:
        """The same for all images, since the calibration images may all be on one side of the threshold."""
        if self.spec.scores == "probabilities":
            return 0.0, 1.0
        limit = max(_MAX_RESOLVED_LOGIT, abs(self._threshold_logit) + 2)
        return -limit, limit

    def normalize_outputs(self, outputs: Array, reference: Array) -> Array:
        probabilities = self.compute_probabilities(outputs)
        return np.stack([1 - probabilities, probabilities])

    def get_snippet_variables(self, network: Network) -> dict[str, Any]:
        return {"spec_kind": self.spec.kind, "scores": self.spec.scores, "threshold": self.spec.threshold}

    def _find_positives(self, outputs: Array) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.compute_probabilities(outputs) > self.spec.threshold).tolist())


class MultiLabelTask(ThresholdTask):
    spec_type: ClassVar[type[TaskSpec]] = MultiLabelSpec
    name = "multi-label classification"

    def get_score_kind(self, graph: Graph) -> ScoreKind | None:
        return "probabilities" if self.spec.scores == "probabilities" else None

    def list_top_predictions(self, network: Network, outputs: list[Array], count: int) -> list[dict[str, Any]] | None:
        scores = outputs[0].ravel()
        ranked = rank_classes((), scores, self.compute_probabilities(scores), count)
        return [{"index": score.index, "probability": score.probability} for score in ranked]

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> Evaluation:
        raise MobilefitError(
            "The model has multi-label outputs, and class directories do not say which other labels apply.\n"
            f"If exactly one does, pass {format_option('output_kind', 'classes')}. "
            f"`export` with {format_option('data')} compares each output with the float model's."
        )

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[MultiLabelPrediction, ...]:
        """Every positive label, and the most probable others up to `options.top` in all."""

        def create_prediction(path: Path, outputs: Array) -> MultiLabelPrediction:
            positives = self._find_positives(outputs)
            count = max(options.top, len(positives))
            guesses = rank_classes(model.labels, outputs, self.compute_probabilities(outputs), count)
            return MultiLabelPrediction(path, guesses, positives, self.spec.threshold)

        return tuple(create_prediction(*row) for row in run_inputs(model, inputs))


class BinaryTask(ThresholdTask):
    """Class 0 is the negative class, and class 1 the positive one."""

    spec_type: ClassVar[type[TaskSpec]] = BinarySpec
    name = "binary classification"
    labelling_hint = "Sort it into two class directories"

    def get_class_names(self, labels: tuple[str, ...]) -> tuple[str, ...]:
        return (f"not {labels[0]}", *labels) if len(labels) == 1 else labels or ("negative", "positive")

    def _get_class_margins(self, logits: Array) -> Array:
        return np.concatenate([-logits[..., 1], logits[..., 1]])

    def encode_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array:
        """With only the positive class in `labels`, every other class is negative."""
        indices = metrics.encode_class_labels(samples, labels)
        return (indices == 0).astype(int) if len(labels) == 1 else indices

    def encode_known_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array | None:
        classes = collect_classes(samples)
        match_count = len(match_classes(classes, labels))
        is_known = match_count and match_count == (1 if len(labels) == 1 else len(classes))
        return self.encode_labels(samples, labels) if is_known else None

    def compare_predictions(self, reference: Array, candidate: Array, ground_truth: Array | None) -> MetricComparison:
        if ground_truth is None:
            return super().compare_predictions(reference, candidate, None)
        reference, candidate = (self.to_class_logits(x)[:, 0] for x in (reference, candidate))
        return metrics.compare_logits(reference, candidate, ground_truth)

    def analyze_errors(
        self,
        samples: Sequence[Sample],
        labels: Sequence[str],
        ground_truth: Array | None,
        reference: Array,
        candidate: Array,
    ) -> ErrorAnalysis | None:
        pair = (self.to_class_logits(x)[:, 0] for x in (reference, candidate))
        return evaluation.analyze_logits(samples, self.get_class_names(tuple(labels)), ground_truth, *pair)

    def list_top_predictions(self, network: Network, outputs: list[Array], count: int) -> list[dict[str, Any]] | None:
        probability = float(self.compute_probabilities(outputs[0]).ravel()[0])
        return [{"index": 0, "label": network.labels[-1] if network.labels else None, "probability": probability}]

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> ClassificationEvaluation:
        ground_truth = self.encode_known_labels(dataset.val, model.labels)
        if ground_truth is None:
            raise MobilefitError(
                f"The directories in {dataset.root} are not the model's classes. Pass {format_option('labels')}, "
                "a file that names the negative and then the positive class, or only the positive one."
            )
        outputs = run_image_files(model, [sample.path for sample in dataset.val], "Classifying")
        logits = self.to_class_logits(outputs)[:, 0]
        return ClassificationEvaluation.from_scores(
            logits,
            ground_truth,
            self.get_class_names(model.labels),
            dataset,
            model.describe_runtime(),
            model.preprocess,
        )

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[ThresholdPrediction, ...]:
        def create_prediction(path: Path, outputs: Array) -> ThresholdPrediction:
            probability, logits = self.compute_probabilities(outputs)[0], self.to_class_logits(outputs)[0]
            names, probabilities = self.get_class_names(model.labels), np.array([1 - probability, probability])
            guesses = rank_classes(names, logits, probabilities, max(options.top, 1))
            return ThresholdPrediction(path, guesses, self._find_positives(outputs), self.spec.threshold)

        return tuple(create_prediction(*row) for row in run_inputs(model, inputs))

"""The classification task."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mobilefit.data.datasets import Dataset
from mobilefit.data.sample_stores import ImageStore
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, replace_weights
from mobilefit.networks.network import Network
from mobilefit.networks.task_spec import ClassificationSpec, TaskSpec
from mobilefit.progress import track_progress
from mobilefit.tasks.base import GraphRunner, HeadComparison, PhaseConfig, ScoreKind, Task, TrainingPhase
from mobilefit.tasks.classification import evaluation, metrics
from mobilefit.tasks.classification.evaluation import ClassificationEvaluation, ClassPrediction, rank_classes
from mobilefit.tasks.classification.head_comparison import compare_heads
from mobilefit.tasks.classification.selection import ClassificationScorer
from mobilefit.tasks.inference import ModelRunner, PredictOptions, run_image_files
from mobilefit.tasks.splits import UNKNOWN_CLASS
from mobilefit.training.linear_head import extract_feature_graph, fit_linear_head, get_classifier_node

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from mobilefit.training.objectives import ImageObjective

_MAX_HEAD_SAMPLES = 10_000
_BATCH_SIZE, _LEARNING_RATE = 32, 3e-4
_FULL_RATE_CLASS_COUNT = 10
# The learning rate's multiplier after pruning, by divergence. Large steps would move a close student off its teacher.
_RECOVERY_MULTIPLIERS = {0.04: 0.5, 0.1: 1.5, 2: 5}


class ClassificationTask(Task):
    spec_type: ClassVar[type[TaskSpec]] = ClassificationSpec
    name = "classification"
    metric_key = "top1"
    scorer_type = ClassificationScorer
    labelling_hint = "Sort it into class directories"
    min_class_count = 2  # A single class directory is a location, not a label.
    head_regression_sample_count = 1024
    quantizers: ClassVar[tuple[str, ...]] = ("mobilefit", "nncf")

    encode_labels = staticmethod(metrics.encode_class_labels)
    compare_predictions = staticmethod(metrics.compare_logits)
    compute_divergence = staticmethod(metrics.compute_kl_divergence)
    compute_expected_drops = staticmethod(metrics.compute_expected_drops)
    analyze_errors = staticmethod(evaluation.analyze_logits)

    def adapt_dataset(self, dataset: Dataset, labels: tuple[str, ...], seed: int) -> Dataset:
        if (is_unknown := self.encode_labels(dataset.val, labels) == UNKNOWN_CLASS).any():
            raise MobilefitError(f"It has no class '{dataset.val[int(is_unknown.argmax())].label}'.")
        return dataset

    def reset_head(self, graph: Graph, class_count: int) -> Graph:
        head, output = get_classifier_node(graph), graph[graph.outputs[0]]
        body, feature_shape = graph.extract_subgraph(*head.inputs).nodes, graph.shapes[head.inputs[0]]
        if feature_shape[1:] != (1, 1):
            body = (*body, replace(head, name=f"{head.name}.pool", op=ops.GlobalPool(), weights={}))
        head = replace(head, op=ops.Conv(class_count), inputs=(body[-1].name,))
        head = replace_weights(head, weight=np.zeros((class_count, feature_shape[0], 1, 1)), bias=np.zeros(class_count))
        return Graph((*body, head, replace(output, op=ops.Flatten(), inputs=(head.name,), weights={})), graph.outputs)

    def fit_head(
        self, network: Network, images: ImageStore, ground_truth: Array, sample_count: int, run_graph: GraphRunner
    ) -> Network:
        first_indices = np.unique(ground_truth, return_index=True)[1].tolist()
        indices = sorted({*range(min(sample_count, _MAX_HEAD_SAMPLES)), *first_indices})
        body = extract_feature_graph(network.graph)
        features = run_graph(
            body, track_progress(images.get_batches(64, indices), "Computing features"), network.preprocess
        )
        return replace(network, graph=fit_linear_head(network.graph, features, ground_truth[indices]))

    def compare_heads(
        self, network: Network, images: ImageStore, ground_truth: Array, run_graph: GraphRunner
    ) -> HeadComparison:
        feature_graph = extract_feature_graph(self.reset_head(network.graph, 2))
        return compare_heads(network, feature_graph, images, ground_truth, run_graph)

    def create_pseudo_labels(self, predictions: Array, /) -> Array:
        classes: Array = predictions.argmax(1)
        return classes

    def create_objective(self, images: ImageStore, sample_count: int, ground_truth: Array | None) -> ImageObjective:
        from mobilefit.tasks.classification.objective import ClassificationObjective

        return ClassificationObjective(images, sample_count, ground_truth)

    def get_training_config(self, phase: TrainingPhase, network: Network, divergence: float = 0) -> PhaseConfig:
        # More classes mean finer distinctions for a step to undo: 1,000 classes tolerate a tenth of the rate of 10.
        learning_rate = _LEARNING_RATE * min(1, math.sqrt(_FULL_RATE_CLASS_COUNT / network.class_count))
        multiplier = float(np.interp(divergence, list(_RECOVERY_MULTIPLIERS), list(_RECOVERY_MULTIPLIERS.values())))
        return {
            "fine_tuning": PhaseConfig(_BATCH_SIZE, learning_rate, 5_000, (2, 10)),
            "multi_resolution": PhaseConfig(_BATCH_SIZE, learning_rate, 8_000, (3, 15)),
            "recovery": PhaseConfig(_BATCH_SIZE, learning_rate * multiplier, 36_000, (2, 30), allows_echoing=True),
        }[phase]

    def compute_divergence_loss(self, reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
        from mobilefit.tasks.classification.objective import compute_divergence_loss

        return compute_divergence_loss(reference, candidate)

    def sample_curvature_probe(self, outputs: Sequence[Tensor], generator: Generator) -> Tensor:
        from mobilefit.tasks.classification.objective import sample_curvature_probe

        return sample_curvature_probe(outputs, generator)

    def compute_output_range(self, outputs: Tensor) -> tuple[float, float]:
        from mobilefit.tasks.classification.objective import compute_logit_range

        return compute_logit_range(outputs)

    def compute_synthesis_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, labels)

    def get_score_kind(self, graph: Graph) -> ScoreKind | None:
        class_count, *spatial_shape = graph.shapes[graph.outputs[0]]
        if len(graph.outputs) > 1 or class_count == 1 or spatial_shape not in ([], [1, 1]):
            return None
        node = graph[graph.outputs[0]]
        while isinstance(node.op, ops.Flatten | ops.Dropout):
            node = graph[node.inputs[0]]
        return "probabilities" if node.op in (ops.Softmax(), ops.Activation("sigmoid")) else "logits"

    def get_output_labels(self, network: Network) -> tuple[str, ...]:
        return network.labels if self.get_score_kind(network.graph) else ()

    def list_top_predictions(self, network: Network, outputs: list[Array], count: int) -> list[dict[str, Any]] | None:
        if not (score_kind := self.get_score_kind(network.graph)):
            return None
        scores = outputs[0].ravel()
        ranked = rank_classes((), scores, metrics.softmax(scores) if score_kind == "logits" else scores, count)
        return [{"index": score.index, "probability": score.probability} for score in ranked]

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> ClassificationEvaluation:
        if not model.labels:
            raise MobilefitError(
                f"The model has no labels. Pass {format_option('labels')}, a file with one per line in output order."
            )
        ground_truth = evaluation.encode_labels_with_wordnet_ids(dataset.val, model.labels)
        if (ground_truth == UNKNOWN_CLASS).all():
            raise MobilefitError(
                f"No directory in {dataset.root} names a class of this model, such as '{model.labels[-1]}'. "
                "Put each class's images in a directory of its name."
            )
        scores = run_image_files(model, [sample.path for sample in dataset.val], "Classifying")
        runtime = model.describe_runtime()
        return ClassificationEvaluation.from_scores(
            scores, ground_truth, model.labels, dataset, runtime, model.preprocess
        )

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[ClassPrediction, ...]:
        if not inputs or options.top < 1:
            raise MobilefitError(f"Give at least one image, and a {format_option('top')} of 1 or more.")
        paths = [Path(name).expanduser() for name in inputs]
        scores = run_image_files(model, paths, "Classifying").astype("float32")
        probabilities = model.compute_probabilities(scores)
        rows = zip(paths, scores, [None] * len(paths) if probabilities is None else probabilities, strict=True)
        return tuple(ClassPrediction(path, rank_classes(model.labels, row, p, options.top)) for path, row, p in rows)

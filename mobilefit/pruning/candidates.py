"""Steps that build candidate networks from a parent. They are pure functions, so any worker can run them."""

from dataclasses import dataclass, replace

import torch

from mobilefit.encoding import stored_as
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import compute_float_outputs, compute_raw_outputs
from mobilefit.networks.network import Network
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.pruning.edit_plan import EditPlan
from mobilefit.pruning.evaluator import CandidateEvaluator
from mobilefit.pruning.least_squares import InputMoments, reconstruct_weights
from mobilefit.pruning.reconstruction import ParentActivations, ReconstructedGraph
from mobilefit.pruning.sensitivity import SensitivityScores, compute_sensitivity_scores
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.quantizer import Quantizer
from mobilefit.tasks.metrics import SelectionMetrics
from mobilefit.training.class_balance import resample_indices
from mobilefit.training.linear_head import extract_feature_graph, get_classifier_node, is_linear_head


@stored_as("Candidate", "student network mark")
@dataclass(frozen=True)
class Candidate:
    reconstruction: ReconstructedGraph
    network: Network
    """The reconstructed graph, with its classifier regressed on the teacher's logits."""
    metrics: SelectionMetrics


def record_activations(evaluator: CandidateEvaluator, parent: Network) -> ParentActivations:
    split = evaluator.training_split
    return ParentActivations(parent.graph, split.get_images(parent), split.reconstruction_indices)


def score_sensitivity(evaluator: CandidateEvaluator, parent: Network) -> SensitivityScores:
    split, activations = evaluator.training_split, record_activations(evaluator, parent)
    return compute_sensitivity_scores(activations, split.get_images(parent), split.sensitivity_indices, split.task)


def build_candidate(
    evaluator: CandidateEvaluator,
    parent: Network,
    scores: SensitivityScores,
    edit_plan: EditPlan,
    estimator: LatencyEstimator,
) -> Candidate:
    """Apply `edit_plan` to `parent`, pruning in the order of `scores`, then reconstruct the weights and evaluate."""
    activations = record_activations(evaluator, parent)
    edited = replace(activations.apply_edits(edit_plan.edits), moments=scores.moments)
    pruned = edited.prune_channels(edit_plan.widths, scores.channel_orders)
    return finalize_candidate(evaluator, parent, pruned.reconstruct_weights(activations), estimator)


def finalize_candidate(
    evaluator: CandidateEvaluator, parent: Network, reconstruction: ReconstructedGraph, estimator: LatencyEstimator
) -> Candidate:
    """Give `reconstruction` the metadata of `parent`, regress its classifier, and evaluate it as exported."""
    network = _reconstruct_classifier(evaluator, replace(parent, graph=reconstruction.graph))
    return Candidate(reconstruction, network, evaluate_as_exported(evaluator, network, estimator))


def evaluate_as_exported(
    evaluator: CandidateEvaluator, network: Network, estimator: LatencyEstimator
) -> SelectionMetrics:
    """Evaluate `network` on the selection split, quantized if the lowering of `estimator` is int8."""
    if estimator.lowering.precision != "int8":
        return evaluator.evaluate_network(network)
    split = evaluator.training_split
    images = split.get_images(network)
    quantizer = Quantizer(network.graph, estimator.lowering, CalibrationConfig(images, "photos", fast=True), split.task)
    content = write_model(quantizer.quantize(estimator.depthwise_gates)[0], estimator.lowering)
    batches = images.get_batches(32, split.selection_indices)
    outputs = compute_raw_outputs(content, network.graph, batches, network.preprocess)
    return evaluator.scorer.score_outputs(outputs, network)


def regress_classifier(evaluator: CandidateEvaluator, network: Network, teacher: Network) -> Network:
    """Regress the classifier of `network` on the logits of `teacher`, on the selection split too."""
    split = evaluator.training_split.merge_selection_split()
    targets = split.compute_outputs(teacher, split.head_regression_indices)
    return _reconstruct_classifier(replace(evaluator, training_split=split, head_regression_targets=targets), network)


def _reconstruct_classifier(evaluator: CandidateEvaluator, network: Network) -> Network:
    """Regress the classifier on the teacher's logits, which also compensates for a lower resolution.

    It gets one sample per image, so it needs more images than the other layers.
    """
    graph, split = network.graph, evaluator.training_split
    # With about one image per class, the regression overfits.
    if not is_linear_head(graph) or len(split.head_regression_indices) < 2 * network.class_count:
        return network
    classifier = get_classifier_node(graph)
    batches = split.get_images(network).get_batches(32, split.head_regression_indices)
    features = torch.from_numpy(compute_float_outputs(extract_feature_graph(graph), batches, network.preprocess))
    targets = torch.tensor(evaluator.head_regression_targets)
    # Regression shrinks the logits towards their mean, which favors the common classes unless they are balanced.
    if (weights := replace(split.objective, sample_count=len(features)).sample_weights) is not None:
        rows = torch.from_numpy(resample_indices(weights))
        features, targets = features[rows], targets[rows]
    classifier = reconstruct_weights(classifier, features, targets, InputMoments.from_samples(features))
    return replace(network, graph=graph.replace_nodes([classifier]))

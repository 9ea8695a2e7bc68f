"""Applies NetAdapt's proposals, with least-squares reconstruction or with the paper's short-term fine-tuning."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mobilefit.encoding import stored_as
from mobilefit.networks.channels import is_full_convolution, slice_channels
from mobilefit.networks.network import Network
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.pruning.candidates import Candidate, finalize_candidate, record_activations
from mobilefit.pruning.evaluator import CandidateEvaluator
from mobilefit.pruning.history import PruningStep, WidthChange
from mobilefit.pruning.netadapt import NetAdapt
from mobilefit.pruning.reconstruction import ReconstructedGraph, find_prunable_groups, get_widths
from mobilefit.pruning.sensitivity import SensitivityScores
from mobilefit.tasks.metrics import SelectionMetrics
from mobilefit.training.trainer import TrainingConfig, TrainingState, advance_training

# The smallest ratio of the latencies at two consecutive weight reconstructions.
_ROUND_RATIO, _FAST_ROUND_RATIO = 0.9, 0.75


@stored_as("Pruned", "candidate steps")
@dataclass(frozen=True)
class PruningResult:
    candidate: Candidate
    steps: tuple[PruningStep, ...]


def prune_to_latency(
    evaluator: CandidateEvaluator,
    parent: Network,
    scores: SensitivityScores,
    reconstruction: ReconstructedGraph | None,
    estimator: LatencyEstimator,
    target_ms: float,
    fast: bool,
) -> PruningResult:
    """Prune `reconstruction`, or `parent` if it is None, to `target_ms`. `fast` reconstructs weights less often."""
    activations = record_activations(evaluator, parent)
    reconstruction = reconstruction or replace(activations.apply_edits(), moments=scores.moments)
    netadapt, history = NetAdapt(reconstruction.graph, estimator), list[PruningStep]()
    round_count = math.ceil(math.log(target_ms / netadapt.initial_ms, _FAST_ROUND_RATIO if fast else _ROUND_RATIO))
    for remaining_rounds in range(round_count, 0, -1):
        widths, ranking = get_widths(reconstruction.graph), reconstruction.rank_channels(scores.channel_sensitivities)
        current_ms = netadapt.predict_latency_ms(widths)
        divergences = {name: scores.compute_divergence_by_width(name, errors) for name, (_, errors) in ranking.items()}
        round_target_ms = current_ms * (target_ms / current_ms) ** (1 / remaining_rounds)
        widths, steps = netadapt.select_widths(widths, divergences, round_target_ms)
        if steps:
            orders = {name: order for name, (order, _) in ranking.items()}
            reconstruction = reconstruction.prune_channels(widths, orders).reconstruct_weights(activations)
            metrics = evaluator.evaluate_network(replace(parent, graph=reconstruction.graph))
            history += [*steps[:-1], replace(steps[-1], divergence=metrics.divergence)]
    return PruningResult(finalize_candidate(evaluator, parent, reconstruction, estimator), tuple(history))


def evaluate_proposal(
    evaluator: CandidateEvaluator, network: Network, change: WidthChange, config: TrainingConfig
) -> tuple[Network, SelectionMetrics]:
    """Apply `change` to `network` as NetAdapt does: keep the filters of largest L2 norm, and fine-tune by `config`."""
    graph = network.graph
    group = find_prunable_groups(graph)[change.layer]
    producers = filter(is_full_convolution, map(graph.__getitem__, group.tensors))
    norms = sum(np.square(node.weights["weight"]).sum((1, 2, 3)) for node in producers)
    block_order = np.argsort(np.reshape(norms, (-1, group.granularity)).sum(1))
    kept_blocks = np.sort(block_order[-change.after // group.granularity :])
    kept_channels = (kept_blocks[:, None] * group.granularity + np.arange(group.granularity)).ravel()
    state = TrainingState(replace(network, graph=slice_channels(graph, {group: kept_channels})))
    network = advance_training(evaluator.objective, state, config, math.inf).network
    return network, evaluator.evaluate_network(network)

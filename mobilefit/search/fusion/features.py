"""Trains the extractors that are not pretrained, and computes the tap features that all targets share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mobilefit.data.sample_stores import PairedStore
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_runner import StepRunner
from mobilefit.export.runtimes import compute_float_outputs
from mobilefit.networks.builder import Builder
from mobilefit.networks.fusion import Extractor, build_tap_graph
from mobilefit.networks.graph import Array, Graph, get_batch_norm_affine, replace_weights
from mobilefit.networks.network import Network
from mobilefit.networks.ops import Concat, Flatten
from mobilefit.progress import track_progress
from mobilefit.search.fusion.heads import TapFeatures
from mobilefit.search.fusion.objective import ExtractorObjective, add_training_heads
from mobilefit.search.fusion.request import FusionRequest
from mobilefit.tasks.classification.metrics import encode_class_labels
from mobilefit.training import resumable
from mobilefit.training.trainer import TrainingConfig

_BATCH_SIZE, _LEARNING_RATE = 64, 5e-3
_TRAINING_SAMPLE_BUDGET, _EPOCH_RANGE = 120_000, (3, 60)
# Runs that began with these steps did not balance the classes.
_RELEASED_STEP_NAMES = ("pretrained features", "Training the extractors")


@dataclass(frozen=True)
class ExtractedFeatures:
    tap_graph: Graph
    features: TapFeatures
    val_taps: tuple[Array, ...]
    """Validation features, used only for reporting."""


def extract_features(request: FusionRequest, runner: StepRunner, seed: int) -> ExtractedFeatures:
    """Train `request`'s untrained extractors with `seed`, and compute all taps. `runner` caches each step."""
    runner.cache.discard_outdated_steps(_RELEASED_STEP_NAMES, "the training of its extractors")
    pairs, dataset = request.paired_dataset, request.paired_dataset.dataset
    samples = pairs.create_store([*dataset.train, *dataset.val])
    ground_truth = encode_class_labels(dataset.train, request.labels)
    train_count = len(dataset.train) - pairs.selection_count
    taps, pooled = build_tap_graph(request.extractors), dict[str, Array]()
    if pretrained := [extractor for extractor in request.extractors if extractor.trained]:
        compute_pretrained = partial(_compute_tap_features, build_tap_graph(pretrained), samples)
        pooled |= runner.cache.get_or_compute("pretrained tap features", compute_pretrained)
        taps = _calibrate_tap_norms(taps, pooled, train_count)
    if untrained := [extractor for extractor in request.extractors if not extractor.trained]:
        frozen = [_standardize_features(taps, pooled, _get_deepest_tap(extractor)) for extractor in pretrained]
        frozen_features = np.hstack([np.empty((len(samples), 0), np.float32), *frozen])
        objective = ExtractorObjective(samples, train_count, ground_truth, frozen_features)
        trained = _train_extractors(request, untrained, objective, runner, seed)
        pooled |= runner.cache.get_or_compute("new features", lambda: _compute_tap_features(trained, samples))
        taps = _calibrate_tap_norms(taps.replace_nodes(trained.nodes), pooled, train_count)
    splits = (np.split(_standardize_features(taps, pooled, name), [len(ground_truth)]) for name in taps.outputs)
    train_taps, val_taps = zip(*splits, strict=True)
    modality_indices = tuple(index for index, tap_range in enumerate(request.taps_by_modality) for _ in tap_range)
    features = TapFeatures(train_taps, modality_indices, ground_truth, len(request.labels), train_count)
    return ExtractedFeatures(taps, features, val_taps)


def _get_deepest_tap(extractor: Extractor) -> str:
    return build_tap_graph([extractor]).outputs[-1]


def _train_extractors(
    request: FusionRequest, untrained: Sequence[Extractor], objective: ExtractorObjective, runner: StepRunner, seed: int
) -> Graph:
    taps, frozen_width = build_tap_graph(untrained), objective.frozen_features.shape[1]
    graph = add_training_heads(taps, list(map(_get_deepest_tap, untrained)), frozen_width, len(request.labels))
    default_epochs = np.clip(_TRAINING_SAMPLE_BUDGET / objective.sample_count, *_EPOCH_RANGE)
    epochs = request.config.space.extractor_epochs or default_epochs
    steps = math.ceil(epochs * objective.sample_count / _BATCH_SIZE)
    config = TrainingConfig(steps, _BATCH_SIZE, _LEARNING_RATE, from_scratch=True, horizontal_flip=False, seed=seed)
    network = Network.from_modalities("extractors", graph, request.paired_dataset.modalities, request.labels)
    state = resumable.train_resumably(
        runner, "balanced extractors", objective, network, config, Deadline(), description="Training the extractors"
    )
    return state.network.graph.extract_subgraph(*taps.outputs)


def _compute_tap_features(taps: Graph, samples: PairedStore) -> dict[str, Array]:
    """Return the pooled features of `samples` at every output of `taps`, before standardization, in one pass."""
    builder, sources = Builder.from_graph(taps), [taps[name].inputs[0] for name in taps.outputs]
    output = builder.add_node(".features", Flatten(), builder.add_node(".joined", Concat(), *sources))
    members = tuple(member for member in samples.input_transform.members if member.name in taps.inputs)
    transform = replace(samples.input_transform, members=members)
    batches = track_progress(samples.get_batches(256), "Computing features")
    features = compute_float_outputs(builder.to_graph().extract_subgraph(output), batches, transform)
    ends = np.cumsum([taps.shapes[name][0] for name in taps.outputs])
    return dict(zip(taps.outputs, np.split(features, ends[:-1], 1), strict=True))


def _calibrate_tap_norms(taps: Graph, pooled: dict[str, Array], train_count: int) -> Graph:
    """Set each tap's batch norm. A variance floor avoids amplifying int8 rounding in nearly constant channels."""
    norms = []
    for name, values in pooled.items():
        mean, variance = values[:train_count].mean(0), values[:train_count].var(0)
        statistics = {"running_mean": mean, "running_var": variance + 0.05 * variance.mean()}
        norms.append(replace_weights(taps[name], weight=np.ones_like(mean), bias=np.zeros_like(mean), **statistics))
    return taps.replace_nodes(norms)


def _standardize_features(taps: Graph, pooled: dict[str, Array], name: str) -> Array:
    gain, shift = get_batch_norm_affine(taps[name])
    values: Array = pooled[name] * gain + shift
    return values

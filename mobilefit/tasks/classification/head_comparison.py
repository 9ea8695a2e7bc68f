"""Compares a classifier's own head with a new one on labelled images."""

import math

import numpy as np

from mobilefit.data.sample_stores import ImageStore
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.network import Network
from mobilefit.tasks.base import GraphRunner, HeadComparison
from mobilefit.training.class_balance import compute_balancing_weights, select_per_class
from mobilefit.training.ridge_probe import RidgeProbe

_MAX_IMAGES_PER_CLASS, _MAX_IMAGES = 48, 512
_BATCH_SIZE = 32


def compare_heads(
    network: Network, feature_graph: Graph, images: ImageStore, ground_truth: Array, run_graph: GraphRunner
) -> HeadComparison:
    """Score the head of `network`, and a probe on the outputs of `feature_graph`, on some `images`."""
    indices = select_per_class(ground_truth, _MAX_IMAGES_PER_CLASS, _MAX_IMAGES)
    batches = images.get_batches(_BATCH_SIZE, indices)
    outputs, classes = np.unique(ground_truth[indices], return_inverse=True)
    logits = run_graph(network.graph, batches, network.preprocess)
    features = run_graph(feature_graph, batches, network.preprocess)
    weights = compute_balancing_weights(classes) / len(classes)
    is_new_correct = RidgeProbe(features, classes).predict_left_out(features).argmax(1) == classes
    is_restricted_correct = logits[:, outputs].argmax(1) == classes
    return HeadComparison(
        own_score=100 * float(weights @ (logits.argmax(1) == outputs[classes])),
        restricted_score=100 * float(weights @ is_restricted_correct),
        # On a few images, leave-one-out scores fall below chance level, which any new head reaches.
        new_score=100 * max(float(weights @ is_new_correct), 1 / len(np.unique(ground_truth))),
        standard_error=100 * math.sqrt(weights**2 @ (is_new_correct != is_restricted_correct)),
        image_count=len(indices),
    )

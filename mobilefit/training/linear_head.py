"""Linear probing: fits a network's last layer to labels, on precomputed features."""

import math
import warnings

import numpy as np

from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.ops import Conv, Dropout, Flatten, GlobalPool
from mobilefit.training.class_balance import compute_balancing_weights, rank_within_class

# Inverse L2 regularization strengths, for features scaled to a mean variance of 1.
_INVERSE_STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_DEFAULT_INVERSE_STRENGTH = 0.1
# A class's logit offset is one of these times the log of its rarity (Menon et al., logit adjustment, 2021).
_OFFSET_SCALES = np.linspace(0, 3, 16)
_MIN_SELECTION_SAMPLES = 10
_FOLD_COUNT, _HELD_OUT_SAMPLES_PER_CLASS, _MAX_CROSS_VALIDATED_LOGITS = 5, 30, 200_000


def get_classifier_node(graph: Graph) -> Node:
    return next(node for node in reversed(graph.nodes) if isinstance(node.op, Conv))


def is_linear_head(graph: Graph) -> bool:
    """Whether one dense layer computes the logits. SqueezeNet, for example, pools them from a feature map."""
    classifier = get_classifier_node(graph)
    later_nodes = graph.nodes[graph.nodes.index(classifier) + 1 :]
    is_dense = classifier.weights["weight"].shape[2:] == graph.shapes[classifier.inputs[0]][1:] == (1, 1)
    return is_dense and all(isinstance(node.op, Flatten | GlobalPool) for node in later_nodes)


def get_feature_name(graph: Graph) -> str:
    """The name of the classifier's input tensor, before any dropout."""
    node = graph[get_classifier_node(graph).inputs[0]]
    return node.inputs[0] if isinstance(node.op, Dropout) else node.name


def extract_feature_graph(graph: Graph) -> Graph:
    """The part of `graph` that computes its classifier's input."""
    return graph.extract_subgraph(*get_classifier_node(graph).inputs)


def fit_linear_head(graph: Graph, features: Array, ground_truth: Array) -> Graph:
    """Fit the classifier of `graph` to `features` by logistic regression. `ground_truth` must contain every class.

    Classes have equal weight. Cross-validation selects the regularization strength, and a logit offset for the rare
    classes: their few samples are fitted with wide margins, so weights alone barely move the decision boundary.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    mean = features.mean(0)
    std = float(np.sqrt(features.var(0).mean())) or 1.0
    scaled, log_counts = (features - mean) / std, np.log(np.bincount(ground_truth))
    model = LogisticRegression(max_iter=300, warm_start=True, class_weight="balanced")

    def fit_weights(inverse_strength: float, rows: Array | slice) -> tuple[Array, Array]:
        model.set_params(C=inverse_strength).fit(scaled[rows], ground_truth[rows])
        weight, bias = model.coef_, model.intercept_
        if len(weight) == 1:  # For two classes, scikit-learn returns a single log-odds.
            return np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
        return weight.copy(), bias.copy()

    def predict_fold(inverse_strength: float, is_held_out: Array) -> Array:
        weight, bias = fit_weights(inverse_strength, ~is_held_out)
        logits: Array = scaled[is_held_out] @ weight.T + bias
        return logits

    folds, inverse_strength, offsets = _list_folds(ground_truth), _DEFAULT_INVERSE_STRENGTH, np.zeros(len(log_counts))
    # NumPy and SciPy bundle separate BLAS libraries. L-BFGS alternates between them, so their threads contend.
    with warnings.catch_warnings(), threadpool_limits(1, "blas"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "'C' was deprecated")
        warnings.filterwarnings("ignore", "The number of unique classes")
        if sum(fold.sum() for fold in folds) >= _MIN_SELECTION_SAMPLES:
            logits = np.concatenate([[predict_fold(value, fold) for value in _INVERSE_STRENGTHS] for fold in folds], 1)
            classes = np.concatenate([ground_truth[fold] for fold in folds])
            all_offsets = np.unique(np.outer(_OFFSET_SCALES, log_counts.max() - log_counts), axis=0)
            losses = [[_compute_balanced_loss(values + row, classes) for row in all_offsets] for values in logits]
            strength_index, offset_index = divmod(int(np.argmin(losses)), len(all_offsets))
            inverse_strength, offsets = _INVERSE_STRENGTHS[strength_index], all_offsets[offset_index]
        weight, bias = fit_weights(inverse_strength, slice(None))
    weight, bias = weight / std, bias + offsets - offsets.mean()
    node = replace_weights(get_classifier_node(graph), weight=weight[:, :, None, None], bias=bias - weight @ mean)
    return graph.replace_nodes([node])


def _list_folds(ground_truth: Array) -> list[Array]:
    """Masks that each hold out a fifth of every class. There are as many as the rarest class needs, if affordable."""
    counts, ranks = np.bincount(ground_truth), rank_within_class(ground_truth)
    required = math.ceil(_FOLD_COUNT * _HELD_OUT_SAMPLES_PER_CLASS / counts.min())
    affordable = max(1, _MAX_CROSS_VALIDATED_LOGITS // (len(ground_truth) * len(counts)))
    remainders = list(reversed(range(_FOLD_COUNT)))[: min(required, affordable)]
    folds = ((ranks % _FOLD_COUNT == remainder) & (counts[ground_truth] > 1) for remainder in remainders)
    return [fold for fold in folds if fold.any()]


def _compute_balanced_loss(logits: Array, classes: Array) -> float:
    shifted = logits - logits.max(1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(classes)), classes]
    return float(np.average(losses, weights=compute_balancing_weights(classes)))

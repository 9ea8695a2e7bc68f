"""Weights and resampling that give every class the same influence on training."""

import numpy as np

from mobilefit.networks.graph import Array

_MARGIN_SCALE, _MAX_MARGIN = 15.0, 4.0


def compute_balancing_weights(classes: Array) -> Array:
    """A weight for each sample, inversely proportional to the frequency of its entry in `classes`. The mean is 1."""
    _, inverse, counts = np.unique(classes, return_inverse=True, return_counts=True)
    weights: Array = len(classes) / len(counts) / counts[inverse]
    return weights


def compute_class_margins(classes: Array, class_count: int) -> Array:
    """By how much each class's logit must win in training, beyond the most frequent class's (Cao et al., LDAM, 2019).

    Resampling does not help a class whose few samples are memorized. The margin vanishes as its count grows.
    """
    counts = np.bincount(classes, minlength=class_count)
    margins = _MARGIN_SCALE * (counts.clip(min=1) ** -0.5 - counts.max() ** -0.5)
    return np.where(counts > 0, margins.clip(max=_MAX_MARGIN), 0).astype(np.float32)


def resample_indices(weights: Array, offset: float = 0.5) -> Array:
    """`len(weights)` ascending indices, each repeated in proportion to its weight, by systematic resampling.

    `offset`, from 0 to 1, decides how fractional counts are rounded. Equal `weights` give every index once.
    """
    boundaries = np.cumsum(weights / weights.mean()).round(6)
    return np.searchsorted(boundaries, np.arange(len(weights)) + offset, side="right")


def select_per_class(classes: Array, max_per_class: int, max_count: int) -> list[int]:
    """Up to `max_count` indices into `classes`: the first of each class, then the second, up to `max_per_class`."""
    ranks = rank_within_class(classes)
    order = np.argsort(ranks, kind="stable")
    indices: list[int] = order[ranks[order] < max_per_class][:max_count].tolist()
    return indices


def rank_within_class(classes: Array) -> Array:
    """For each entry of `classes`, the number of earlier entries of the same class."""
    order, ranks = np.argsort(classes, kind="stable"), np.empty(len(classes), int)
    ranks[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return ranks

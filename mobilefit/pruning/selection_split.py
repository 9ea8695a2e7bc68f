"""The choice of the training samples that form the selection split."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mobilefit.data.datasets import Sample
from mobilefit.data.holdout import SampleGroups

# Every class has this fraction of its samples in the selection split, rounded up, until it has this many.
_MIN_CLASS_FRACTION, _SUFFICIENT_CLASS_COUNT = 0.15, 10


def choose_selection_groups(samples: Sequence[Sample], groups: SampleGroups, count: int, seed: int) -> set[Sample]:
    """About `count` of `samples`, random by `seed`, as whole `groups` of near-duplicates."""
    keys = {sample: groups.get(sample, sample) for sample in samples}
    group_sizes, class_sizes = Counter(keys.values()), Counter(sample.label for sample in samples)
    # A group that is most of its class must be trained on.
    eligible = [sample for sample in samples if group_sizes[keys[sample]] <= max(1, class_sizes[sample.label] / 2)]
    if not eligible:  # Each class is one group, so any selection split has near-duplicates in training.
        return {samples[index] for index in choose_selection_indices(samples, count, seed)}
    representatives = list({keys[sample]: sample for sample in eligible}.values())
    group_count = max(min(count, 1), round(count * len(representatives) / len(samples)))
    chosen = {keys[representatives[index]] for index in choose_selection_indices(representatives, group_count, seed)}
    return {sample for sample in samples if keys[sample] in chosen}


def choose_selection_indices(samples: Sequence[Sample], count: int, seed: int) -> set[int]:
    """The indices of `count` of `samples`, random by `seed`, with rare classes represented if `count` allows.

    Each class's first sample is chosen only if no others remain, so that every class is trained on.
    """
    class_counts = Counter(name for sample in samples for name in sample.classes)
    # An image with boxes of several classes counts for the rarest.
    strata = [min(sorted(sample.classes), key=class_counts.__getitem__, default="") for sample in samples]
    first_indices = {stratum: index for index, stratum in reversed(list(enumerate(strata)))}
    sort_keys = np.random.default_rng(seed).random(len(samples))
    sort_keys[list(first_indices.values())] += 1
    quotas = {
        stratum: min(math.ceil(_MIN_CLASS_FRACTION * size), _SUFFICIENT_CLASS_COUNT, size - 1)
        for stratum, size in Counter(strata).items()
    }
    order, ranks, chosen_counts = np.argsort(sort_keys).tolist(), {}, Counter[str]()
    for index in order:
        stratum = strata[index]
        # The quotas fill in turns, so a `count` below their sum is spread over the classes.
        ranks[index] = chosen_counts[stratum] if chosen_counts[stratum] < quotas[stratum] else math.inf
        chosen_counts[stratum] += 1
    return set(sorted(order, key=ranks.__getitem__)[:count])

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mobilefit.data.datasets import Sample
from mobilefit.pruning.selection_split import choose_selection_indices
from mobilefit.tasks.classification.selection import ClassificationScorer


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("sizes", "count", "min_counts"), [((240, 12), 50, (10, 2)), ((5000, 70, 2), 200, (10, 10, 1))]
)
def test_selection_split_has_every_class_and_leaves_each_for_training(sizes, count, min_counts, seed):
    samples = [Sample(Path(), str(label)) for label, size in enumerate(sizes) for _ in range(size)]
    counts = Counter(int(samples[index].label) for index in choose_selection_indices(samples, count, seed))
    assert counts.total() == count
    assert all(min_counts[label] <= counts[label] < size for label, size in enumerate(sizes))


def test_selection_prefers_errors_in_a_common_class_to_losing_a_rare_one(tiny_network):
    ground_truth = np.repeat([0, 1], [190, 10])
    reference = 4 * np.eye(4, dtype=np.float32)[ground_truth]
    without_rare_class, with_common_errors = reference[[0] * 200], reference[[199] * 14 + list(range(14, 200))]
    scorer = ClassificationScorer(tiny_network, reference, reference, ground_truth)
    worse, better = (scorer.score_outputs(logits, tiny_network) for logits in (without_rare_class, with_common_errors))
    assert worse.score > better.score
    assert worse.loss > better.loss and worse.drop > 30 > better.drop

"""Defects that make a model unusable at any accuracy limit: chance-level predictions, and unpredicted classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

DefectKind = Literal["chance", "unpredicted_class"]

# Recall varies between classes as a beta distribution with this concentration: 0.8 ± 0.16, for example.
_RECALL_CONCENTRATION = 5
_SIGNIFICANCE_LEVEL = 0.05
# Applies where the classes have so few samples that a working model is expected to miss some.
_SPARSE_SIGNIFICANCE_LEVEL = 0.001
_MIN_CLASS_COUNT = 3
_MAX_LISTED_CLASSES = 3


@dataclass(frozen=True)
class ChanceLevel:
    """The `metric` is `value` percent, and `chance` percent for predictions that ignore the input."""

    metric: str
    value: float
    chance: float
    required_count: int | None = None
    """The sample count that would confirm or refute the defect. None if it is confirmed."""

    @property
    def kind(self) -> DefectKind:
        return "chance"

    def describe(self, labels: Sequence[str]) -> str:
        relation = "cannot be distinguished from" if self.required_count else "is at"
        return f"{relation} chance level: {self.metric} is {self.value:.1f}%, not clearly above {self.chance:.1f}%"


@dataclass(frozen=True)
class UnpredictedClasses:
    counts: Mapping[int, int]
    """By class index, the number of samples of that class."""
    required_count: int | None = None
    """The sample count that would confirm or refute the defect. None if it is confirmed."""

    @property
    def kind(self) -> DefectKind:
        return "unpredicted_class"

    def describe(self, labels: Sequence[str]) -> str:
        classes = [
            f"'{get_label(labels, index)}' ({count} sample{'s' * (count != 1)})" for index, count in self.counts.items()
        ]
        if (omitted_count := len(classes) - _MAX_LISTED_CLASSES) > 0:
            classes[_MAX_LISTED_CLASSES:] = [f"and {omitted_count} more"]
        return f"never predicts the class{'es' * (len(self.counts) > 1)} {', '.join(classes)}"


type Defect = ChanceLevel | UnpredictedClasses


def get_label(labels: Sequence[str], index: int) -> str:
    return labels[index] if index < len(labels) else f"class {index}"


def find_unpredicted_classes(
    counts: Mapping[int, int], unpredicted: Sequence[int], recall: float, sample_count: int
) -> tuple[Defect, ...]:
    """Test whether sampling explains the `unpredicted` classes, among classes with `counts` of `sample_count` samples.

    `recall`, from 0 to 1, is that of the other classes. A 1,000-class model misses many classes that have one sample
    each, so the probability of a miss is summed over the classes, as in Tarone's correction for discrete tests.
    """
    if not unpredicted:
        return ()
    all_counts = np.array(list(counts.values()))
    # By sample count, the beta-binomial probability that a working class has no correct prediction.
    steps = np.arange(max(all_counts.max(), 100))
    factors = (_RECALL_CONCENTRATION * (1 - recall) + steps) / (_RECALL_CONCENTRATION + steps)
    miss_probabilities = np.append(1, np.cumprod(factors))

    def compute_expected_misses(min_count: int) -> float:
        return float(miss_probabilities[all_counts[all_counts >= min_count]].sum())

    ranked = {index: counts[index] for index in sorted(unpredicted, key=lambda index: -counts[index])}
    is_sparse = compute_expected_misses(1) >= 1
    significance_level = _SPARSE_SIGNIFICANCE_LEVEL if is_sparse else _SIGNIFICANCE_LEVEL
    if confirmed := {
        index: count
        for index, count in ranked.items()
        if count >= _MIN_CLASS_COUNT and compute_expected_misses(count) <= significance_level
    }:
        return (UnpredictedClasses(confirmed),)
    if is_sparse:
        return ()
    min_class_count = int((len(counts) * miss_probabilities > _SIGNIFICANCE_LEVEL).sum())
    scale = max(2, max(min_class_count, _MIN_CLASS_COUNT) / min(ranked.values()))
    return (UnpredictedClasses(ranked, round(scale * sample_count)),)


def list_defect_warnings(defects: Sequence[Defect], labels: Sequence[str]) -> tuple[str, ...]:
    """A message for each of `defects`, of a model with `labels`, that the samples neither confirm nor refute."""
    return tuple(
        f"The model {defect.describe(labels)}. About {defect.required_count:,} validation samples would decide."
        for defect in defects
        if defect.required_count
    )


def format_defect_failure(defects: Sequence[Defect], labels: Sequence[str]) -> str | None:
    """A sentence for the confirmed ones among `defects` of a model with `labels`, or None if there are none."""
    descriptions = [defect.describe(labels) for defect in defects if not defect.required_count]
    return f"The model {'; it '.join(descriptions)}." if descriptions else None

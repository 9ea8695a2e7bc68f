"""The results of `eval` and `predict` for a classifier, and its error analysis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from mobilefit.data.datasets import Dataset, Sample
from mobilefit.data.images import load_pixels
from mobilefit.data.labels import get_imagenet_labels, match_classes
from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.graph import Array
from mobilefit.tasks.classification.metrics import TOP1, compute_top1, encode_class_labels, softmax
from mobilefit.tasks.classification.recall import BALANCED_ACCURACY, ClassRecalls
from mobilefit.tasks.defects import format_defect_failure, list_defect_warnings
from mobilefit.tasks.error_analysis import ClassAccuracy, Disagreement, ErrorAnalysis, encode_thumbnail
from mobilefit.tasks.inference import format_unknown_classes
from mobilefit.tasks.metrics import Interval, Metric, format_class_values
from mobilefit.tasks.splits import UNKNOWN_CLASS

# Lists of ImageNet's classes differ in a few spellings.
_MIN_IMAGENET_MATCHES = 900
_EXAMPLE_COUNT = 12
_THUMBNAIL_PREPROCESS = Preprocess(128, 1.0, "bicubic", (0, 0, 0), (1, 1, 1))


@dataclass(frozen=True)
class ClassificationEvaluation:
    top1: float
    top1_interval: Interval
    count: int
    unknown_classes: tuple[str, ...]
    """The dataset's classes that the model lacks. Their samples count as errors."""
    runtime: str
    preprocess: Preprocess | None
    """None for a fused model."""
    skipped_images: int = 0
    balanced_accuracy: float = 0.0
    recall_by_class: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    """Set if the model is at chance level or never predicts a class."""
    warnings: tuple[str, ...] = ()
    """Such defects that the samples are too few to confirm."""
    split: str = ""
    """Which of the dataset's samples were scored, and how many were left out."""

    @classmethod
    def from_scores(
        cls,
        scores: Array,
        ground_truth: Array,
        labels: Sequence[str],
        dataset: Dataset,
        runtime: str,
        preprocess: Preprocess | None,
    ) -> ClassificationEvaluation:
        predictions, is_known = scores.argmax(1), ground_truth != UNKNOWN_CLASS
        unknown = sorted({dataset.val[index].label or "" for index in np.flatnonzero(~is_known)})
        recalls = ClassRecalls(predictions[is_known], ground_truth[is_known], len(labels))
        recall_by_class = {labels[index]: value for index, value in zip(recalls.indices, recalls.values, strict=True)}
        top1, interval = compute_top1(predictions == ground_truth)
        defects = recalls.find_defects()
        return cls(
            top1=top1,
            top1_interval=interval,
            count=len(scores),
            unknown_classes=tuple(unknown),
            runtime=runtime,
            preprocess=preprocess,
            skipped_images=len(dataset.skipped),
            balanced_accuracy=sum(recalls.values) / (len(recalls.values) + len(unknown)),
            recall_by_class=recall_by_class | dict.fromkeys(unknown, 0.0),
            failure=format_defect_failure(defects, labels),
            warnings=list_defect_warnings(defects, labels),
            split=dataset.split,
        )

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return Metric(TOP1, self.top1, self.top1_interval), Metric(BALANCED_ACCURACY, self.balanced_accuracy)

    def format_lines(self) -> Iterator[str]:
        (low, high), unit = self.top1_interval, "images" if self.preprocess else "samples"
        yield f"top-1 {self.top1:.1f}% ({low:.1f} to {high:.1f}) on {self.count} {unit}, with {self.runtime}"
        yield f"Split: {self.split}"
        yield f"Balanced accuracy {self.balanced_accuracy:.1f}%; recall, {format_class_values(self.recall_by_class)}"
        yield from self.warnings
        if preprocess := self.preprocess:
            mean, std = (",".join(f"{value:.4g}" for value in values) for values in (preprocess.mean, preprocess.std))
            yield (
                f"Preprocessing: {preprocess.size} px, {preprocess.interpolation}, crop {preprocess.crop_pct:g}, "
                f"mean {mean}, std {std}"
            )
        yield from format_unknown_classes(self.unknown_classes)


@dataclass(frozen=True)
class ClassScore:
    label: str | None
    """None if the model has no labels."""
    index: int
    probability: float | None
    """None if the file outputs integers without a scale."""

    def __str__(self) -> str:
        name = f"class {self.index}" if self.label is None else self.label
        return name if self.probability is None else f"{name} {self.probability:.1%}"


@dataclass(frozen=True)
class ClassPrediction:
    image: Path | None
    """None for a fused model."""
    guesses: tuple[ClassScore, ...]
    """By descending score."""

    def format_lines(self) -> Iterator[str]:
        yield (f"{self.image}: " if self.image else "") + ", ".join(map(str, self.guesses))


def rank_classes(
    labels: Sequence[str], scores: Array, probabilities: Array | None, count: int
) -> tuple[ClassScore, ...]:
    """The `count` classes with the highest `scores`, with their `labels` and `probabilities` where known."""
    return tuple(
        ClassScore(labels[i] if labels else None, i, None if probabilities is None else float(probabilities[i]))
        for i in (-scores).argsort(stable=True)[:count].tolist()
    )


def encode_labels_with_wordnet_ids(samples: Sequence[Sample], labels: tuple[str, ...]) -> Array:
    """If `labels` are ImageNet's, in any spelling and after any background class, WordNet ids match them too."""
    ground_truth, imagenet = encode_class_labels(samples, labels), get_imagenet_labels()
    offset = len(labels) - len(imagenet)
    if offset not in (0, 1):
        return ground_truth
    indices = match_classes(labels, imagenet)
    if sum(indices.get(label) == index for index, label in enumerate(labels[offset:])) < _MIN_IMAGENET_MATCHES:
        return ground_truth
    by_id = encode_class_labels(samples, imagenet)
    return np.where((ground_truth == UNKNOWN_CLASS) & (by_id != UNKNOWN_CLASS), by_id + offset, ground_truth)


def analyze_logits(
    samples: Sequence[Sample], labels: Sequence[str], ground_truth: Array | None, reference: Array, candidate: Array
) -> ErrorAnalysis:
    reference_classes, classes = reference.argmax(1), candidate.argmax(1)
    reference_confidence, confidence = softmax(reference).max(1), softmax(candidate).max(1)
    differing = np.flatnonzero(reference_classes != classes)
    # Evenly spaced in the order of the reference's confidence, so that the examples are representative.
    ranked = differing[np.argsort(-reference_confidence[differing], stable=True)]
    shown = ranked[np.linspace(0, len(ranked) - 1, min(len(ranked), len(samples), _EXAMPLE_COUNT)).round().astype(int)]
    examples = tuple(
        Disagreement(
            image="/".join(samples[index].path.parts[-2:]),
            truth=None if ground_truth is None or ground_truth[index] < 0 else labels[ground_truth[index]],
            original_label=labels[reference_classes[index]],
            original_probability=float(reference_confidence[index]),
            label=labels[classes[index]],
            probability=float(confidence[index]),
            thumbnail=encode_thumbnail(Image.fromarray(load_pixels(samples[index].path, _THUMBNAIL_PREPROCESS))),
        )
        for index in shown
    )
    if ground_truth is None:
        return ErrorAnalysis((), len(differing), None, None, examples)
    was_correct, is_correct, accuracies = reference_classes == ground_truth, classes == ground_truth, []
    for index in np.unique(ground_truth[ground_truth >= 0]):
        mask = ground_truth == index
        original_top1, _ = compute_top1(was_correct[mask])
        accuracies.append(ClassAccuracy(labels[index], int(mask.sum()), original_top1, *compute_top1(is_correct[mask])))
    accuracies.sort(key=lambda accuracy: accuracy.top1 - accuracy.original_top1)
    lost_count, gained_count = int((was_correct & ~is_correct).sum()), int((is_correct & ~was_correct).sum())
    return ErrorAnalysis(tuple(accuracies), len(differing), lost_count, gained_count, examples)

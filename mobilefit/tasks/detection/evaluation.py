"""The results of `eval` and `predict` for a detector, and its error analysis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mobilefit.data.datasets import Sample
from mobilefit.data.images import load_image, read_upright_size
from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.graph import Array
from mobilefit.tasks.detection.boxes import CLASS, CONFIDENCE_THRESHOLD, SCORE, is_scored
from mobilefit.tasks.detection.drawing import draw_boxes, write_drawing
from mobilefit.tasks.detection.metrics import COCO_MAP, MAP50, CocoEvaluation
from mobilefit.tasks.error_analysis import AnnotatedImage, ClassPrecision, ErrorAnalysis, encode_thumbnail
from mobilefit.tasks.inference import format_unknown_classes
from mobilefit.tasks.metrics import Interval, Metric

_EXAMPLE_COUNT, _EXAMPLE_SIZE = 6, (400, 400)


@dataclass(frozen=True)
class DetectionEvaluation:
    """Precisions are in percent."""

    map50: float
    map50_interval: Interval
    map: float
    """COCO mAP: the mean over IoU thresholds from 0.5 to 0.95."""
    ap50_by_class: dict[str, float]
    count: int
    boxes: int
    unknown_classes: tuple[str, ...]
    """The dataset's classes that the model lacks. Each has an average precision of 0."""
    skipped_images: int
    skipped_boxes: int
    runtime: str
    preprocess: Preprocess
    failure: str | None = None
    """Set if the model is at chance level or never detects a class."""
    warnings: tuple[str, ...] = ()
    """Such defects that the images are too few to confirm."""
    split: str = ""
    """Which of the dataset's samples were scored, and how many were left out."""

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return Metric(MAP50, self.map50, self.map50_interval), Metric(COCO_MAP, self.map)

    def format_lines(self) -> Iterator[str]:
        low, high = self.map50_interval
        yield f"mAP@0.5 {self.map50:.1f}% ({low:.1f} to {high:.1f}), COCO mAP {self.map:.1f}%"
        yield f"On {self.boxes} boxes in {self.count} images, with {self.runtime}"
        yield f"Split: {self.split}"
        yield "AP@0.5: " + ", ".join(f"{name} {ap50:.1f}%" for name, ap50 in self.ap50_by_class.items())
        yield from self.warnings
        yield from format_unknown_classes(self.unknown_classes)


@dataclass(frozen=True)
class Detection:
    label: str | None
    index: int
    score: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in pixels of the upright image."""


@dataclass(frozen=True)
class ImageDetections:
    image: Path
    detections: tuple[Detection, ...]
    """By descending score."""
    drawn: Path | None

    def format_lines(self) -> Iterator[str]:
        yield f"{self.image}: {len(self.detections)} found, drawn in {self.drawn}"
        for detection in self.detections:
            edges = ", ".join(f"{edge:.0f}" for edge in detection.box)
            yield f"  {detection.label or f'class {detection.index}'} {detection.score:.1%} at {edges}"


def report_detections(image: Path, rows: Array, labels: Sequence[str], drawing_path: Path | None) -> ImageDetections:
    """Convert `rows` to pixels of `image` and names from `labels`, and draw them at `drawing_path` if it is given."""
    (width, height), detections = read_upright_size(image), []
    if drawing_path:
        write_drawing(drawing_path, draw_boxes(load_image(image), rows, labels))
    for top, left, bottom, right, index, score in rows.tolist():
        box = left * width, top * height, right * width, bottom * height
        detections.append(Detection(labels[int(index)] if labels else None, int(index), score, box))
    return ImageDetections(image, tuple(detections), drawing_path)


def analyze_detections(
    samples: Sequence[Sample], labels: Sequence[str], ground_truth: Array | None, reference: Array, candidate: Array
) -> ErrorAnalysis:
    precisions, examples = [], []
    if ground_truth is not None and is_scored(ground_truth).any():
        evaluation, baseline = CocoEvaluation(candidate, ground_truth), CocoEvaluation(reference, ground_truth)
        box_counts = np.bincount(ground_truth[is_scored(ground_truth)][:, CLASS].astype(int))
        for index, ap50 in evaluation.ap50.items():
            interval = evaluation.compute_class_interval(index)
            precisions.append(
                ClassPrecision(labels[index], int(box_counts[index]), baseline.ap50[index], ap50, interval)
            )
    for index in np.linspace(0, len(samples) - 1, min(len(samples), _EXAMPLE_COUNT)).round().astype(int):
        path, rows = samples[index].path, candidate[index][candidate[index][:, SCORE] >= CONFIDENCE_THRESHOLD]
        (image := load_image(path)).thumbnail(_EXAMPLE_SIZE)
        box_count = None if ground_truth is None else int(is_scored(ground_truth[index]).sum())
        thumbnail = encode_thumbnail(draw_boxes(image, rows, labels))
        examples.append(AnnotatedImage(path.name, len(rows), box_count, thumbnail))
    precisions.sort(key=lambda precision: precision.ap50 - precision.original_ap50)
    return ErrorAnalysis((), 0, None, None, (), tuple(precisions), tuple(examples))

"""The detection task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mobilefit.data.annotations.discovery import find_box_layout
from mobilefit.data.datasets import Dataset, Sample
from mobilefit.data.labels import match_classes
from mobilefit.data.sample_stores import ImageStore
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.detector import BOX_SCALES, DetectionSpec
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.network import Network
from mobilefit.networks.zoo.ssdlite import reset_box_classes
from mobilefit.tasks.base import GraphRunner, Instances, PhaseConfig, PostprocessOp, Task, TrainingPhase
from mobilefit.tasks.defects import format_defect_failure, list_defect_warnings
from mobilefit.tasks.detection import boxes, metrics
from mobilefit.tasks.detection.drawing import choose_drawing_paths
from mobilefit.tasks.detection.evaluation import (
    DetectionEvaluation,
    ImageDetections,
    analyze_detections,
    report_detections,
)
from mobilefit.tasks.detection.selection import DetectionScorer
from mobilefit.tasks.inference import ModelRunner, PredictOptions, run_image_files
from mobilefit.tasks.splits import UNKNOWN_CLASS, collect_classes

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from mobilefit.training.objectives import ImageObjective

# An image has many boxes, and twice the pixels of a classifier's.
_BATCH_SIZE, _LEARNING_RATE = 8, 4e-4
_POSTPROCESSED_OUTPUT_COUNT = 4


class DetectionTask(Task):
    spec: DetectionSpec
    spec_type = DetectionSpec
    name = "detection"
    metric_key = "map50"
    scorer_type = DetectionScorer
    labelling_hint = "Add Pascal VOC or COCO annotations"
    max_downscale = 2  # Objects are small.
    target_divergence = 0.02

    find_layout = staticmethod(find_box_layout)
    create_pseudo_labels = staticmethod(boxes.create_pseudo_labels)
    compare_predictions = staticmethod(metrics.compare_detections)
    compute_expected_drops = staticmethod(metrics.compute_expected_drops)
    analyze_errors = staticmethod(analyze_detections)

    def validate_dataset(self, dataset: Dataset, network: Network) -> None:
        if not network.trained and not dataset.classes:
            raise MobilefitError(
                f"{dataset.root} has no boxes, and {network.name} is not trained on any.\n"
                "Give a directory of images with Pascal VOC or COCO annotations."
            )

    def encode_labels(self, samples: Sequence[Sample], labels: tuple[str, ...]) -> Array:
        indices = match_classes(collect_classes(samples), labels)
        rows = ([(*b[:4], indices.get(b.label, UNKNOWN_CLASS), b.ignored) for b in s.boxes or ()] for s in samples)
        return boxes.stack_rows(list(map(np.array, rows)))

    def list_instances(self, ground_truth: Array) -> Instances:
        rows = ground_truth[is_scored := boxes.is_scored(ground_truth)]
        return Instances(np.nonzero(is_scored)[0], rows[:, boxes.CLASS].astype(int), rows[:, :4])

    def reset_head(self, graph: Graph, class_count: int) -> Graph:
        return reset_box_classes(graph, class_count)

    def fit_head(
        self, network: Network, images: ImageStore, ground_truth: Array, sample_count: int, run_graph: GraphRunner
    ) -> Network:
        from mobilefit.tasks.detection.objective import train_head

        return train_head(network, images, ground_truth, sample_count)

    def create_objective(self, images: ImageStore, sample_count: int, ground_truth: Array | None) -> ImageObjective:
        from mobilefit.tasks.detection.objective import DetectionObjective

        return DetectionObjective(images, sample_count, ground_truth)

    def get_training_config(self, phase: TrainingPhase, network: Network, divergence: float = 0) -> PhaseConfig:
        if phase == "recovery":
            return PhaseConfig(_BATCH_SIZE, _LEARNING_RATE, 4_000, (3, 20))
        return PhaseConfig(_BATCH_SIZE, _LEARNING_RATE, 10_000, (8, 50))

    def flip_predictions(self, predictions: Array) -> Array:
        flipped = predictions.copy()
        flipped[..., [1, 3]] = 1 - predictions[..., [3, 1]]
        return flipped

    def get_output_decoder(self) -> Callable[[list[Array]], Array]:
        return self._decode_outputs

    def _decode_outputs(self, outputs: list[Array]) -> Array:
        tensors = [output[0] for output in outputs]
        if len(tensors) != _POSTPROCESSED_OUTPUT_COUNT:
            return boxes.decode_detections(self.spec, np.hstack(tensors))
        *columns, count = tensors
        return boxes.pad_rows(np.column_stack(columns)[: int(count)], len(columns[0]))

    def compute_divergence(self, reference: Array, candidate: Array) -> float:
        from mobilefit.tasks.detection.objective import split_outputs

        return float(self.compute_divergence_loss(split_outputs(reference), split_outputs(candidate)).mean())

    def compute_divergence_loss(self, reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
        from mobilefit.tasks.detection.objective import compute_divergence_loss

        return compute_divergence_loss(reference, candidate)

    def sample_curvature_probe(self, outputs: Sequence[Tensor], generator: Generator) -> Tensor:
        from mobilefit.tasks.detection.objective import sample_curvature_probe

        return sample_curvature_probe(outputs, generator)

    def get_logit_floors(self, graph: Graph) -> dict[str, float]:
        return {graph.outputs[1]: boxes.MIN_LOGIT}

    def build_metadata(self, outputs: list[Array]) -> dict[str, Any]:
        return {"postprocessed": len(outputs) == _POSTPROCESSED_OUTPUT_COUNT}

    def list_top_predictions(self, network: Network, outputs: list[Array], count: int) -> list[dict[str, Any]]:
        rows = self._decode_outputs(outputs)[:count].tolist()
        return [{"index": int(i), "score": score, "box": box} for *box, i, score in rows if i != boxes.PADDING_CLASS]

    def get_snippet_variables(self, network: Network) -> dict[str, Any]:
        return {"detector": self.spec, "box_scales": BOX_SCALES, "min_score": boxes.CONFIDENCE_THRESHOLD}

    def get_postprocess_op(self, network: Network) -> PostprocessOp:
        """The options are those of TFLite's detection_postprocess.cc."""
        count = self.spec.max_detections
        output_shapes = {
            "detection_boxes": [1, count, 4],
            "detection_classes": [1, count],
            "detection_scores": [1, count],
            "num_detections": [1],
        }
        options = {
            "max_detections": count,
            "max_classes_per_detection": 1,
            "detections_per_class": count,
            "use_regular_nms": True,
            "nms_score_threshold": float(self.spec.score_threshold),
            "nms_iou_threshold": float(self.spec.iou_threshold),
            "num_classes": network.class_count,
            **dict(zip(("y_scale", "x_scale", "h_scale", "w_scale"), BOX_SCALES, strict=True)),
        }
        return PostprocessOp("TFLite_Detection_PostProcess", output_shapes, {"anchors": self.spec.anchors}, options)

    def accepts_output_sizes(self, sizes: list[int | None], label_count: int) -> bool:
        anchor_count = len(self.spec.anchors)
        if len(sizes) == 2:  # A file without labels may have any class count.
            return sizes == [4 * anchor_count, label_count * anchor_count or sizes[1]]
        return len(sizes) == _POSTPROCESSED_OUTPUT_COUNT

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> DetectionEvaluation:
        classes = sorted(collect_classes(dataset.val))
        known = match_classes(classes, model.labels)
        unknown = tuple(name for name in classes if name not in known)
        ground_truth = self.encode_labels(dataset.val, labels := model.labels + unknown)
        if not (box_count := int(boxes.is_scored(ground_truth).sum())):
            raise MobilefitError(
                f"{dataset.root} has no ground-truth boxes. Give images with Pascal VOC or COCO annotations."
            )
        if not known:
            raise MobilefitError(
                f"The model knows no class of {dataset.root}, such as {classes[0]!r}. Train it on them."
            )
        detections = run_image_files(model, [sample.path for sample in dataset.val], "Detecting")
        evaluation = metrics.CocoEvaluation(detections, ground_truth)
        defects = evaluation.find_defects(len(model.labels))
        return DetectionEvaluation(
            map50=evaluation.map50,
            map50_interval=evaluation.map50_interval,
            map=evaluation.map,
            ap50_by_class={labels[index]: ap50 for index, ap50 in evaluation.ap50.items()},
            count=len(dataset.val),
            boxes=box_count,
            unknown_classes=unknown,
            skipped_images=len(dataset.skipped),
            skipped_boxes=len(dataset.skipped_boxes),
            runtime=model.describe_runtime(),
            preprocess=model.preprocess,
            failure=format_defect_failure(defects, labels),
            warnings=list_defect_warnings(defects, labels),
            split=dataset.split,
        )

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[ImageDetections, ...]:
        if not inputs or not self.spec.score_threshold <= options.min_score <= 1:
            raise MobilefitError(
                f"Give at least one image, and a {format_option('min_score')} from {self.spec.score_threshold:g} to 1."
            )
        paths, directory = [Path(name).expanduser() for name in inputs], options.output_directory
        drawing_paths = choose_drawing_paths(paths, directory, options.force) if directory else {}
        return tuple(
            report_detections(
                path, rows[rows[:, boxes.SCORE] >= options.min_score], model.labels, drawing_paths.get(path)
            )
            for path, rows in zip(paths, run_image_files(model, paths, "Detecting"), strict=True)
        )

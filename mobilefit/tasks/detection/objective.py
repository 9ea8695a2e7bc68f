"""A detector's augmentation, losses and head training, in torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mobilefit.data.preprocess import Pixels, Preprocess
from mobilefit.data.sample_stores import ImageStore
from mobilefit.networks.detector import DetectionSpec
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.networks.zoo.ssdlite import HEAD_STAGES
from mobilefit.tasks.detection.boxes import (
    CLASS,
    CONFIDENCE_THRESHOLD,
    IGNORED,
    MIN_LOGIT,
    PADDING_CLASS,
    SCORE,
    compute_areas,
    compute_intersections,
    compute_pairwise_iou,
    decode_boxes,
    decode_detections,
    get_detector,
    is_scored,
    stack_rows,
)
from mobilefit.training.augmentation import Crop, crop_images
from mobilefit.training.executor import preprocess_records
from mobilefit.training.objectives import ImageObjective, TrainingConfig, TrainingStep
from mobilefit.training.trainable import calibrate_batch_norms
from mobilefit.training.trainer import TrainingState, advance_training

_MAX_ZOOM, _MAX_ASPECT_RATIO = 1.4, 1.15
_PADDING_VALUE = 118
# A box that is less visible is neither an object nor background.
_MIN_VISIBLE_FRACTION = 0.4
_MAX_LOG_SCALE = 5
_ANCHORS_PER_BOX = 10
_SCORE_EXPONENT, _IOU_EXPONENT = 0.5, 6
_BOX_WEIGHT, _TEACHER_WEIGHT = 4.0, 3.0
# The divergence's curvature in each box offset. One unit moves a box by a tenth of its anchor.
_BOX_CURVATURE = 0.5
_HEAD_STEPS, _HEAD_BATCH_SIZE, _HEAD_LEARNING_RATE, _MAX_HEAD_EPOCHS = 250, 8, 2e-3, 12
_BATCH_NORM_IMAGES = 16


class DetectionObjective(ImageObjective):
    """Without `ground_truth`, the teacher's confident detections are the labels."""

    @property
    def sample_weights(self) -> Array | None:
        """Repeat factor sampling (Gupta et al., LVIS, 2019): by the square root of the rarest class's rarity."""
        if self.ground_truth is None:
            return None
        rows = self.ground_truth[: self.sample_count]
        pairs = np.column_stack([np.nonzero(is_scored(rows))[0], rows[is_scored(rows)][:, CLASS]]).astype(int)
        images, classes = np.unique(pairs, axis=0).T
        image_counts, weights = np.bincount(classes, minlength=1), np.ones(len(rows))
        np.maximum.at(weights, images, np.sqrt(image_counts.max() / image_counts[classes]))
        return weights

    def compute_loss(self, step: TrainingStep) -> Tensor:
        augmentations = [
            _Augmentation.sample_random(step.rng, step.config.horizontal_flip) for _ in range(step.config.batch_size)
        ]
        augmentations, images = augmentations[step.shard], self.images.load(step.indices)
        if self.ground_truth is not None:
            is_unflipped = np.isin(self.ground_truth[step.indices][..., CLASS], list(self.unflipped_classes))
            for index in np.flatnonzero(is_unflipped.any(1)):
                augmentations[index] = replace(augmentations[index], is_flipped=False)
        network = step.network.set_resolution(step.preprocess.size) if step.config.resolutions else step.network
        detector, labels = get_detector(network), None
        outputs = step.run_model(step.model, _augment_images(images, augmentations, network.preprocess))
        if self.ground_truth is not None:
            labels = list(
                map(_Augmentation.transform_boxes, augmentations, self.ground_truth[step.indices], strict=True)
            )
        loss = torch.zeros((), device=step.device)
        if self.teacher and step.teacher:
            has_same_anchors = get_detector(self.teacher).levels == detector.levels
            if has_same_anchors or labels is None:
                with torch.no_grad():
                    reference = step.run_model(
                        step.teacher, _augment_images(images, augmentations, self.teacher.preprocess)
                    )
                if has_same_anchors:
                    loss = _TEACHER_WEIGHT * compute_divergence_loss(reference, outputs).mean()
                labels = labels or _select_confident_boxes(get_detector(self.teacher), reference)
        assert labels
        return loss + compute_detection_loss(detector, outputs, stack_rows(labels))


def train_head(network: Network, images: ImageStore, ground_truth: Array, sample_count: int) -> Network:
    """Briefly train the layers after the backbone. It uses no flips, so the result can show whether they are safe."""
    graph = network.graph
    backbone = frozenset(node.name for node in graph.nodes if node.stage not in HEAD_STAGES)
    if not network.trained:
        untrained = graph.shapes.keys() - (backbone if network.has_backbone else set())
        inputs = preprocess_records(images.load(range(sample_count)[:_BATCH_NORM_IMAGES]), images.input_transform)
        graph = calibrate_batch_norms(graph, untrained, inputs)
    steps = min(_HEAD_STEPS, math.ceil(_MAX_HEAD_EPOCHS * sample_count / _HEAD_BATCH_SIZE))
    config = TrainingConfig(
        steps, _HEAD_BATCH_SIZE, _HEAD_LEARNING_RATE, from_scratch=False, horizontal_flip=False, seed=0, frozen=backbone
    )
    state = TrainingState(replace(network, graph=graph, has_backbone=False))
    return advance_training(DetectionObjective(images, sample_count, ground_truth), state, config, math.inf).network


@dataclass(frozen=True)
class _Augmentation:
    """A crop in fractions of the image, which may extend past its edges, with a flip and color jitter."""

    corner: Array
    size: Array
    is_flipped: bool
    gain: Array
    offset: float

    @classmethod
    def sample_random(cls, rng: np.random.Generator, allow_flip: bool) -> _Augmentation:
        size = _MAX_ZOOM ** rng.uniform(-1, 1) * _MAX_ASPECT_RATIO ** (rng.uniform(-1, 1) * np.array([1, -1]))
        gain = np.exp(rng.uniform(-0.2, 0.2) + rng.uniform(-0.05, 0.05, 3))
        return cls(rng.random(2) * (1 - size), size, allow_flip and rng.random() < 0.5, gain, rng.uniform(-20, 20))

    def crop_image(self, image: Pixels, preprocess: Preprocess) -> Pixels:
        (top, left), (height, width) = np.rint(np.array([self.corner, self.size]) * len(image)).astype(int).tolist()
        canvas = np.full((1, height, width, 3), _PADDING_VALUE, np.uint8)
        visible = image[max(top, 0) : top + height, max(left, 0) : left + width]
        canvas[0, max(-top, 0) :, max(-left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
        return crop_images(canvas, [Crop(0, 0, height, width, self.is_flipped)], preprocess)

    def transform_boxes(self, rows: Array) -> Array:
        rows = rows[rows[:, CLASS] != PADDING_CLASS]
        boxes = (rows[:, :4] - np.tile(self.corner, 2)) / np.tile(self.size, 2)
        if self.is_flipped:
            boxes[:, [1, 3]] = 1 - boxes[:, [3, 1]]
        visible_fractions = compute_areas(boxes.clip(0, 1)) / compute_areas(boxes)
        is_ignored = np.maximum(rows[:, IGNORED], visible_fractions < _MIN_VISIBLE_FRACTION)
        transformed: Array = np.column_stack([boxes, rows[:, CLASS], is_ignored])[visible_fractions > 0]
        return transformed


def _augment_images(images: Pixels, augmentations: list[_Augmentation], preprocess: Preprocess) -> list[Array]:
    crops = [a.crop_image(image, preprocess) for a, image in zip(augmentations, images, strict=True)]
    inputs = preprocess.normalize(np.concatenate(crops))
    gains = torch.tensor(np.array([a.gain for a in augmentations]), dtype=torch.float32)
    offsets = torch.tensor([a.offset / 255 for a in augmentations])[:, None] / torch.tensor(preprocess.std)
    torch.from_numpy(inputs).mul_(gains[:, :, None, None]).add_(offsets[:, :, None, None])
    return [inputs]


def _select_confident_boxes(detector: DetectionSpec, outputs: list[Tensor]) -> list[Array]:
    detections = (decode_detections(detector, row) for row in torch.cat(outputs, 1).transpose(1, 2).cpu().numpy())
    return [rows[rows[:, SCORE] >= CONFIDENCE_THRESHOLD] * [1, 1, 1, 1, 1, 0] for rows in detections]


def split_outputs(outputs: Array) -> list[Tensor]:
    """From (images, anchors, 4 + classes) to the graph's two (images, values, anchors) tensors."""
    return [torch.from_numpy(part).mT for part in np.split(outputs, [4], 2)]


def compute_detection_loss(detector: DetectionSpec, outputs: list[Tensor], ground_truth: Array) -> Tensor:
    """A score's target is the quality of its box, so that an object's best box outranks its neighbors."""
    offsets, batch_logits = (output.transpose(1, 2) for output in outputs)
    anchors, batch_rows = (torch.from_numpy(array).to(offsets.device) for array in (detector.anchors, ground_truth))
    batch_boxes = decode_boxes(offsets, anchors, _MAX_LOG_SCALE, torch)
    total, normalizer = torch.zeros((), device=offsets.device), torch.ones((), device=offsets.device)
    for boxes, logits, padded_rows in zip(batch_boxes, batch_logits, batch_rows, strict=True):
        rows = padded_rows[padded_rows[:, CLASS] != PADDING_CLASS]
        objects, ignored = rows[rows[:, IGNORED] == 0], rows[rows[:, IGNORED] != 0]
        with torch.no_grad():
            positives, matches, quality = _assign_anchors(anchors, boxes, logits, objects, 1 / detector.levels[0].side)
            targets = torch.zeros_like(logits).index_put_((positives, objects[matches, CLASS].long()), quality)
            is_covered = compute_intersections(boxes[:, None], ignored[None], torch) > compute_areas(boxes)[:, None] / 2
            weights = (~is_covered.any(1)).index_fill_(0, positives, True)[:, None].float()
        total = total + F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
        total = total + _BOX_WEIGHT * quality @ (1 - _compute_giou(boxes[positives], objects[matches]))
        normalizer += quality.sum()
    return total / normalizer


def _assign_anchors(anchors: Tensor, boxes: Tensor, logits: Tensor, objects: Tensor, cell: float) -> tuple[Tensor, ...]:
    """The positive anchors, the object of each, and their target scores (Feng et al., TOOD, 2021).

    An object takes the anchors inside it that already predict it best, so any anchor shapes suit any dataset.
    """
    if not len(objects):
        empty = torch.zeros(0, dtype=torch.long, device=boxes.device)
        return empty, empty, empty.float()
    centers = (objects[:, 2:4] + objects[:, :2]) / 2
    radii = ((objects[:, 2:4] - objects[:, :2]) / 2).clamp(min=cell * 0.6)
    is_inside = ((anchors[None, :, :2] - centers[:, None]).abs() < radii[:, None]).all(-1)
    iou = compute_pairwise_iou(objects, boxes, 0, torch) + 1e-3
    alignment = logits.T[objects[:, CLASS].long()].sigmoid() ** _SCORE_EXPONENT * iou**_IOU_EXPONENT * is_inside
    thresholds = alignment.topk(min(_ANCHORS_PER_BOX, len(anchors)), 1).values[:, -1:]
    mask = (alignment >= thresholds) & (alignment > 0)
    best_iou, matches = (iou * mask).max(0)
    mask &= matches == torch.arange(len(objects), device=boxes.device)[:, None]
    alignment = alignment * mask
    quality = alignment / alignment.amax(1, keepdim=True).clamp(min=1e-35) * (iou * mask).amax(1, keepdim=True)
    positives = best_iou.nonzero()[:, 0]
    return positives, matches[positives], quality.amax(0)[positives].clamp(max=1)


def _compute_giou(first: Tensor, second: Tensor) -> Tensor:
    """Generalized IoU (Rezatofighi et al.), which has a gradient for disjoint boxes."""
    intersection = compute_intersections(first, second, torch)
    union = compute_areas(first) + compute_areas(second) - intersection
    hull = (torch.maximum(first[:, 2:4], second[:, 2:4]) - torch.minimum(first[:, :2], second[:, :2])).prod(-1)
    giou: Tensor = intersection / union - (hull - union) / hull
    return giou


def compute_divergence_loss(reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
    """The mean per object: a KL term for each score, and a squared error for each box, weighted by its score."""
    p = reference[1].sigmoid()
    cross_entropy, entropy = (
        F.binary_cross_entropy_with_logits(x[1], p, reduction="none") for x in (candidate, reference)
    )
    boxes = _compute_box_weights(p) * (candidate[0] - reference[0]).square() / 2
    scores = (cross_entropy - entropy) * (torch.maximum(reference[1], candidate[1]) > MIN_LOGIT + 0.5)
    return (scores.sum((1, 2)) + boxes.sum((1, 2))).clamp(min=0) / _count_objects(p).flatten()


def sample_curvature_probe(outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    total, p = torch.zeros(()), outputs[1].detach().sigmoid()
    for output, curvature in zip(outputs, (_compute_box_weights(p), p * (1 - p)), strict=True):
        direction = (curvature / _count_objects(p)).sqrt() * torch.randn(output.shape, generator=generator)
        total = total + (direction * output).sum()
    return total


def _compute_box_weights(probabilities: Tensor) -> Tensor:
    return _BOX_CURVATURE * probabilities.amax(1, keepdim=True).square()


def _count_objects(probabilities: Tensor) -> Tensor:
    return probabilities.sum((1, 2), keepdim=True) + 1

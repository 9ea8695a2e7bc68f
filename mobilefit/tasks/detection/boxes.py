"""Box decoding, IoU and non-maximum suppression, with the encoding of TensorFlow's Object Detection API.

A box is (top, left, bottom, right), in fractions of the image's height and width. A row is a box, a class index, and
then a detection's score or a ground-truth box's "ignored" flag. Functions with an `xp` parameter take NumPy arrays or
torch tensors, and `xp` is the matching module.
"""

from typing import Any

import numpy as np

from mobilefit.networks.detector import BOX_SCALES, DetectionSpec
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network

CLASS, SCORE, IGNORED = 4, 5, 5
PADDING_CLASS = -1
MIN_LOGIT = -6.0
"""Well below the lowest reported score, so lower logits need not be distinguished."""
CONFIDENCE_THRESHOLD = 0.4
"""From this score, a detection is shown or used as a pseudo-label."""
_MAX_LOG_SCALE = 10


def get_detector(network: Network) -> DetectionSpec:
    assert isinstance(network.task_spec, DetectionSpec)
    return network.task_spec


def decode_boxes(offsets: Any, anchors: Any, max_log_scale: float, xp: Any = np) -> Any:
    """Apply `offsets` to `anchors` (y, x, height, width), with log size ratios clamped to `max_log_scale`."""
    offsets = offsets / xp.asarray(BOX_SCALES, dtype=anchors.dtype, device=anchors.device)
    centers = anchors[:, :2] + offsets[..., :2] * anchors[:, 2:]
    half_sizes = xp.exp(offsets[..., 2:].clip(max=max_log_scale)) * anchors[:, 2:] / 2
    return xp.concatenate([centers - half_sizes, centers + half_sizes], -1)


def compute_areas(boxes: Any) -> Any:
    return (boxes[..., 2:4] - boxes[..., :2]).prod(-1)


def compute_intersections(first: Any, second: Any, xp: Any = np) -> Any:
    sides = (xp.minimum(first[..., 2:4], second[..., 2:4]) - xp.maximum(first[..., :2], second[..., :2])).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def compute_pairwise_iou(first: Any, second: Any, epsilon: float = 1e-12, xp: Any = np) -> Any:
    """The IoU of each box in `first` with each in `second`. `epsilon` is added to the union."""
    intersections = compute_intersections(first[:, None], second[None], xp)
    return intersections / (compute_areas(first)[:, None] + compute_areas(second) - intersections + epsilon)


def decode_detections(detector: DetectionSpec, outputs: Array) -> Array:
    """From one image's (anchors, 4 + classes) `outputs` to `max_detections` rows, by descending score."""
    scores = sigmoid(outputs[:, 4:])
    anchors, classes = np.nonzero(scores >= detector.score_threshold)
    order = np.argsort(-scores[anchors, classes], stable=True)
    anchors, classes = anchors[order], classes[order]
    boxes = decode_boxes(outputs[anchors, :4], detector.anchors[anchors], _MAX_LOG_SCALE)
    rows, kept = np.column_stack([boxes, classes, scores[anchors, classes]]), list[Array]()
    while len(rows) and len(kept) < detector.max_detections:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        iou = compute_pairwise_iou(best[None], rows)[0]
        rows = rows[(rows[:, CLASS] != best[CLASS]) | (iou <= detector.iou_threshold)]
    return pad_rows(np.reshape(kept, (-1, 6)), detector.max_detections)


def sigmoid(logits: Array) -> Array:
    probabilities: Array = 1 / (1 + np.exp(-logits.clip(-30, 30)))
    return probabilities


def pad_rows(rows: Array, row_count: int) -> Array:
    """`rows`, clipped to the image and padded to `row_count`."""
    padded = np.tile(np.array([0, 0, 0, 0, PADDING_CLASS, 0], np.float32), (row_count, 1))
    padded[: len(rows)] = rows
    padded[:, :4] = padded[:, :4].clip(0, 1)
    return padded


def stack_rows(rows_by_image: list[Array]) -> Array:
    row_count = max([1, *map(len, rows_by_image)])
    return np.stack([pad_rows(np.reshape(rows, (-1, 6)), row_count) for rows in rows_by_image])


def is_scored(ground_truth: Array) -> Array:
    """The mask of rows that are neither padding nor ignored."""
    mask: Array = (ground_truth[..., CLASS] != PADDING_CLASS) & (ground_truth[..., IGNORED] == 0)
    return mask


def create_pseudo_labels(detections: Array) -> Array:
    """Ground truth from the confident `detections`, or else the best one. Borderline ones become ignored boxes."""
    ground_truth, scores = detections.copy(), detections[..., SCORE]
    ground_truth[..., IGNORED] = scores < min(CONFIDENCE_THRESHOLD, scores.max())
    ground_truth[(ground_truth[..., IGNORED] == 1) & (scores < CONFIDENCE_THRESHOLD / 2), CLASS] = PADDING_CLASS
    return ground_truth

"""COCO's mean average precision, computed by pycocotools, with intervals from bootstrapping the images."""

import io
import math
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any

import numpy as np

from mobilefit.networks.graph import Array
from mobilefit.tasks.defects import ChanceLevel, Defect, find_unpredicted_classes
from mobilefit.tasks.detection.boxes import CLASS, PADDING_CLASS, create_pseudo_labels, is_scored, sigmoid
from mobilefit.tasks.metrics import ClassComparison, Interval, Metric, MetricComparison

MAP50, COCO_MAP = "mAP@0.5", "COCO mAP"
# Random boxes score below this mAP@0.5, in percent.
_CHANCE_MAP50 = 1.0


class CocoEvaluation:
    """`detections` against `ground_truth`, both (images, rows, 6), in percent. At least one box must be scored."""

    def __init__(self, detections: Array, ground_truth: Array, resample_count: int = 200) -> None:
        from pycocotools.cocoeval import COCOeval

        self._image_count, self._resample_count = len(ground_truth), resample_count
        classes = np.unique(ground_truth[is_scored(ground_truth)][:, CLASS]).astype(int).tolist()
        with redirect_stdout(io.StringIO()):
            evaluator = COCOeval(_to_coco(ground_truth, classes, True), _to_coco(detections, classes, False), "bbox")
            evaluator.params.areaRng, evaluator.params.areaRngLbl = evaluator.params.areaRng[:1], ["all"]
            evaluator.params.maxDets = [100]
            evaluator.evaluate()
            evaluator.accumulate()
        self._evaluator, self._ground_truth = evaluator, ground_truth
        precisions = 100 * evaluator.eval["precision"][..., 0, 0].mean(1)  # By IoU threshold and class.
        self.ap50 = dict(zip(classes, precisions[0].tolist(), strict=True))
        self.map50, self.map = float(precisions[0].mean()), float(precisions.mean())

    @property
    def map50_interval(self) -> Interval:
        return _compute_interval(self.resampled_map50)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return Metric(MAP50, self.map50, self.map50_interval), Metric(COCO_MAP, self.map)

    @property
    def resampled_map50(self) -> Array:
        """By resample. The resamples depend only on the image count, so two evaluations are paired."""
        precisions = np.array(list(self._resampled_ap50.values()))
        means: Array = np.nanmean(precisions[:, ~np.isnan(precisions).all(0)], 0)
        return means

    def count_boxes(self, class_index: int) -> Array:
        """By image, the number of scored ground-truth boxes of `class_index`."""
        counts: Array = (is_scored(self._ground_truth) & (self._ground_truth[..., CLASS] == class_index)).sum(1)
        return counts

    def find_defects(self, class_count: float = math.inf) -> tuple[Defect, ...]:
        """Among the first `class_count` classes, one is unpredicted if none of its boxes is detected."""
        if self.map50 < _CHANCE_MAP50:
            return (ChanceLevel(MAP50, self.map50, 0),)
        # Images are counted, because the boxes of one image are correlated.
        image_counts = {i: int(np.count_nonzero(self.count_boxes(i))) for i in self.ap50 if i < class_count}
        undetected = [index for index in image_counts if not self.ap50[index]]
        mean_ap = float(np.mean([ap50 for ap50 in self.ap50.values() if ap50])) / 100
        return find_unpredicted_classes(image_counts, undetected, mean_ap, self._image_count)

    def compute_class_interval(self, class_index: int) -> Interval:
        return _compute_interval(self._resampled_ap50[class_index])

    @cached_property
    def _resampled_ap50(self) -> dict[int, Array]:
        count, recalls = self._image_count, self._evaluator.params.recThrs
        image_weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, self._resample_count)
        matches: dict[int, list[Any]] = {class_index: [] for class_index in self.ap50}
        for match in filter(None, self._evaluator.evalImgs):
            matches[match["category_id"]].append(match)
        return {index: _compute_weighted_ap(matches[index], image_weights, recalls) for index in matches}


def compare_detections(reference: Array, candidate: Array, ground_truth: Array | None) -> MetricComparison:
    agreement, drops, pseudo_labels = 100.0, np.zeros(1), create_pseudo_labels(reference)
    if is_scored(pseudo_labels).any():
        evaluation = CocoEvaluation(candidate, pseudo_labels)
        agreement, drops = evaluation.map50, 100 - evaluation.resampled_map50
    if ground_truth is None or not is_scored(ground_truth).any():
        # Every change counts against the candidate, although the reference's boxes are not all correct.
        standard_error = _compute_standard_error(drops, pseudo_labels)
        return MetricComparison((), (), agreement, 100 - agreement, standard_error, is_drop_upper_bound=True)
    evaluation, baseline = CocoEvaluation(candidate, ground_truth), CocoEvaluation(reference, ground_truth)
    drops = baseline.resampled_map50 - evaluation.resampled_map50
    return MetricComparison(
        metrics=evaluation.metrics,
        reference_metrics=baseline.metrics,
        agreement=agreement,
        drop=baseline.map50 - evaluation.map50,
        drop_standard_error=_compute_standard_error(drops, ground_truth),
        classes=tuple(
            ClassComparison(index, int(evaluation.count_boxes(index).sum()), ap50, baseline.ap50[index])
            for index, ap50 in evaluation.ap50.items()
        ),
        defects=evaluation.find_defects(),
        reference_defects=baseline.find_defects(),
    )


def _compute_standard_error(resampled_drops: Array, ground_truth: Array) -> float:
    """One missed pseudo-box keeps a few error-free images from giving a standard error of zero."""
    return math.hypot(resampled_drops.std(), 100 / (is_scored(ground_truth).sum() + 1))


def compute_expected_drops(reference: Array, candidate: Array) -> Array:
    """Each model predicts its top k scores, where k is the count of objects that `reference` expects."""
    drops = []
    for pair in zip(reference, candidate, strict=True):
        logits = [outputs[:, 4:].ravel() for outputs in pair]
        probabilities = sigmoid(logits[0])
        k = max(1, round(float(probabilities.sum())))
        reference_hits, hits = (probabilities[np.argpartition(scores, -k)[-k:]].sum() for scores in logits)
        drops.append(float((reference_hits - hits) / k))
    return np.array(drops)


def _to_coco(rows_by_image: Array, classes: list[int], is_ground_truth: bool) -> Any:
    """IoU is invariant to the scale of each axis, so fractions of the image serve as pixels."""
    from pycocotools.coco import COCO

    coco, annotations = COCO(), list[dict[str, Any]]()
    for image_id, rows in enumerate(rows_by_image):
        for top, left, bottom, right, class_index, score in rows[rows[:, CLASS] != PADDING_CLASS].tolist():
            is_ignored = is_ground_truth and score
            box = {"bbox": [left, top, right - left, bottom - top], "area": 1, "iscrowd": int(is_ignored)}
            # An id of 0 would mean no match.
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(class_index)}
            annotations.append(ids | box | {"score": score})
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(rows_by_image))],
        "categories": [{"id": class_index} for class_index in classes],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _compute_weighted_ap(matches: list[Any], image_weights: Array, recalls: Array) -> Array:
    """One class's AP for each row of `image_weights`, or NaN where the weighted images have none of its boxes."""
    images = np.concatenate([np.full(len(match["dtIds"]), match["image_id"]) for match in matches])
    is_hit, is_ignored = (np.concatenate([match[key][0] for match in matches]) > 0 for key in ("dtMatches", "dtIgnore"))
    order = np.argsort(-np.concatenate([match["dtScores"] for match in matches]), stable=True)
    order = order[~is_ignored[order]]
    box_counts = [(match["gtIgnore"] == 0).sum() for match in matches]
    totals = image_weights[:, [match["image_id"] for match in matches]] @ box_counts
    precisions = np.full(len(image_weights), np.nan)
    for index in np.flatnonzero(totals):
        weights = image_weights[index, images[order]]
        hits = np.cumsum(weights * is_hit[order])
        envelope = np.maximum.accumulate((hits / np.cumsum(weights).clip(min=1))[::-1])[::-1]
        precisions[index] = 100 * np.append(envelope, 0)[np.searchsorted(hits / totals[index], recalls)].mean()
    return precisions


def _compute_interval(resampled_values: Array) -> Interval:
    low, high = np.nanpercentile(resampled_values, (2.5, 97.5)).tolist()
    return low, high

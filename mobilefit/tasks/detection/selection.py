"""Scores detectors on the selection split."""

from functools import cached_property

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.tasks.base import SelectionScorer
from mobilefit.tasks.detection.boxes import create_pseudo_labels, decode_detections, get_detector, is_scored
from mobilefit.tasks.detection.metrics import MAP50, CocoEvaluation
from mobilefit.tasks.metrics import Drop, SelectionMetrics


class DetectionScorer(SelectionScorer):
    """Anchors differ between resolutions, so outputs are compared through ground-truth boxes, never directly."""

    def score_outputs(self, outputs: Array, network: Network) -> SelectionMetrics:
        (candidate, loss), (reference, reference_loss) = self._evaluate_outputs(outputs, network), self._baseline
        resampled_drops = reference.resampled_map50 - candidate.resampled_map50
        drop = Drop(MAP50, reference.map50 - candidate.map50, float(resampled_drops.std()))
        return SelectionMetrics(
            score=candidate.map50,
            score_interval=candidate.map50_interval,
            loss=loss,
            divergence=abs(loss - reference_loss),
            drop=drop.points,
            drop_error=drop.standard_error,
            observed_drops=(drop,) if self._targets is self.ground_truth else (),
        )

    @cached_property
    def _targets(self) -> Array:
        if self.ground_truth is not None and is_scored(self.ground_truth).any():
            return self.ground_truth
        pseudo_labels = create_pseudo_labels(_decode_batch(self.original_outputs, self.original))
        if not is_scored(pseudo_labels).any():
            raise MobilefitError(f"{self.original.name} detects nothing in these images. Give images of its classes.")
        return pseudo_labels

    @cached_property
    def _baseline(self) -> tuple[CocoEvaluation, float]:
        return self._evaluate_outputs(self.original_outputs, self.original)

    def _evaluate_outputs(self, outputs: Array, network: Network) -> tuple[CocoEvaluation, float]:
        from mobilefit.tasks.detection.objective import compute_detection_loss, split_outputs

        loss = float(compute_detection_loss(get_detector(network), split_outputs(outputs), self._targets))
        return CocoEvaluation(_decode_batch(outputs, network), self._targets), loss


def _decode_batch(outputs: Array, network: Network) -> Array:
    return np.stack([decode_detections(get_detector(network), image_outputs) for image_outputs in outputs])

"""Detects a BGR model that does not declare its channel order, from its accuracy on labeled images."""

from collections.abc import Sequence
from dataclasses import replace

from mobilefit.data.datasets import Sample, shuffle_balanced
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.files.predictor import Predictor
from mobilefit.tasks.inference import run_image_files

_MAX_IMAGE_COUNT = 384
# The gain from swapped channels must exceed both: points of the primary metric, and paired standard errors.
_MIN_GAIN, _MIN_Z_SCORE = 5.0, 3.0


def check_channel_order(name: str, predictor: Predictor, samples: Sequence[Sample]) -> None:
    """Raise MobilefitError if `predictor`, the model `name`, is clearly more accurate on `samples` in BGR order."""
    task, samples = predictor.task, shuffle_balanced(samples, seed=0)[:_MAX_IMAGE_COUNT]
    if (ground_truth := task.encode_known_labels(samples, predictor.labels)) is None:
        return
    paths = [sample.path for sample in samples]
    bgr_outputs, rgb_outputs = (
        run_image_files(replace(predictor, takes_bgr=takes_bgr), paths, "Checking the channel order")
        for takes_bgr in (True, False)
    )
    comparison = task.compare_predictions(bgr_outputs, rgb_outputs, ground_truth)
    if comparison.drop > max(_MIN_GAIN, _MIN_Z_SCORE * comparison.drop_standard_error):
        bgr_metric, rgb_metric = comparison.reference_metrics[0], comparison.metrics[0]
        raise MobilefitError(
            f"{name} does not declare its channel order, and appears to take BGR: on {len(paths)} images its "
            f"{bgr_metric.name} is {bgr_metric.value:.1f}% in BGR and {rgb_metric.value:.1f}% in RGB.\n"
            f"Pass {format_option('channel_order', 'bgr')}, with the mean and std in B,G,R order, "
            f"or {format_option('channel_order', 'rgb')} to feed it RGB regardless."
        )

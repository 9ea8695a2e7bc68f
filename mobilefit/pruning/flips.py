"""Finds the classes that a horizontal flip changes, which training must not flip."""

import math
from dataclasses import replace
from itertools import batched

import numpy as np

from mobilefit.data.preprocess import Pixels
from mobilefit.execution.step_runner import StepRunner
from mobilefit.export.predictions import predict_in_float
from mobilefit.networks.network import Network
from mobilefit.progress import format_names, logger
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.tasks.base import Instances
from mobilefit.tasks.defects import get_label
from mobilefit.training import flip_test
from mobilefit.training.augmentation import Crop, crop_images
from mobilefit.training.class_balance import select_per_class

_PIXEL_TEST_LIMITS, _NETWORK_TEST_LIMITS = (96, 10_000), (32, 512)  # Instances per class, and in total.
_BATCH_SIZE = 32
_MIN_TESTED_INSTANCES = 4
# In points. A network also loses some accuracy on any flipped image that it was fitted on.
_MAX_FLIP_DROP = 25.0


def exclude_directional_classes(runner: StepRunner, split: TrainingSplit, network: Network) -> TrainingSplit:
    """`split` with its `unflipped_classes` found and logged. `network` is trained on its classes."""
    indices = runner.run_step("unflipped classes", find_unflipped_classes, split, network)
    if indices:
        names = [get_label(network.labels, index) for index in sorted(indices)]
        logger.info(
            f"A horizontal flip appears to change {len(names)} of {network.class_count} classes, "
            f"so random flips are disabled for them: {format_names(names)}"
        )
    return replace(split, unflipped_classes=indices)


def find_unflipped_classes(split: TrainingSplit, network: Network) -> frozenset[int]:
    """The classes of `split` whose images face one way, or which `network` gets wrong after a flip.

    Without labels, the classes are the predictions of `network`.
    """
    task, images = split.task, split.get_images(network)
    if split.ground_truth is None:
        indices = list(range(len(images))[: _NETWORK_TEST_LIMITS[1]])
    else:
        instances = task.list_instances(split.ground_truth)
        indices = np.unique(instances.samples[select_per_class(instances.classes, *_NETWORK_TEST_LIMITS)]).tolist()
    if not indices:
        return frozenset()
    batches = images.get_batches(_BATCH_SIZE, indices)
    reference = predict_in_float(network, batches)
    ground_truth = task.create_pseudo_labels(reference) if split.ground_truth is None else split.ground_truth[indices]
    if ground_truth is None:
        return frozenset()
    flipped = task.flip_predictions(predict_in_float(network, (pixels[:, :, ::-1] for pixels in batches)))
    classes = task.compare_predictions(reference, flipped, ground_truth).classes
    tested = [result for result in classes if result.count >= _MIN_TESTED_INSTANCES]
    # The standard error of a percentage is at most 50 / sqrt(count).
    changed = {c.index for c in tested if c.reference_value - c.value - 50 / math.sqrt(c.count) >= _MAX_FLIP_DROP}
    if split.ground_truth is None:
        directional = _test_pixels(split, task.list_instances(ground_truth))
        return frozenset(changed | directional.intersection(result.index for result in tested))
    return frozenset(changed | _test_pixels(split, task.list_instances(split.ground_truth)))


def _test_pixels(split: TrainingSplit, instances: Instances) -> set[int]:
    images, selected = split.uncropped_images, select_per_class(instances.classes, *_PIXEL_TEST_LIMITS)
    preprocess = replace(images.preprocess, size=flip_test.IMAGE_SIZE)

    def load_instance(index: int) -> Pixels:
        crop = Crop.from_box(images.preprocess.size, instances.boxes[index])
        return crop_images(images.load([int(instances.samples[index])]), [crop], preprocess)

    batches = (
        np.concatenate(list(map(load_instance, batch))) for batch in batched(selected, _BATCH_SIZE, strict=False)
    )
    differences = list(map(flip_test.compute_flip_differences, batches))
    return (
        flip_test.find_directional_classes(np.concatenate(differences), instances.classes[selected])
        if selected
        else set()
    )

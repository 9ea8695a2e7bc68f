"""The training images, with a held-out selection split for choosing between candidates."""

from dataclasses import dataclass, replace

import numpy as np

from mobilefit.data.datasets import Dataset, shuffle_balanced
from mobilefit.data.sample_stores import ImageStore
from mobilefit.errors import MobilefitError
from mobilefit.export.runtimes import compute_float_outputs
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.pruning.selection_split import choose_selection_groups
from mobilefit.quantization.calibration import MIN_CALIBRATION_IMAGES
from mobilefit.tasks import Task, get_task
from mobilefit.training.augmentation import CenterCropStore, remove_crop
from mobilefit.training.objectives import ImageObjective

_RECONSTRUCTION_IMAGES, _FAST_RECONSTRUCTION_IMAGES = 256, 128
_SENSITIVITY_IMAGES, _FAST_SENSITIVITY_IMAGES = 96, 32
_SELECTION_FRACTION = 0.2
_MIN_MEAN_LABELS_PER_CLASS = 5


@dataclass(frozen=True)
class TrainingSplit:
    uncropped_images: ImageStore
    train_indices: range
    """Any prefix is class-balanced."""
    selection_indices: range
    ground_truth: Array | None
    """None unless every image's class is one of the network's labels."""
    fast: bool
    task: Task
    unflipped_classes: frozenset[int] = frozenset()
    """The classes that a horizontal flip changes."""

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, network: Network, max_selection_count: int, *, fast: bool, seed: int
    ) -> TrainingSplit:
        """Hold out 20% of `dataset.train`, up to about `max_selection_count`. Raises MobilefitError for too few."""
        if len(dataset.train) < MIN_CALIBRATION_IMAGES:
            raise MobilefitError(
                f"{dataset.root} has {len(dataset.train)} training images, and at least {MIN_CALIBRATION_IMAGES} "
                "are required. A few hundred work well."
            )
        selection_count = min(max_selection_count, round(_SELECTION_FRACTION * len(dataset.train)))
        shuffled = shuffle_balanced(dataset.train, seed)
        selected = choose_selection_groups(shuffled, dataset.groups, selection_count, seed)
        samples = sorted(shuffled, key=selected.__contains__)
        images = ImageStore([sample.path for sample in samples], remove_crop(network.preprocess))
        task = get_task(network)
        indices, train_count = range(len(samples)), len(samples) - len(selected)
        ground_truth = task.encode_known_labels(samples, network.labels)
        return cls(images, indices[:train_count], indices[train_count:], ground_truth, fast, task)

    @property
    def reconstruction_indices(self) -> range:
        return self.train_indices[: _FAST_RECONSTRUCTION_IMAGES if self.fast else _RECONSTRUCTION_IMAGES]

    @property
    def sensitivity_indices(self) -> range:
        count = _FAST_SENSITIVITY_IMAGES if self.fast else _SENSITIVITY_IMAGES
        return self.train_indices[: len(self.reconstruction_indices) + count][-count:]

    @property
    def head_regression_indices(self) -> range:
        return self.train_indices[: self.task.head_regression_sample_count]

    @property
    def objective(self) -> ImageObjective:
        objective = self.task.create_objective(self.uncropped_images, len(self.train_indices), self.ground_truth)
        return replace(objective, unflipped_classes=self.unflipped_classes)

    def create_objective(self, teacher: Network) -> ImageObjective:
        """Distill from `teacher`. Labels are used only if all classes have some, or missing ones would be forgotten."""
        objective, counts = replace(self.objective, teacher=teacher), self.count_per_class(teacher.class_count)
        has_enough_labels = min(counts) and np.mean(counts) >= _MIN_MEAN_LABELS_PER_CLASS
        return objective if has_enough_labels else replace(objective, ground_truth=None)

    def count_per_class(self, class_count: int) -> Array:
        """Count the images or boxes of each class."""
        if self.ground_truth is None:
            return np.zeros(class_count, int)
        return np.bincount(self.task.list_instances(self.ground_truth).classes, minlength=class_count)

    def merge_selection_split(self) -> TrainingSplit:
        return replace(self, train_indices=range(len(self.uncropped_images)))

    def get_images(self, network: Network) -> ImageStore:
        return CenterCropStore(self.uncropped_images, network.preprocess)

    def compute_outputs(self, network: Network, indices: range) -> Array:
        batches = self.get_images(network).get_batches(32, indices)
        return compute_float_outputs(network.graph, batches, network.preprocess)

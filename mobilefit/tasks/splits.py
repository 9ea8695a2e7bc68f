"""A dataset's train and validation splits, decoded for one network."""

from collections.abc import Iterable
from dataclasses import dataclass

from mobilefit.data.datasets import Dataset, Sample, shuffle_balanced
from mobilefit.data.labels import match_classes
from mobilefit.data.sample_stores import ImageStore, SampleStore
from mobilefit.errors import MobilefitError
from mobilefit.networks.network import Network

UNKNOWN_CLASS = -1
"""The index of a class that the model lacks. No prediction equals it."""


@dataclass(frozen=True)
class DatasetSplits:
    dataset: Dataset
    train: SampleStore
    """In a seeded order in which any prefix is class-balanced."""
    val: SampleStore
    train_samples: tuple[Sample, ...]

    @classmethod
    def from_dataset(cls, dataset: Dataset, network: Network, seed: int) -> DatasetSplits:
        """Decode the images of `dataset` for `network`, with the training split shuffled by `seed`."""
        if not dataset.val:
            raise MobilefitError(
                f"{dataset.root} has one distinct image, which leaves none to validate the model on. Add more images."
            )
        train = shuffle_balanced(dataset.train, seed)
        return cls(dataset, create_image_store(train, network), create_image_store(dataset.val, network), train)


def create_image_store(samples: Iterable[Sample], network: Network) -> ImageStore:
    network.require_preprocess()
    return ImageStore([sample.path for sample in samples], network.preprocess)


def collect_classes(samples: Iterable[Sample]) -> set[str]:
    return {name for sample in samples for name in sample.classes}


def covers_classes(labels: tuple[str, ...], samples: Iterable[Sample]) -> bool:
    """Whether `samples` are labelled, and only with classes in `labels`."""
    classes = collect_classes(samples)
    return bool(classes) and len(match_classes(classes, labels)) == len(classes)

"""Replacing and fitting a network's head for a dataset's classes."""

from dataclasses import replace

from mobilefit.data.datasets import Dataset
from mobilefit.data.sample_stores import ImageStore
from mobilefit.deploy.head_decision import decide_head
from mobilefit.errors import MobilefitError
from mobilefit.export.files.channel_order_check import check_channel_order
from mobilefit.export.files.predictor import create_float_predictor
from mobilefit.export.runtimes import compute_float_outputs
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.progress import logger
from mobilefit.tasks import get_task
from mobilefit.tasks.splits import DatasetSplits, collect_classes


def choose_new_head(network: Network, dataset: Dataset) -> Network | None:
    """`network` with an unfitted head for `dataset`, or None if it keeps its own. Logs the reason for either.

    Raises `MobilefitError` if `dataset` shows that `network` takes BGR, which would make a good head look inaccurate.
    """
    if network.assumes_rgb and network.trained and network.knows_preprocess and network.labels:
        check_channel_order(network.name, create_float_predictor(network), dataset.train)
    decision = decide_head(network, dataset)
    if decision.reason:
        logger.info(
            f"{'Replacing' if decision.is_replaced else 'Keeping'} the head of {network.name}: {decision.reason}"
        )
    return reset_head_for_dataset(network, dataset) if decision.is_replaced else None


def check_same_task(network: Network, other: Network, role: str) -> None:
    """Raise `MobilefitError` unless `other`, the teacher or parent (`role`) of `network`, has the same task."""
    name, other_name = get_task(network).name, get_task(other).name
    if name != other_name:
        raise MobilefitError(
            f"{network.name} is for {name}, but its {role} {other.name} is for {other_name}. The tasks must match."
        )


def reset_classes(network: Network, class_count: int, labels: tuple[str, ...]) -> Network:
    return replace(network, graph=get_task(network).reset_head(network.graph, class_count), labels=labels)


def reset_head_for_dataset(network: Network, dataset: Dataset) -> Network:
    train_classes = collect_classes(dataset.train)
    if missing := [name for name in dataset.classes if name not in train_classes]:
        raise MobilefitError(
            f"{len(missing)} of {len(dataset.classes)} classes in {dataset.root} have no training image, such as "
            f"'{missing[0]}', and {network.name} needs a new head for them. Add images, or remove those classes."
        )
    return reset_classes(network, len(dataset.classes), dataset.classes)


def train_new_head(network: Network, splits: DatasetSplits) -> Network:
    assert isinstance(splits.train, ImageStore)
    ground_truth = get_task(network).encode_labels(splits.train_samples, network.labels)
    return fit_head(network, splits.train, ground_truth, len(splits.train))


def fit_head(network: Network, images: ImageStore, ground_truth: Array, sample_count: int) -> Network:
    """Fit the head of `network` to `images` and `ground_truth`, using the first `sample_count` of them."""
    logger.info(f"Fitting a head for {len(network.labels)} classes on {sample_count} images")
    return get_task(network).fit_head(network, images, ground_truth, sample_count, compute_float_outputs)

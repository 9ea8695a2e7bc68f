"""Decides whether a network keeps its head for a dataset, and says why."""

from dataclasses import dataclass

from mobilefit.data.datasets import Dataset, shuffle_balanced
from mobilefit.data.labels import match_classes
from mobilefit.errors import format_option
from mobilefit.export.runtimes import compute_float_outputs
from mobilefit.networks.network import Network
from mobilefit.progress import format_names
from mobilefit.tasks import get_task
from mobilefit.tasks.splits import collect_classes, create_image_store

# A head with this many classes is a general-purpose one, whose labels can match a dataset's by coincidence.
_MIN_GENERAL_CLASS_COUNT = 100
# Among the dataset's classes, it may trail a new head by this many points, plus two standard errors.
_MAX_RESTRICTED_DEFICIT = 10.0
# Among all its classes it has the harder task, so it needs only this fraction of a new head's accuracy.
_MIN_ACCURACY_RATIO = 2 / 3


@dataclass(frozen=True)
class HeadDecision:
    is_replaced: bool
    reason: str | None = None
    """None if the dataset has no classes that a head could be fitted to."""


def decide_head(network: Network, dataset: Dataset) -> HeadDecision:
    """Replace the head of `network` if it lacks a class of `dataset`, or if its labels match only by coincidence."""
    task, classes = get_task(network), dataset.classes
    if len(classes) < task.min_class_count:
        return HeadDecision(False)
    if not task.trains_on_labels:
        is_scored = task.encode_known_labels(dataset.val, network.labels) is not None
        usage = "scored but not trained on" if is_scored else "not its labels, so they are ignored"
        return HeadDecision(False, f"it is for {task.name}. The class directories are {usage}")
    if network.has_backbone:
        return HeadDecision(True, "only its backbone is trained")
    if not network.labels:
        return HeadDecision(True, f"it has no class names. To keep it, name its outputs with {format_option('labels')}")
    indices = match_classes(classes, network.labels)
    if unmatched := [name for name in classes if name not in indices]:
        return HeadDecision(True, _describe_mismatch(network, unmatched, set(indices.values())))
    matched = f"its labels include all {len(classes)} classes of the data"
    if len(set(indices.values())) == network.class_count or collect_classes(dataset.train) != set(classes):
        return HeadDecision(False, matched)
    if not network.trained:
        return HeadDecision(True, f"it is untrained, and the data has {len(classes)} of its classes")
    if network.class_count < _MIN_GENERAL_CLASS_COUNT:
        return HeadDecision(False, matched)
    return _decide_by_accuracy(network, dataset, matched)


def _describe_mismatch(network: Network, unmatched: list[str], matched_indices: set[int]) -> str:
    reason = f"no output matches the class{'es' * (len(unmatched) > 1)} {format_names(unmatched)}"
    unused = [label for index, label in enumerate(network.labels) if index not in matched_indices]
    if unused and network.class_count < _MIN_GENERAL_CLASS_COUNT:
        reason += (
            f", and no class matches its label{'s' * (len(unused) > 1)} {format_names(unused)}. "
            f"To keep it, rename the classes or pass {format_option('labels')}"
        )
    return reason


def _decide_by_accuracy(network: Network, dataset: Dataset, matched: str) -> HeadDecision:
    task, samples = get_task(network), shuffle_balanced(dataset.train, seed=0)
    images, ground_truth = create_image_store(samples, network), task.encode_labels(samples, network.labels)
    scores = task.compare_heads(network, images, ground_truth, compute_float_outputs)
    if scores is None:
        return HeadDecision(False, matched)
    is_worse = (
        scores.new_score - scores.restricted_score > _MAX_RESTRICTED_DEFICIT + 2 * scores.standard_error
        or scores.own_score < _MIN_ACCURACY_RATIO * scores.new_score
    )
    return HeadDecision(
        is_worse,
        f"{matched}, {'but' if is_worse else 'and'} on {scores.image_count} training images its balanced accuracy is "
        f"{scores.own_score:.1f}% ({scores.restricted_score:.1f}% among those classes only), against a "
        f"cross-validated {scores.new_score:.1f}% for a new head",
    )

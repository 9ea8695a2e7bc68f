"""Outputs whose kind neither the graph, its metadata nor its labels show."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from mobilefit.data.datasets import Dataset, Sample
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.networks.output_spec import UnknownSpec, find_final_sigmoid
from mobilefit.networks.task_spec import ClassificationSpec, TaskSpec
from mobilefit.progress import logger
from mobilefit.tasks.inference import Evaluation, ModelRunner, PredictOptions
from mobilefit.tasks.regression.task import RegressionTask, ValuePrediction

# Class directories show that the outputs are class scores if each has its own top output, on this fraction of it.
_MIN_CLASS_PURITY, _MIN_CLASS_SIZE = 0.7, 5
# One output that leads by this many standard deviations of its lead shows that the ranking ignores the image.
_MIN_FIXED_LEAD, _MIN_RANKING_SAMPLES = 20, 8


class UnknownOutputTask(RegressionTask):
    """It is checked as a regression, which is valid for any outputs. Other uses ask for the kind."""

    spec_type: ClassVar[type[TaskSpec]] = UnknownSpec
    name = "outputs of an unknown kind"
    comparison_group = "classification"

    def identify_outputs(
        self, network: Network, samples: Sequence[Sample], compute_outputs: Callable[[], Array], is_required: bool
    ) -> Network:
        outputs = compute_outputs() if samples else None
        if outputs is not None and not find_final_sigmoid(network.graph) and _separates_classes(outputs, samples):
            logger.info(f"Each class directory has its own top output, so {network.name} is taken as a classifier")
            return replace(network, task_spec=ClassificationSpec())
        if is_required and (outputs is None or not _has_fixed_ranking(outputs)):
            raise _create_kind_error(network.name)
        logger.info(
            f"{network.name} does not say what its outputs are, so they are treated as plain values. "
            f"{format_option('output_kind')} declares them."
        )
        return network

    def identify_for_training(self, network: Network, dataset: Dataset) -> Network:
        if len(dataset.classes) < self.min_class_count:
            raise _create_kind_error(network.name)
        return replace(network, labels=(), task_spec=ClassificationSpec())  # Without labels, its head is replaced.

    def normalize_outputs(self, outputs: Array, reference: Array) -> Array:
        return outputs  # Imported scales are checked on test patterns, on which the outputs may barely vary.

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> Evaluation:
        raise _create_kind_error("The model")

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[ValuePrediction, ...]:
        raise _create_kind_error("The model")


def _create_kind_error(name: str) -> MobilefitError:
    return MobilefitError(
        f"{name} does not say what its outputs are, and a guess could give wrong results.\n"
        f"Pass {format_option('output_kind')} with classes (exactly one applies to an image), binary (one yes-or-no "
        f"score), multi-label, regression or embedding. For a classifier, {format_option('labels')} is enough."
    )


def _separates_classes(outputs: Array, samples: Sequence[Sample]) -> bool:
    names, indices, counts = np.unique([sample.label or "" for sample in samples], False, True, True)
    if not 1 < len(names) == outputs.shape[1] or counts.min() < _MIN_CLASS_SIZE:
        return False
    confusion = np.zeros((len(names), len(names)))
    np.add.at(confusion, (indices, outputs.argmax(1)), 1)
    is_permutation = len(set(confusion.argmax(1).tolist())) == len(names)
    return is_permutation and bool((confusion.max(1) / counts).mean() >= _MIN_CLASS_PURITY)


def _has_fixed_ranking(outputs: Array) -> bool:
    """Whether `outputs` cannot be useful class scores, so that a top-1 check would pass any file."""
    if outputs.shape[1] < 2 or len(outputs) < _MIN_RANKING_SAMPLES:
        return False
    top = outputs.mean(0).argmax()
    leads = outputs[:, top] - np.delete(outputs, top, 1).max(1)
    return bool(leads.min() > _MIN_FIXED_LEAD * leads.std())

"""Runs a model file on samples: a classifier from any tool, or a file with a task section."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mobilefit.data.label_files import format_labels_source, resolve_labels
from mobilefit.data.modalities import Records
from mobilefit.data.preprocess import Preprocess
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.files.classifier import create_mismatch_error, resolve_classifier
from mobilefit.export.files.model_file import ModelFile, read_operator_graph
from mobilefit.export.runtimes import (
    count_values_per_image,
    describe_runtime,
    find_scores_output,
    open_runtime,
    run_model,
    write_float_model,
)
from mobilefit.importers.input_options import assumes_rgb, takes_bgr
from mobilefit.networks.graph import Array
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.networks.output_spec import VECTOR_SPEC_TYPES
from mobilefit.progress import logger
from mobilefit.tasks import Task, get_task
from mobilefit.tasks.classification.metrics import softmax


@dataclass(frozen=True)
class Predictor:
    """The `ModelRunner` that a task's `evaluate_model` and `predict_inputs` take."""

    content: bytes
    image_preprocess: Preprocess | None
    labels: tuple[str, ...]
    task: Task
    takes_bgr: bool = False
    """Then the preprocessing's mean and std are in that order too."""
    assumes_rgb: bool = False
    """Whether the channel order is undeclared."""

    @property
    def preprocess(self) -> Preprocess:
        assert self.image_preprocess
        return self.image_preprocess

    def describe_runtime(self) -> str:
        return describe_runtime(open_runtime(self.content))

    def run_batches(self, batches: Iterable[Records], worker_count: int | None = None) -> Array:
        input_transform = self.task.spec.get_input_transform(self.image_preprocess)
        if self.takes_bgr:
            batches = (pixels[..., ::-1] for pixels in batches)
        return run_model(self.content, batches, input_transform, worker_count, self.task.get_output_decoder())

    def compute_probabilities(self, scores: Array) -> Array | None:
        interface = open_runtime(self.content).get_interface()
        output_index = find_scores_output(interface)
        tensor = interface["outputs"][output_index]
        if not (tensor["type"].startswith("float") or "scale" in tensor):
            return None
        is_normalized = read_operator_graph(self.content).has_probability_output(output_index)
        return scores if is_normalized else softmax(scores.astype(np.float32))


def create_predictor(file: ModelFile, options: Model) -> Predictor:
    """Raises MobilefitError if `options` or the metadata of `file` do not match its tensors."""
    metadata, task = file.metadata, get_task(file.metadata.task_spec)
    is_bgr = takes_bgr(str(file.path), options, metadata)
    if isinstance(task.spec, VECTOR_SPEC_TYPES):
        preprocess, labels, task_spec = resolve_classifier(file, options)
        predictor = Predictor(
            file.content, preprocess, labels, get_task(task_spec), is_bgr, assumes_rgb(options, metadata)
        )
        if is_bgr:
            logger.info(f"{file.path} takes BGR, so images are fed in that order, which is also that of mean and std.")
        return predictor
    if options.output_kind or options.threshold is not None:
        option_names = f"{format_option('output_kind')} and {format_option('threshold')}"
        raise MobilefitError(f"{file.path} stores what its outputs are. Omit {option_names}.")
    size = metadata.preprocess.size if metadata.preprocess else None
    overrides = options.mean, options.std, options.crop_pct, options.interpolation
    if any(overrides) or options.resolution not in (None, size):
        raise MobilefitError(f"{file.path} stores its own preprocessing. Omit the preprocessing options.")
    labels = resolve_labels(options.labels) if options.labels else metadata.labels
    if metadata.labels and len(labels) != len(metadata.labels):
        raise MobilefitError(
            f"{format_labels_source(options.labels)} names {len(labels)} classes, "
            f"but {file.path} has {len(metadata.labels)}."
        )
    actual_input_sizes, output_sizes = (
        list(map(count_values_per_image, specs)) for specs in open_runtime(file.content).get_interface().values()
    )
    input_sizes = list(map(math.prod, task.spec.get_input_shapes(metadata.preprocess)))
    if actual_input_sizes != input_sizes or not task.accepts_output_sizes(output_sizes, len(labels)):
        raise create_mismatch_error(file.path)
    return Predictor(file.content, metadata.preprocess, labels, task)


def create_float_predictor(network: Network) -> Predictor:
    return Predictor(write_float_model(network.graph), network.image_preprocess, network.labels, get_task(network))

"""The `train` pipeline: train a network on images and write a checkpoint."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from mobilefit.data.datasets import Dataset
from mobilefit.data.provenance import merge_provenances
from mobilefit.deploy.head_decision import decide_head
from mobilefit.deploy.heads import check_same_task, choose_new_head, reset_classes
from mobilefit.deploy.search_context import fit_split_head
from mobilefit.encoding import hash_values, stored_as
from mobilefit.errors import ConstraintsNotMet, MobilefitError, format_option
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_cache import StepCache, open_step_cache
from mobilefit.execution.step_runner import StepRunner
from mobilefit.execution.workers import Workers
from mobilefit.export.accuracy import MeanAp, decode_metrics, encode_metrics
from mobilefit.export.bundle import check_writable
from mobilefit.export.predictions import predict_in_float
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.progress import logger, track_progress
from mobilefit.pruning import schedules
from mobilefit.pruning.flips import exclude_directional_classes
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.storage import write_atomically
from mobilefit.tasks import get_task
from mobilefit.tasks.defects import format_defect_failure, list_defect_warnings
from mobilefit.tasks.metrics import Interval, Metric
from mobilefit.tasks.splits import create_image_store
from mobilefit.training import resumable
from mobilefit.training.distributed import join_process_group
from mobilefit.training.torch_runtime import select_device
from mobilefit.training.trainer import TrainingConfig

# Runs with these steps did not balance the classes, and flipped all of them or none.
_RELEASED_STEP_NAMES = ("head", "mirror", "Training")


@dataclass(frozen=True)
class TrainPipelineConfig:
    training_time_fraction: float = 0.9


@dataclass(frozen=True)
class TrainResult:
    checkpoint: Path
    epochs: float
    device: str
    processes: int
    count: int
    """The number of validation images. The metrics below are of a float TFLite file on the host."""
    top1: float | None
    top1_interval: Interval | None
    agreement: float | None
    """With the teacher, if there was one."""
    map: MeanAp | None = None
    """A detector's, in place of top-1."""
    skipped_images: int = 0
    skipped_boxes: int = 0
    balanced_accuracy: float | None = None
    by_class: dict[str, float] = field(default_factory=dict)
    """Each class's recall, or a detector's AP@0.5."""
    warnings: tuple[str, ...] = ()
    """Defects that the validation images are too few to confirm."""

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return decode_metrics(self.top1, self.top1_interval, self.map, self.balanced_accuracy)


@stored_as("Syllabus", "epochs rate mirror seed")
@dataclass(frozen=True)
class TrainingOverrides:
    epochs: float | None
    learning_rate: float | None
    horizontal_flip: bool | None
    """If None, a pretrained network's images are flipped except in the classes that this changes."""
    seed: int


def train_network(
    network: Network,
    teacher: Network | None,
    data_directory: Path,
    output_path: Path,
    overrides: TrainingOverrides,
    deadline: Deadline,
    force: bool,
    config: TrainPipelineConfig = TrainPipelineConfig(),
) -> TrainResult | None:
    """Train `network` on the labels in `data_directory`, on `teacher` or on both, and write it to `output_path`.

    Under torchrun, only the main process writes, and the others return None. Raises ConstraintsNotMet, after writing,
    if the network is at chance level or never predicts a class.
    """
    for model in filter(None, (network, teacher)):
        model.require_preprocess()
    with join_process_group() as group:
        if group.is_main_process:
            _check_output_path(output_path, force)
        provenance = merge_provenances(model.provenance for model in (network, teacher) if model)
        dataset = get_task(network).open_dataset(data_directory, overrides.seed, provenance)
        network, teacher = _identify_tasks(network, teacher, dataset)
        task = get_task(network)
        task.validate_dataset(dataset, teacher or network)
        initial = _match_classes(network, teacher, dataset)
        split = TrainingSplit.from_dataset(dataset, initial, max_selection_count=0, fast=False, seed=overrides.seed)
        if split.ground_truth is None and teacher is None:
            raise MobilefitError(
                f"{data_directory} has no labels. {task.labelling_hint}, or pass {format_option('teacher')}."
            )
        if split.ground_truth is None and teacher and initial.has_backbone:  # New layers are initialized from boxes.
            batches = split.get_images(teacher).get_batches(32)
            predictions = predict_in_float(teacher, track_progress(batches, "Running the teacher"))
            split = replace(split, ground_truth=task.create_pseudo_labels(predictions))
        models = hash_values(network.fingerprint, teacher and teacher.fingerprint)
        inputs = {"models": models, "photos": dataset.fingerprint, "options": hash_values(overrides)}
        cache_directory = output_path.with_name(f".{output_path.name}.unfinished")
        cache_context = (
            open_step_cache(cache_directory, inputs, force)
            if group.is_main_process
            else nullcontext(StepCache(cache_directory, is_writable=False))
        )
        with cache_context as cache:
            runner = StepRunner(cache, Workers())
            is_pretrained, unflipped_classes = initial.trained or initial.has_backbone, frozenset[int]()
            horizontal_flip = is_pretrained if overrides.horizontal_flip is None else overrides.horizontal_flip
            if group.is_main_process:
                cache.discard_outdated_steps(_RELEASED_STEP_NAMES, "its head fit")
                if initial.has_backbone or (is_pretrained and initial is not network):
                    initial = _fit_new_head(runner, split, initial)
                if is_pretrained and overrides.horizontal_flip is None:
                    unflipped_classes = exclude_directional_classes(runner, split, teacher or initial).unflipped_classes
            initial, unflipped_classes = group.broadcast_value((initial, unflipped_classes))
            split = replace(split, unflipped_classes=unflipped_classes)
            source = split.create_objective(teacher) if teacher else split
            training_config = _create_training_config(initial, split, horizontal_flip, overrides, group.size)
            deadline = deadline.allocate_fraction(config.training_time_fraction)
            state = resumable.train_resumably(
                runner, "balanced training", source, initial, training_config, deadline, group, description="Training"
            )
            if not group.is_main_process:
                return None
            _check_output_path(output_path, force)
            write_atomically(output_path, serialize_checkpoint(replace(state.network, provenance=dataset.provenance)))
    epochs = schedules.count_epochs(training_config, split, state.steps_done)
    result = TrainResult(output_path, epochs, select_device().type, group.size, len(dataset.val), None, None, None)
    result = replace(result, skipped_images=len(dataset.skipped), skipped_boxes=len(dataset.skipped_boxes))
    return _add_validation_metrics(result, state.network, teacher, dataset)


def _identify_tasks(network: Network, teacher: Network | None, dataset: Dataset) -> tuple[Network, Network | None]:
    """`network` and `teacher` with their task on `dataset`. Raises MobilefitError if they cannot be trained for it."""
    if teacher:
        teacher = get_task(teacher).identify_for_training(teacher, dataset)
    network = get_task(network).identify_for_training(network, dataset)
    if teacher:
        check_same_task(network, teacher, "teacher")
    elif not (task := get_task(network)).trains_on_labels:
        raise MobilefitError(
            f"{network.name} is for {task.name}, which is trained only by distillation. "
            f"Pass {format_option('teacher')}, or {format_option('output_kind', 'classes')} for a new head."
        )
    return network, teacher


def _check_output_path(output_path: Path, force: bool) -> None:
    option = format_option("out")
    if output_path.is_dir():
        raise MobilefitError(
            f"{output_path} is a directory. {option} must be a file, such as {output_path / 'model.safetensors'}."
        )
    if output_path.suffix.lower() != ".safetensors":
        raise MobilefitError(f"{option} is a checkpoint, so its name must end in .safetensors, unlike {output_path}.")
    if output_path.exists() and not force:
        raise MobilefitError(
            f"{output_path} already exists. Choose another {option}, or pass {format_option('force', True)}."
        )
    check_writable(output_path.parent)


def _match_classes(network: Network, teacher: Network | None, dataset: Dataset) -> Network:
    """`network` with the classes of `teacher`, or else with those of `dataset`."""
    if teacher is None:
        return choose_new_head(network, dataset) or network
    if (decision := decide_head(teacher, dataset)).is_replaced:
        raise MobilefitError(
            f"The teacher lacks the classes in {dataset.root}: {decision.reason}.\nTrain it on them first."
        )
    if (network.labels, network.class_count) == (teacher.labels, teacher.class_count):
        return network
    logger.info(f"Replacing the head of {network.name}: it needs the {teacher.class_count} classes of its teacher")
    return reset_classes(network, teacher.class_count, teacher.labels)


def _fit_new_head(runner: StepRunner, split: TrainingSplit, network: Network) -> Network:
    """A classifier's head needs labelled images of every class. Without them, it is learned from the teacher alone."""
    if network.has_backbone or split.count_per_class(network.class_count).all():
        return runner.run_step("balanced head", fit_split_head, split, network)
    return network


def _create_training_config(
    network: Network, split: TrainingSplit, horizontal_flip: bool, overrides: TrainingOverrides, process_count: int
) -> TrainingConfig:
    if not network.trained:
        training_config = schedules.create_from_scratch_config(split, horizontal_flip, overrides.seed, overrides.epochs)
    else:
        training_config = schedules.create_fine_tuning_config(
            network, split, horizontal_flip, overrides.seed, overrides.epochs
        )
    training_config = replace(training_config, learning_rate=overrides.learning_rate or training_config.learning_rate)
    return schedules.scale_to_processes(training_config, process_count)


def _add_validation_metrics(
    result: TrainResult, network: Network, teacher: Network | None, dataset: Dataset
) -> TrainResult:
    def predict_validation_set(model: Network) -> Array:
        batches = create_image_store(dataset.val, model).get_batches(32)
        return predict_in_float(model, track_progress(batches, "Validating"))

    task, predictions = get_task(network), predict_validation_set(network)
    ground_truth = task.encode_known_labels(dataset.val, network.labels)
    comparison = task.compare_predictions(
        predict_validation_set(teacher) if teacher else predictions, predictions, ground_truth
    )
    class_names = task.get_class_names(network.labels)
    if failure := format_defect_failure(comparison.defects, class_names):
        raise ConstraintsNotMet(
            f"Training failed on {result.count} validation images. {failure}\n"
            f"Check the labels, add images or raise {format_option('epochs')}. "
            f"The weights are in {result.checkpoint}, from which training can continue."
        )
    return replace(
        result,
        agreement=comparison.agreement if teacher else None,
        by_class={row.label: row.value for row in comparison.list_class_metrics(class_names)},
        warnings=list_defect_warnings(comparison.defects, class_names),
        **encode_metrics(comparison.metrics),
    )

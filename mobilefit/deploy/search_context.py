"""Prepares what all targets of a run share: parents fitted to the data, and their sensitivity scores."""

from mobilefit.deploy.fit_request import FitRequest
from mobilefit.deploy.heads import fit_head, train_new_head
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_runner import StepRunner
from mobilefit.export.predictions import predict_in_float
from mobilefit.networks.network import Network
from mobilefit.progress import logger, track_progress
from mobilefit.pruning import schedules
from mobilefit.pruning.evaluator import CandidateEvaluator
from mobilefit.pruning.flips import exclude_directional_classes
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.search.architecture.context import ScoredParent, SearchContext, score_parent
from mobilefit.search.architecture.resolutions import list_resolutions
from mobilefit.tasks.splits import DatasetSplits, create_image_store
from mobilefit.training import resumable
from mobilefit.training.linear_head import is_linear_head

# Runs that began with these steps did not balance the classes, and flipped all of them or none.
_RELEASED_STEP_NAMES = ("head 0", "head 1", "mirror", "stock 0")


def build_search_context(request: FitRequest, runner: StepRunner, deadline: Deadline) -> SearchContext:
    """Fit and score the parents of `request`. Fine-tuning them uses a fraction of the time until `deadline`."""
    split, options, indices = request.training_split, request.options, range(len(request.networks))
    runner.cache.discard_outdated_steps(_RELEASED_STEP_NAMES, "its head fit, its flip test")

    def fit_parent_head(index: int) -> Network:
        if not request.needs_new_heads[index]:
            return request.networks[index]
        return runner.run_step(f"held-out head {index}", fit_split_head, split, request.networks[index])

    parents = runner.workers.map_items(fit_parent_head, indices)
    if options.should_train:
        split = exclude_directional_classes(runner, split, parents[0])
    training_deadline = deadline.allocate_fraction(request.config.parent_training_time_fraction)

    def fine_tune_parent(index: int) -> Network:
        parent = parents[index]
        if not (request.needs_new_heads[index] and options.should_train):
            return parent
        resolutions = list_resolutions(parent, options)
        config = schedules.create_multi_resolution_config(parent, split, True, options.seed, resolutions)
        time_fraction = 1 if runner.workers.is_parallel else 1 / (len(parents) - index)
        parent_deadline = training_deadline.allocate_fraction(time_fraction)
        name = f"Fine-tuning {parent.name}" + f" (parent {index + 1})" * (len(parents) > 1)
        return runner.cache.get_or_compute(
            f"parent {index}",
            lambda: resumable.train_resumably(runner, name, split, parent, config, parent_deadline).network,
        )

    fitted = runner.workers.map_items(fine_tune_parent, indices)
    evaluator = CandidateEvaluator.from_networks(split, *fitted)

    def score_edits(index: int) -> ScoredParent:
        logger.info(f"Scoring the edits of {fitted[index].name}")
        resolutions = list_resolutions(fitted[index], options)
        return runner.run_step(f"parent scores {index}", score_parent, evaluator, fitted[index], resolutions)

    scored_parents = tuple(runner.workers.map_items(score_edits, indices))
    val, original = request.dataset.val, fitted[0]
    if request.needs_new_heads[0]:
        original = runner.cache.get_or_compute("reference", lambda: _fit_reference_head(request, original))
    batches = track_progress(create_image_store(val, original).get_batches(32), "Running the float model")
    ground_truth = split.task.encode_known_labels(val, original.labels)
    return SearchContext(evaluator, scored_parents, original, predict_in_float(original, batches), ground_truth)


def _fit_reference_head(request: FitRequest, parent: Network) -> Network:
    """The original with the head that `export` fits, on all training images. `parent`'s lacks the selection split."""
    if request.options.should_train and not is_linear_head(parent.graph):
        return parent  # Its head was fine-tuned for longer than a fit takes.
    network = parent if request.options.should_train else request.networks[0]
    return train_new_head(network, DatasetSplits.from_dataset(request.dataset, network, request.options.seed))


def fit_split_head(split: TrainingSplit, network: Network) -> Network:
    assert split.ground_truth is not None
    return fit_head(network, split.get_images(network), split.ground_truth, len(split.train_indices))

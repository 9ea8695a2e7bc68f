"""The inputs of `fit`, `search` or `prune`, validated before any expensive step."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from mobilefit.data.datasets import Dataset
from mobilefit.data.provenance import merge_provenances
from mobilefit.deploy.fit_config import DEFAULT_CONFIG, FitConfig
from mobilefit.deploy.heads import check_same_task, choose_new_head, reset_classes
from mobilefit.encoding import hash_values
from mobilefit.errors import MobilefitError
from mobilefit.networks.network import Network
from mobilefit.progress import logger
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.search.options import Constraints, SearchOptions
from mobilefit.tasks import get_task


@dataclass(frozen=True)
class FitRequest:
    networks: tuple[Network, ...]
    """The original, then the other parents. New heads have their final shapes, but are not fitted yet."""
    needs_new_heads: tuple[bool, ...]
    dataset: Dataset
    training_split: TrainingSplit
    constraints: Constraints
    options: SearchOptions
    input_hashes: dict[str, str]
    """Hashes of the inputs that determine the result. The keys are stored."""
    config: FitConfig

    @classmethod
    def from_options(
        cls,
        networks: Sequence[Network],
        data_directory: Path,
        constraints: Constraints,
        options: SearchOptions,
        config: FitConfig = DEFAULT_CONFIG,
    ) -> FitRequest:
        """Raises MobilefitError if `networks`, the original first, do not match one another or `data_directory`."""
        for network in networks:
            network.require_preprocess()
        provenance = merge_provenances(network.provenance for network in networks)
        dataset = get_task(networks[0]).open_dataset(data_directory, options.seed, provenance)
        original, *parents = (get_task(network).identify_for_training(network, dataset) for network in networks)
        for parent in parents:
            check_same_task(original, parent, "parent")
        get_task(original).validate_dataset(dataset, original)
        reset = choose_new_head(original, dataset)
        original, has_new_head = reset or original, reset is not None
        image_count = config.ranking_image_count if constraints.has_latency_budget else config.drop_limit_image_count
        fast = options.fast or (options.time_limit_minutes or math.inf) < config.fast_below_minutes
        split = TrainingSplit.from_dataset(dataset, original, image_count, fast=fast, seed=options.seed)
        new_heads = [has_new_head or parent.labels != original.labels for parent in parents]
        parents = [
            _reset_parent_head(parent, original, split) if needs_head else parent
            for parent, needs_head in zip(parents, new_heads, strict=True)
        ]
        limits = [None if limit is None else float(limit) for limit in astuple(constraints)]
        # A resumed run may have another time limit.
        hashed_options = replace(options, time_limit_minutes=None, epochs=options.epochs and float(options.epochs))
        hashes = {
            "models": hash_values(*(network.fingerprint for network in networks)),
            "photos": dataset.fingerprint,
            "options": hash_values(limits, astuple(hashed_options)),
        }
        needs_new_heads = (has_new_head, *new_heads)
        return cls((original, *parents), needs_new_heads, dataset, split, constraints, options, hashes, config)


def _reset_parent_head(parent: Network, original: Network, split: TrainingSplit) -> Network:
    if not split.count_per_class(original.class_count).all():
        raise MobilefitError(
            f"{parent.name} has other classes than {original.name}. "
            "As a parent it needs a new head, which requires labelled images of every class."
        )
    logger.info(f"Replacing the head of the parent {parent.name}: it needs the same head as {original.name}")
    return reset_classes(parent, original.class_count, original.labels)

"""Count the trainings that the fusion search needs to reach the top 1% of a fully enumerated search space.

    python benchmarks/fusion_surrogate.py --sources AVMNIST --work DIRECTORY

The space is the paper's for AV-MNIST at depth 2: 3 image taps, 5 audio taps and 2 activations, or 930 architectures.
Each is trained briefly once, and its loss is cached in DIRECTORY for searches with many seeds to look up. The count
includes the whole batch that first contains a top architecture. Exits with 1 if the check fails.
"""

import json
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from avmnist import build_dataset
from scoring import Check, create_argument_parser, print_checks

from mobilefit.execution.step_cache import StepCache
from mobilefit.execution.step_runner import StepRunner
from mobilefit.execution.workers import Workers
from mobilefit.search.fusion.config import SearchSpace, read_config
from mobilefit.search.fusion.features import extract_features
from mobilefit.search.fusion.request import FusionRequest
from mobilefit.search.fusion.search import list_layer_choices, search_architectures
from mobilefit.search.fusion.trials import TrialRunner

SPACE = SearchSpace(layers=2, activations=("relu", "sigmoid"), widths=(32,))
IMAGE_TAPS, TAPS = ("stage2", "stage3", "stage4"), (range(3), range(3, 8))
SEARCH_COUNT, BATCH_SIZE = 30, 62


class StopSearch(Exception):
    pass


def train_architectures(config: Path, architectures: list) -> list[float]:
    settings = read_config(config)
    image, audio = settings.modalities
    request = FusionRequest.from_config(
        replace(settings, space=SPACE, modalities=(replace(image, taps=IMAGE_TAPS), audio)), 0
    )
    assert tuple(request.taps_by_modality) == TAPS
    step_cache = StepCache(config.with_name("unused"), is_writable=False)
    trials = TrialRunner(request, extract_features(request, StepRunner(step_cache, Workers()), 0), step_cache, 0)
    return [
        loss
        for start in range(0, len(architectures), BATCH_SIZE)
        for loss in trials.train_briefly(architectures[start:][:BATCH_SIZE])
    ]


def count_trainings(losses: dict, best_architectures: set, seed: int) -> float:
    """Count trainings until one of `best_architectures` is drawn. A search that finds none continues at random."""
    trained = []

    def look_up_losses(architectures: list) -> list[float]:
        trained.extend(architectures)
        if best_architectures.intersection(architectures):
            raise StopSearch
        return [losses[architecture] for architecture in architectures]

    try:
        search_architectures(
            SPACE, list_layer_choices(SPACE, TAPS, seed), look_up_losses, lambda architecture: True, seed
        )
    except StopSearch:
        return len(trained)
    return len(trained) + (len(losses) - len(trained) + 1) / (len(best_architectures) + 1)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sources", type=Path, required=True, help="see avmnist.py")
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    layers, cache_path = list_layer_choices(SPACE, TAPS, 0), options.work / "enumerated.json"
    architectures = [
        architecture for depth in range(1, SPACE.layers + 1) for architecture in product(layers, repeat=depth)
    ]
    if not cache_path.exists():
        cache_path.write_text(
            json.dumps(train_architectures(build_dataset(options.sources, options.work / "avmnist"), architectures))
        )
    losses = dict(zip(architectures, json.loads(cache_path.read_bytes()), strict=True))
    best_architectures = set(sorted(losses, key=losses.get)[: len(losses) // 100])
    training_counts = [count_trainings(losses, best_architectures, seed) for seed in range(SEARCH_COUNT)]
    random_count = (len(losses) + 1) / (len(best_architectures) + 1)  # Expected value, without replacement.
    mean_count, median_count = np.mean(training_counts), np.median(training_counts)
    note = f"mean {mean_count:.1f}, median {median_count:g}, max {max(training_counts):g}; random {random_count:.1f}"
    name = f"{SEARCH_COUNT} searches of {len(losses)} architectures"
    check = Check(name, "fraction of random search's trainings", mean_count / random_count, "at most", 0.5, note)
    sys.exit(not print_checks([check]))


if __name__ == "__main__":
    main()

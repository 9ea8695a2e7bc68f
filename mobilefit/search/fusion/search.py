"""MFAS's sequential model-based search: add one fusion layer at a time, and train what the surrogate ranks highest."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, product

import numpy as np

from mobilefit.networks.fusion import FusionArchitecture, FusionLayer
from mobilefit.search.fusion.config import SearchSpace
from mobilefit.search.fusion.surrogate import Surrogate

# The first and last softmax temperature, in units of the predicted percentile (0 to 100).
_TEMPERATURES = (10, 0.2)
_MAX_LAYER_CHOICES = 2000
_MAX_DRAWS_PER_SAMPLE = 40

Trainer = Callable[[Sequence[FusionArchitecture]], Sequence[float]]
"""Trains architectures briefly, and returns their losses."""


def list_layer_choices(space: SearchSpace, taps: Sequence[range], seed: int) -> list[FusionLayer]:
    """List the layers of `space` on `taps`, cheapest first. Too large a space is sampled by `seed` at every depth."""
    variants = [(activation, width) for width, activation in product(sorted(space.widths), space.activations)]
    if math.prod(map(len, taps)) * len(variants) <= _MAX_LAYER_CHOICES:
        return [FusionLayer(layer_taps, *variant) for layer_taps in product(*taps) for variant in variants]
    rng, layers = np.random.default_rng(seed), {FusionLayer(tuple(tap_range[0] for tap_range in taps), *variants[0])}
    for depth in rng.random(_MAX_LAYER_CHOICES):
        layer_taps = tuple(tap_range[rng.binomial(len(tap_range) - 1, depth)] for tap_range in taps)
        layers.add(FusionLayer(layer_taps, *variants[rng.integers(len(variants))]))
    return sorted(layers, key=lambda layer: (layer.taps, layer.width, layer.activation))


def search_architectures(
    space: SearchSpace,
    layers: Sequence[FusionLayer],
    train: Trainer,
    meets_budget: Callable[[FusionArchitecture], bool],
    seed: int,
) -> dict[FusionArchitecture, float]:
    """Return the loss from `train` of each sampled sequence of `layers` that `meets_budget`, in training order."""
    rng, losses = np.random.default_rng(seed), dict[FusionArchitecture, float]()
    # An architecture is at least as slow as each of its layers alone.
    if not (layers := [layer for layer in layers if meets_budget((layer,))]):
        return losses
    choices = list(dict.fromkeys(choice for layer in layers for choice in layer.choices))

    def update_surrogate(architectures: Sequence[FusionArchitecture]) -> Surrogate | None:
        if not (untrained := [architecture for architecture in architectures if architecture not in losses]):
            return None
        losses.update(zip(untrained, train(untrained), strict=True))
        return Surrogate.from_losses(choices, losses, seed)

    surrogate = update_surrogate([(layer,) for layer in _select_initial_layers(layers, space.samples, rng)])
    assert surrogate
    for temperature in np.geomspace(*_TEMPERATURES, space.rounds) if space.rounds > 1 else _TEMPERATURES[1:]:
        beam: list[FusionArchitecture] = [()]
        for _ in range(space.layers):
            expansions = [(*architecture, layer) for architecture in beam for layer in layers]
            # Sorting by Gumbel-perturbed scores samples from their softmax without replacement.
            percentiles = surrogate.predict_percentiles(expansions)
            order = np.argsort(-percentiles / temperature - rng.gumbel(size=len(expansions)))
            draws = (expansions[index] for index in order[: _MAX_DRAWS_PER_SAMPLE * space.samples])
            if not (beam := list(islice(filter(meets_budget, draws), space.samples))):
                break
            surrogate = update_surrogate(beam) or surrogate
    return losses


def _select_initial_layers(layers: Sequence[FusionLayer], count: int, rng: np.random.Generator) -> list[FusionLayer]:
    """Select `count` initial `layers` that use every tap, activation and width about equally often."""
    remaining, usage = [layers[index] for index in rng.permutation(len(layers))], Counter[object]()
    selected: list[FusionLayer] = []
    while remaining and len(selected) < count:
        selected.append(min(remaining, key=lambda layer: sum(usage[choice] for choice in (layer.taps, *layer.choices))))
        remaining.remove(selected[-1])
        usage.update((selected[-1].taps, *selected[-1].choices))
    return selected

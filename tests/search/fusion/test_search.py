from itertools import product

import numpy as np
import pytest

from mobilefit.export.runtimes import open_runtime, write_float_model
from mobilefit.networks.fusion import Extractor, FusionLayer, build_fused_graph, build_small_extractor, build_tap_graph
from mobilefit.search.fusion.config import SearchSpace
from mobilefit.search.fusion.heads import FusionHeads, TapFeatures
from mobilefit.search.fusion.search import list_layer_choices, search_architectures

SPACE = SearchSpace(layers=2, activations=("relu", "sigmoid"), widths=(8,), samples=8, rounds=1)
TAPS = range(3), range(3, 8)


def compute_loss(architecture):
    """Each distinct tap lowers the loss by its gain, and a final ReLU by 0.03."""
    gains = [0.1, 0.5, 0.3, 0.0, 0.2, 0.6, 0.1, 0.4]
    taps = {tap for layer in architecture for tap in layer.taps}
    return -sum(gains[tap] for tap in taps) - 0.03 * (architecture[-1].activation == "relu")


def compute_losses(architectures):
    return list(map(compute_loss, architectures))


def test_search_outperforms_random_sampling():
    layers = list_layer_choices(SPACE, TAPS, 0)
    all_losses = list(map(compute_loss, product(layers, layers)))
    losses = search_architectures(SPACE, layers, compute_losses, lambda architecture: True, 0)
    sampled_losses = [loss for architecture, loss in losses.items() if len(architecture) == 2]
    assert len(sampled_losses) == SPACE.samples and np.mean(sampled_losses) < np.quantile(all_losses, 0.25)


def test_search_trains_only_architectures_within_budget():
    def is_within_budget(architecture):
        return max(layer.taps[1] for layer in architecture) + len(architecture) <= 5

    losses = search_architectures(SPACE, list_layer_choices(SPACE, TAPS, 0), compute_losses, is_within_budget, 0)
    assert all(map(is_within_budget, losses)) and {*map(len, losses)} == {1, 2}


def test_layer_choices_sample_large_space_and_keep_cheapest_layer():
    layers = list_layer_choices(SearchSpace(), [range(start, start + 5) for start in range(0, 40, 5)], 0)
    assert len(layers) <= 2001 and (layers[0].taps, layers[0].width) == (tuple(range(0, 40, 5)), 32)
    # Set iteration order varies between processes, so it must not break ties.
    assert layers == sorted(layers, key=lambda layer: (layer.taps, layer.width, layer.activation))


def test_fusion_heads_train_independently_and_match_exported_graph():
    rng = np.random.default_rng(0)
    values = tuple(rng.standard_normal((300, width), np.float32) for width in (3, 20))
    features = TapFeatures(values, (0, 1), (values[0][:, 0] * values[1][:, 0] > 0).astype(int), 2, 200)
    architecture = FusionLayer((0, 1), "tanh", 8), FusionLayer((0, 1), "relu", 6)
    alone = FusionHeads([architecture], features, 0).train(20)
    batched = FusionHeads([(FusionLayer((1,), "relu", 4),), architecture], features, 0).train(20)
    logits = batched.compute_logits(values)[1]
    np.testing.assert_allclose(alone.compute_logits(values)[0], logits, atol=1e-4)

    extractors = [
        Extractor(name, "", build_small_extractor((tap.shape[1], 1, 1)), {"input": "input"}, True)
        for name, tap in zip("ab", values, strict=True)
    ]
    graph = build_fused_graph(build_tap_graph(extractors), architecture, 2, batched.get_weights(1))
    runtime = open_runtime(write_float_model(graph))
    assert runtime.run(*(tap[:1, :, None, None] for tap in values))[0][0] == pytest.approx(logits[0], abs=1e-3)

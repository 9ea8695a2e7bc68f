import numpy as np
import pytest
import torch

from mobilefit.networks.graph import Node, replace_weights
from mobilefit.networks.ops import Conv
from mobilefit.pruning.least_squares import (
    ChannelConsumer,
    InputMoments,
    fold_pruned_inputs,
    match_output_moments,
    rank_channels,
    reconstruct_weights,
)


def create_layer(weight, bias):
    return replace_weights(Node("layer", Conv(len(weight))), weight=weight[:, :, None, None], bias=bias)


def run_layer(node, samples):
    return samples.numpy() @ node.weights["weight"][:, :, 0, 0].T + node.weights["bias"]


def create_correlated_samples(channel_count, rank, seed):
    generator = np.random.default_rng(seed)
    samples = generator.normal(size=(20_000, rank)) @ generator.normal(size=(rank, channel_count))
    return torch.from_numpy(samples + generator.normal(1, 0.3, samples.shape)).float()


@pytest.mark.parametrize("channel_count", [12, 150])
def test_ranking_predicts_error_and_outperforms_magnitude_pruning(channel_count):
    generator, samples = np.random.default_rng(1), create_correlated_samples(channel_count, channel_count // 3, seed=0)
    node, moments, sensitivities = (
        create_layer(generator.normal(size=(5, channel_count)), np.ones(5)),
        InputMoments.from_samples(samples),
        torch.rand(5) + 0.5,
    )
    order, errors = rank_channels([ChannelConsumer(node, moments, sensitivities, slice(None))])
    assert sorted(order) == list(range(channel_count))
    removed_count = channel_count * 3 // 4
    kept = np.sort(order[removed_count:])
    folded = fold_pruned_inputs(node, kept, moments)
    assert not np.delete(folded.weights["weight"], kept, 1).any()

    def compute_error(pruned):
        return ((run_layer(pruned, samples) - run_layer(node, samples)) ** 2).mean(0) @ sensitivities.numpy()

    # The ridge acts as input noise, so the predicted error is an upper bound.
    assert 0.75 * errors[removed_count] < compute_error(folded) <= errors[removed_count]
    largest = np.sort(np.argsort(np.linalg.norm(node.weights["weight"][:, :, 0, 0], axis=0))[removed_count:])
    assert compute_error(folded) < compute_error(fold_pruned_inputs(node, largest, moments))


def test_ranking_removes_redundant_channel_first():
    samples = torch.randn(20_000, 6, generator=torch.Generator().manual_seed(0))
    samples[:, 4] = 2 * samples[:, 1] + 3
    consumer = ChannelConsumer(
        create_layer(np.ones((2, 6)), np.zeros(2)), InputMoments.from_samples(samples), torch.ones(2), slice(None)
    )
    order, errors = rank_channels([consumer])
    assert order[0] in (1, 4)
    assert errors[1] < 0.01 * errors[2]


def test_moment_matching_restores_std_except_in_dead_channels():
    zeros, stds = torch.zeros(3), torch.tensor([0.8, 1e-3, 0])
    actual = match_output_moments(create_layer(np.ones((3, 1)), np.zeros(3)), zeros, stds, zeros, torch.ones(3))
    np.testing.assert_allclose(actual.weights["weight"].ravel(), [1.25, 1, 1])


def test_reconstruction_recovers_generating_weights():
    generator, samples = np.random.default_rng(0), create_correlated_samples(8, 16, seed=2)
    expected = create_layer(generator.normal(size=(3, 8)), generator.normal(size=3))
    actual = reconstruct_weights(
        create_layer(np.zeros((3, 8)), np.zeros(3)),
        samples,
        torch.from_numpy(run_layer(expected, samples)),
        InputMoments.from_samples(samples),
    )
    np.testing.assert_allclose(actual.weights["weight"], expected.weights["weight"], atol=0.02)
    np.testing.assert_allclose(actual.weights["bias"], expected.weights["bias"], atol=0.05)

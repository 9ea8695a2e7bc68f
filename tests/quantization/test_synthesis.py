from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save

from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import replace_weights
from mobilefit.networks.network import Network
from mobilefit.networks.ops import Flatten, GlobalPool, Input
from mobilefit.quantization.synthesis import BatchNormWithStatistics, SynthesisConfig, synthesize_images
from mobilefit.storage import get_home_directory, write_atomically
from mobilefit.training.executor import Executor, preprocess_images
from tests.samples import CLASSES, PREPROCESS, generate_image, randomize_all_weights

ONE_BATCH = SynthesisConfig(image_count=8)


def measure_statistics(network, pixels):
    """The channel means and variances at the input of the batch norm."""
    graph = network.graph.extract_subgraph("conv")
    (features,) = Executor(graph)(preprocess_images(pixels, network.preprocess))
    return features.mean((0, 2, 3)).numpy(), features.var((0, 2, 3)).numpy()


def create_network(resolution, has_fixed_input_size=False):
    """One batch norm, with the statistics of dark images so that the initial images are far from the target."""
    builder = Builder()
    x = builder.add_conv(
        "conv", builder.add_node("image", Input((3, resolution, resolution))), 8, kernel=4, stride=4, padding=0
    )
    x = builder.add_norm(x, "relu", role="norm")
    if has_fixed_input_size:
        x = builder.add_conv("dense", x, 8, kernel=builder.get_height(x), padding=0)
    else:
        x = builder.add_node("pool", GlobalPool(), x)
    x = builder.add_node("logits", Flatten(), builder.add_dense("classifier", x, len(CLASSES)))
    graph = randomize_all_weights(builder.to_graph(x))
    network = Network("one_norm", graph, replace(PREPROCESS, size=resolution), CLASSES)
    generator = np.random.default_rng(0)
    pixels = np.stack([generate_image(label, generator, resolution, resolution) for label in range(len(CLASSES))])
    mean, variance = measure_statistics(network, pixels // 2)
    norm = replace_weights(graph["norm"], running_mean=mean, running_var=variance)
    return replace(network, graph=graph.replace_nodes([norm]))


@pytest.mark.parametrize(("resolution", "has_fixed_input_size"), [(32, False), (163, False), (160, True)])
def test_synthetic_images_reproduce_the_running_statistics(resolution, has_fixed_input_size):
    network = create_network(resolution, has_fixed_input_size)
    pixels = synthesize_images(network, ONE_BATCH)
    assert pixels.shape == (8, resolution, resolution, 3)
    mean, variance = measure_statistics(network, pixels)
    expected = network.graph["norm"].weights
    mean_errors = (mean - expected["running_mean"]) / np.sqrt(expected["running_var"])
    log_std_errors = np.log(variance / expected["running_var"]) / 2
    assert np.sqrt(np.mean(mean_errors**2 + log_std_errors**2)) < 0.8  # About 3 before optimization.


def test_synthesis_ignores_previous_cache_version():
    network = create_network(32)
    path = get_home_directory() / "calibration" / f"{network.fingerprint[:32]}-1" / "0.safetensors"
    write_atomically(path, save({"pixels": np.zeros((8, 32, 32, 3), np.uint8)}))
    assert synthesize_images(network, ONE_BATCH).any()


def test_fused_batch_norm_matches_the_outputs_and_gradient_of_separate_ops():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 4, 5, 5, generator=generator).add(2).requires_grad_()
    scale, bias = torch.randn(2, 4, generator=generator)
    expected = x * scale.view(-1, 1, 1) + bias.view(-1, 1, 1), x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    actual = BatchNormWithStatistics.apply(x, scale, bias)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.randn(output.shape, generator=generator) for output in expected]
    torch.testing.assert_close(torch.autograd.grad(actual, x, gradients), torch.autograd.grad(expected, x, gradients))

"""Channel analysis on layers with analytically known statistics."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples import spiral
from mobilefit import api
from mobilefit.data.preprocess import Preprocess
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node, replace_weights
from mobilefit.networks.network import Network
from mobilefit.pruning.analysis.layers import analyze_channels
from mobilefit.pruning.analysis.moments import StreamingMoments, compute_effective_rank, compute_mean_correlation

EYE = np.eye(3)


@pytest.fixture(scope="module")
def noise_directory(tmp_path_factory):
    """Unlabelled images with independent, uniform color channels."""
    directory = tmp_path_factory.mktemp("noise")
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (65, 32, 32, 3), np.uint8)):
        Image.fromarray(pixels).save(directory / f"{index}.png", compress_level=0)
    return directory


def analyze_layer(weight, directory, activation=None, bias=0):
    weight = np.array(weight)
    conv = Node("conv", ops.Conv(len(weight)), ("image",))
    nodes = [
        Node("image", ops.Input((3, 32, 32))),
        replace_weights(conv, weight=weight[..., None, None], bias=np.zeros(len(weight)) + bias),
        *([Node("act", ops.Activation(activation), ("conv",))] if activation else []),
    ]
    preprocess = Preprocess(32, 1.0, "bilinear", (0.5,) * 3, (0.5,) * 3)
    network = Network("one", Graph(tuple(nodes), (nodes[-1].name,)), preprocess, ())
    return analyze_channels(network, directory).layers[-1]


def test_analysis_detects_duplicate_and_dead_channels(noise_directory):
    layer = analyze_layer([*EYE, *(-7 * EYE), [0, 0, 0]], noise_directory, bias=1000.1)
    assert (layer.width, layer.dead_channels) == (7, 1)
    assert layer.effective_rank == pytest.approx(3, abs=0.01)
    assert layer.correlation == pytest.approx(1 / 5, abs=0.02)


def test_relu_is_invertible_only_after_expansion(noise_directory):
    # For a uniform x, cov(x, relu(x))^2 / (var(x) var(relu(x))) is 4/5.
    assert analyze_layer(EYE, noise_directory, "relu").survives_activation == pytest.approx(0.8, abs=0.01)
    assert analyze_layer([*EYE, *-EYE], noise_directory, "relu").survives_activation == pytest.approx(1, abs=1e-4)
    dead_layer = analyze_layer(EYE, noise_directory, "relu", bias=-2)
    assert (dead_layer.dead_channels, dead_layer.effective_rank, dead_layer.survives_activation) == (3, 0, 0)


def test_projection_r_squared_equals_dimension_ratio(noise_directory):
    layer = analyze_layer(EYE[:2], noise_directory)
    assert (layer.survives_projection, layer.would_survive_relu) == pytest.approx((2 / 3, 0.8), abs=0.01)
    assert (layer.activation, layer.survives_activation) == (None, None)


def test_streaming_moments_match_numpy_in_constant_memory():
    generator = np.random.default_rng(0)
    samples = (generator.normal(size=(4000, 6)) @ generator.normal(size=(6, 6)) + 50).astype(np.float32)
    moments, allocated_bytes = StreamingMoments(6, 0), []
    tracemalloc.start()
    for index, batch in enumerate(np.split(samples, 40)):
        moments.add_samples(index % 2, batch)
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[-1] - allocated_bytes[1] < samples.nbytes / 10
    expected = np.corrcoef(samples.T)
    assert moments.compute_correlations() == pytest.approx(expected, abs=1e-5)
    assert compute_mean_correlation(expected) == pytest.approx(np.abs(expected[np.triu_indices(6, 1)]).mean())
    assert compute_effective_rank(np.eye(5)) == pytest.approx(5)


def test_r_squared_is_zero_for_independent_inputs():
    moments = StreamingMoments(40, 5)
    for fold, samples in enumerate(np.random.default_rng(0).normal(size=(2, 60, 45))):
        moments.add_samples(fold, samples)
    assert moments.compute_r_squared() == pytest.approx(0, abs=0.01)


def test_inspect_analyzes_all_layers_and_omits_undersampled_metrics(tiny_checkpoint, image_directory):
    inspection = api.inspect(tiny_checkpoint, data=image_directory)
    layers = {layer.layer: layer for layer in inspection.analysis.layers}
    assert inspection.analysis.images == 160
    assert {layer.block for layer in layers.values()} == {block.block for block in inspection.blocks}
    assert all(0 <= layer.effective_rank <= layer.width for layer in layers.values() if layer.effective_rank)
    assert [layer.width for layer in layers.values() if layer.effective_rank is None] == [24, 96, 24, 96]
    linear = [name for name, layer in layers.items() if layer.would_survive_relu is not None]
    assert linear == [name for name in layers if name.endswith((".project", ".classifier"))][1:]


def test_spiral_error_decreases_with_dimension_and_svg_is_current():
    assert spiral.compute_mean_error(30) < spiral.compute_mean_error(5) / 5 < spiral.compute_mean_error(2) / 5
    assert (Path(spiral.__file__).parents[1] / "docs/images/spiral.svg").read_text() == spiral.render_svg()

"""MobileNetV3-Small, which other converters quantize poorly, on real images. Skipped without its weights."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from mobilefit.data.sample_stores import ImageStore
from mobilefit.deploy.conversion import convert_int8
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering
from mobilefit.export.runtimes import compute_float_outputs, run_model
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.tasks import DEFAULT_TASK


def sample_random_crops(count, seed):
    generator, images = np.random.default_rng(seed), load_sample_images().images
    crops = []
    for index in range(count):
        side = generator.integers(224, 420)
        top, left = generator.integers(427 - side), generator.integers(640 - side)
        crops.append(Image.fromarray(images[index % 2][top : top + side, left : left + side]).resize((224, 224)))
    return np.stack(crops)


def test_mobilenet_v3_small_has_low_int8_divergence():
    try:
        network = load_network(Model("mobilenet_v3_small"))
    except MobilefitError as error:
        pytest.skip(str(error))
    config = CalibrationConfig(
        ImageStore.from_pixels(sample_random_crops(48, 0), network.preprocess), "crops", fast=True
    )
    converted = convert_int8(network, Lowering("tflite", "int8"), config)
    held_out = [sample_random_crops(32, 1)]
    expected = compute_float_outputs(network.graph, held_out, network.preprocess)
    actual = run_model(converted.content, held_out, network.preprocess)
    assert DEFAULT_TASK.compute_divergence(expected, actual) < 0.1
    assert converted.lowered["stem.conv.hard_swish.gate"].weights, (
        "the stem needs a depthwise gate, which allows equalization"
    )

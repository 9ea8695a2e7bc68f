"""Files that are calibrated on narrow images match the float network on other images."""

from dataclasses import replace

import numpy as np
import pytest

from mobilefit.data.modalities import Modalities, Modality, Vector
from mobilefit.data.photometric import shift_batches
from mobilefit.data.sample_stores import ImageStore, PairedStore, RecordFile
from mobilefit.deploy.conversion import convert_int8
from mobilefit.export.lowering import create_lowering, fuse_ops
from mobilefit.export.runtimes import compute_float_outputs, compute_raw_outputs
from mobilefit.networks.graph import replace_weights
from mobilefit.quantization.augmentation import AugmentedStore
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.training.executor import preprocess_images
from tests.samples import PREPROCESS

NARROW_TRANSFORMS = {
    "dim": lambda pixels: pixels * 0.3,
    "bright": lambda pixels: pixels * 0.3 + 178,
    "grayscale": lambda pixels: pixels.mean(3, keepdims=True).repeat(3, 3),
}


@pytest.fixture(scope="module")
def pixels(splits):
    return splits.train.load(range(64))


def create_narrow_store(pixels, name):
    return ImageStore.from_pixels(NARROW_TRANSFORMS[name](pixels).astype(np.uint8), PREPROCESS)


@pytest.mark.parametrize("name", NARROW_TRANSFORMS)
def test_narrow_calibration_holds_on_ordinary_images(tiny_network, pixels, splits, name):
    config = CalibrationConfig(create_narrow_store(pixels, name), "images", fast=True)
    model = convert_int8(tiny_network, create_lowering("tflite", "int8", "dotprod"), config)
    batches = splits.val.get_batches(32)
    expected = compute_float_outputs(tiny_network.graph, batches, PREPROCESS)
    actual = compute_raw_outputs(model.content, model.lowered, batches, PREPROCESS)
    assert np.std(actual - expected) / np.std(expected) < 0.2
    assert np.mean(actual.argmax(1) == expected.argmax(1)) >= 0.95


def test_squeeze_excite_that_saturates_only_on_dim_images_is_kept(tiny_network, pixels):
    graph, images = fuse_ops(tiny_network.graph), create_narrow_store(pixels, "dim")
    gate, batch = graph["stage3.block2.excite"], [preprocess_images(images.load(range(64)), PREPROCESS)]
    minima = collect_statistics(graph, [batch], 64, 1)[gate.name].minima.amin(0).numpy()
    graph = graph.replace_nodes([replace_weights(gate, bias=gate.weights["bias"] + 1.001 - minima)])
    config = CalibrationConfig(images, "images", fast=True)
    model = convert_int8(replace(tiny_network, graph=graph), create_lowering("tflite", "int8", "dotprod"), config)
    assert gate.name in model.lowered


@pytest.mark.parametrize("name", NARROW_TRANSFORMS)
def test_augmented_store_covers_exposure_and_color(pixels, name):
    source = create_narrow_store(pixels, name)
    augmented = AugmentedStore(source, 60).load(range(60))
    means = augmented.mean((1, 2, 3))
    assert means.min() < 35 and means.max() > 180
    assert np.ptp(augmented, axis=3).mean((1, 2)).max() > 60
    assert (augmented == source.load(range(60))).all((1, 2, 3)).sum() == 18


def test_augmented_store_is_independent_of_load_order(pixels):
    source = ImageStore.from_pixels(pixels[:5], PREPROCESS)
    forward, backward = (AugmentedStore(source, 20).load(range(20)[::step]) for step in (1, -1))
    np.testing.assert_array_equal(forward, backward[::-1])


@pytest.mark.parametrize("value", [0, 255])
def test_augmented_store_accepts_blank_images(value):
    source = ImageStore.from_pixels(np.full((8, 32, 32, 3), value, np.uint8), PREPROCESS)
    with np.errstate(all="raise", under="ignore"):
        assert np.ptp(AugmentedStore(source, 16).load(range(16))) > 200


def test_only_image_modalities_are_augmented_and_shifted(pixels):
    modalities = Modalities((Modality("camera", (), PREPROCESS), Modality("sensor", (), Vector((0.0,), (1.0,)))))
    records = np.array([(image, [index]) for index, image in enumerate(pixels[:10])], modalities.record_dtype)
    (record_file := RecordFile(modalities.record_dtype)).write(range(10), records)
    augmented = AugmentedStore(PairedStore(record_file, range(10), modalities), 10).load(range(10))
    for actual, changed_count in (augmented, 7), (*shift_batches([records], modalities, "dark"), 10):
        np.testing.assert_array_equal(actual["sensor"][:, 0], range(10))
        assert (actual["camera"] != pixels[:10]).any((1, 2, 3)).sum() == changed_count

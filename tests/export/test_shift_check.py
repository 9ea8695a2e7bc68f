from dataclasses import replace

import numpy as np
import pytest

from mobilefit.data.datasets import open_dataset
from mobilefit.data.photometric import SHIFTS, shift_batches
from mobilefit.deploy.conversion import convert_float, convert_int8
from mobilefit.export.accuracy import compare_accuracy
from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_model
from mobilefit.export.predictions import predict_in_float, predict_with_file
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.export.shift_check import add_shift_checks
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.gate_selection import GateSelector, lower_with_depthwise_gates
from mobilefit.quantization.plan import create_plan
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.quantization.weight_rounding import quantize_weights
from mobilefit.tasks.splits import DatasetSplits
from mobilefit.training.executor import preprocess_images
from tests.samples import PREPROCESS

LOWERING = Lowering("tflite", "int8")


@pytest.fixture(scope="module")
def splits(image_directory, tiny_network):
    return DatasetSplits.from_dataset(open_dataset(image_directory), tiny_network, seed=0)


def measure_accuracy(model, network, splits):
    batches = splits.val.get_batches(32)
    logits = predict_in_float(network, batches), predict_with_file(model.content, batches, network)
    accuracy = compare_accuracy(*logits, None, 2, "")
    return accuracy, add_shift_checks(accuracy, model, network, batches)


def test_file_calibrated_without_augmentation_fails(tiny_network, splits):
    graph, batches = tiny_network.graph, [[preprocess_images(splits.train.load(range(64)), PREPROCESS)]]
    statistics = collect_statistics(lower_with_depthwise_gates(graph, LOWERING), batches, 64, 64)
    plan = create_plan(GateSelector(graph, LOWERING, statistics).apply_gates(()), 127, iterations=40)
    lowered = quantize_weights(plan, batches, LOWERING)
    model = SerializedModel(write_model(lowered, LOWERING), lowered, LOWERING)
    unshifted, shifted = measure_accuracy(model, tiny_network, splits)
    assert unshifted.agreement > 95 and unshifted.verdict != "fail"
    assert shifted.verdict == "fail"
    assert {finding.cause for finding in shifted.findings} == {"shift"}
    assert any("'bright' shift" in finding.message for finding in shifted.findings)


def test_default_calibration_passes_every_shift(tiny_network, splits):
    model = convert_int8(tiny_network, LOWERING, CalibrationConfig(splits.train, "images", fast=True))
    unshifted, shifted = measure_accuracy(model, tiny_network, splits)
    shift_checks = shifted.checks[len(unshifted.checks) :]
    assert [(check.max_drop, check.drop < 5) for check in shift_checks] == [(5, True)] * len(SHIFTS)
    assert replace(shifted, checks=unshifted.checks) == unshifted


def test_float_file_has_no_shift_checks(tiny_network, splits):
    model = convert_float(tiny_network, Lowering("tflite", "float32"))
    unshifted, shifted = measure_accuracy(model, tiny_network, splits)
    assert shifted == unshifted


@pytest.mark.parametrize("levels", [(0, 255), (0, 76), (180, 255)], ids=["ordinary", "dim", "bright"])
@pytest.mark.parametrize(
    ("shift", "black", "white"),
    [
        ("dark", [0] * 3, [76] * 3),
        ("bright", [0] * 3, [255] * 3),
        ("low contrast", [76] * 3, [178] * 3),
        ("color cast", [0] * 3, [255, 230, 140]),
    ],
)
def test_shift_is_independent_of_original_exposure(levels, shift, black, white):
    pixels = np.full((1, 32, 32, 3), levels[0], np.uint8)
    pixels[:, 16:] = levels[1]
    (shifted,) = shift_batches([pixels], PREPROCESS, shift)
    np.testing.assert_allclose(shifted[0, [0, -1], 0], [black, white], atol=1)
    assert tuple(pixels[0, [0, -1], 0, 0]) == levels

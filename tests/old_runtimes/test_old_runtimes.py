"""Runs the built-in targets' files in tflite-runtime 2.14 and onnxruntime 1.17, with `make test-old-runtimes`."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.old_runtime import run_in_old_runtime
from mobilefit import api
from mobilefit.data.images import load_batch
from mobilefit.export.bundle import open_predictor
from mobilefit.export.runtimes import open_runtime, prepare_input, run_model
from mobilefit.networks.zoo import MOBILENETS

OLD_PYTHON = os.environ.get("MOBILEFIT_OLD_PYTHON")
OLD_VERSIONS = {"tflite": "tflite-runtime 2.14.", "onnx": "onnxruntime 1.17."}
# Fractions of the logits' range. Two versions' int8 kernels may differ by one quantization step.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "int8": 0.06}

pytestmark = [
    pytest.mark.skipif(not OLD_PYTHON, reason="MOBILEFIT_OLD_PYTHON is not set; `make test-old-runtimes` sets it"),
    pytest.mark.parametrize("format", OLD_VERSIONS),
]


def run_both_versions(result, image_directory):
    classifier = open_predictor(result.file)
    pixels = load_batch(sorted(image_directory.glob("val/*/*.png")), classifier.preprocess)
    runtime = open_runtime(classifier.content)
    inputs = [runtime.encode_inputs(prepare_input(runtime, image[None], classifier.preprocess))[0] for image in pixels]
    old, version = run_in_old_runtime(Path(OLD_PYTHON), result.file, inputs)
    assert version.startswith(OLD_VERSIONS[result.format])
    return old, run_model(classifier.content, [pixels], classifier.preprocess)


@pytest.mark.parametrize("uint8_input", [False, True])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_old_runtime_matches_current_predictions(tiny_checkpoint, image_directory, format, precision, uint8_input):
    options = {"format": format, "precision": precision, "uint8_input": uint8_input}
    result = api.export(tiny_checkpoint, target="pixel1", data=image_directory, fast=True, **options)
    old, current = run_both_versions(result, image_directory)
    assert len(set(current.argmax(1))) == current.shape[1]
    assert abs(old - current).max() <= TOLERANCES[precision] * np.ptp(current)
    assert (old.argmax(1) == current.argmax(1)).mean() >= 0.97


@pytest.mark.parametrize("model", MOBILENETS)
def test_old_runtime_does_not_increase_int8_error(image_directory, format, model):
    """Random weights amplify rounding differences, so each version's int8 logits are compared with float."""
    network, options = api.Model(model, 0.5, 64, "none"), {"target": "pixel1", "format": format, "fast": True}
    old_float32, current_float32 = run_both_versions(
        api.export(network, precision="float32", **options), image_directory
    )
    old, current = run_both_versions(api.export(network, precision="int8", **options), image_directory)
    assert abs(old_float32 - current_float32).max() <= TOLERANCES["float32"] * np.ptp(current_float32)
    assert np.linalg.norm(old - current_float32) <= 1.1 * np.linalg.norm(current - current_float32)

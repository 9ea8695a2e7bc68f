"""Exported models on the real ARM kernels, under QEMU behind ssh."""

import pytest

from mobilefit import api
from mobilefit.data.images import load_batch
from mobilefit.export.runtimes import open_runtime, prepare_input
from mobilefit.profilers.devices import check_outputs, connect, errors


@pytest.mark.parametrize(
    ("format", "packages", "cpu", "runtime", "target", "int8_tolerance"),
    [
        ("tflite", "packages", "cortex-a53", "ai-edge-litert", "android-low", 0),
        ("tflite", "packages", "cortex-a76", "ai-edge-litert", "android-mid", 0),
        # An older runtime rounds some int8 values differently, so the error depends on the quantization step size.
        ("tflite", "old-packages", "cortex-a53", "tflite-runtime", "android-low", 0.15),
        ("onnx", "packages", "cortex-a53", "onnxruntime", "android-low", 0),
        ("onnx", "packages", "cortex-a76", "onnxruntime", "host", 0),
        # With signed activations, ONNX Runtime rounds differently on x86-64 and ARM.
        ("onnx", "packages", "cortex-a76", "onnxruntime", "android-mid", 0.03),
    ],
)
def test_emulated_arm_matches_host_outputs_and_is_not_timed(
    board, tiny_network, tiny_checkpoint, image_directory, format, packages, cpu, runtime, target, int8_tolerance
):
    pixels = load_batch([image_directory / "val/sky/000.png"], tiny_network.preprocess)
    tolerances = {"float32": 1e-4, "int8": int8_tolerance}
    with connect(board.emulate_arm(packages, cpu), format) as device:
        assert device.conditions.runtime == runtime
        for precision, tolerance in tolerances.items():
            options = {"format": format, "precision": precision, "data": image_directory, "fast": True}
            content = api.export(tiny_checkpoint, target=target, out=precision, **options).file.read_bytes()
            host = open_runtime(content)
            (input_tensor,) = host.encode_inputs(prepare_input(host, pixels, tiny_network.preprocess))
            assert check_outputs(device, content, format, precision, input_tensor.tobytes()).error <= tolerance
        with pytest.raises(errors.EmulatedDevice):
            device.time_models([content])

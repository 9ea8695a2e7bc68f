"""QDQ files from ONNX Runtime's quantizer and from NNCF, converted to int8 files with the same scales."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from mobilefit import api
from mobilefit.errors import MobilefitError
from mobilefit.export.runtimes import open_runtime
from tests.importers.onnx_models import OnnxBuilder, make_image, run_onnx


@pytest.fixture(scope="module")
def qdq_path(tmp_path_factory):
    directory, builder = tmp_path_factory.mktemp("qdq"), OnnxBuilder()
    x = builder.Clip(builder.add_stem(), 0.0, 6.0)
    x = builder.Add(
        x, builder.Conv(x, builder.make_weights(8, 1, 3, 3), builder.make_weights(8), group=8, pads=[1] * 4)
    )
    x = builder.MaxPool(
        builder.Relu(builder.Conv(x, builder.make_weights(8, 8, 1, 1))), kernel_shape=[2, 2], strides=[2, 2]
    )
    builder.save(builder.add_classifier(x, 128, 20), directory / "float.onnx")

    class DataReader(quantization.CalibrationDataReader):
        samples = iter([{"x": make_image()}, {"x": -make_image()}])

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(directory / "float.onnx", directory / "qdq.onnx", DataReader(), per_channel=True)
    return directory / "qdq.onnx"


def test_export_preserves_every_imported_scale(qdq_path, tmp_path):
    result = api.export(qdq_path, target="host", out=tmp_path)
    assert result.scale_changes == () and not result.quantization.float_layers
    runtime = open_runtime(result.file.read_bytes())
    tensors = runtime.interpreter.get_tensor_details()
    actual = {scale for tensor in tensors for scale in tensor["quantization_parameters"]["scales"].tolist()}
    graph = onnx.load(qdq_path).graph
    names = {node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"}
    reference = {onnx.numpy_helper.to_array(tensor).item() for tensor in graph.initializer if tensor.name in names}
    assert len(reference) >= 5 and reference <= actual
    step = runtime.get_interface()["outputs"][0]["scale"]
    assert np.abs(runtime.run(make_image())[0] - run_onnx(qdq_path.read_bytes(), make_image())).max() <= 1.01 * step


def test_float_export_restores_activations_folded_into_ranges(qdq_path, tmp_path):
    assert "Relu" not in {node.op_type for node in onnx.load(qdq_path).graph.node}
    file = api.export(qdq_path, target="host", precision="float32", out=tmp_path).file
    expected = run_onnx(qdq_path.with_name("float.onnx").read_bytes(), make_image())
    assert np.abs(open_runtime(file.read_bytes()).run(make_image())[0] - expected).max() < 0.03 * np.ptp(expected)


@pytest.mark.parametrize(
    ("activation", "change"), [("Relu", "same quantized values"), ("Tanh", "one per-tensor scale")]
)
def test_per_channel_activation_scales_fold_into_weights_or_merge(activation, change, tmp_path):
    builder = OnnxBuilder()

    def add_qdq(x, scale, zero_point, axis=1):
        qparams = scale, np.full(np.shape(scale), zero_point)
        return builder.DequantizeLinear(builder.QuantizeLinear(x, *qparams, axis=axis), *qparams, axis=axis)

    def add_conv(x, *shape, **attributes):
        weight = builder.make_weights(*shape)
        return builder.Conv(x, add_qdq(weight, np.abs(weight).max((1, 2, 3)) / 127, np.int8(0), 0), **attributes)

    x = getattr(builder, activation)(add_conv(add_qdq("x", 0.05, np.int8(0)), 8, 3, 3, 3))
    x = add_qdq(x, np.linspace(0.008, 0.03, 8), np.uint8(0) if activation == "Relu" else np.int8(0))
    x = add_conv(add_qdq(add_conv(x, 8, 1, 3, 3, group=8), 0.1, np.int8(0)), 20, 8, 4, 4)
    source = builder.save(builder.Flatten(add_qdq(x, 0.1, np.int8(0))), tmp_path / "qdq.onnx")
    result = api.export(source, target="host", out=tmp_path)
    assert [change in entry.change for entry in result.scale_changes] == [True]
    logits = open_runtime(result.file.read_bytes()).run(make_image())[0]
    error_in_steps = np.abs(logits - run_onnx(source.read_bytes(), make_image())).max() / 0.1
    assert error_in_steps < (0.01 if activation == "Relu" else 2.01)


@pytest.mark.parametrize("fused_op", ["HardSigmoid", "batch norm"])
def test_fused_op_keeps_the_int8_weights_and_is_named(fused_op, tmp_path):
    builder = OnnxBuilder()
    # No filter reaches 127, so scales that are computed anew give other values.
    int8_weights = builder.rng.integers(-100, 101, (8, 3, 8, 8), np.int8)

    def add_qdq(x, scale, zero_point):
        qparams = scale, np.int8(zero_point)
        return builder.DequantizeLinear(builder.QuantizeLinear(x, *qparams), *qparams)

    weight = builder.DequantizeLinear(int8_weights, np.linspace(4e-4, 9e-4, 8), np.zeros(8, np.int8), axis=0)
    x = builder.Conv(add_qdq("x", 0.05, 0), weight)
    if fused_op == "HardSigmoid":
        x = add_qdq(builder.HardSigmoid(add_qdq(x, 1 / 32, 0), alpha=1 / 6, beta=0.5), step := 1 / 255, -128)
    else:
        x = add_qdq(builder.BatchNormalization(x, *builder.rng.uniform(0.5, 2, (4, 8))), step := 0.1, 0)
    source = builder.save(builder.Flatten(x), tmp_path / "qdq.onnx")
    result = api.export(source, target="host", out=tmp_path)
    changes = "; ".join(entry.change for entry in result.scale_changes)
    assert f"its {fused_op} was folded" in changes and "new scales" not in changes
    content = result.file.read_bytes()
    assert int8_weights.transpose(0, 2, 3, 1).tobytes() in content
    difference = open_runtime(content).run(make_image())[0] - run_onnx(source.read_bytes(), make_image())
    assert np.abs(difference).max() <= 2.01 * step


def test_int8_channel_shuffle_round_trips_through_onnx(image_directory, tmp_path):
    builder = OnnxBuilder((1, 3, 32, 32))
    x = builder.Transpose(builder.Reshape(builder.Relu(builder.add_stem()), [1, 2, 4, 32, 32]), perm=[0, 2, 1, 3, 4])
    x = builder.Conv(builder.Reshape(x, [1, 8, 32, 32]), builder.make_weights(8, 4, 1, 1), group=2)
    source = builder.save(builder.add_classifier(builder.GlobalAveragePool(x), 8), tmp_path / "float.onnx")
    model = api.Model(source, mean=(0.5,) * 3, std=(0.25,) * 3, output_kind="classes")
    options = {"fast": True, "max_drop": 100}
    first = api.export(
        model, target="host", format="onnx", data=image_directory, out=tmp_path / "first", **options
    ).file
    assert "Gather" in {node.op_type for node in onnx.load(first).graph.node}
    reexported = api.export(first, target="host", format="tflite", out=tmp_path / "reexported")
    assert reexported.scale_changes == ()
    actual, reference = (open_runtime(file.read_bytes()) for file in (reexported.file, first))
    step = actual.get_interface()["outputs"][0]["scale"]
    assert np.abs(actual.run(make_image(32))[0] - reference.run(make_image(32))[0]).max() <= 2.01 * step


@pytest.mark.parametrize(("format", "uint8_input"), [("tflite", True), ("onnx", False)])
def test_nncf_export_lists_calibrated_tensors(format, uint8_input, tiny_checkpoint, image_directory, tmp_path):
    pytest.importorskip("nncf")
    options = {"format": format, "uint8_input": uint8_input, "fast": True, "max_drop": 100}
    result = api.export(tiny_checkpoint, target="host", data=image_directory, quantizer="nncf", out=tmp_path, **options)
    assert result.accuracy.agreement > 90 and not result.quantization.float_layers
    changes = json.loads(result.file.with_name("model.json").read_text())["files"][result.file.name]["scale_changes"]
    assert any(entry["layer"].startswith("head.") and "had no scale" in entry["change"] for entry in changes)


def test_nncf_file_that_clips_bright_images_fails(tiny_checkpoint, image_directory):
    pytest.importorskip("nncf")
    with pytest.raises(MobilefitError, match=r"(?s)'bright' shift.*omitting quantizer='nncf'"):
        api.export(tiny_checkpoint, target="host", data=image_directory, quantizer="nncf", fast=True, max_drop=10)


def test_nncf_rejects_float_precision(tiny_checkpoint):
    with pytest.raises(MobilefitError, match="precision='int8'"):
        api.export(tiny_checkpoint, target="host", precision="float32", quantizer="nncf")

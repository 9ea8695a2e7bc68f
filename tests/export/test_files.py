"""Checks the files of whole networks: their contents, and the kernels that the runtimes select."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model, write_timing_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.networks.ops import Convolution
from mobilefit.networks.zoo import MOBILENETS
from tests.export.references import (
    assert_close,
    compute_expected,
    count_delegated_ops,
    count_optimized_ops,
    create_random_inputs,
    quantize_min_max,
    run_file,
)
from tests.samples import randomize_all_weights

INT8_OPS = {"CONV_2D", "DEPTHWISE_CONV_2D", "PAD", "ADD", "MUL", "MEAN", "RESHAPE"}
FLOAT_OPS = INT8_OPS | {"HARD_SWISH", "MINIMUM"}
INT8_KERNELS = {"QLinearConv", "QLinearAdd", "QLinearMul", "QLinearGlobalAveragePool", "Flatten"}
TFLITE_INT8, ONNX_INT8 = Lowering("tflite", "int8"), Lowering("onnx", "int8")


def export_graph(graph, lowering, runtime_version=None):
    lowered = lower_graph(graph, lowering)
    if lowering.precision == "int8":
        lowered = quantize_min_max(lowered, create_random_inputs(lowered), lowering)
    return write_model(lowered, lowering, runtime_version)


@pytest.fixture(scope="module", params=MOBILENETS)
def zoo_graph(request):
    """At resolution 50, the strided layers get both odd and even input sizes."""
    return randomize_all_weights(MOBILENETS[request.param].architecture.build(50, 10))


def test_zoo_network_matches_torch(zoo_graph):
    inputs = create_random_inputs(zoo_graph)
    expected_outputs = compute_expected(zoo_graph, inputs)
    for lowering in Lowering("tflite", "float32"), Lowering("onnx", "float32"):
        assert_close(run_file(lower_graph(zoo_graph, lowering), lowering, inputs), expected_outputs, 1e-4)


@pytest.mark.parametrize(
    ("lowering", "allowed_ops"),
    [
        (Lowering("tflite", "float32"), FLOAT_OPS),
        (Lowering("tflite", "float16"), FLOAT_OPS | {"DEQUANTIZE"}),
        (TFLITE_INT8, INT8_OPS),
        (replace(TFLITE_INT8, gate="depthwise"), INT8_OPS),
    ],
    ids=["float32", "float16", "int8", "int8-depthwise"],
)
def test_zoo_network_is_one_xnnpack_partition_of_allowed_ops(zoo_graph, lowering, allowed_ops):
    assert set(count_delegated_ops(write_timing_model(lower_graph(zoo_graph, lowering), lowering))) <= allowed_ops


@pytest.mark.parametrize("gate", ["add", "depthwise"])
def test_onnx_runtime_fuses_every_qdq_group(zoo_graph, gate):
    lowering = replace(ONNX_INT8, gate=gate)
    lowered = lower_graph(zoo_graph, lowering)
    kernels = count_optimized_ops(write_timing_model(lowered, lowering))
    assert kernels["QLinearConv"] == sum(isinstance(node.op, Convolution) for node in lowered.nodes)
    assert kernels.pop("QuantizeLinear") == kernels.pop("DequantizeLinear") == 1
    assert kernels.pop("Transpose") <= 2  # To channels-last, and back on the 1x1 logits.
    assert set(kernels) <= INT8_KERNELS


def test_onnx_runtime_fuses_signed_activations_with_arm_setting(tiny_network):
    """Uses ONNX Runtime's default on ARM. With that of x86, tensors with two consumers stay in float."""
    content = export_graph(tiny_network.graph, replace(ONNX_INT8, activations="int8"))
    kernels = count_optimized_ops(content, **{"session.qdqisint8allowed": "1"})
    assert kernels == count_optimized_ops(export_graph(tiny_network.graph, ONNX_INT8))


def test_pixel_input_adds_no_transpose_or_float_op_to_int8_onnx(tiny_network):
    baseline = count_optimized_ops(export_graph(tiny_network.graph, ONNX_INT8))
    with_pixels = count_optimized_ops(export_graph(tiny_network.embed_normalization().graph, ONNX_INT8))
    assert with_pixels - baseline == {"QLinearConv": 1}
    assert baseline - with_pixels == {"QuantizeLinear": 1, "Transpose": 1}


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_pixel_input_is_delegated_in_float_tflite(tiny_network, precision):
    lowering = Lowering("tflite", precision)
    baseline = count_delegated_ops(export_graph(tiny_network.graph, lowering))
    with_pixels = count_delegated_ops(export_graph(tiny_network.embed_normalization().graph, lowering))
    assert set(with_pixels - baseline) == {"DEPTHWISE_CONV_2D", "DEQUANTIZE"}


def test_pixel_input_adds_one_undelegated_quantize_to_int8_tflite(tiny_network):
    """XNNPACK has no uint8 to int8 conversion, and going through float would break integer-only targets."""
    interpreter = open_runtime(export_graph(tiny_network.embed_normalization().graph, TFLITE_INT8)).interpreter
    first, *rest = interpreter._get_ops_details()
    (partition,) = [op for op in rest if op["op_name"] == "DELEGATE"]
    assert first["op_name"] == "QUANTIZE"
    assert first["outputs"][0] in partition["inputs"]
    assert list(partition["outputs"]) == [interpreter.get_output_details()[0]["index"]]


def test_int8_tflite_has_only_integer_tensors_and_aligned_buffers(tiny_network):
    content = export_graph(tiny_network.graph, TFLITE_INT8)
    model = schema.Model.GetRootAs(content)
    subgraph = model.Subgraphs(0)
    types = {subgraph.Tensors(index).Type() for index in range(subgraph.TensorsLength())}
    assert types == {schema.TensorType.INT8, schema.TensorType.INT32}
    base_address = np.frombuffer(content, np.uint8).ctypes.data
    assert {
        (model.Buffers(i).DataAsNumpy().ctypes.data - base_address) % 16 for i in range(1, model.BuffersLength())
    } == {0}


def test_tflite_model_runs_through_signature_runner(tiny_network):
    runtime = open_runtime(export_graph(tiny_network.graph, Lowering("tflite", "float32")))
    inputs = create_random_inputs(tiny_network.graph)
    outputs = runtime.interpreter.get_signature_runner()(image=inputs[0].transpose(0, 2, 3, 1))
    assert_close([outputs["head.logits"]], compute_expected(tiny_network.graph, inputs), 1e-5)


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_file_size_scales_with_precision(format):
    graph = MOBILENETS["mobilenet_v3_small"].architecture.build(32)
    lowerings = [Lowering(format, precision) for precision in ("float32", "float16", "int8")]
    sizes = {
        lowering.precision: len(write_timing_model(lower_graph(graph, lowering), lowering)) for lowering in lowerings
    }
    assert sizes["float16"] < 0.51 * sizes["float32"]
    assert sizes["int8"] < 0.29 * sizes["float32"]


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_timing_model_has_same_ops_as_exported_model(tiny_network, precision):
    for format, count_ops in ("tflite", count_delegated_ops), ("onnx", count_optimized_ops):
        lowering = Lowering(format, precision)
        timing_model = write_timing_model(lower_graph(tiny_network.graph, lowering), lowering)
        assert count_ops(timing_model) == count_ops(export_graph(tiny_network.graph, lowering))


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_onnx_model_has_no_external_data_and_supports_runtime_1_17(tiny_network, precision):
    model = onnx.load_from_string(export_graph(tiny_network.graph, Lowering("onnx", precision), "1.17"))
    assert model.ir_version <= 9
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 13 if precision == "int8" else 11)]
    assert not any(tensor.external_data for tensor in model.graph.initializer)


@pytest.mark.parametrize(
    ("lowering", "unsupported_version", "supported_version", "op"),
    [
        (Lowering("tflite", "float32"), "1.14", "1.15", "HARD_SWISH"),
        (TFLITE_INT8, "1.13.1", "1.15", "PAD|CONV_2D"),
        (ONNX_INT8, "1.5.2", "1.10", "DequantizeLinear"),
    ],
)
def test_writer_names_op_that_runtime_version_lacks(tiny_network, lowering, unsupported_version, supported_version, op):
    with pytest.raises(MobilefitError, match=op):
        export_graph(tiny_network.graph, lowering, unsupported_version)
    assert export_graph(tiny_network.graph, lowering, supported_version) == export_graph(tiny_network.graph, lowering)

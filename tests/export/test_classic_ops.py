"""Compares pools, grouped convolutions and data movement ops with torch, in LiteRT and in ONNX Runtime."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.networks import ops
from mobilefit.networks.graph import QuantizationParams
from mobilefit.training.executor import run_op
from tests.export.checks import FORMATS, build_single_op_graph, check_all_formats, create_settings, parametrize_int8
from tests.export.references import (
    compute_expected,
    count_delegated_ops,
    count_optimized_ops,
    create_random_inputs,
    quantize_min_max,
    run_file,
)

TFLITE_FLOAT = Lowering("tflite", "float32")
UNARY_OPS = [
    ops.MaxPool(kernel=3, stride=2, padding=1),
    ops.AveragePool(kernel=3, stride=2, padding=1),
    ops.AveragePool(kernel=3, stride=2, padding=1, ceil_mode=True, counts_padding=True),
    ops.Pad(1, 0, 0, 2),
    ops.Resize(2, 2),
    ops.Resize(2, 2, "bilinear", "half_pixel"),
    ops.Slice(2, 6),
    ops.Shuffle(2),
    ops.Softmax(),
    ops.LeakyRelu(0.1),
    ops.Clip(0.5, 2.0),
    *map(ops.Activation, ("relu", "hard_sigmoid", "sigmoid", "swish", "tanh")),
]


@st.composite
def draw_pool(draw):
    kernel, stride = draw(st.sampled_from([2, 3, 3, 5])), draw(st.integers(1, 2))
    window = {"kernel": kernel, "stride": stride, "padding": draw(st.sampled_from(["same", 0, 1, kernel // 2]))}
    window["ceil_mode"] = draw(st.booleans())
    pool_ops = ops.MaxPool(**window), ops.AveragePool(**window), ops.AveragePool(**window, counts_padding=True)
    sizes = st.integers(kernel, 11)
    return build_single_op_graph(draw(st.sampled_from(pool_ops)), (draw(st.integers(1, 9)), draw(sizes), draw(sizes)))


@create_settings(70)
@given(draw_pool())
def test_pool_matches_torch_at_borders_in_one_xnnpack_partition(graph):
    # In int8 the mean at a border is rounded, then multiplied by up to 4.
    check_all_formats(graph, max_steps=1 if isinstance(graph["y"].op, ops.MaxPool) else 3)
    assert "TRANSPOSE" not in count_delegated_ops(write_model(graph, TFLITE_FLOAT))


@pytest.mark.parametrize(
    "op",
    [
        ops.MaxPool(kernel=2, stride=2, dilation=2, ceil_mode=True),
        ops.MaxPool(kernel=3, padding=3, dilation=2),
        ops.MaxPool(kernel=1, stride=2),
        ops.AveragePool(kernel=3, stride=2, padding=1, dilation=2),
        ops.AveragePool(kernel=2, stride=3),
    ],
    ids=repr,
)
def test_pool_matches_torch_with_dilation_or_stride_above_kernel(op):
    check_all_formats(build_single_op_graph(op, (3, 8, 7)), max_steps=2, delegated=False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_max_pool_ignores_padding_for_negative_inputs(format, precision):
    graph, lowering = (
        build_single_op_graph(ops.MaxPool(kernel=3, stride=2, padding=1), (2, 6, 6)),
        Lowering(format, precision),
    )
    inputs = [np.full((1, 2, 6, 6), -3, np.float32)]
    graph = quantize_min_max(graph, inputs, lowering) if precision == "int8" else graph
    np.testing.assert_allclose(run_file(graph, lowering, inputs)[0], -3, atol=0.02)


@pytest.mark.parametrize(
    "op",
    [
        ops.Conv(12, groups=2),
        ops.Conv(8, kernel=3, stride=2, padding=1, groups=4),
        ops.Conv(16, kernel=3, padding="same", groups=8),
        ops.Conv(5, kernel=3, padding=2, dilation=2),
        ops.Conv(4, kernel=3, stride=2, padding="same", dilation=3, groups=2),
        ops.Depthwise(kernel=3, padding=2, dilation=2),
        ops.Depthwise(kernel=3, stride=2, padding=1, dilation=2),
    ],
    ids=repr,
)
def test_convolution_matches_torch_with_groups_and_dilation(op):
    check_all_formats(build_single_op_graph(op, (8, 8, 7)))


def test_dense_layer_reads_feature_map_channels_first():
    graph = build_single_op_graph(ops.Conv(5, kernel=8), (8, 8, 8))
    check_all_formats(graph)
    (x,), weights = create_random_inputs(graph), graph["y"].weights
    linear = x.reshape(1, -1) @ weights["weight"].reshape(5, -1).T + weights["bias"]
    for format in FORMATS:
        np.testing.assert_allclose(run_file(graph, Lowering(format, "float32"), [x])[0][:, :, 0, 0], linear, atol=1e-4)


def test_writer_rejects_grouped_convolution_for_old_tflite_version():
    graph = build_single_op_graph(ops.Conv(8, groups=2), (8, 4, 4))
    with pytest.raises(MobilefitError, match=r"CONV_2D version 6 \(grouped convolution\), from TFLite 2.9"):
        write_model(graph, TFLITE_FLOAT, "2.8")
    assert write_model(graph, TFLITE_FLOAT, "2.9") == write_model(graph, TFLITE_FLOAT)
    # One input channel per filter is a depthwise convolution with a depth multiplier, which every version supports.
    assert set(
        count_delegated_ops(write_model(build_single_op_graph(ops.Conv(16, groups=8), (8, 4, 4)), TFLITE_FLOAT, "1.5"))
    ) == {"DEPTHWISE_CONV_2D"}


@pytest.mark.parametrize("format", FORMATS)
def test_shuffle_interleaves_channel_groups(format):
    indices = np.broadcast_to(np.arange(6, dtype=np.float32)[:, None, None], (1, 6, 6, 6))
    (actual,) = run_file(build_single_op_graph(ops.Shuffle(2), (6, 6, 6)), Lowering(format, "float32"), [indices])
    np.testing.assert_array_equal(actual, indices[:, [0, 3, 1, 4, 2, 5]])


@pytest.mark.parametrize(
    "op",
    [
        ops.Shuffle(3),
        ops.Slice(1, 4),
        ops.Resize(2, 3),
        ops.Resize(7, 1),
        *(ops.Resize(1.5, 2, "bilinear", coordinates) for coordinates in ("asymmetric", "half_pixel", "align_corners")),
        ops.Resize(0.5, 0.6, "bilinear", "half_pixel"),
    ],
    ids=repr,
)
def test_data_movement_op_matches_torch_on_non_square_input(op):
    check_all_formats(build_single_op_graph(op, (6, 4, 5)))


@pytest.mark.parametrize("op", [ops.Resize(1.5, 0.6), ops.Softmax(), ops.Clip(0.5, 2.0)], ids=repr)
@pytest.mark.parametrize("shape", [(6, 4, 5), (6, 1, 1)])
def test_undelegated_int8_op_matches_torch(op, shape):
    check_all_formats(build_single_op_graph(op, shape), delegated=False)


@pytest.mark.parametrize("input_count", [1, 2, 7])
def test_concat_matches_torch_for_inputs_with_different_ranges(input_count):
    graph = build_single_op_graph(ops.Concat(), *((channels + 1, 3, 4) for channels in range(input_count)))
    check_all_formats(graph, delegated=False)
    if input_count > 1:
        assert count_delegated_ops(write_model(graph, TFLITE_FLOAT))["CONCATENATION"] == math.ceil(
            (input_count - 1) / 4
        )


@parametrize_int8
@pytest.mark.parametrize(
    "op", [*UNARY_OPS, ops.Conv(4, clamp=(0.0, 1.0)), ops.Conv(4, clamp=(0.0, math.inf))], ids=repr
)
def test_writer_preserves_arbitrary_output_qparams(lowering, op):
    """Not lowered, as when imported, with an output range that differs from the input's, the kernel's and the clamp."""
    graph = build_single_op_graph(op, (8, 6, 6))
    inputs = create_random_inputs(graph)
    graph = quantize_min_max(graph, inputs, lowering, unconstrained=True)
    qparams = QuantizationParams.from_range(-7, 9)
    graph = graph.replace_nodes([replace(graph["y"], quantization=qparams)])
    (actual,), (reference,) = run_file(graph, lowering, inputs), compute_expected(graph, inputs)
    assert np.abs(actual - reference).max() <= 2.01 * qparams.scale
    np.testing.assert_allclose(actual / qparams.scale, np.rint(actual / qparams.scale), atol=1e-3)


@pytest.mark.parametrize("op", [*UNARY_OPS, ops.Conv(8, kernel=3, groups=2)], ids=repr)
def test_onnx_runtime_executes_op_in_int8(op):
    lowering, graph = Lowering("onnx", "int8"), build_single_op_graph(op, (8, 6, 6))
    graph = quantize_min_max(lower_graph(graph, lowering), create_random_inputs(graph), lowering)
    kernels = count_optimized_ops(write_model(graph, lowering))
    assert kernels["QuantizeLinear"] == kernels["DequantizeLinear"] == 1
    assert not {"Conv", "AveragePool", "Softmax", "LeakyRelu", "Sigmoid", "Tanh", "Mul", "Add"} & set(kernels)


@pytest.mark.parametrize(
    "op", [*UNARY_OPS, ops.Resize(2, 2, "bilinear"), ops.AveragePool(kernel=2, padding=1, dilation=2)], ids=repr
)
def test_executor_kernel_passes_gradcheck_and_preserves_device(op):
    x = torch.randn(1, 8, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: run_op(op, {}, [x]), [x], fast_mode=True, atol=1e-4)
    assert run_op(op, {}, [torch.empty(1, 8, 4, 4, device="meta")]).is_meta


def test_int8_grouped_pointwise_convolution_for_a_cpu_declares_a_version_that_gpus_reject():
    graph, lowering = build_single_op_graph(ops.Conv(8, groups=2), (8, 4, 4)), Lowering("tflite", "int8")
    graph = quantize_min_max(graph, create_random_inputs(graph), lowering)
    with pytest.raises(MobilefitError, match="CONV_2D version 7"):
        write_model(graph, lowering, "2.10")
    assert not count_delegated_ops(write_model(graph, lowering, "2.11")).keys() - {"CONV_2D"}

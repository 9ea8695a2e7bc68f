"""Compares every op with torch, in LiteRT and in ONNX Runtime."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.onnx.writer import HANDLERS as ONNX_HANDLERS
from mobilefit.export.tflite.writer import HANDLERS as TFLITE_HANDLERS
from mobilefit.networks import ops
from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import Graph, Node, QuantizationParams
from mobilefit.training import executor
from tests.export import references
from tests.export.checks import (
    FORMATS,
    INT8_LOWERINGS,
    SHAPES,
    build_single_op_graph,
    check_all_formats,
    create_settings,
    parametrize_int8,
)
from tests.export.references import (
    assert_close,
    compute_expected,
    count_delegated_ops,
    create_random_inputs,
    quantize_min_max,
    run_file,
)
from tests.samples import randomize_all_weights

ACTIVATION_KINDS = get_args(ops.ActivationKind)


@pytest.mark.parametrize(
    "table", [ops.OPS.values(), TFLITE_HANDLERS, ONNX_HANDLERS, executor.KERNELS, references.TORCH]
)
def test_op_table_covers_every_op(table):
    classes = [value for value in vars(ops).values() if isinstance(value, type) and issubclass(value, ops.Op)]
    assert set(table) == {op_class for op_class in classes if not any(other.__base__ is op_class for other in classes)}


@st.composite
def draw_convolution(draw):
    kernel, stride = draw(st.sampled_from([1, 2, 3, 5, 7])), draw(st.integers(1, 3))
    padding = draw(st.sampled_from(["same", kernel // 2, 0]))
    sizes = st.integers(kernel if padding == 0 else 1, 14)
    clamp = draw(st.sampled_from([ops.NO_CLAMP, (0.0, math.inf), (0.0, 6.0), (0.0, 1.0)]))
    attributes = {"kernel": kernel, "stride": stride, "padding": padding, "clamp": clamp}
    op = ops.Depthwise(**attributes) if draw(st.booleans()) else ops.Conv(draw(st.integers(1, 19)), **attributes)
    return build_single_op_graph(op, (draw(st.integers(1, 19)), draw(sizes), draw(sizes)), bias=draw(st.booleans()))


@create_settings(50)
@given(draw_convolution())
def test_convolution_matches_torch_for_any_size_stride_kernel_and_padding(graph):
    check_all_formats(graph)


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("padding", ["same", "symmetric"])
def test_strided_convolution_matches_torch_at_borders(size, kernel, padding):
    attributes = {"kernel": kernel, "stride": 2, "padding": "same" if padding == "same" else kernel // 2}
    for op in ops.Conv(4, **attributes), ops.Depthwise(**attributes):
        graph = build_single_op_graph(op, (4, size, size))
        check_all_formats(graph)
        needs_pad = padding == "symmetric" and size % 2 == 0
        assert count_delegated_ops(write_model(graph, Lowering("tflite", "float32")))["PAD"] == needs_pad


@pytest.mark.parametrize(
    "op",
    [
        ops.BatchNorm(),
        ops.BatchNorm(0.1),
        *map(ops.Activation, ACTIVATION_KINDS),
        ops.Dropout(0.5),
        ops.Offset(-1.7),
        ops.Offset(0.004),
        ops.Offset(1.2, clamp=(0.0, 2.4)),
        ops.GlobalPool(),
        ops.LeakyRelu(0.1),
        ops.Clip(-1.0, 1.0),
        ops.Clip(None, 2.5),
        ops.Pad(0, 1, 2, 0),
    ],
    ids=repr,
)
@create_settings(6)
@given(SHAPES)
def test_unary_op_matches_torch(op, shape):
    graph = build_single_op_graph(op, shape)
    # An int8 hard-swish is two kernels, and the second multiplies the first one's rounding error by up to 3.
    check_all_formats(graph, max_steps=2 if op in map(ops.Activation, ("hard_swish", "swish")) else 1)


@pytest.mark.parametrize("op", [ops.Add(), ops.Add(clamp=(0.0, 6.0)), ops.Mul()], ids=repr)
@create_settings(8)
@given(SHAPES)
def test_binary_op_matches_torch(op, shape):
    check_all_formats(build_single_op_graph(op, shape, shape))


@pytest.mark.parametrize("op", [ops.Add(), ops.Mul()], ids=repr)
@create_settings(6)
@given(st.one_of(st.just((8, 8, 8)), SHAPES))
def test_binary_op_broadcasts_either_input(op, shape):
    gate_shape = (shape[0], 1, 1)
    check_all_formats(build_single_op_graph(op, shape, gate_shape))
    check_all_formats(build_single_op_graph(op, gate_shape, shape))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1000, 1, 1), (1, 3, 4), (8, 8, 8), (2, 3, 5)])
def test_flatten_orders_channels_first(shape):
    graph = build_single_op_graph(ops.Flatten(), shape)
    check_all_formats(graph)
    transpose_count = count_delegated_ops(write_model(graph, Lowering("tflite", "float32")))["TRANSPOSE"]
    assert transpose_count == (min(shape) > 1)


@pytest.mark.parametrize("format", FORMATS)
def test_writer_distinguishes_axes_of_equal_size(format):
    graph = build_single_op_graph(ops.Conv(8), (8, 8, 8), bias=False)
    reversal = np.eye(8, dtype=np.float32)[::-1].reshape(8, 8, 1, 1)
    graph = graph.replace_nodes([replace(graph["y"], weights={"weight": reversal})])
    indices = np.arange(512, dtype=np.float32).reshape(1, 8, 8, 8)
    np.testing.assert_array_equal(run_file(graph, Lowering(format, "float32"), [indices])[0], indices[:, ::-1])


def build_branching_graph(pixels=False):
    """Two inputs and three outputs, one of which has a consumer."""
    builder = Builder()
    image, extra = (
        builder.add_node("image", ops.Input((3, 9, 6), pixels)),
        builder.add_node("extra", ops.Input((5, 5, 3))),
    )
    left = builder.add_conv("left", image, 5, 3, 2)
    merged = builder.add_node("joined", ops.Add(), extra, builder.add_activation(left, "relu"))
    last = builder.add_depthwise("last", merged, 3, 1)
    vector = builder.add_node("vector", ops.Flatten(), builder.add_node("pool", ops.GlobalPool(), last))
    return randomize_all_weights(builder.to_graph(vector, left, last))


@pytest.mark.parametrize("pixels", [False, True])
def test_writer_preserves_input_and_output_order(pixels):
    check_all_formats(build_branching_graph(pixels), max_steps=2)


@parametrize_int8
@pytest.mark.parametrize(
    "float_nodes",
    [{"image", "left"}, {"left"}, {"joined"}, {"left.relu", "last"}, {"pool", "vector"}],
    ids=lambda names: "+".join(sorted(names)),
)
@pytest.mark.parametrize("pixels", [False, True])
def test_writer_supports_mixed_int8_and_float_nodes(lowering, float_nodes, pixels):
    graph = build_branching_graph(pixels)
    inputs = create_random_inputs(graph)
    graph = quantize_min_max(lower_graph(graph, lowering), inputs, lowering, float_nodes)
    assert_close(run_file(graph, lowering, inputs), compute_expected(graph, inputs), 3 / 255)


@parametrize_int8
@pytest.mark.parametrize("op", [ops.Conv(8), ops.Conv(8, kernel=3), ops.Depthwise(kernel=3), ops.Depthwise(kernel=5)])
def test_int8_convolution_does_not_saturate_at_maximum_weights_and_inputs(lowering, op):
    """x86 kernels without VNNI add pairs of products in 16 bits."""
    channels, limit = (32 if isinstance(op, ops.Conv) else 8), lowering.weight_limit
    source = Node("x", ops.Input((channels, 6, 6)), quantization=QuantizationParams(1.0, -128), is_quantized=True)
    weightless = Graph((source, Node("y", op, ("x",))), ("y",))
    weight = np.full(weightless.get_weight_shape(weightless["y"]), limit, np.int8)
    weight[1::2] = -limit
    # The bias cancels all but a small remainder, so that one quantization step of the output is one unit of the sum.
    remainder = np.arange(8) * 30 - 100
    bias = (remainder - 255 * weight.sum((1, 2, 3), dtype=np.int64)).astype(np.int32)
    weights = {"weight": weight, "weight_scale": np.ones(8, np.float32), "bias": bias}
    graph = Graph(
        (source, Node("y", op, ("x",), weights, quantization=QuantizationParams(1.0, 0), is_quantized=True)), ("y",)
    )
    (actual,) = run_file(graph, lowering, [np.full((1, channels, 6, 6), 255, np.float32)])
    np.testing.assert_array_equal(actual, np.broadcast_to(remainder[:, None, None], actual.shape))


def test_runtime_raises_mobilefit_error_for_scales_that_xnnpack_rejects():
    graph = build_single_op_graph(ops.Conv(4), (4, 3, 3))
    inputs = create_random_inputs(graph)
    graph = quantize_min_max(graph, inputs, INT8_LOWERINGS[0])
    with pytest.raises(MobilefitError, match="LiteRT cannot run"):
        run_file(
            graph.replace_nodes([replace(graph["y"], quantization=QuantizationParams(1e-8, 0))]),
            INT8_LOWERINGS[0],
            inputs,
        )


def test_onnx_weight_limit_keeps_two_products_within_int16():
    assert 2 * 255 * Lowering("onnx", "int8").weight_limit <= np.iinfo(np.int16).max

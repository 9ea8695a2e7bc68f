"""Builds single-op graphs, and compares them with torch in every format and precision."""

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node
from mobilefit.training import executor
from tests.export.references import (
    assert_close,
    compute_expected,
    count_delegated_ops,
    create_random_inputs,
    quantize_min_max,
    run_file,
)
from tests.samples import randomize_all_weights

FORMATS = ("tflite", "onnx")
INT8_LOWERINGS = (Lowering("tflite", "int8"), Lowering("onnx", "int8"), Lowering("onnx", "int8", activations="int8"))
parametrize_int8 = pytest.mark.parametrize("lowering", INT8_LOWERINGS, ids=["tflite", "onnx-uint8", "onnx-int8"])
SHAPES = st.tuples(st.integers(1, 19), st.integers(1, 12), st.integers(1, 12))


def create_settings(max_examples):
    return settings(max_examples=max_examples, derandomize=True, database=None, deadline=None)


def build_single_op_graph(op, *input_shapes, bias=True):
    inputs = tuple(Node(f"x{index}", ops.Input(shape)) for index, shape in enumerate(input_shapes))
    channels, roles = op.infer_shape(*input_shapes)[0], ()
    if isinstance(op, ops.BatchNorm):
        roles = ("weight", "bias", "running_mean", "running_var")
    elif isinstance(op, ops.Convolution) and bias:
        roles = ("bias",)
    node = Node("y", op, tuple(source.name for source in inputs), {role: np.zeros(channels) for role in roles})
    return randomize_all_weights(Graph((*inputs, node), ("y",)))


def check_float(graph):
    inputs = create_random_inputs(graph)
    expected_outputs = compute_expected(graph, inputs)
    assert [output.shape[1:] for output in expected_outputs] == [graph.shapes[name] for name in graph.outputs]
    outputs = executor.Executor(graph)(*map(torch.tensor, inputs))
    assert_close([output.numpy() for output in outputs], expected_outputs, 1e-5)
    for format in FORMATS:
        for lowering, tolerance in (Lowering(format, "float32"), 1e-5), (Lowering(format, "float16"), 1e-2):
            assert_close(run_file(graph, lowering, inputs), expected_outputs, tolerance)
            assert_close(run_file(lower_graph(graph, lowering), lowering, inputs), expected_outputs, tolerance)


def check_int8(graph, lowering, max_steps=1, delegated=True):
    """The tolerance is in quantization steps. With `delegated`, XNNPACK must run the whole graph in int8."""
    inputs = create_random_inputs(graph)
    graph = quantize_min_max(lower_graph(graph, lowering), inputs, lowering)
    results = zip(graph.outputs, run_file(graph, lowering, inputs), compute_expected(graph, inputs), strict=True)
    for name, actual, reference in results:
        assert actual.shape == reference.shape
        assert np.abs(actual - reference).max() <= (max_steps + 0.01) * graph[name].quantization.scale
    if lowering.format == "tflite" and delegated and not graph.nodes[0].op.pixels:
        assert not {"QUANTIZE", "DEQUANTIZE"} & set(count_delegated_ops(write_model(graph, lowering)))


def check_all_formats(graph, max_steps=1, delegated=True):
    check_float(graph)
    for lowering in INT8_LOWERINGS:
        check_int8(graph, lowering, max_steps, delegated)

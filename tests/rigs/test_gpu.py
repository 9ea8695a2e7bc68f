"""Every op and precision on LiteRT's real GPU accelerator, which runs on the lavapipe Vulkan driver."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from mobilefit.export.lowering import create_lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node
from tests.export.checks import build_single_op_graph
from tests.export.references import create_random_inputs, quantize_min_max
from tests.samples import randomize_all_weights

SHAPE = (8, 6, 10)
# The classic GPU delegate's limits, from tflite/delegates/gpu/common/model_builder.cc. The wheel's ModelAnalyzer
# cannot replace them: it reports every model as compatible, even one with an unknown custom op.
OPS_BY_MAX_VERSION = {
    1: "GATHER RESHAPE",
    2: "ADD AVERAGE_POOL_2D CONCATENATION LEAKY_RELU LOGISTIC MAX_POOL_2D MAXIMUM MINIMUM PAD QUANTIZE RELU RELU6 "
    "SLICE SOFTMAX TANH",
    3: "DEQUANTIZE MUL RESIZE_BILINEAR",
    4: "STRIDED_SLICE TRANSPOSE",
    6: "CONV_2D DEPTHWISE_CONV_2D",
    math.inf: "HARD_SWISH MEAN",
}


def chain_ops(*chained_ops, shape=SHAPE, pixels=False):
    nodes = [Node("x", ops.Input(shape, pixels))]
    for index, op in enumerate(chained_ops):
        nodes.append(Node(f"y{index}", op, (nodes[-1].name,)))
    return randomize_all_weights(Graph(tuple(nodes), (nodes[-1].name,)))


def create_cases(*unary_ops):
    return [build_single_op_graph(op, SHAPE) for op in unary_ops]


CASES = {
    "convolutions": [
        *create_cases(
            ops.Conv(5, clamp=(0.0, 6.0)),
            ops.Conv(6, kernel=3, stride=2, padding=1, clamp=(0.0, 1.0)),
            ops.Conv(5, kernel=3, padding=2, dilation=2),
            ops.Depthwise(),
            ops.Depthwise(kernel=3, stride=2, padding=1),
            ops.Depthwise(kernel=5, padding="same", dilation=2),
            ops.Conv(16, kernel=3, padding="same", groups=8),
            ops.Conv(8, groups=2),
            ops.Conv(12, groups=2, clamp=(0.0, 1.0)),
            ops.Conv(8, kernel=3, stride=2, padding=1, groups=2),
            ops.Conv(8, kernel=3, padding=1, groups=4),
        ),
        build_single_op_graph(ops.Conv(7), (8, 1, 1)),
        build_single_op_graph(ops.Conv(5, kernel=4), (8, 4, 4)),
        chain_ops(ops.Conv(8, kernel=3, stride=2, padding=1), shape=(3, 8, 8), pixels=True),
    ],
    "pools": [
        *create_cases(
            ops.MaxPool(kernel=2, stride=2),
            ops.MaxPool(kernel=3, stride=2, padding=1),
            ops.MaxPool(kernel=3, stride=2, ceil_mode=True),
            ops.MaxPool(kernel=2, stride=2, dilation=2),
            ops.AveragePool(kernel=2, stride=2),
            ops.AveragePool(kernel=3, padding=1),
            ops.AveragePool(kernel=3, stride=2, padding=1),
            ops.AveragePool(kernel=3, stride=2, padding=1, ceil_mode=True, counts_padding=True),
            ops.GlobalPool(),
        ),
        chain_ops(ops.Activation("relu"), ops.MaxPool(kernel=3, stride=2, padding=1)),
        chain_ops(ops.Pad(1, 1, 1, 1), ops.AveragePool(kernel=3, stride=2)),
        chain_ops(ops.Pad(1, 1, 1, 1), ops.AveragePool(kernel=3, padding=1)),
        chain_ops(ops.Pad(1, 1, 1, 1), ops.MaxPool(kernel=2, stride=2)),
    ],
    "blocks": [
        chain_ops(ops.Pad(0, 1, 0, 1), ops.Conv(8, kernel=3, stride=2), ops.Pad(1, 1, 1, 1), ops.Depthwise(kernel=3)),
        chain_ops(ops.Conv(16, groups=2), ops.Shuffle(2), ops.Depthwise(kernel=3, padding=1), ops.Conv(6, groups=2)),
        chain_ops(ops.Conv(8), ops.GlobalPool(), ops.Conv(10), ops.Flatten()),
    ],
    "elementwise": [
        *create_cases(
            *map(ops.Activation, get_args(ops.ActivationKind)),
            ops.BatchNorm(),
            ops.Dropout(0.5),
            ops.Offset(1.2, clamp=(0.0, 2.4)),
            ops.LeakyRelu(0.1),
            ops.Clip(-1.0, 1.0),
            ops.Softmax(),
        ),
        build_single_op_graph(ops.Softmax(), (10, 1, 1)),
        chain_ops(ops.Conv(8), ops.Activation("hard_swish")),
        *(build_single_op_graph(op, SHAPE, SHAPE) for op in (ops.Add(clamp=(0.0, 6.0)), ops.Mul())),
        *(build_single_op_graph(op, SHAPE, (8, 1, 1)) for op in (ops.Add(), ops.Mul())),
        *(build_single_op_graph(op, (8, 1, 1), SHAPE) for op in (ops.Add(), ops.Mul())),
    ],
    "data_movement": [
        *create_cases(
            ops.Pad(1, 0, 0, 2),
            ops.Slice(1, 6),
            ops.Shuffle(2),
            ops.Flatten(),
            ops.Resize(2, 3),
            ops.Resize(1.5, 0.6),
            *(ops.Resize(1.5, 2, "bilinear", mode) for mode in ("asymmetric", "half_pixel", "align_corners")),
        ),
        build_single_op_graph(ops.Flatten(), (10, 1, 1)),
        build_single_op_graph(ops.Concat(), *((channels, 3, 4) for channels in range(1, 8))),
        build_single_op_graph(ops.PerAnchor(4), (8, 3, 4), (12, 2, 2)),
    ],
}


def merge_graphs(graphs):
    """One graph with `graphs` as independent branches, since each compilation takes about a second."""
    nodes, outputs = [], []
    for index, graph in enumerate(graphs):
        names = {node.name: f"case{index}_{node.name}" for node in graph.nodes}
        nodes += [
            replace(node, name=names[node.name], inputs=tuple(map(names.get, node.inputs))) for node in graph.nodes
        ]
        outputs += map(names.get, graph.outputs)
    return Graph(tuple(nodes), tuple(outputs))


def write_gpu_model(graph, precision, path, backend="gpu"):
    """Write `graph` in `precision` to `path`, with random inputs beside it. Returns the CPU's outputs by name."""
    lowering = create_lowering("tflite", precision, backend)
    graph, values = lower_graph(graph, lowering), create_random_inputs(graph)
    if precision == "int8":
        graph = quantize_min_max(graph, values, lowering)
    path.write_bytes(write_model(graph, lowering))
    run_on_cpu, inputs = Interpreter(str(path)).get_signature_runner(), {}
    for name, value in zip(graph.inputs, values, strict=True):
        tensor = run_on_cpu.get_input_details()[name]
        scale, zero_point = tensor["quantization"]
        if scale:
            limits = np.iinfo(tensor["dtype"])
            value = np.clip(np.rint(value / scale) + zero_point, limits.min, limits.max)
        inputs[name] = np.ascontiguousarray(value.transpose(0, 2, 3, 1), tensor["dtype"])
    np.savez(path.with_suffix(".inputs.npz"), **inputs)
    return run_on_cpu(**inputs)


def run_on_gpu(path, conda_prefix):
    (driver,) = conda_prefix.glob("share/vulkan/icd.d/lvp_icd*.json")
    environment = os.environ | {"LD_LIBRARY_PATH": str(conda_prefix / "lib"), "VK_DRIVER_FILES": str(driver)}
    environment["MESA_SHADER_CACHE_DISABLE"] = "true"
    command = [sys.executable, Path(__file__).with_name("gpu_worker.py"), path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return np.load(path.with_suffix(".outputs.npz"))


def find_unsupported_ops(content):
    """The name and version of each operator in `content` that the classic GPU delegate rejects."""
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    max_versions = {name: version for version, op_names in OPS_BY_MAX_VERSION.items() for name in op_names.split()}
    opcodes = schema.ModelT.InitFromPackedBuf(content).operatorCodes
    used_ops = {(names[opcode.builtinCode], opcode.version) for opcode in opcodes}
    return {(name, version) for name, version in used_ops if version > max_versions.get(name, 0)}


def test_cases_cover_every_op():
    assert {type(node.op) for graphs in CASES.values() for graph in graphs for node in graph.nodes} == {
        *ops.OPS.values()
    }


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@pytest.mark.parametrize("group", CASES)
def test_gpu_runs_every_op_and_matches_the_cpu(group, precision, rig_directory, tmp_path):
    graph, path = merge_graphs(CASES[group]), tmp_path / "model.tflite"
    expected = write_gpu_model(graph, precision, path)
    actual = run_on_gpu(path, rig_directory / "vulkan")
    assert len(expected) == len(CASES[group])
    mismatches = {}
    for name, reference in expected.items():
        error = np.abs(actual[name].astype(float) - reference).max()
        # The GPU computes int8 files in float, so it rounds differently from the integer kernels.
        if not error <= (2 if precision == "int8" else 1e-4 * np.ptp(reference)):
            mismatches[name, graph[name].op] = error
    assert mismatches == {}


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@pytest.mark.parametrize("group", CASES)
def test_classic_delegate_accepts_every_op(group, precision, tmp_path):
    path = tmp_path / "model.tflite"
    write_gpu_model(merge_graphs(CASES[group]), precision, path)
    assert find_unsupported_ops(path.read_bytes()) == set()


def test_static_check_rejects_int8_gather_of_cpu_lowering():
    lowering, graph = create_lowering("tflite", "int8", "dotprod"), build_single_op_graph(ops.Resize(1.5, 0.6), SHAPE)
    assert find_unsupported_ops(
        write_model(quantize_min_max(graph, create_random_inputs(graph), lowering), lowering)
    ) == {("GATHER", 2)}


def test_gpu_rejects_int8_grouped_pointwise_convolution_of_cpu_lowering(rig_directory, tmp_path):
    path = tmp_path / "model.tflite"
    write_gpu_model(build_single_op_graph(ops.Conv(8, groups=2), SHAPE), "int8", path, backend="dotprod")
    assert find_unsupported_ops(path.read_bytes()) == {("CONV_2D", 7)}
    with pytest.raises(AssertionError, match="Max version supported: 6"):
        run_on_gpu(path, rig_directory / "vulkan")

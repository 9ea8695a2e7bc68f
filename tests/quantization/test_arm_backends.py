"""The quantizer's and the writer's passes for Arm CPUs and NPUs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mobilefit.deploy.conversion import convert_int8
from mobilefit.export.lowering import HARD_SWISH, create_lowering, fuse_ops, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import TfliteRuntime
from mobilefit.networks import ops
from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import replace_weights
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.channel_splitting import split_outlier_channels
from mobilefit.quantization.gate_selection import GateSelector, lower_with_depthwise_gates
from mobilefit.quantization.plan import create_plan
from mobilefit.quantization.quantizer import Quantizer
from mobilefit.quantization.simplification import simplify_graph
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.quantization.swish_rescaling import ExactSwishExecutor
from mobilefit.training.executor import Executor, preprocess_images
from tests.export.checks import build_single_op_graph, check_int8
from tests.export.references import count_delegated_ops, create_random_inputs, quantize_min_max
from tests.quantization.metrics import compare_with_float, compute_relative_error
from tests.samples import randomize_all_weights

X86, DOTPROD, ETHOS = (create_lowering("tflite", "int8", backend) for backend in ("x86", "dotprod", "ethos"))


@pytest.fixture(scope="module")
def images(splits):
    return preprocess_images(splits.train.load(range(64)), splits.train.preprocess)


def collect_lowered_statistics(graph, images):
    return collect_statistics(
        lower_with_depthwise_gates(graph, X86), [[batch] for batch in images.split(8)], 64, 32, 0.5
    )


def list_op_names(content):
    return [op["op_name"] for op in TfliteRuntime(content).interpreter._get_ops_details()]


def build_uneven_network(activation):
    """Every second channel before the activation is small and positive, but equally important to the logits."""
    builder = Builder()
    x = builder.add_node(
        "expand", ops.Conv(16, kernel=3), builder.add_node("image", ops.Input((3, 32, 32))), bias=np.zeros(16)
    )
    x = builder.add_node("classifier", ops.Conv(8, kernel=30), builder.add_activation(x, activation), bias=np.zeros(8))
    graph = randomize_all_weights(builder.to_graph(builder.add_node("logits", ops.Flatten(), x)))
    gain = np.tile([0.02, 2], 8)
    expand, classifier = graph["expand"], graph["classifier"]
    return graph.replace_nodes(
        [
            replace_weights(expand, weight=expand.weights["weight"] * gain[:, None, None, None], bias=np.full(16, 0.2)),
            replace_weights(classifier, weight=classifier.weights["weight"] / gain[:, None, None]),
        ]
    )


@pytest.mark.parametrize(
    ("activation", "lowering"), [("hard_swish", DOTPROD), ("hard_swish", ETHOS), ("swish", DOTPROD)]
)
def test_swish_rescaling_halves_shared_gate_error(splits, activation, lowering):
    graph, config = build_uneven_network(activation), CalibrationConfig(splits.train, "images", fast=True)
    errors = []
    for candidate in lowering, replace(lowering, backend="x86"):
        integer_graph, _ = Quantizer(graph, candidate, config).quantize(depthwise_gates=())
        errors.append(compute_relative_error(graph, write_model(integer_graph, candidate), splits))
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("lowering", [DOTPROD, ETHOS], ids=["add", "native"])
def test_exact_swish_executor_has_no_approximation_error(tiny_network, images, lowering):
    graph = tiny_network.graph
    gated = GateSelector(graph, lowering, collect_lowered_statistics(graph, images)).apply_gates(())
    plan = create_plan(gated, 127, iterations=20)
    divergences = dict.fromkeys(plan.divergences, 0.0) | {"head.conv": 1.0}
    split_plan = split_outlier_channels(replace(plan, divergences=divergences))
    assert len(split_plan.rescalings["head.conv"].input_gain) == 104
    reference = ExactSwishExecutor(gated.graph, gated.rescalings)(images)[0]
    torch.testing.assert_close(reference, Executor(graph)(images)[0], atol=2e-3, rtol=0)
    assert (Executor(gated.graph)(images)[0] - reference).abs().max() > 1e-2
    before, after = (ExactSwishExecutor(variant.graph, variant.rescalings)(images)[0] for variant in (plan, split_plan))
    torch.testing.assert_close(after, before, atol=2e-3, rtol=0)


def set_filters(graph, name, channels, gain, bias):
    weights = {key: weight.copy() for key, weight in graph[name].weights.items()}
    weights["weight"][channels] *= gain
    weights["bias"][channels] = bias
    return graph.replace_nodes([replace_weights(graph[name], **weights)])


@pytest.mark.parametrize(
    ("layer", "gain", "bias", "channel_count", "removed_count"),
    [
        ("stage2.block2.expand", 1, -1e3, 11, 8),  # Below the activation's zero for any input.
        ("stage2.block2.expand", 1, -1e3, 7, 0),  # The width would not be a multiple of 8.
        ("stage2.block2.depthwise", 0, 2, 16, 16),  # A constant, folded into the next bias.
        ("stage2.block2.expand", 0, 2, 16, 0),  # The padding of the depthwise layer makes the borders differ.
        ("stage2.block2.expand", 1, -12, 16, 0),  # Inactive on these images, but not on all.
        ("head.conv", 0, 2, 8, 8),  # Through a hard-swish and a pool.
    ],
)
def test_simplification_removes_only_constant_channels(
    tiny_network, images, layer, gain, bias, channel_count, removed_count
):
    graph = set_filters(fuse_ops(tiny_network.graph), layer, slice(channel_count), gain, bias)
    simplified, statistics = simplify_graph(graph, collect_lowered_statistics(graph, images))
    assert graph.shapes[layer][0] - simplified.shapes[layer][0] == removed_count
    assert len(statistics[layer].variance) == simplified.shapes[layer][0]
    torch.testing.assert_close(Executor(simplified)(images), Executor(graph)(images), atol=2e-3, rtol=0)


def test_simplification_removes_saturated_squeeze_excite(tiny_network, images):
    graph = set_filters(fuse_ops(tiny_network.graph), "stage3.block2.excite", slice(None), 1, 100)
    simplified, _ = simplify_graph(graph, collect_lowered_statistics(graph, images))
    assert "stage3.block2.pool" not in simplified
    assert "stage3.block1.pool" in simplified
    torch.testing.assert_close(Executor(simplified)(images), Executor(graph)(images), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("middle_width", "expect_merge"), [(16, True), (4, False)])
def test_simplification_merges_pointwise_layers_if_macs_decrease(images, middle_width, expect_merge):
    builder = Builder()
    x = builder.add_node("image", ops.Input((3, 32, 32)))
    for name, op in {"stem": ops.Conv(16, kernel=32), "first": ops.Conv(middle_width), "second": ops.Conv(24)}.items():
        x = builder.add_node(name, op, x, bias=np.zeros(op.channels))
    graph = randomize_all_weights(builder.to_graph(builder.add_node("logits", ops.Flatten(), x)))
    simplified, _ = simplify_graph(graph, collect_lowered_statistics(graph, images))
    assert ("first" not in simplified) == expect_merge
    torch.testing.assert_close(Executor(simplified)(images), Executor(graph)(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("format", "backend"), [("tflite", "armv8"), ("tflite", "ethos"), ("onnx", "i8mm")])
def test_simplified_file_matches_float_model(tiny_network, splits, format, backend):
    graph = set_filters(fuse_ops(tiny_network.graph), "head.conv", slice(8), 0, 2)
    graph = set_filters(graph, "stage3.block2.depthwise", slice(None), 1, -1e4)  # A dead layer.
    network, lowering = replace(tiny_network, graph=graph), create_lowering(format, "int8", backend)
    converted = convert_int8(network, lowering, CalibrationConfig(splits.train, "images", fast=True))
    assert compare_with_float(network, converted, splits).divergence < 0.02
    assert converted.quantization.stages[0] == "simplification"
    assert converted.lowered.shapes["head.conv"][0] == 88
    assert any(node.op == HARD_SWISH for node in converted.lowered.nodes) == (backend == "ethos")
    classifier = converted.lowered["head.classifier"].weights["weight"]
    assert np.abs(classifier.astype(int)).max() == {"armv8": 127, "ethos": 63, "i8mm": 64}[backend]


def test_explicit_gates_preserve_lowered_shapes(tiny_network, splits):
    graph = set_filters(fuse_ops(tiny_network.graph), "head.conv", slice(8), 0, 2)
    gates = {"stem.conv.hard_swish"}
    integer_graph, _ = Quantizer(graph, DOTPROD, CalibrationConfig(splits.train, "images", fast=True)).quantize(gates)
    assert integer_graph.shapes == lower_graph(graph, DOTPROD, gates).shapes


@pytest.mark.parametrize(("shape", "reshape_count"), [((16, 5, 12), 2), ((16, 5, 17), 0), ((96, 4, 4), 0)])
def test_narrow_depthwise_1x1_packs_pixels_into_channels(shape, reshape_count):
    graph = build_single_op_graph(ops.Depthwise(), shape)
    check_int8(graph, DOTPROD)
    integer_graph = quantize_min_max(graph, create_random_inputs(graph), DOTPROD)
    assert count_delegated_ops(write_model(integer_graph, DOTPROD))["RESHAPE"] == reshape_count
    assert "RESHAPE" not in count_delegated_ops(write_model(integer_graph, X86))


def test_npu_global_pool_pools_rows_before_mean():
    graph = build_single_op_graph(ops.GlobalPool(), (8, 9, 12))
    check_int8(graph, ETHOS, max_steps=4, delegated=False)  # A step of the input is about 16 steps of this output.
    content = write_model(quantize_min_max(graph, create_random_inputs(graph), ETHOS), ETHOS)
    assert list_op_names(content)[:2] == ["AVERAGE_POOL_2D", "MEAN"]

"""Each quantization pass on its own: graph rewrites preserve the float function, and the others reduce error."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import run_model
from mobilefit.networks.graph import replace_weights
from mobilefit.networks.ops import Conv, Depthwise
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.channel_shifting import center_channels
from mobilefit.quantization.channel_splitting import split_outlier_channels
from mobilefit.quantization.distillation import distill_graph
from mobilefit.quantization.equalization import equalize_layers
from mobilefit.quantization.gate_selection import GatedGraph, GateSelector
from mobilefit.quantization.plan import create_plan
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.quantization.weight_rounding import compute_output_means, quantize_weights, round_with_gptq
from mobilefit.tasks import DEFAULT_TASK
from mobilefit.training.executor import Executor, preprocess_images, run_op
from tests.quantization.mixed_ops import create_random_gains

DEPTHWISE = Lowering("tflite", "int8", gate="depthwise")


@pytest.fixture(scope="module")
def batches(splits):
    return [[preprocess_images(pixels, splits.train.preprocess)] for pixels in splits.train.get_batches(8, range(64))]


@pytest.fixture(scope="module")
def lowered(tiny_network):
    return lower_graph(tiny_network.graph, DEPTHWISE)


@pytest.fixture(scope="module")
def statistics(lowered, batches):
    return collect_statistics(lowered, batches, 64, 32, headroom=0.5)


@pytest.fixture(scope="module")
def plan(lowered, statistics):
    return create_plan(GatedGraph(lowered, statistics, {}), 127, iterations=100)


def compute_float_logits(graph, batches):
    return np.concatenate([Executor(graph)(*batch)[0].numpy() for batch in batches])


def compute_int8_logits(graph, splits):
    return run_model(write_model(graph, DEPTHWISE), splits.train.get_batches(64, range(64)), splits.train.preprocess)


@pytest.mark.parametrize("gate", ["add", "depthwise"])
def test_equalization_preserves_outputs_without_upper_clamps(tiny_network, batches, gate):
    graph = lower_graph(tiny_network.graph, replace(DEPTHWISE, gate=gate))
    gains = create_random_gains(graph)
    assert ("stem.conv" in gains) == (gate == "depthwise")
    assert len(gains) > 5
    np.testing.assert_allclose(
        compute_float_logits(equalize_layers(graph, gains), batches), compute_float_logits(graph, batches), atol=2e-3
    )


def test_centering_preserves_outputs_and_updates_means(lowered, statistics, batches):
    graph, shifted = center_channels(lowered, statistics)
    np.testing.assert_allclose(compute_float_logits(graph, batches), compute_float_logits(lowered, batches), atol=2e-3)
    measured = collect_statistics(graph, batches, 64, 8)
    assert not torch.allclose(shifted["stage2.block2.skip"].means, statistics["stage2.block2.skip"].means)
    for name in shifted:
        torch.testing.assert_close(shifted[name].means, measured[name].means, atol=2e-3, rtol=1e-3)


def test_gate_selector_derives_statistics_for_add_gates(tiny_network, statistics, batches):
    gated = GateSelector(tiny_network.graph, replace(DEPTHWISE, gate="add"), statistics).apply_gates(())
    derived, measured = gated.statistics, collect_statistics(gated.graph, batches, 64, 32)
    for name in ("stem.conv", "stem.conv.hard_swish.gate", "stem.conv.hard_swish"):
        torch.testing.assert_close(derived[name].maxima, measured[name].maxima, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(derived[name].curvature, measured[name].curvature, atol=1e-6, rtol=1e-2)


def test_channel_splitting_preserves_outputs(plan, batches):
    split_plan = split_outlier_channels(plan)
    assert split_plan.graph.params > plan.graph.params
    np.testing.assert_allclose(
        compute_float_logits(split_plan.graph, batches), compute_float_logits(plan.graph, batches), atol=2e-3
    )


def test_split_channels_round_half_a_step_apart(plan, batches):
    targeted_plan = replace(plan, divergences=dict.fromkeys(plan.divergences, 0.0) | {"stage3.block1.project": 1.0})
    layer = quantize_weights(split_outlier_channels(targeted_plan), batches, DEPTHWISE)["stage3.block1.project"]
    weight, bias, scale = (layer.weights[key] for key in ("weight", "bias", "weight_scale"))
    original = next(index for index in range(32) if np.array_equal(weight[index], weight[32]))
    input_scale = plan.graph[layer.inputs[0]].quantization.scale
    assert (bias[32] - bias[original]) * scale[32] * input_scale / layer.quantization.scale == pytest.approx(
        0.5, abs=0.05
    )


def test_gate_selector_selects_only_swishes_with_uneven_channels(tiny_network, batches):
    graph, gain = tiny_network.graph, np.where(np.arange(96) % 2, 1, 1e-3).astype(np.float32)
    norm, consumer = graph["head.conv.norm"], graph["head.classifier"]
    graph = graph.replace_nodes(
        [
            replace_weights(norm, weight=norm.weights["weight"] * gain, bias=norm.weights["bias"] * gain),
            replace_weights(consumer, weight=consumer.weights["weight"] / gain.reshape(1, -1, 1, 1)),
        ]
    )
    statistics = collect_statistics(lower_graph(graph, DEPTHWISE), batches, 64, 32)
    selected = GateSelector(graph, Lowering("tflite", "int8"), statistics).select_depthwise_gates(will_distill=False)
    assert "head.conv.hard_swish" in selected
    assert "stage3.block2.expand.hard_swish" not in selected


@pytest.mark.parametrize(("groups", "filter_count", "fan_in"), [(1, 12, 150), (20, 1, 9)])
def test_gptq_has_lower_error_than_round_to_nearest(groups, filter_count, fan_in):
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(groups, fan_in, fan_in // 3, generator=generator)
    covariance = basis @ basis.mT + 0.05 * torch.eye(fan_in)
    weight = (torch.randn(groups, filter_count, fan_in, generator=generator) * 25).clamp(-64, 64)

    def compute_error(quantized):
        return float(((quantized - weight) @ covariance * (quantized - weight)).sum())

    quantized = round_with_gptq(weight, covariance, 64)
    assert torch.equal(quantized, quantized.round().clamp(-64, 64))
    assert compute_error(quantized) < 0.6 * compute_error(weight.round())


def test_distillation_corrects_bias_errors(plan, batches, splits):
    student, expected = quantize_weights(plan, batches, DEPTHWISE), compute_float_logits(plan.graph, batches)
    biased_nodes = []
    for node in student.nodes:
        if node.name.endswith(("expand", "project")):
            output_step = node.quantization.scale / (
                node.weights["weight_scale"] * student[node.inputs[0]].quantization.scale
            )
            bias = (node.weights["bias"] + 0.4 * output_step).astype(np.int32)
            biased_nodes.append(replace(node, weights={**node.weights, "bias": bias}))
    student, config = student.replace_nodes(biased_nodes), CalibrationConfig(splits.train, "images", fast=False)
    distilled = distill_graph(plan, student, lambda step: batches[step % len(batches)], 120, 127, config)
    before, after = (
        DEFAULT_TASK.compute_divergence(expected, compute_int8_logits(graph, splits)) for graph in (student, distilled)
    )
    assert after < 0.6 * before


@pytest.mark.parametrize(
    ("op", "fan_in"),
    [
        (Conv(4), 6),
        (Conv(4, stride=2), 6),
        (Conv(4, kernel=3, padding=1), 6),
        (Conv(4, kernel=3, stride=2, groups=2), 3),
        (Conv(4, kernel=3, stride=2, padding=2, dilation=2), 6),
        (Depthwise(kernel=5, stride=2, padding="same"), 1),
    ],
)
def test_output_means_match_full_convolution(op, fan_in):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 6, 10, 13, generator=generator)
    weight = torch.randn(op.infer_shape((6, 10, 13))[0], fan_in, op.kernel, op.kernel, generator=generator)
    expected = run_op(op, {"weight": weight}, [x]).mean((2, 3))
    torch.testing.assert_close(compute_output_means(op, weight, x), expected)

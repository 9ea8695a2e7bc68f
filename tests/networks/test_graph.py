from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobilefit.export.lowering import fuse_ops
from mobilefit.networks.channels import find_channel_groups, resize_channels, slice_channels
from mobilefit.networks.graph import QuantizationParams, replace_weights
from mobilefit.networks.ops import Conv
from mobilefit.networks.zoo import ZOO
from tests.export.references import assert_close, compute_expected, create_random_inputs
from tests.samples import randomize_all_weights


def filter_convolutions(graph, names):
    return [name for name in names if isinstance(graph[name].op, Conv)]


def test_find_channel_groups_couples_skips_and_gates(tiny_network):
    graph = tiny_network.graph
    groups = {group.name: group for group in find_channel_groups(graph)}
    assert [filter_convolutions(graph, group.tensors) for group in groups.values()] == [
        ["stem.conv", "stage1.block1.project"],
        ["stage2.block1.expand"],
        ["stage2.block1.project", "stage2.block2.project"],
        ["stage2.block2.expand"],
        ["stage3.block1.expand", "stage3.block1.excite"],
        ["stage3.block1.squeeze"],
        ["stage3.block1.project", "stage3.block2.project"],
        ["stage3.block2.expand", "stage3.block2.excite"],
        ["stage3.block2.squeeze"],
        ["head.conv"],
    ]
    assert set(groups["stage3.block1.expand"].consumers) == {"stage3.block1.squeeze", "stage3.block1.project"}
    assert [group.name for group in find_channel_groups(fuse_ops(graph))] == list(groups)


@pytest.mark.parametrize("name", ["mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small"])
def test_slice_channels_matches_zero_masking(name, tiny_network):
    graph, rng = randomize_all_weights(ZOO[name].architecture.scale_width(0.35).build(32, 4)), np.random.default_rng(0)
    kept_indices, masked_graph = {}, graph
    for group in find_channel_groups(graph):
        width = graph.shapes[group.name][0]
        kept_indices[group] = rng.permutation(width)[: rng.integers(width // 2, width)]
        mask = np.isin(np.arange(width), kept_indices[group])[:, None, None]
        consumers = [masked_graph[consumer] for consumer in group.consumers]
        masked_graph = masked_graph.replace_nodes(
            replace_weights(node, weight=node.weights["weight"] * mask) for node in consumers
        )
    pruned_graph, inputs = slice_channels(graph, kept_indices), create_random_inputs(graph)
    replace(tiny_network, graph=pruned_graph).validate()
    assert_close(compute_expected(pruned_graph, inputs), compute_expected(masked_graph, inputs), 1e-9)
    assert (
        pruned_graph.macs
        == resize_channels(graph, {group: len(channels) for group, channels in kept_indices.items()}).macs
        < graph.macs
    )


def test_extract_subgraph_keeps_only_ancestors(tiny_network):
    subgraph = tiny_network.graph.extract_subgraph("stem.conv.norm")
    assert [node.name for node in subgraph.nodes] == ["image", "stem.conv", "stem.conv.norm"]
    assert (subgraph.macs, subgraph.params) == (16 * 27 * 16 * 16, 16 * 27 + 2 * 16)


def test_fingerprint_depends_on_weights_labels_and_preprocessing(tiny_network):
    stem = tiny_network.graph["stem.conv"]
    variants = [
        replace(
            tiny_network,
            graph=tiny_network.graph.replace_nodes([replace_weights(stem, weight=-stem.weights["weight"])]),
        ),
        replace(tiny_network, labels=tiny_network.labels[::-1]),
        replace(tiny_network, image_preprocess=replace(tiny_network.preprocess, crop_pct=1.0)),
        tiny_network.set_resolution(40),
        tiny_network.embed_normalization(),
    ]
    assert len({network.fingerprint for network in (tiny_network, *variants)}) == 6
    assert tiny_network.set_resolution(32).fingerprint == tiny_network.fingerprint


def test_pixel_input_preserves_logits_after_resolution_change(tiny_network):
    float_network, pixel_network = (
        tiny_network.set_resolution(35),
        tiny_network.embed_normalization().set_resolution(35),
    )
    assert pixel_network.graph["image"].op.pixels
    pixels = np.random.default_rng(0).integers(0, 256, (1, 35, 35, 3), np.uint8)
    actual, reference = (
        compute_expected(network.graph, [network.preprocess.normalize(pixels)])
        for network in (pixel_network, float_network)
    )
    assert_close(actual, reference, 1e-5)


@settings(derandomize=True, database=None, deadline=None)
@given(*[st.floats(-1e4, 1e4).map(lambda value: round(value, 8))] * 3)
def test_quantization_params_represent_zero_range_and_constants(first_bound, second_bound, constant):
    low, high = sorted((first_bound, second_bound))
    params = QuantizationParams.from_range(low, high)
    assert -128 <= params.zero_point <= 127
    assert params.min_value - 0.51 * params.scale <= low <= high <= params.max_value + 0.51 * params.scale
    quantized_value, scale = params.quantize_constant(constant)
    assert abs(quantized_value) <= 127
    assert scale > 0
    assert quantized_value * scale == pytest.approx(constant)

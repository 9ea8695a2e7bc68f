"""Coupled channels through concatenations, groups and shuffles. tests/networks/test_graph.py has skips and gates."""

import numpy as np
import pytest

from mobilefit.networks.builder import Builder
from mobilefit.networks.channels import find_channel_groups, get_channel_slices, resize_channels, slice_channels
from mobilefit.networks.graph import replace_weights
from mobilefit.networks.ops import Add, Concat, Conv, Flatten, GlobalPool, Input, MaxPool, Shuffle, Slice
from tests.export.references import assert_close, compute_expected, create_random_inputs
from tests.samples import randomize_all_weights


def build_graph(add_body):
    builder = Builder()
    x = builder.add_conv("stem", builder.add_node("image", Input((3, 8, 8))), 16, 3)
    x = builder.add_dense("classifier", builder.add_node("pool", GlobalPool(), add_body(builder, x)), 4)
    return randomize_all_weights(builder.to_graph(builder.add_node("logits", Flatten(), x)))


def add_fire(builder: Builder, x):
    concat = builder.add_node(
        "joined", Concat(), builder.add_conv("narrow", x, 8), builder.add_conv("wide", x, 12, 3), x
    )
    return builder.add_node("pooled", MaxPool(kernel=2, stride=2), builder.add_norm(concat, "relu"))


def add_summed_concats(builder: Builder, x):
    first = builder.add_node("first", Concat(), builder.add_conv("a", x, 8), builder.add_conv("b", x, 12))
    return builder.add_node(
        "sum",
        Add(),
        first,
        builder.add_node("second", Concat(), builder.add_conv("c", x, 8), builder.add_conv("d", x, 12)),
    )


def add_mismatched_concat(builder: Builder, x):
    return builder.add_node(
        "sum",
        Add(),
        builder.add_node("first", Concat(), builder.add_conv("a", x, 8), builder.add_conv("b", x, 12)),
        builder.add_conv("c", x, 20),
    )


def add_grouped_conv(builder: Builder, x):
    x = builder.add_node(
        "grouped",
        Conv(24, kernel=3, padding=1, groups=6),
        builder.add_conv("reduce", x, 24),
        weight=np.zeros((24, 4, 3, 3)),
    )
    return builder.add_conv("restore", builder.add_norm(x, "relu"), 16)


def add_shuffle_unit(builder: Builder, x):
    branch = builder.add_conv(
        "out",
        builder.add_depthwise("filter", builder.add_conv("in", builder.add_node("right", Slice(8, 16), x), 12), 3, 1),
        8,
    )
    return builder.add_node(
        "shuffle", Shuffle(2), builder.add_node("joined", Concat(), builder.add_node("left", Slice(0, 8), x), branch)
    )


def add_self_concat(builder: Builder, x):
    return builder.add_node("joined", Concat(), x, x)


EXPECTED_GRANULARITIES = {
    add_fire: {"stem": 1, "narrow": 1, "wide": 1},
    add_summed_concats: {"stem": 1, "a": 1, "b": 1},
    add_mismatched_concat: {"stem": 1},
    add_grouped_conv: {"stem": 1, "reduce": 4, "restore": 1},
    add_shuffle_unit: {"in": 1},
    add_self_concat: {},
}


@pytest.mark.parametrize("add_body", EXPECTED_GRANULARITIES)
@pytest.mark.parametrize("seed", range(3))
def test_find_channel_groups_and_slice_channels_match_zero_masking(add_body, seed):
    graph, rng = build_graph(add_body), np.random.default_rng(seed)
    groups = find_channel_groups(graph)
    assert {group.name: group.granularity for group in groups} == EXPECTED_GRANULARITIES[add_body]
    kept_indices, masked_graph = {}, graph
    for group in groups:
        channel_blocks = np.arange(graph.shapes[group.name][0]).reshape(-1, group.granularity)
        kept_indices[group] = channel_blocks[
            np.sort(rng.permutation(len(channel_blocks))[: rng.integers(1, len(channel_blocks))])
        ].ravel()
        for node in [masked_graph[name] for name in group.consumers]:
            weight = node.weights["weight"].copy()
            weight[:, get_channel_slices(graph, group)[node.inputs[0]]][
                :, np.setdiff1d(channel_blocks, kept_indices[group])
            ] = 0
            masked_graph = masked_graph.replace_nodes([replace_weights(node, weight=weight)])
    pruned_graph, inputs = slice_channels(graph, kept_indices), create_random_inputs(graph)
    assert_close(compute_expected(pruned_graph, inputs), compute_expected(masked_graph, inputs), 1e-9)
    assert (
        pruned_graph.macs
        == resize_channels(graph, {group: len(channels) for group, channels in kept_indices.items()}).macs
    )


def test_slice_channels_to_one_conv_group_keeps_its_filters():
    graph = build_graph(add_grouped_conv)
    (group,) = (group for group in find_channel_groups(graph) if group.granularity > 1)
    pruned_graph = slice_channels(graph, {group: np.arange(8, 12)})
    np.testing.assert_array_equal(pruned_graph["grouped"].weights["weight"], graph["grouped"].weights["weight"][8:12])

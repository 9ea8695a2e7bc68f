from dataclasses import replace

import numpy as np

from mobilefit.networks.edits import apply_edits, find_edits
from mobilefit.networks.graph import replace_weights
from tests.export.references import assert_close, compute_expected, create_random_inputs


def find_edit(graph, block, kind):
    return next(edit for edit in find_edits(graph) if (edit.block, edit.kind) == (block, kind))


def zero_weights(graph, name, **weights):
    node = graph[name]
    return graph.replace_nodes([replace_weights(node, **{"weight": 0 * node.weights["weight"], **weights})])


def test_find_edits_derives_edits_from_ops(tiny_network):
    assert sorted((edit.block, edit.kind) for edit in find_edits(tiny_network.graph)) == [
        ("head", "activation"),
        ("stage1.block1", "block"),
        ("stage2.block2", "block"),
        *(("stage3.block1", kind) for kind in ("activation", "excite", "kernel")),
        *(("stage3.block2", kind) for kind in ("activation", "block", "excite")),
        ("stem", "activation"),
    ]
    untagged = tiny_network.graph.replace_nodes(replace(node, block="") for node in tiny_network.graph.nodes)
    assert not find_edits(untagged)


def test_apply_edits_yields_valid_network_for_random_subsets(tiny_network):
    edits, rng = find_edits(tiny_network.graph), np.random.default_rng(0)
    for _ in range(20):
        graph = apply_edits(tiny_network.graph, [edit for edit in edits if rng.random() < 0.5])
        replace(tiny_network, graph=graph).validate()
        assert graph.macs <= tiny_network.graph.macs


def test_block_edit_preserves_output_of_zero_branch(tiny_network):
    graph = zero_weights(tiny_network.graph, "stage2.block2.project.norm", bias=np.zeros(24))
    edited_graph, inputs = apply_edits(graph, [find_edit(graph, "stage2.block2", "block")]), create_random_inputs(graph)
    assert not any(node.block == "stage2.block2" for node in edited_graph.nodes)
    assert_close(compute_expected(edited_graph, inputs), compute_expected(graph, inputs), 1e-6)


def test_excite_edit_folds_constant_gate_into_projection(tiny_network):
    bias = np.linspace(-2, 2, 96)
    graph = zero_weights(tiny_network.graph, "stage3.block1.excite", bias=bias)
    edited_graph = apply_edits(
        graph, [find_edit(graph, "stage3.block1", "excite")], {"stage3.block1.gated": bias / 6 + 0.5}
    )
    assert "stage3.block1.squeeze" not in edited_graph
    inputs = create_random_inputs(graph)
    assert_close(compute_expected(edited_graph, inputs), compute_expected(graph, inputs), 1e-5)


def test_kernel_edit_preserves_sum_and_is_exact_for_zero_border(tiny_network):
    name, edits = "stage3.block1.depthwise", [find_edit(tiny_network.graph, "stage3.block1", "kernel")]
    weight = tiny_network.graph[name].weights["weight"]
    small_weight = apply_edits(tiny_network.graph, edits)[name].weights["weight"]
    np.testing.assert_allclose(small_weight.sum((2, 3)), weight.sum((2, 3)), atol=1e-5)
    graph = zero_weights(tiny_network.graph, name, weight=weight * np.pad(np.ones((3, 3)), 1))
    inputs = create_random_inputs(graph)
    assert_close(compute_expected(apply_edits(graph, edits), inputs), compute_expected(graph, inputs), 1e-6)

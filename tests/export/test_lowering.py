from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mobilefit.export.lowering import Lowering, find_gate, lower_graph
from mobilefit.networks import ops
from mobilefit.networks.builder import Builder
from tests.export.references import assert_close, compute_expected, create_random_inputs, run_file
from tests.samples import randomize_all_weights

LOWERINGS = (Lowering("tflite", "float32"), Lowering("tflite", "int8"), Lowering("onnx", "int8", gate="depthwise"))
ACTIVATION_KINDS = get_args(ops.ActivationKind)
WEIGHTLESS_OPS = {
    "clip_from_zero": ops.Clip(0.0, 2.0),
    "clip": ops.Clip(-1.5, None),
    "pool": ops.MaxPool(kernel=3, padding=1),
}


@st.composite
def draw_graph(draw):
    """Any op may consume any earlier tensor, and any tensor may be an output."""
    builder = Builder()
    names = [builder.add_node("image", ops.Input((4, 5, 6)))]
    for index in range(draw(st.integers(1, 9))):
        x, y = (draw(st.sampled_from([names[-1], *names[::-1]])) for _ in range(2))
        kind = draw(
            st.sampled_from(["conv", "depthwise", "norm", "add", "mul", "dropout", *ACTIVATION_KINDS, *WEIGHTLESS_OPS])
        )
        with builder.enter_block("stage", f"block{index}"):
            if kind == "conv":
                names.append(builder.add_conv(kind, x, 4))
            elif kind == "depthwise":
                names.append(builder.add_depthwise(kind, x, 3, 1))
            elif kind == "norm":
                names.append(builder.add_norm(x))
            elif kind in ACTIVATION_KINDS:
                names.append(builder.add_activation(x, kind))
            elif kind in WEIGHTLESS_OPS:
                names.append(builder.add_node(kind, WEIGHTLESS_OPS[kind], x))
            elif kind == "dropout":
                names.append(builder.add_node(kind, ops.Dropout(0.5), x))
            else:
                names.append(builder.add_node(kind, ops.Add() if kind == "add" else ops.Mul(), x, y))
    outputs = dict.fromkeys([names[-1], *draw(st.lists(st.sampled_from(names[1:]), max_size=2))])
    return randomize_all_weights(builder.to_graph(*outputs).extract_subgraph(*outputs))


@settings(max_examples=120, derandomize=True, database=None, deadline=None)
@given(draw_graph())
def test_lowering_preserves_float_outputs_of_arbitrary_graphs(graph):
    inputs, fingerprint = create_random_inputs(graph), graph.fingerprint
    expected_outputs = compute_expected(graph, inputs)
    for lowering in LOWERINGS:
        lowered = lower_graph(graph, lowering)
        assert_close(compute_expected(lowered, inputs), expected_outputs, 1e-5)
        assert not any(isinstance(node.op, ops.BatchNorm | ops.Dropout | ops.Clip) for node in lowered.nodes)
        kinds = {node.op.kind for node in lowered.nodes if isinstance(node.op, ops.Activation)}
        assert kinds <= {"sigmoid", "tanh"} or lowering.precision != "int8"
    for format in "tflite", "onnx":
        assert_close(run_file(lowered, Lowering(format, "float32"), inputs), expected_outputs, 1e-5)
    assert graph.replace_nodes([]).fingerprint == fingerprint


def test_lowering_folds_batch_norms_and_clamps_into_convolutions(tiny_network):
    lowered = lower_graph(tiny_network.graph, LOWERINGS[0])
    assert {node.op.kind for node in lowered.nodes if isinstance(node.op, ops.Activation)} == {"hard_swish"}
    assert lowered["stage2.block1.expand"].op.clamp == (0, 6)
    assert lowered["stage3.block1.excite"].op.clamp == (0, 1)
    assert lowered.macs == tiny_network.graph.macs


@pytest.mark.parametrize("lowering", LOWERINGS[1:], ids=["add", "depthwise"])
def test_lowering_overrides_gate_only_for_names_in_depthwise_gates(tiny_network, lowering):
    lowered = lower_graph(tiny_network.graph, lowering, {"stem.conv.hard_swish"})
    assert isinstance(find_gate(lowered, "stem.conv").op, ops.Depthwise)
    assert isinstance(find_gate(lowered, "head.conv").op, ops.Offset if lowering.gate == "add" else ops.Depthwise)
    assert find_gate(lowered, "stage2.block1.expand") is None
    inputs = create_random_inputs(lowered)
    assert_close(compute_expected(lowered, inputs), compute_expected(tiny_network.graph, inputs), 1e-5)

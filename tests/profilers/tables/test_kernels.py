from random import Random

import pytest

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_timing_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import Conv, Flatten, Input
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.tables import samples
from mobilefit.profilers.tables.kernels import FAMILIES, Kernel, count_kernels, expand_kernel_counts, extract_kernels
from mobilefit.profilers.tables.terms import TermEvaluator, remove_conditions
from tests.export.references import create_random_inputs
from tests.quantization.mixed_ops import build_mixed_op_graph


def test_block_maps_to_its_fused_kernels():
    lowered = lower_graph(ZOO["mobilenet_v3_small"].architecture.build(), Lowering("tflite", "int8"))
    pairs = zip(lowered.nodes, extract_kernels(lowered), strict=True)
    assert [str(kernel) for node, kernel in pairs if node.block in ("stem", "stage1.block1")] == [
        "conv k3 s2 224x224x3>112x112x16",
        "offset k1 s1 112x112x16>112x112x16 capped",
        "mul k1 s1 112x112x16>112x112x16",
        "depthwise k3 s2 112x112x16>56x56x16 floored",
        "globalpool k1 s1 56x56x16>1x1x16",
        "dense k1 s1 1x1x16>1x1x8 floored",
        "dense k1 s1 1x1x8>1x1x16 capped",
        "scale k1 s1 56x56x16>56x56x16",
        "pointwise k1 s1 56x56x16>56x56x16",
    ]


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("name", ZOO)
def test_kernels_have_known_families_and_round_trip_through_text(name, precision):
    kernels = extract_kernels(
        samples.lower_without_weights(ZOO[name].architecture.build(), Lowering("onnx", precision))
    )
    assert {kernel.family for kernel in kernels} <= set(FAMILIES)
    assert sorted(expand_kernel_counts(count_kernels(kernels))) == sorted(kernels)


def test_terms_evaluate_tile_alignment_and_threshold_factors():
    kernels = [Kernel.from_text("pointwise k1 s1 5x5x8>5x5x24"), Kernel.from_text("pointwise k1 s1 5x5x24>5x5x32")]
    terms = ["pixels:4*inputs*outputs:16", "outputs%16*pixels", "written>700", "weight_share*model_weights>480"]
    assert TermEvaluator(terms).evaluate(kernels).tolist() == [[28 * 8 * 32, 25, 0, 96], [28 * 24 * 32, 0, 100, 384]]
    assert list(map(remove_conditions, terms[1:3])) == ["call*pixels", "written"]


def test_variants_keep_a_required_input_resolution():
    builder = Builder()
    x = builder.add_node("image", Input((3, 32, 32)))
    x = builder.add_node("wide", Conv(64, kernel=32), x)
    graph = builder.to_graph(builder.add_node("logits", Flatten(), builder.add_dense("classifier", x, 3)))
    variant_graphs = [
        samples.draw_search_variant(graph, Random(seed), Lowering("tflite", "int8")) for seed in range(20)
    ]
    assert {lowered.shapes["logits"] for lowered in variant_graphs} == {(3,)}
    assert len({lowered.shapes["wide"] for lowered in variant_graphs}) > 2


def test_grouped_dense_pool_and_concat_ops_have_separate_families():
    lowered = samples.lower_without_weights(build_mixed_op_graph(), Lowering("tflite", "int8"))
    texts = dict(zip(lowered.shapes, map(str, extract_kernels(lowered)), strict=True))
    assert texts["split.grouped"] == "grouped k3 s1 8x8x12>8x8x12 g3"
    assert texts["head.dense"] == "dense k1 s1 1x1x512>1x1x32"
    assert texts["stem.pool"] == "maxpool k3 s2 32x32x16>16x16x16"
    assert texts["fire.join"] == "concat k1 s1 16x16x24>16x16x24"
    assert [Kernel.from_text(text) for text in texts.values()] == extract_kernels(lowered)
    assert {kernel.family for kernel in extract_kernels(lowered)} <= set(FAMILIES)


def test_variants_cover_the_search_space():
    graph, lowering = ZOO["mobilenet_v3_large"].architecture.build(), Lowering("tflite", "float32")
    variants = [extract_kernels(samples.draw_search_variant(graph, Random(seed), lowering)) for seed in range(60)]
    sizes = {kernels[0].input_height for kernels in variants}
    assert min(sizes) <= 224 / 3 and max(sizes) == 224
    for kind in "scale", "add", "depthwise k5 s1":
        assert {kind in {kernel.kind for kernel in kernels} for kernels in variants} == {False, True}


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_stacks_of_rare_kernels_run_in_the_runtime(format):
    lowering = Lowering(format, "int8")
    stacks = [samples.draw_non_mobilenet_stack(Random(seed), lowering) for seed in range(20)]
    assert {"grouped", "grouped k3 s1", "conv k5 s1"} <= {
        kernel.kind for stack in stacks for kernel in extract_kernels(stack)
    }
    for stack in stacks:
        (logits,) = open_runtime(write_timing_model(stack, lowering)).run(*create_random_inputs(stack))
        assert logits.shape[1:] == stack.shapes[stack.outputs[0]]

"""The Vela wrapper and the cost model, against the real Vela."""

import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from mobilefit.export.lowering import create_lowering, lower_graph
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.ops import Conv, Input, Resize
from mobilefit.profilers.ethos import samples
from mobilefit.profilers.ethos.attribution import group_layers_by_node
from mobilefit.profilers.ethos.compiler import compile_batch
from mobilefit.profilers.ethos.config import load_vela_config
from mobilefit.profilers.ethos.costs import build_cost_model
from mobilefit.profilers.ethos.support import CpuFallback, compile_timing_model
from mobilefit.profilers.tables.samples import draw_search_variant
from mobilefit.profilers.targets import find_target

LOWERING = create_lowering("tflite", "int8", "ethos")


def build_chain(**ops):
    nodes = [Node("image", Input((8, 32, 32)), ())]
    for name, op in ops.items():
        nodes.append(Node(name, op, (nodes[-1].name,)))
    return Graph(tuple(nodes), (nodes[-1].name,))


def test_compiled_layers_sum_to_the_total_and_leave_no_files(tiny_network, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    lowered = lower_graph(tiny_network.graph, LOWERING)
    compiled = compile_timing_model(lowered, LOWERING, find_target("ethos-u85"))
    cycles = {
        name: sum(layer.cycles for layer in group) for name, group in group_layers_by_node(compiled, lowered).items()
    }
    assert sum(cycles.values()) == compiled.cycles
    assert all(cycles[node.name] > 0 for node in lowered.nodes if isinstance(node.op, Conv))
    assert not [*tmp_path.iterdir(), *Path().iterdir()]


def test_timing_model_preserves_weight_compressibility():
    graph, target = build_chain(conv=Conv(channels=256, kernel=3)), find_target("ethos-u55")
    weight = np.random.default_rng(0).normal(size=graph.get_weight_shape(graph["conv"])).astype(np.float32)
    sparse_graph = graph.replace_nodes([replace(graph["conv"], weights={"weight": weight * (weight > 1.5)})])
    random_model, sparse_model = (compile_timing_model(model, LOWERING, target) for model in (graph, sparse_graph))
    assert sparse_model.flash_bytes < 0.6 * random_model.flash_bytes


def test_cpu_fallback_error_names_the_op():
    graph = build_chain(first=Conv(channels=8), **{"up, 3x": Resize(3, 3, "bilinear")}, last=Conv(channels=8))
    with pytest.raises(CpuFallback, match=r"fall back to the CPU: ResizeBilinear 'up, 3x' \(.+\)\.\n"):
        compile_timing_model(graph, LOWERING, find_target("ethos-u55"))


def test_uncompilable_op_is_located_by_bisection():
    stem = Node("stem", Conv(channels=16, kernel=11, stride=4, padding=2), ("image",))
    graph = Graph((Node("image", Input((3, 64, 64)), ()), stem, Node("last", Conv(channels=8), ("stem",))), ("last",))
    with pytest.raises(CpuFallback, match=r"Conv 'stem' \(11x11, stride 4\) cannot run on the NPU"):
        compile_timing_model(graph, LOWERING, find_target("ethos-u55"))


def test_cost_model_predicts_unseen_networks_and_caches_its_samples(tiny_network, monkeypatch):
    target, random = find_target("ethos-u55"), Random("unseen")
    costs, result = build_cost_model(target, LOWERING, [tiny_network.graph])
    graphs = [draw_search_variant(tiny_network.graph, random, LOWERING) for _ in range(4)]
    compiled = compile_batch([write_timing_model(graph, LOWERING) for graph in graphs], load_vela_config(target))
    expected_ms = [model.latency.ms for model in compiled]
    assert max(expected_ms) > 1.5 * min(expected_ms)
    assert list(map(costs.predict_ms, graphs)) == pytest.approx(expected_ms, rel=0.1)

    monkeypatch.setattr(samples, "compile_batch", lambda *_: pytest.fail("a cached sample was compiled again"))
    slow_costs, _ = build_cost_model(replace(target, clock_ghz=0.25), LOWERING, [tiny_network.graph])
    assert slow_costs.predict_ms(graphs[0]) == pytest.approx(2 * costs.predict_ms(graphs[0]))
    other_config = load_vela_config(replace(target, memory_mode="Sram_Only"))
    assert samples.SampleCache(other_config, LOWERING).directory != Path(result.path)


def test_sram_only_mode_counts_the_weights_as_sram(tiny_network):
    lowered, target = lower_graph(tiny_network.graph, LOWERING), find_target("ethos-u55")
    shared, sram_only = (
        compile_timing_model(lowered, LOWERING, replace(target, memory_mode=mode))
        for mode in ("Shared_Sram", "Sram_Only")
    )
    assert sram_only.flash_bytes == 0 < shared.flash_bytes
    assert sram_only.sram_bytes == pytest.approx(shared.sram_bytes + shared.flash_bytes, rel=0.2)

"""Per-block costs and activation memory of a network."""

import math
from collections import defaultdict
from dataclasses import replace

from mobilefit.networks.graph import Graph, Node
from mobilefit.profilers.costs import CostModel
from mobilefit.profilers.ethos.attribution import group_layers_by_node
from mobilefit.profilers.ethos.compiler import CompiledLayer, CompiledModel
from mobilefit.reports.schema import BlockCost


def compute_block_costs(
    graph: Graph, lowered: Graph, costs: CostModel | None, compiled: CompiledModel | None = None
) -> tuple[BlockCost, ...]:
    """The blocks of `graph`, with latencies from `compiled`, the NPU model of `lowered`, or else from `costs`."""
    blocks: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.block:
            blocks[node.block].append(node)
    latency_ms: dict[str, float] = defaultdict(float)
    for name, ms in (costs.predict_node_ms(lowered) if costs and blocks else {}).items():
        # The input has no block, and its cost is the invocation overhead.
        latency_ms[lowered[name].block or next(iter(blocks))] += float(ms)
    results = tuple(
        BlockCost(
            stage=nodes[0].stage,
            block=block,
            shape=graph.shapes[nodes[-1].name],
            macs=sum(map(graph.count_macs, nodes)),
            params=sum(map(graph.count_params, nodes)),
            latency_ms=latency_ms[block] if costs else None,
        )
        for block, nodes in blocks.items()
    )
    return _add_npu_usage(results, lowered, compiled) if compiled and results else results


def _add_npu_usage(blocks: tuple[BlockCost, ...], lowered: Graph, compiled: CompiledModel) -> tuple[BlockCost, ...]:
    layers_by_block: dict[str, list[CompiledLayer]] = defaultdict(list)
    for name, layers in group_layers_by_node(compiled, lowered).items():
        layers_by_block[lowered[name].block or blocks[0].block] += layers
    results = []
    for block in blocks:
        cycles = sum(layer.cycles for layer in layers_by_block[block.block])
        sram_bytes = max((layer.sram_bytes for layer in layers_by_block[block.block]), default=0)
        latency_ms = compiled.config.convert_to_ms(cycles)
        results.append(replace(block, latency_ms=latency_ms, cycles=cycles, sram_bytes=sram_bytes))
    return tuple(results)


def compute_live_bytes(lowered: Graph, precision: str) -> dict[str, int]:
    """The bytes of live activations during each node of `lowered`. A float16 `precision` computes in float32."""
    is_quantized = any(node.quantization for node in lowered.nodes)
    tensor_bytes: dict[str, int] = {}
    live_bytes = {}
    for node in lowered.nodes:
        is_integer = node.quantization is not None if is_quantized else precision == "int8"
        tensor_bytes[node.name] = math.prod(lowered.shapes[node.name]) * (1 if is_integer else 4)
        live_bytes[node.name] = sum(tensor_bytes.values())
        for name in lowered.get_released_tensors(node):
            del tensor_bytes[name]
    return live_bytes


def compute_peak_activation_bytes(lowered: Graph, precision: str) -> int:
    return max(compute_live_bytes(lowered, precision).values())

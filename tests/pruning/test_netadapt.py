from dataclasses import replace

import numpy as np

from mobilefit.networks.channels import slice_channels
from mobilefit.pruning.netadapt import NetAdapt
from mobilefit.pruning.pruner import prune_to_latency
from mobilefit.pruning.reconstruction import find_prunable_groups, get_widths
from tests.latency_estimators import create_estimator
from tests.samples import TINY

GRAPH = TINY.build(32, 4)
WIDTHS = get_widths(GRAPH)


def create_netadapt(layer=None, get_ms=None):
    return NetAdapt(
        GRAPH, create_estimator(lambda node, graph: get_ms(graph.shapes[layer][0]) if node.name == layer else 0)
    )


def create_divergences(get_slope):
    return {name: get_slope(name) * np.arange(width, -1, -1) for name, width in WIDTHS.items()}


def test_select_widths_prunes_lowest_divergence_layer_until_target():
    netadapt = create_netadapt()
    target_ms = 0.93 * netadapt.initial_ms
    widths, steps = netadapt.select_widths(
        WIDTHS, create_divergences(lambda name: 1 if name == "stage2.block2.expand" else 1000), target_ms
    )
    assert {step.change.layer for step in steps} == {"stage2.block2.expand"}
    assert steps[-2].predicted_ms > target_ms >= steps[-1].predicted_ms == netadapt.predict_latency_ms(widths)


def test_select_widths_prunes_slowest_layer_at_equal_divergence():
    for slow_layer in ("stage2.block1.expand", "stage3.block2.expand"):
        netadapt = create_netadapt(slow_layer, lambda width: width)
        _, steps = netadapt.select_widths(WIDTHS, create_divergences(lambda name: 1), 0.7 * netadapt.initial_ms)
        assert {step.change.layer for step in steps} == {slow_layer}


def test_select_widths_skips_width_that_increases_latency():
    netadapt = create_netadapt("head.conv", lambda width: {96: 100, 88: 110, 80: 90}.get(width, 80))
    widths, _ = netadapt.select_widths(WIDTHS, create_divergences(lambda name: 1), netadapt.initial_ms - 5)
    assert widths == WIDTHS | {"head.conv": 80}


def test_select_widths_keeps_aligned_width():
    netadapt = create_netadapt("stage3.block1.project", lambda width: 10 * width + 100 * (width % 8 > 0))
    widths, _ = netadapt.select_widths(WIDTHS, create_divergences(lambda name: 1), netadapt.initial_ms - 75)
    assert widths == WIDTHS | {"stage3.block1.project": 24}


def test_select_widths_stops_at_min_widths_for_unreachable_target():
    netadapt = create_netadapt()
    widths, _ = netadapt.select_widths(WIDTHS, create_divergences(lambda name: 1), 0)
    assert set(widths.values()) == {8}
    assert netadapt.predict_latency_ms(widths) == netadapt.min_latency_ms


def test_prune_to_latency_outperforms_magnitude_pruning(evaluator, sensitivity):
    network, estimator = evaluator.original, create_estimator()
    graph, target_ms = network.graph, 0.7 * estimator.predict_ms(network.graph)
    pruned = prune_to_latency(evaluator, network, sensitivity, None, estimator, target_ms, fast=False)
    pruned_graph = pruned.candidate.network.graph
    assert 0.9 * target_ms < estimator.predict_ms(pruned_graph) == pruned.steps[-1].predicted_ms <= target_ms
    kept_by_norm = {
        group: np.argsort(np.square(graph[name].weights["weight"]).sum((1, 2, 3)))[-pruned_graph.shapes[name][0] :]
        for name, group in find_prunable_groups(graph).items()
    }
    magnitude = evaluator.evaluate_network(replace(network, graph=slice_channels(graph, kept_by_norm)))
    assert pruned.candidate.metrics.divergence < 0.25 * magnitude.divergence

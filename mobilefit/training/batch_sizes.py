"""Batch sizes that keep memory bounded at any resolution."""

import math

from mobilefit.networks.graph import Graph

MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 8, 200_000_000
_MAX_INFERENCE_BATCH_SIZE, _MAX_TENSOR_ELEMENTS = 16, 20_000_000


def limit_batch_size(graph: Graph, batch_size: int, max_elements: int, min_batch_size: int = 1) -> int:
    """`batch_size`, reduced until all activations of `graph` have at most `max_elements`, but to `min_batch_size`."""
    return min(batch_size, max(min_batch_size, max_elements // sum(map(math.prod, graph.shapes.values()))))


def compute_inference_batch_size(graph: Graph) -> int:
    """The batch size for a forward pass of `graph`, which holds only a few tensors at a time."""
    return min(_MAX_INFERENCE_BATCH_SIZE, max(1, _MAX_TENSOR_ELEMENTS // count_largest_tensor(graph)))


def compute_batch_size(graph: Graph) -> int:
    """The largest batch for which all of `graph`'s activations fit in memory during a backward pass."""
    return limit_batch_size(graph, MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS)


def count_largest_tensor(graph: Graph) -> int:
    """The number of elements per sample in the largest tensor of `graph`."""
    return max(map(math.prod, graph.shapes.values()))

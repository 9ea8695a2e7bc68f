"""The random graphs that a table times. All are whole classifiers, so kernels run in a realistic context."""

import math
from dataclasses import replace
from random import Random
from typing import get_args

import numpy as np

from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.networks import blocks
from mobilefit.networks.architecture import Architecture, Head
from mobilefit.networks.blocks import Block, ConvBlock, InvertedResidual, round_channels
from mobilefit.networks.channels import ChannelGroup, find_channel_groups, resize_channels
from mobilefit.networks.edits import EditKind, apply_edits, find_edits
from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import Activation, ActivationKind, Convolution, Input
from mobilefit.networks.validation import has_compatible_shapes
from mobilefit.networks.zoo import MOBILENETS, ZOO

WIDTH_MULTIPLIER_RANGE = (0.35, 1.4)
_MIN_RESOLUTION, _MAX_RESOLUTION = 96, 256
_MIN_RESOLUTION_SCALE = 0.3
_MAX_NON_MOBILENET_MACS = 1.2e9
_MACS_PER_WEIGHT = 50  # Writing and loading a weight takes about as long as timing this many MACs.
# The zoo has no 7x7 depthwise convolution, and in int8 XNNPACK each MAC of one is about 80 times slower.
_KERNEL_SIZES = (3, 3, 3, 3, 5, 5, 5, 7)
_MAX_STACK_ELEMENTS = 1_500_000  # About the largest tensor of a MobileNet.
_MAX_LARGE_KERNEL_ELEMENTS = 60_000


def lower_without_weights(graph: Graph, lowering: Lowering, random: Random | None = None) -> Graph:
    """Apply `lowering` to the unlowered `graph` and drop its weights. `random` may mix the two hard-swish gates."""
    depthwise_gates = []
    if random:
        probability = random.choice((0, 0, 0.5, 1))
        activations = (node.name for node in graph.nodes if isinstance(node.op, Activation))
        depthwise_gates = [name for name in activations if random.random() < probability]
        lowering = replace(lowering, gate="add")
    # Folding batch norms into a placeholder is faster than into a large network's real weights.
    placeholder = {"weight": np.ones((1, 1, 1, 1), np.float32)}
    convolutions = (replace(node, weights=placeholder) for node in graph.nodes if isinstance(node.op, Convolution))
    return lower_graph(graph.replace_nodes(convolutions), lowering, depthwise_gates).strip_weights()


def draw_mobilenet(random: Random, lowering: Lowering) -> Graph:
    """A MobileNet of random width and resolution, often pruned, and sometimes with other kernel sizes."""
    architecture = MOBILENETS[random.choice(sorted(MOBILENETS))].architecture
    architecture = architecture.scale_width(_draw_log_uniform(random, *WIDTH_MULTIPLIER_RANGE))
    if random.random() < 0.4:
        sizes = random.choice(((3, 5), (3, 5), _KERNEL_SIZES))
        stages = tuple(
            tuple(_replace_kernel_size(block, random.choice(sizes)) for block in stage) for stage in architecture.stages
        )
        architecture = replace(architecture, stages=stages)
    resolution = random.randrange(_MIN_RESOLUTION, _MAX_RESOLUTION + 1, 8)
    lowered = lower_without_weights(architecture.build(resolution, _draw_class_count(random)), lowering, random)
    return prune_randomly(lowered, random) if random.random() < 0.6 else lowered


def draw_stack(random: Random, lowering: Lowering) -> Graph:
    """A stem, one repeated block and a head. It has few distinct shapes, so the fit can separate their costs."""
    size = round(_draw_log_uniform(random, 3, 128))
    channels = round_channels(_draw_log_uniform(random, 8, 24 + 2000 / size))
    inner_channels = round_channels(min(channels * _draw_log_uniform(random, 0.5, 8), _MAX_STACK_ELEMENTS / size**2))
    activation: ActivationKind = random.choice(("relu", "relu6", "hard_swish"))
    stride = random.choice((1, 2)) if size > 5 else 1
    if (kernel := random.choice(_KERNEL_SIZES)) > 5:
        inner_channels = min(inner_channels, round_channels(_MAX_LARGE_KERNEL_ELEMENTS / size**2))
    block: Block = InvertedResidual(channels, inner_channels, kernel, stride, activation, excite=random.random() < 0.35)
    if random.random() < 0.2:
        channels, block = inner_channels, blocks.Separable(inner_channels, stride)
    repeat_count = random.randint(2, 4) if stride == 1 else 1
    stem = ConvBlock(channels, activation, kernel=3, stride=2)
    head = Head(hidden=(random.randrange(8, 1281, 8), activation) if random.random() < 0.2 else None)
    graph = Architecture(stem, ((block,) * repeat_count,), head).build(2 * size, _draw_class_count(random))
    return lower_without_weights(graph, lowering, random)


def draw_non_mobilenet_stack(random: Random, lowering: Lowering) -> Graph:
    """A stack of the grouped or large-kernel convolutions that only a few zoo networks have."""
    size, stride = round(_draw_log_uniform(random, 4, 56)), random.choice((1, 2))
    channels = round_channels(_draw_log_uniform(random, 16, 16 + 4000 / size))
    groups = random.choice([count for count in (2, 4, 8, 16, 32) if count < channels])
    grouped_channels, shuffle_channels = groups * math.ceil(channels / groups), 12 * math.ceil(channels / 12)
    stem_kernel, stem_stride = random.choice(((5, 2), (7, 2), (11, 4)))
    stem = ConvBlock(channels, kernel=3, stride=2)
    options: list[tuple[ConvBlock, Block]] = [
        (stem, blocks.Bottleneck(channels, stride, inner=grouped_channels, groups=groups)),
        (replace(stem, channels=shuffle_channels), blocks.ShuffleV1(stride * shuffle_channels, stride)),
        (replace(stem, kernel=stem_kernel, stride=stem_stride), ConvBlock(round_channels(channels / 2), kernel=5)),
    ]
    stem, block = random.choices(options, (3, 1, 1))[0]
    graph = Architecture(stem, ((block,),), Head()).build(stem.stride * size, _draw_class_count(random))
    return lower_without_weights(graph, lowering, random)


def draw_non_mobilenet(name: str, random: Random, lowering: Lowering) -> Graph:
    """The zoo network `name` in `lowering` with all its kernel kinds, pruned by `random` until it is quick to time."""
    lowered = lower_without_weights(ZOO[name].architecture.build(classes=_draw_class_count(random)), lowering, random)
    lowered = prune_randomly(_scale_resolution(lowered, random.uniform(0.4, 1)), random, min_median_fraction=0.4)
    for _ in range(8):
        if estimate_timing_macs(lowered) > _MAX_NON_MOBILENET_MACS:
            lowered = _scale_widths(lowered, 0.7)
    return lowered


def estimate_timing_macs(lowered: Graph) -> float:
    """The cost of writing, loading and timing `lowered`, in equivalent MACs."""
    convolutions = (node for node in lowered.nodes if isinstance(node.op, Convolution))
    return lowered.macs + _MACS_PER_WEIGHT * sum(math.prod(lowered.get_weight_shape(node)) for node in convolutions)


def draw_search_variant(graph: Graph, random: Random, lowering: Lowering) -> Graph:
    """A possible search result for the unlowered `graph`, in `lowering`, with `random` edits, resolution and widths."""
    edit_kinds = get_args(EditKind)
    probabilities = {kind: random.choice((0, 0, random.random(), random.random(), 1)) for kind in edit_kinds}
    graph = apply_edits(graph, [edit for edit in find_edits(graph) if random.random() < probabilities[edit.kind]])
    scale = min(_draw_log_uniform(random, _MIN_RESOLUTION_SCALE, 1.25), 1)
    lowered = _scale_resolution(lower_without_weights(graph, lowering, random), scale)
    return prune_randomly(lowered, random, min_median_fraction=0.08) if random.random() < 0.8 else lowered


def build_extreme_variants(graph: Graph, lowering: Lowering) -> list[Graph]:
    """The unlowered `graph` in `lowering`, then the corners of its search space, where other kernel kinds appear."""
    original = lower_without_weights(graph, lowering)
    edits = [edit for edit in find_edits(graph) if edit.kind != "block"]
    simplified = lower_without_weights(apply_edits(graph, edits), lowering)
    low_resolution = _scale_resolution(simplified, _MIN_RESOLUTION_SCALE)
    return [original, _scale_widths(original, 0), low_resolution, _scale_widths(low_resolution, 0)]


def prune_randomly(lowered: Graph, random: Random, min_median_fraction: float = 0.15) -> Graph:
    """Scale the widths of `lowered` by log-normal fractions, with a `random` median from `min_median_fraction` to 1."""
    median_fraction, log_std = _draw_log_uniform(random, min_median_fraction, 1), random.uniform(0.2, 1.2)
    widths = {}
    for group in find_channel_groups(lowered):
        if len(group.consumers) == 1 or random.random() < 0.5:
            widths[group] = _get_scaled_width(lowered, group, median_fraction * random.lognormvariate(0, log_std))
    return resize_channels(lowered, widths)


def _scale_widths(lowered: Graph, fraction: float) -> Graph:
    widths = {group: _get_scaled_width(lowered, group, fraction) for group in find_channel_groups(lowered)}
    return resize_channels(lowered, widths)


def _get_scaled_width(lowered: Graph, group: ChannelGroup, fraction: float) -> int:
    full_width = lowered.shapes[group.name][0]
    return min(full_width, math.ceil(round_channels(full_width * fraction) / group.granularity) * group.granularity)


def _scale_resolution(lowered: Graph, scale: float) -> Graph:
    """`lowered` at `scale` times its resolution, or unchanged if that makes a shape invalid."""
    inputs = []
    for node in lowered.nodes:
        if isinstance(node.op, Input):
            channels, *sizes = node.op.shape
            shape = channels, *(min(size, 8 * math.ceil(size * scale / 8)) for size in sizes)
            inputs.append(replace(node, op=replace(node.op, shape=shape)))
    scaled = lowered.replace_nodes(inputs)
    return scaled if all(has_compatible_shapes(scaled, node) for node in scaled.nodes) else lowered


def _replace_kernel_size(block: Block, kernel_size: int) -> Block:
    return replace(block, kernel=kernel_size) if isinstance(block, InvertedResidual) else block


def _draw_class_count(random: Random) -> int:
    return random.choice((1000, round(_draw_log_uniform(random, 2, 1000))))


def _draw_log_uniform(random: Random, low: float, high: float) -> float:
    return low * math.pow(high / low, random.random())

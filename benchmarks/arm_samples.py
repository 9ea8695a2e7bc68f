"""The seeded random models whose ARM instruction counts fit and test the shipped cost models."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import get_args

from mobilefit.export.lowering import Lowering
from mobilefit.importers.loading import load_network
from mobilefit.networks import ops
from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import Graph
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import DETECTORS, ZOO
from mobilefit.profilers.tables import samples

SYNTHETIC = "synthetic"
"""The network family of models that are not derived from the zoo."""
MOBILE_NETWORKS = [name for name in ZOO if re.match(r"mobilenet_v[123]|mobilenet_v4_conv_[sm]|mnasnet|effic", name)]
OTHER_NETWORKS = [
    *("shufflenet_v1", "shufflenet_v2", "squeezenet1_0", "squeezenet1_1", "resnet18", "resnet50", "seresnet18"),
    *("resnext50_32x4d", "alexnet", "vgg11", "ssdlite_mobilenet_v2", "ssdlite_mobilenet_v3_large"),
]
_MAX_ELEMENTS, _MAX_MACS = 400_000, 60_000_000

LayerBuilder = Callable[[Builder, str, Random], str]


@dataclass(frozen=True)
class Sample:
    network_family: str
    lowered: Graph


def get_network_family(name: str) -> str:
    """Networks of one family share their blocks, as ResNet, ResNeXt and SE-ResNet do."""
    return re.search(r"mobilenet_v\d|mnasnet|efficientnet|shufflenet|squeezenet|resne|alexnet|vgg", name)[0]


def draw_training_samples(lowering: Lowering) -> Iterator[Sample]:
    """Single layers separate the costs, and are quick to emulate. Whole networks add realistic shapes."""
    for name, (count, add_layer) in _LAYERS.items():
        for index in range(count):
            yield Sample(SYNTHETIC, _build_probe(add_layer, Random(f"{name} {index}"), lowering))
    if (lowering.format, lowering.precision) == ("tflite", "int8"):
        for index in range(15):
            graph = _build_stored_probe(_add_hard_swish, Random(f"native {index}"))
            yield Sample(SYNTHETIC, samples.lower_without_weights(graph, replace(lowering, gate="native")))
    for index in range(40):
        random = Random(f"stem {index}")
        kernel, stride = random.choice(((3, 1), (3, 2), (5, 2), (7, 2), (7, 2), (11, 4)))
        yield Sample(SYNTHETIC, _build_probe(_add_clamp, random, lowering, kernel, stride))
    for index in range(60):
        yield Sample(SYNTHETIC, samples.draw_stack(Random(f"stack {index}"), lowering))
    yield from _draw_networks("training", 45, 24, lowering)


def draw_test_samples(seed: int, count: int, lowering: Lowering) -> Iterator[Sample]:
    other_count = count // 8
    return _draw_networks(f"test {seed}", count - other_count, other_count, lowering)


def _draw_networks(seed: str, mobile_count: int, other_count: int, lowering: Lowering) -> Iterator[Sample]:
    for index in range(mobile_count):
        name, random = MOBILE_NETWORKS[index % len(MOBILE_NETWORKS)], Random(f"{seed} {index}")
        architecture = ZOO[name].architecture.scale_width(_draw_log_uniform(random, *samples.WIDTH_MULTIPLIER_RANGE))
        graph = architecture.build(random.randrange(96, 257, 8), random.choice((1000, random.randint(2, 100))))
        if random.random() < 0.6:
            yield Sample(get_network_family(name), samples.draw_search_variant(graph, random, lowering))
        else:
            yield Sample(get_network_family(name), samples.lower_without_weights(graph, lowering, random))
    for index in range(other_count):
        name, random = OTHER_NETWORKS[index % len(OTHER_NETWORKS)], Random(f"{seed} other {index}")
        if name in DETECTORS:
            graph = load_network(Model(name, resolution=random.randrange(128, 257, 32)), shapes_only=True).graph
            yield Sample(
                "ssdlite", samples.prune_randomly(samples.lower_without_weights(graph, lowering, random), random)
            )
        else:
            yield Sample(get_network_family(name), samples.draw_non_mobilenet(name, random, lowering))


def _draw_log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _draw_channels(random: Random, high: float) -> int:
    """Mostly a multiple of 8, as in the zoo and after pruning."""
    unit = random.choice((8, 8, 8, 8, 4, 2, 1))
    return unit * math.ceil(_draw_log_uniform(random, 6, max(high, 8)) / unit)


def _build_probe(add_layer: LayerBuilder, random: Random, lowering: Lowering, *stem_arguments: int) -> Graph:
    return samples.lower_without_weights(_build_stored_probe(add_layer, random, *stem_arguments), lowering, random)


def _build_stored_probe(add_layer: LayerBuilder, random: Random, kernel: int = 3, stride: int = 2) -> Graph:
    """A stem with `kernel` and `stride`, the layer from `add_layer`, and a pooled head."""
    size, builder = round(_draw_log_uniform(random, 3, 64)), Builder()
    x = builder.add_node("image", ops.Input((3, 2 * size, 2 * size)))
    max_channels = min(1200, _MAX_ELEMENTS / size**2) if (kernel, stride) == (3, 2) else 96
    x = builder.add_conv("stem", x, max(8, _draw_channels(random, max_channels)), kernel, stride)
    x = builder.add_node("pool", ops.GlobalPool(), add_layer(builder, x, random))
    x = builder.add_node("logits", ops.Flatten(), builder.add_dense("classifier", x, random.randint(2, 40)))
    return builder.to_graph(x)


def _add_clamp(builder: Builder, x: str, random: Random) -> str:
    kind = random.choice((None, "relu", "relu6"))
    return builder.add_activation(x, kind) if kind else x


def _add_convolutions(kernels: tuple[int, ...], builder: Builder, x: str, random: Random) -> str:
    kernel, stride = random.choice(kernels), random.choice((1, 1, 2))
    stride = 1 if kernel == 1 and random.random() < 0.8 else stride
    for index in range(random.randint(1, 2)):
        pixels = builder.get_height(x) ** 2 / stride**2
        macs_per_channel = max(pixels, 50) * builder.get_channels(x) * kernel**2
        channels = _draw_channels(random, min(1200, _MAX_ELEMENTS / pixels, _MAX_MACS / macs_per_channel))
        x = _add_clamp(builder, builder.add_conv(f"conv{index}", x, channels, kernel, stride), random)
        stride = 1
    return x


def _add_grouped(builder: Builder, x: str, random: Random) -> str:
    groups, kernel = random.choice((2, 3, 4, 8, 32)), random.choice((1, 3))
    max_channels = max(2, min(480, _MAX_ELEMENTS / builder.get_height(x) ** 2 / 2) / groups)
    inputs, outputs = (2 * math.ceil(_draw_log_uniform(random, 2, max_channels) / 2) * groups for _ in range(2))
    stride = random.choice((1, 1, 2)) if kernel > 1 else 1
    x = builder.add_conv("grouped", builder.add_conv("expand", x, inputs), outputs, kernel, stride, groups=groups)
    return _add_clamp(builder, x, random)


def _add_depthwise(builder: Builder, x: str, random: Random) -> str:
    kernel, stride = random.choice((3, 3, 3, 3, 5, 5, 5, 5, 7, 1)), random.choice((1, 2))
    stride = 1 if kernel == 1 else stride
    for index in range(1 if kernel == 7 else 2):
        x = _add_clamp(builder, builder.add_depthwise(f"depthwise{index}", x, kernel, stride), random)
    return x


def _add_dense(builder: Builder, x: str, random: Random) -> str:
    x = builder.add_node("squeeze", ops.GlobalPool(), x)
    for index in range(3):
        x = _add_clamp(builder, builder.add_dense(f"dense{index}", x, _draw_channels(random, 1280)), random)
    return x


def _add_hard_swish(builder: Builder, x: str, random: Random) -> str:
    return builder.add_activation(x, "hard_swish")


def _add_activation(builder: Builder, x: str, random: Random) -> str:
    kind = random.choice((*get_args(ops.ActivationKind), "hard_swish", "hard_swish", "hard_swish", "swish", "swish"))
    if kind in ops.ACTIVATION_CLAMPS or kind == "hard_sigmoid":  # After a convolution these would be fused.
        x = builder.add_activation(x, "sigmoid")
    return builder.add_activation(x, kind)


def _add_binary(builder: Builder, x: str, random: Random) -> str:
    if random.random() < 0.4:
        operand = builder.add_depthwise("branch", x, 1, 1)
    else:
        operand = builder.add_dense("excite", builder.add_node("squeeze", ops.GlobalPool(), x), builder.get_channels(x))
    return builder.add_node("binary", random.choice((ops.Add(), ops.Mul())), x, operand)


def _add_pool(builder: Builder, x: str, random: Random) -> str:
    kernel, stride, padding = random.choice(((2, 2, 0), (3, 2, 1), (3, 2, 1), (3, 2, 0), (3, 1, 1)))
    attributes = {"kernel": kernel, "stride": stride, "padding": padding}
    op = random.choice((ops.MaxPool(**attributes), ops.AveragePool(counts_padding=True, **attributes)))
    return builder.add_node("window", op, builder.add_activation(x, "relu"))


def _add_data_movement(builder: Builder, x: str, random: Random) -> str:
    channels = builder.get_channels(x)
    match random.choice(("concat", "slice", "shuffle")):
        case "concat":
            return builder.add_node("concat", ops.Concat(), x, builder.add_depthwise("branch", x, 1, 1))
        case "slice":
            return builder.add_node("slice", ops.Slice(channels // 2, channels), x)
    groups = random.choice((2, 2, 3))
    return builder.add_node(
        "shuffle", ops.Shuffle(groups), builder.add_conv("even", x, groups * math.ceil(channels / groups))
    )


def _add_imported_op(builder: Builder, x: str, random: Random) -> str:
    """The ops that no zoo network has."""
    resizes = ops.Resize(2, 2), ops.Resize(2, 2, "bilinear", "half_pixel")
    op = random.choice((*resizes, ops.Pad(1, 2, 1, 2), ops.LeakyRelu(0.1), ops.Clip(-1, 1), ops.Softmax()))
    return builder.add_node("op", op, x)


_LAYERS: dict[str, tuple[int, LayerBuilder]] = {
    "pointwise": (110, partial(_add_convolutions, (1,))),
    "conv": (60, partial(_add_convolutions, (3, 3, 3, 3, 5))),
    "grouped": (50, _add_grouped),
    "depthwise": (150, _add_depthwise),
    "dense": (40, _add_dense),
    "activation": (120, _add_activation),
    "binary": (60, _add_binary),
    "pool": (70, _add_pool),
    "move": (50, _add_data_movement),
    "imported": (60, _add_imported_op),
}

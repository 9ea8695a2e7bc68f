"""A small classifier with every kind of op in the positions where real networks use them."""

import numpy as np

from mobilefit.networks import ops
from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import replace_weights
from mobilefit.quantization.equalization import find_gain_factors
from tests.samples import randomize_all_weights


def build_mixed_op_graph(softmax=False):
    builder = Builder()

    def add_conv(name, x, channels, activation=None, **window):
        x = builder.add_node(name, ops.Conv(channels, **window), x, bias=np.zeros(channels))
        return builder.add_activation(x, activation) if activation else x

    x = builder.add_node("pad", ops.Pad(0, 1, 0, 1), builder.add_node("image", ops.Input((3, 32, 32))))
    with builder.enter_block("stem", "stem"):
        x = builder.add_node("pool", ops.MaxPool(kernel=3, stride=2, padding=1), add_conv("conv", x, 16, kernel=2))
    with builder.enter_block("body", "fire"):
        x = builder.add_node("leaky", ops.LeakyRelu(0.1), add_conv("squeeze", x, 8))
        branches = add_conv("left", x, 8, "relu"), add_conv("right", x, 16, "relu", kernel=3, padding=2, dilation=2)
        x = builder.add_node(
            "pool", ops.MaxPool(kernel=3, stride=2, ceil_mode=True), builder.add_node("join", ops.Concat(), *branches)
        )
    with builder.enter_block("body", "split"):
        identity, transformed = (
            builder.add_node("identity", ops.Slice(0, 12), x),
            builder.add_node("transformed", ops.Slice(12, 24), x),
        )
        transformed = add_conv("grouped", transformed, 12, kernel=3, padding=1, groups=3)
        x = builder.add_node("shuffle", ops.Shuffle(2), builder.add_node("join", ops.Concat(), identity, transformed))
        x = builder.add_node("skip", ops.Add(), x, add_conv("branch", x, 24, groups=2))
    with builder.enter_block("body", "excite"):
        x = add_conv("conv", builder.add_node("pool", ops.AveragePool(kernel=3, stride=2, padding=1), x), 16, "swish")
        squeezed = add_conv("squeeze", builder.add_node("mean", ops.GlobalPool(), x), 8, "tanh")
        x = builder.add_node("scale", ops.Mul(), add_conv("excite", squeezed, 16, "sigmoid"), x)
    with builder.enter_block("head", "head"):
        x = builder.add_node("up", ops.Resize(2, 2, "bilinear", "half_pixel"), add_conv("narrow", x, 8, "relu6"))
        x = add_conv("classifier", builder.add_node("clip", ops.Clip(-4.0, 4.0), add_conv("dense", x, 32, kernel=8)), 4)
    x = builder.add_node("softmax", ops.Softmax(), x) if softmax else x
    graph = randomize_all_weights(builder.to_graph(builder.add_node("logits", ops.Flatten(), x)))
    # One input of a concatenation has a far smaller range than the other, which only equalization can correct.
    right, consumer = graph["fire.right"], graph["split.grouped"]
    weight, bias = right.weights["weight"].copy(), right.weights["bias"].copy()
    weight[4:], bias[4:] = weight[4:] / 50, bias[4:] / 50
    amplified = replace_weights(consumer, weight=consumer.weights["weight"] * 50)
    return graph.replace_nodes([replace_weights(right, weight=weight, bias=bias), amplified])


def create_random_gains(graph):
    """Return random equalization gains for every tensor that allows them. Gains that reach an upper clamp stay 1."""
    factors = find_gain_factors(graph)
    values = np.random.default_rng(0).uniform(0.2, 5, sum(shape[0] for shape in graph.shapes.values()))
    for node in graph.nodes:
        for factor in factors[node.name] if ops.get_clamp(node.op)[1] < np.inf else ():
            values[factor] = 1
    gains = {name: np.prod([values[factor] for factor in factors[name]], 0) for name in factors}
    return {name: gain for name, gain in gains.items() if (gain != 1).any()}

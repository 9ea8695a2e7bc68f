"""Small generated images, and a small network trained to classify them."""

from dataclasses import replace

import numpy as np
from PIL import Image

from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.architecture import Architecture, Head
from mobilefit.networks.blocks import ConvBlock
from mobilefit.networks.blocks import InvertedResidual as IR
from mobilefit.networks.builder import randomize_weights
from mobilefit.networks.graph import replace_weights
from mobilefit.networks.network import Network
from mobilefit.networks.ops import BatchNorm

CLASSES = ("berry", "leaf", "sand", "sky")
PREPROCESS = Preprocess(32, 0.875, "bicubic", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TINY = Architecture(
    ConvBlock(16, "hard_swish", kernel=3, stride=2),
    (
        (IR(16, None, 3, 1, "relu6"),),
        (IR(24, 64, 3, 2, "relu6"), IR(24, 72, 3, 1, "relu")),
        (IR(32, 96, 5, 2, "hard_swish", excite=True), IR(32, 96, 3, 1, "hard_swish", excite=True)),
    ),
    Head(features=ConvBlock(96, "hard_swish")),
)
_COLORS = np.array([[160, 100, 120], [105, 155, 105], [160, 150, 100], [105, 125, 165]])


def generate_image(label, rng, height=40, width=48):
    """Stripes on a color. Both depend on the class, and the classes' colors overlap."""
    y, x = np.mgrid[:height, :width]
    angle = label * np.pi / 4 + rng.normal(0, 0.2)
    stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) * rng.uniform(0.4, 0.8) + rng.uniform(0, 6.3))
    pixels = _COLORS[label] + rng.normal(0, 10, 3) + stripes[..., None] * rng.uniform(20, 45)
    return Image.fromarray(np.clip(pixels + rng.normal(0, 12, pixels.shape), 0, 255).astype(np.uint8))


def write_images(directory, images_per_class, seed=0, classes=CLASSES):
    """Class directories of PNG files. Other `classes` rename the same image classes."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (directory / name).mkdir(parents=True)
        for index in range(images_per_class):
            generate_image(label, rng).save(directory / name / f"{index:03}.png", compress_level=1)
    return directory


def randomize_all_weights(graph, seed=0):
    """Every weight is sampled, so that no bias or batch norm is a no-op that could hide a bug."""
    rng = np.random.default_rng(seed)

    def randomize_node(node):
        small = {r: rng.normal(0, 0.3, w.shape) for r, w in node.weights.items() if r in ("bias", "running_mean")}
        if isinstance(node.op, BatchNorm):
            small |= {r: rng.uniform(0.6, 1.4, node.weights[r].shape) for r in ("weight", "running_var")}
        return replace_weights(node, **small)

    graph = randomize_weights(graph, seed)
    return graph.replace_nodes(map(randomize_node, graph.nodes))


def build_trained_network(directory):
    """TINY with sampled filters, the batch-norm statistics of these images, and a head fitted to their labels."""
    from mobilefit.data.images import load_batch
    from mobilefit.training.executor import get_weights, preprocess_images, run_op
    from mobilefit.training.linear_head import fit_linear_head, get_classifier_node

    paths = sorted(directory.glob("*/*.png"))
    ground_truth = np.array([CLASSES.index(path.parent.name) for path in paths])
    graph = randomize_all_weights(TINY.build(PREPROCESS.size, len(CLASSES)))
    values = {"image": preprocess_images(load_batch(paths, PREPROCESS), PREPROCESS)}
    nodes = []
    for node in graph.nodes[1:]:
        inputs = [values[name] for name in node.inputs]
        if isinstance(node.op, BatchNorm):
            node = replace_weights(node, running_mean=inputs[0].mean((0, 2, 3)), running_var=inputs[0].var((0, 2, 3)))
        values[node.name] = run_op(node.op, get_weights(node), inputs)
        nodes.append(node)
    features = values[get_classifier_node(graph).inputs[0]].flatten(1).numpy()
    network = Network("tiny", graph.replace_nodes(nodes), PREPROCESS, CLASSES)
    return replace(network, graph=fit_linear_head(network.graph, features, ground_truth))

"""SSDLite, as in the MobileNetV2 paper (section 6.2) and TensorFlow's Object Detection API."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mobilefit.data.preprocess import Stretch
from mobilefit.networks.blocks import round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.detector import AnchorLevel, DetectionSpec
from mobilefit.networks.graph import Graph, Node, replace_weights
from mobilefit.networks.network import Network
from mobilefit.networks.ops import Conv, Convolution, Depthwise, PerAnchor

RESOLUTION = 320
COCO_OUTPUTS = 91
HEAD_STAGES = ("extras", "predictors")
"""The stages after the backbone."""
_EXTRA_CHANNELS = (512, 256, 256, 128)
_ASPECT_RATIOS = (1, 2, 1 / 2, 3, 1 / 3)
_FOREGROUND_PRIOR = 0.01


@dataclass(frozen=True)
class SsdLite:
    backbone: str
    """The name of a zoo classifier."""
    feature_maps: tuple[str, str]
    """The names of the backbone's tensors at strides 16 and 32."""

    def build_network(self, classifier: Network, name: str, width: float) -> Network:
        """The detector `name`: the backbone of `classifier`, and an untrained COCO head scaled by `width`."""
        body = classifier.graph.extract_subgraph(*self.feature_maps)
        body = body.replace_nodes(replace(node, stage="features") for node in body.nodes if node.stage == "head")
        builder, feature_maps = Builder.from_graph(body), list(self.feature_maps)
        for number, channels in enumerate(_EXTRA_CHANNELS, 1):
            with builder.enter_block("extras", f"extras.block{number}"):
                x = builder.add_conv("reduce", feature_maps[-1], round_channels(channels * width / 2))
                x = builder.add_norm(x, "relu6")
                x = builder.add_norm(builder.add_depthwise("depthwise", x, 3, 2), "relu6")
                x = builder.add_conv("project", x, round_channels(channels * width))
                feature_maps.append(builder.add_norm(x, "relu6"))
        levels = tuple(
            AnchorLevel(builder.get_height(x), shapes)
            for x, shapes in zip(feature_maps, _compute_anchor_shapes(), strict=True)
        )
        outputs = [
            _add_predictors(builder, output, value_count, feature_maps, levels)
            for output, value_count in (("boxes", 4), ("scores", COCO_OUTPUTS))
        ]
        graph = builder.to_graph(*outputs)
        graph = _initialize_weights(graph, [node for node in graph.nodes if node.stage in HEAD_STAGES])
        source = classifier.preprocess
        preprocess = Stretch(source.size, 1.0, "bilinear", source.mean, source.std)
        return Network(
            name, graph, preprocess, (), False, task_spec=DetectionSpec(levels), has_backbone=classifier.trained
        )


DETECTORS = {
    "ssdlite_mobilenet_v1": SsdLite("mobilenet_v1", ("stage4.block6.project.relu6", "stage5.block2.project.relu6")),
    "ssdlite_mobilenet_v2": SsdLite("mobilenet_v2", ("stage6.block1.expand.relu6", "head.conv.relu6")),
    "ssdlite_mobilenet_v3_large": SsdLite(
        "mobilenet_v3_large", ("stage6.block1.expand.hard_swish", "stage7.block1.conv.hard_swish")
    ),
}


def reset_box_classes(graph: Graph, class_count: int) -> Graph:
    """The detector `graph` with reinitialized score layers for `class_count` classes."""
    scores = graph[graph.outputs[1]]
    old_count = graph.shapes[scores.name][0]
    layers = [replace(graph[name], op=Conv(graph.shapes[name][0] // old_count * class_count)) for name in scores.inputs]
    return _initialize_weights(graph.replace_nodes([*layers, replace(scores, op=PerAnchor(class_count))]), layers)


def _compute_anchor_shapes() -> list[tuple[tuple[float, float], ...]]:
    """Scales range from 0.2 to 0.95 of the image. The first feature map has three anchors, and the others six."""
    scales = [*np.linspace(0.2, 0.95, 6).tolist(), 1.0]
    levels = [[(0.1, 1), (scales[0], 2), (scales[0], 1 / 2)]]
    levels += [
        [*((scale, aspect) for aspect in _ASPECT_RATIOS), (math.sqrt(scale * next_scale), 1)]
        for scale, next_scale in pairwise(scales[1:])
    ]
    return [tuple((round(s / math.sqrt(a), 4), round(s * math.sqrt(a), 4)) for s, a in level) for level in levels]


def _add_predictors(
    builder: Builder, output: str, value_count: int, feature_maps: list[str], levels: tuple[AnchorLevel, ...]
) -> str:
    predictions = []
    for number, (x, level) in enumerate(zip(feature_maps, levels, strict=True), 1):
        with builder.enter_block("predictors", f"{output}.map{number}"):
            x = builder.add_norm(builder.add_depthwise("depthwise", x, 3, 1), "relu6")
            predictions.append(builder.add_dense("predict", x, value_count * len(level.shapes)))
    return builder.add_node(output, PerAnchor(value_count), *predictions)


def _initialize_weights(graph: Graph, nodes: list[Node]) -> Graph:
    """Initialize `nodes` randomly, so that boxes start at their anchors and scores at the foreground prior."""
    rng, initialized = np.random.default_rng(0), []
    for node in nodes:
        if isinstance(node.op, Convolution):
            weight = rng.standard_normal(graph.get_weight_shape(node), np.float32)
            weight /= math.sqrt(weight[0].size)
            if isinstance(node.op, Depthwise):  # Near the identity, to preserve the pretrained features.
                weight[:, :, 1, 1] += 1
            consumer = graph.consumers[node.name][0]
            if isinstance(consumer.op, PerAnchor):
                bias = math.log(_FOREGROUND_PRIOR / (1 - _FOREGROUND_PRIOR)) * (consumer.name == graph.outputs[1])
                node = replace_weights(node, bias=np.full(len(weight), bias))
                weight /= 10
            initialized.append(replace_weights(node, weight=weight))
    return graph.replace_nodes(initialized)

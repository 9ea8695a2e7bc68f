"""Maps the zoo's node names to timm's and torchvision's state dict keys."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import BatchNorm

KeyMapper = Callable[[Graph], dict[str, str]]
"""Maps each node with weights to its key, without the `.weight` or `.bias` suffix."""


@dataclass(frozen=True)
class _BlockInfo:
    name: str
    stage: int
    stage_offset: int
    index: int
    """Across all stages. `stage`, `stage_offset` and `index` are zero-based."""
    layers: tuple[str, ...]
    """The roles of its convolutions, in order."""

    def prefix_keys(self, prefix: str, roles: dict[str, str]) -> dict[str, str]:
        return {f"{self.name}.{role}": f"{prefix}.{key}" for role, key in roles.items()}


def _list_blocks(graph: Graph) -> Iterator[_BlockInfo]:
    layers: dict[str, list[str]] = {}
    for node in graph.nodes:
        if node.stage.startswith("stage"):
            layers.setdefault(node.block, [])
            if node.weights and not isinstance(node.op, BatchNorm):
                layers[node.block].append(node.name.removeprefix(f"{node.block}."))
    for index, (name, roles) in enumerate(layers.items()):
        stage, stage_offset = (int(number) - 1 for number in re.findall(r"\d+", name))
        yield _BlockInfo(name, stage, stage_offset, index, tuple(roles))


def _map_conv_norm(role: str, conv: str, norm: str) -> dict[str, str]:
    return {role: conv, f"{role}.norm": norm}


def _map_pair(role: str, sequence: str, start: int = 0) -> dict[str, str]:
    """Map a convolution and its batch norm to consecutive modules of the Sequential `sequence`."""
    return _map_conv_norm(role, f"{sequence}.{start}", f"{sequence}.{start + 1}")


def _map_ends(stem: str, head: str, classifier: str, head_start: int = 0) -> dict[str, str]:
    return _map_pair("stem.conv", stem) | _map_pair("head.conv", head, head_start) | {"head.classifier": classifier}


def map_timm_mobilenet(graph: Graph) -> dict[str, str]:
    """Also covers MnasNet and EfficientNet."""
    keys = _map_conv_norm("stem.conv", "conv_stem", "bn1") | _map_conv_norm("head.conv", "conv_head", "bn2")
    keys |= _map_conv_norm("head.hidden", "conv_head", "norm_head") | {"head.classifier": "classifier"}
    is_universal = any("first" in block.layers for block in _list_blocks(graph))
    for block in _list_blocks(graph):
        roles = {"squeeze": "se.conv_reduce", "excite": "se.conv_expand"}
        if is_universal and "expand" in block.layers:
            layers = {"first": "dw_start", "expand": "pw_exp", "depthwise": "dw_mid", "project": "pw_proj"}
            for role, layer in layers.items():
                roles |= _map_conv_norm(role, f"{layer}.conv", f"{layer}.bn")
        else:
            layers = {"conv": "conv", "fused": "conv_exp", "expand": "conv_pw", "depthwise": "conv_dw"}
            layers["project"] = "conv_pw" if block.layers[0] == "depthwise" else "conv_pwl"
            for number, role in enumerate((role for role in block.layers if role in layers), 1):
                roles |= _map_conv_norm(role, layers[role], f"bn{number}")
        keys |= block.prefix_keys(f"blocks.{block.stage}.{block.stage_offset}", roles)
    return keys


def map_resnet(graph: Graph) -> dict[str, str]:
    """The keys are the same in timm and torchvision."""
    keys = _map_conv_norm("stem.conv", "conv1", "bn1") | {"head.classifier": "fc"}
    roles = _map_pair("shortcut", "downsample") | {"squeeze": "se.fc1", "excite": "se.fc2"}
    for number in 1, 2, 3:
        roles |= _map_conv_norm(f"conv{number}", f"conv{number}", f"bn{number}")
    for block in _list_blocks(graph):
        keys |= block.prefix_keys(f"layer{block.stage + 1}.{block.stage_offset}", roles)
    return keys


def map_sequential(graph: Graph) -> dict[str, str]:
    """torchvision's AlexNet and VGG, where each node is one module."""
    features = (node.name for node in graph.nodes if node.stage not in ("", "head"))
    classifier = (node.name for node in graph.nodes if node.stage == "head")
    keys = {name: f"features.{index}" for index, name in enumerate(features)}
    return keys | {name: f"classifier.{index}" for index, name in enumerate(classifier)}


def map_timm_vgg(graph: Graph) -> dict[str, str]:
    head = {"head.hidden1": "pre_logits.fc1", "head.hidden2": "pre_logits.fc2", "head.classifier": "head.fc"}
    return map_sequential(graph) | head


def map_squeezenet(graph: Graph) -> dict[str, str]:
    keys = {"stem.conv": "features.0", "head.classifier": "classifier.1"}
    for block in _list_blocks(graph):
        keys |= block.prefix_keys(f"features.{block.index + 3}", {role: role for role in block.layers})
    return keys


def map_shufflenet_v2(graph: Graph) -> dict[str, str]:
    keys = _map_ends("conv1", "conv5", "fc")
    roles = _map_pair("shortcut_depthwise", "branch1") | _map_pair("shortcut", "branch1", 2)
    roles |= _map_pair("reduce", "branch2") | _map_pair("depthwise", "branch2", 3) | _map_pair("project", "branch2", 5)
    for block in _list_blocks(graph):
        keys |= block.prefix_keys(f"stage{block.stage + 2}.{block.stage_offset}", roles)
    return keys


def map_torchvision_mnasnet(graph: Graph) -> dict[str, str]:
    keys = _map_ends("layers", "layers", "classifier.1", head_start=14)
    first, *later_blocks = _list_blocks(graph)
    keys |= _map_pair(f"{first.name}.depthwise", "layers", 3) | _map_pair(f"{first.name}.project", "layers", 6)
    roles = _map_pair("expand", "layers") | _map_pair("depthwise", "layers", 3) | _map_pair("project", "layers", 6)
    for block in later_blocks:
        keys |= block.prefix_keys(f"layers.{block.stage + 7}.{block.stage_offset}", roles)
    return keys


def map_torchvision_mobilenet_v2(graph: Graph) -> dict[str, str]:
    keys = _map_ends("features.0", "features.18", "classifier.1")
    for block in _list_blocks(graph):
        roles = _map_nested(block, "conv") | _map_pair("project", "conv", len(block.layers) - 1)
        keys |= block.prefix_keys(f"features.{block.index + 1}", roles)
    return keys


def map_torchvision_mobilenet_v3(graph: Graph) -> dict[str, str]:
    keys = _map_pair("stem.conv", "features.0") | {"head.hidden": "classifier.0", "head.classifier": "classifier.3"}
    *blocks, last_block = _list_blocks(graph)
    for block in blocks:
        keys |= block.prefix_keys(f"features.{block.index + 1}", _map_nested(block, "block"))
    return keys | _map_pair(f"{last_block.name}.conv", f"features.{last_block.index + 1}")


def map_torchvision_efficientnet(graph: Graph) -> dict[str, str]:
    keys = _map_ends("features.0", "features.8", "classifier.1")
    for block in _list_blocks(graph):
        keys |= block.prefix_keys(f"features.{block.stage + 1}.{block.stage_offset}", _map_nested(block, "block"))
    return keys


def _map_nested(block: _BlockInfo, sequence: str) -> dict[str, str]:
    """Map an inverted residual to a Sequential with one module per layer, and one for its squeeze-excite."""
    roles: dict[str, str] = {}
    for index, role in enumerate(role for role in block.layers if role != "excite"):
        key = f"{sequence}.{index}"
        roles |= {"squeeze": f"{key}.fc1", "excite": f"{key}.fc2"} if role == "squeeze" else _map_pair(role, key)
    return roles

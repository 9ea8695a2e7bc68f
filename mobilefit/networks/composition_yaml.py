"""Reads a user-defined architecture from YAML."""

from collections.abc import Iterator
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from mobilefit import yaml_files as yaml
from mobilefit.networks import blocks, composition
from mobilefit.networks.architecture import Architecture, ConvHead, DenseHead, Head
from mobilefit.networks.composition import MAX_BLOCKS, Composition, find_setting_errors
from mobilefit.networks.validation import RESOLUTION_RANGE
from mobilefit.yaml_files import Node, NodeError, Parser

BLOCKS: dict[str, type[blocks.Block]] = {
    "conv": blocks.ConvBlock,
    "max_pool": blocks.MaxPoolBlock,
    "average_pool": blocks.AveragePoolBlock,
    "separable": blocks.Separable,
    "inverted_residual": blocks.InvertedResidual,
    "fused_inverted": blocks.FusedInverted,
    "universal_inverted": blocks.UniversalInverted,
    "basic": blocks.Basic,
    "bottleneck": blocks.Bottleneck,
    "fire": blocks.Fire,
    "shuffle_v1": blocks.ShuffleV1,
    "shuffle_v2": blocks.ShuffleV2,
}
_MAX_CLASSES = 100_000
_MAX_EXPAND_RATIO = 16
_MIN_EXPAND = 9  # Papers give expansion ratios of up to 8, which must not be mistaken for a channel count.

_SETTING_PARSERS: dict[str, Parser] = {
    **{name: yaml.make_int_parser(*limits) for name, limits in composition.INTEGER_RANGES.items()},
    **{name: yaml.make_choice_parser(*choices) for name, choices in composition.CHOICES.items()},
    **dict.fromkeys(("norm", "bias", "skip", "excite", "ceil_mode", "grouped_input", "dropout_first"), yaml.parse_bool),
    "dropout": yaml.make_float_parser(0, composition.MAX_DROPOUT),
}


def read_composition(path: Path) -> Composition:
    """Parse the YAML file `path`. Raises `MobilefitError` with the line number of an invalid setting."""
    with yaml.open_document(yaml.read_file(path, "a network"), path) as root:
        parsers = {
            "name": yaml.parse_text,
            "resolution": yaml.make_int_parser(*RESOLUTION_RANGE),
            "classes": _parse_classes,
        }
        parsers |= dict.fromkeys(("stem", "stages", "head"), lambda node: node)
        values = yaml.parse_settings(root, parsers, "a network's settings")
        if missing := [key for key in ("stem", "stages") if key not in values]:
            raise NodeError(root, f"a network needs `{missing[0]}:`.")
        stem = _create_component(blocks.ConvBlock, values["stem"], _parse_settings(blocks.ConvBlock, values["stem"]))
        stages = _parse_stages(values["stages"], stem.channels)
        architecture = Architecture(stem, stages, _parse_head(values["head"]) if "head" in values else Head())
    overrides = {"resolution": values["resolution"]} if "resolution" in values else {}
    return Composition(values.get("name", path.stem), architecture, **overrides, **values.get("classes", {}))


def _parse_classes(node: Node) -> dict[str, Any]:
    if not yaml.is_list(node):
        return {"classes": yaml.make_int_parser(1, _MAX_CLASSES)(node)}
    labels = tuple(" ".join(yaml.parse_text(item).split()) for item in yaml.get_items(node))
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise NodeError(node, "expected the number of classes, or a list of two or more different names.")
    return {"classes": len(labels), "labels": labels}


def _parse_stages(node: Node, channels: int) -> tuple[tuple[blocks.Block, ...], ...]:
    if not yaml.is_list(node):
        raise NodeError(node, "expected a list of stages, each starting with `- `.")
    stages, block_count = [], 0
    for stage in yaml.get_items(node):
        stage_blocks = []
        for block_node in yaml.get_items(stage):
            for block in _parse_blocks(block_node, channels):
                if (block_count := block_count + 1) > MAX_BLOCKS:
                    raise NodeError(block_node, f"the network is over the limit of {MAX_BLOCKS} blocks. Use fewer.")
                stage_blocks.append(block)
                channels = block.channels if isinstance(block, blocks.SizedBlock) else channels
        if not stage_blocks:
            raise NodeError(stage, "this stage has no blocks. Add one, or remove it.")
        stages.append(tuple(stage_blocks))
    return tuple(stages)


def _parse_blocks(node: Node, input_channels: int) -> Iterator[blocks.Block]:
    """Yield the `repeat` blocks of one entry. Only the first is strided, unless they are pooling blocks."""
    block_class = BLOCKS.get(_parse_kind(node, "block", *BLOCKS) or "")
    if block_class is None:
        raise NodeError(node, f"a block needs `block:` and one of {', '.join(BLOCKS)}.")
    extra_parsers = {"block": yaml.parse_text, "repeat": yaml.make_int_parser(1, MAX_BLOCKS)}
    if any(field.name == "expand" for field in fields(block_class)):
        extra_parsers["expand_ratio"] = yaml.make_float_parser(0.25, _MAX_EXPAND_RATIO)
    settings = _parse_settings(block_class, node, **extra_parsers)
    del settings["block"]
    repeat, ratio = settings.pop("repeat", 1), settings.pop("expand_ratio", None)
    if ratio and "expand" in settings:
        raise NodeError(node, "give `expand` or `expand_ratio`, not both.")
    if (expand := settings.get("expand", _MIN_EXPAND)) < _MIN_EXPAND:
        raise NodeError(node, f"`expand` is in channels. For {expand} times the input, write `expand_ratio: {expand}`.")
    for _ in range(repeat):
        if ratio and ratio != 1:
            settings["expand"] = blocks.round_channels(input_channels * ratio)
        yield _create_component(block_class, node, settings)
        if "channels" in settings:
            input_channels, _ = settings["channels"], settings.pop("stride", None)


def _parse_head(node: Node) -> Head | DenseHead | ConvHead:
    kind = _parse_kind(node, "kind", "pooled", "dense", "conv")
    if head_class := {"dense": DenseHead, "conv": ConvHead}.get(kind or "pooled"):
        settings = _parse_settings(head_class, node, kind=yaml.parse_text)
        del settings["kind"]
        head: DenseHead | ConvHead = _create_component(head_class, node, settings)
        return head
    parsers = {"kind": yaml.parse_text} | dict.fromkeys(("features", "hidden"), _SETTING_PARSERS["channels"])
    parsers |= {name: _SETTING_PARSERS[name] for name in ("activation", "dropout")}
    values = yaml.parse_settings(node, parsers, "settings")
    activation = values.get("activation", "relu")
    features = blocks.ConvBlock(values["features"], activation) if "features" in values else None
    pooled_head = Head(features, (values["hidden"], activation) if "hidden" in values else None)
    return replace(pooled_head, dropout=values.get("dropout", pooled_head.dropout))


def _parse_kind(node: Node, key: str, *kinds: str) -> str | None:
    entries = yaml.iterate_entries(node, f"settings such as `{key}: {kinds[0]}`")
    values = {yaml.parse_text(name): value for name, value in entries}
    return yaml.make_choice_parser(*kinds)(values[key]) if key in values else None


def _parse_settings(component_class: Any, node: Node, **extra_parsers: Parser) -> dict[str, Any]:
    parsers = {field.name: _SETTING_PARSERS[field.name] for field in fields(component_class)} | extra_parsers
    return yaml.parse_settings(node, parsers, "settings such as `channels: 16`")


def _create_component(component_class: Any, node: Node, settings: dict[str, Any]) -> Any:
    for field in fields(component_class):
        if field.default is MISSING and field.name not in settings:
            raise NodeError(node, f"this block needs `{field.name}:`.")
    component = component_class(**settings)
    if error_message := next(find_setting_errors(component), None):
        raise NodeError(node, f"{error_message}.")
    return component

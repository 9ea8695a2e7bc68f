"""User-defined architectures and their limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, get_args

from mobilefit.errors import MobilefitError
from mobilefit.networks.architecture import Architecture, ConvHead, DenseHead, Head
from mobilefit.networks.blocks import Block, ConvBlock, UniversalInverted
from mobilefit.networks.blocks.inverted import ExciteStyle
from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import ActivationKind

MAX_BLOCKS = 1000
MAX_PARAMS = 500_000_000
MAX_TENSOR_ELEMENTS = 500_000_000

INTEGER_RANGES = {
    **dict.fromkeys(("channels", "expand", "inner", "squeeze", "groups"), (1, 16384)),
    **dict.fromkeys(("kernel", "first_kernel"), (0, 15)),
    "stride": (1, 8),
    "padding": (0, 14),
}
"""The inclusive range of each integer setting of a block."""
CHOICES = {"activation": get_args(ActivationKind), "excite_style": get_args(ExciteStyle)}
MAX_DROPOUT = 0.95


@dataclass(frozen=True)
class Composition:
    name: str
    architecture: Architecture
    resolution: int = 224
    classes: int = 1000
    labels: tuple[str, ...] = ()


def build_graph_within_limits(architecture: Architecture, resolution: int, classes: int) -> Graph:
    """Build `architecture` with placeholder weights. Raises `MobilefitError` if it would exceed the size limits."""
    graph = architecture.build(resolution, classes)
    hint = "Use fewer channels or a smaller resolution."
    if graph.params > MAX_PARAMS:
        raise MobilefitError(f"{graph.params:,} parameters are over the limit of {MAX_PARAMS:,}. {hint}")
    for name, shape in graph.shapes.items():
        if math.prod(shape) > MAX_TENSOR_ELEMENTS:
            raise MobilefitError(f"{name} is {shape}, over the limit of {MAX_TENSOR_ELEMENTS:,} values. {hint}")
    return graph


def check_architecture(architecture: Architecture) -> None:
    """Raise `MobilefitError` if `architecture`, written in Python, has an invalid structure or setting."""
    head, stages = architecture.head, architecture.stages
    if not isinstance(architecture.stem, ConvBlock) or not isinstance(head, Head | DenseHead | ConvHead):
        raise MobilefitError("An Architecture takes a ConvBlock, the stages, and a Head, DenseHead or ConvHead.")
    if not all(isinstance(stage, tuple | list) and all(isinstance(item, Block) for item in stage) for stage in stages):
        raise MobilefitError("Each stage of an Architecture is a tuple of blocks. Write a single one as (block,).")
    if sum(map(len, stages)) > MAX_BLOCKS:
        raise MobilefitError(f"The Architecture is over the limit of {MAX_BLOCKS} blocks. Use fewer.")
    components = [architecture.stem, architecture.stem_pool, *(block for stage in stages for block in stage), head]
    for component in filter(None, [*components, head.features if isinstance(head, Head) else None]):
        if error_message := next(find_setting_errors(component), None):
            raise MobilefitError(f"In {component}, {error_message}.")


def find_setting_errors(component: Any) -> Iterator[str]:
    """Yield an error message for each invalid setting of `component`, a block or a head."""
    settings = {field.name: getattr(component, field.name) for field in fields(component)}
    settings |= dict(zip(("channels", "activation"), settings.get("hidden") or (), strict=False))
    optional_names = {field.name for field in fields(component) if field.default is None}
    for name, value in settings.items():
        if name in INTEGER_RANGES and not (value is None and name in optional_names):
            low, high = INTEGER_RANGES[name]
            low = 1 if name == "kernel" and not isinstance(component, UniversalInverted) else low
            if type(value) is not int or not low <= value <= high:
                yield f"{name} must be an integer from {low} to {high}"
        elif name in CHOICES and value not in CHOICES[name]:
            yield f"{name} must be one of {', '.join(CHOICES[name])}"
        elif name == "dropout" and not (isinstance(value, int | float) and 0 <= value <= MAX_DROPOUT):
            yield f"dropout must be from 0 to {MAX_DROPOUT}"

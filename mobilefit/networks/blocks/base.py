"""The block base classes, and helpers that several blocks share."""

from dataclasses import dataclass, replace
from typing import Self

from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import ActivationKind, GlobalPool, Mul


def round_channels(channels: float, multiple: int = 8) -> int:
    """Round `channels` to the nearest `multiple`, but never down by more than 10%."""
    rounded = max(multiple, int(channels + multiple / 2) // multiple * multiple)
    return rounded + multiple if rounded < 0.9 * channels else rounded


@dataclass(frozen=True)
class Block:
    def build(self, builder: Builder, x: str) -> str:
        raise NotImplementedError

    def scale_width(self, width: float, input_scale: float) -> Self:
        """Apply the multiplier `width`. `input_scale` is the factor by which the block's input actually scaled."""
        return self


@dataclass(frozen=True)
class SizedBlock(Block):
    """A block that sets its output channel count."""

    channels: int

    def scale_width(self, width: float, input_scale: float) -> Self:
        return replace(self, channels=round_channels(self.channels * width))


def add_squeeze_excite(builder: Builder, x: str, width: int, activation: ActivationKind, gate: ActivationKind) -> str:
    scale = builder.add_node("pool", GlobalPool(), x)
    scale = builder.add_activation(builder.add_dense("squeeze", scale, width), activation)
    scale = builder.add_activation(builder.add_dense("excite", scale, builder.get_channels(x)), gate)
    return builder.add_node("gated", Mul(), x, scale)

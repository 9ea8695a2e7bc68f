"""ResNet's blocks. `groups` gives ResNeXt's, and `excite` gives SE-ResNet's."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from mobilefit.networks.blocks.base import SizedBlock, add_squeeze_excite, round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import ActivationKind, Add

_EXCITE_REDUCTION = 16


@dataclass(frozen=True)
class _Residual(SizedBlock):
    stride: int = 1
    _: KW_ONLY
    activation: ActivationKind = "relu"
    excite: bool = False

    def build(self, builder: Builder, x: str) -> str:
        y = self._add_branch(builder, x)
        if self.excite:
            hidden_channels = max(8, int(self.channels / _EXCITE_REDUCTION + 4) // 8 * 8)
            y = add_squeeze_excite(builder, y, hidden_channels, "relu", "sigmoid")
        if self.stride > 1 or builder.get_channels(x) != self.channels:
            x = builder.add_norm(builder.add_conv("shortcut", x, self.channels, stride=self.stride))
        return builder.add_activation(builder.add_node("skip", Add(), x, y), self.activation)

    def _add_branch(self, builder: Builder, x: str) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Basic(_Residual):
    """Two 3x3 convolutions."""

    def _add_branch(self, builder: Builder, x: str) -> str:
        x = builder.add_norm(builder.add_conv("conv1", x, self.channels, 3, self.stride), self.activation)
        return builder.add_norm(builder.add_conv("conv2", x, self.channels, 3))


@dataclass(frozen=True, kw_only=True)
class Bottleneck(_Residual):
    """A 1x1 reduction, a 3x3 convolution with the stride, and a 1x1 expansion."""

    inner: int | None = None
    """None means a quarter of `channels`."""
    groups: int = 1

    def _add_branch(self, builder: Builder, x: str) -> str:
        inner = self.inner or max(1, self.channels // 4)
        x = builder.add_norm(builder.add_conv("conv1", x, inner), self.activation)
        x = builder.add_norm(builder.add_conv("conv2", x, inner, 3, self.stride, groups=self.groups), self.activation)
        return builder.add_norm(builder.add_conv("conv3", x, self.channels))

    def scale_width(self, width: float, input_scale: float) -> Self:
        inner = round_channels((self.inner or self.channels / 4) * width, math.lcm(8, self.groups))
        return replace(super().scale_width(width, input_scale), inner=inner)

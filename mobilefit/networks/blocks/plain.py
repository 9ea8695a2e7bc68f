"""Blocks without a skip connection: one convolution, pooling, and SqueezeNet's fire module."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from mobilefit.networks.blocks.base import Block, SizedBlock, round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import ActivationKind, AveragePool, Concat, MaxPool


@dataclass(frozen=True)
class ConvBlock(SizedBlock):
    activation: ActivationKind = "relu"
    kernel: int = 1
    stride: int = 1
    _: KW_ONLY
    padding: int | None = None
    """None preserves the spatial size at stride 1."""
    norm: bool = True
    bias: bool = False
    """Add a bias in addition to the batch norm. Without a batch norm there is always a bias."""

    def build(self, builder: Builder, x: str) -> str:
        bias = self.bias or not self.norm
        x = builder.add_conv("conv", x, self.channels, self.kernel, self.stride, padding=self.padding, bias=bias)
        return builder.add_norm(x, self.activation) if self.norm else builder.add_activation(x, self.activation)


@dataclass(frozen=True)
class _PoolBlock(Block):
    kernel: int = 2
    stride: int = 2
    padding: int = 0
    ceil_mode: bool = False

    def _add_pool(self, builder: Builder, x: str, role: str, pool: MaxPool | AveragePool) -> str:
        builder.require(2 * self.padding <= self.kernel, "a pool's padding must be at most half of its kernel")
        op = replace(pool, kernel=self.kernel, stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode)
        return builder.add_node(role, op, x)


@dataclass(frozen=True)
class MaxPoolBlock(_PoolBlock):
    def build(self, builder: Builder, x: str) -> str:
        return self._add_pool(builder, x, "max_pool", MaxPool())


@dataclass(frozen=True)
class AveragePoolBlock(_PoolBlock):
    def build(self, builder: Builder, x: str) -> str:
        return self._add_pool(builder, x, "average_pool", AveragePool())


@dataclass(frozen=True)
class Fire(SizedBlock):
    """A 1x1 squeeze, then parallel 1x1 and 3x3 convolutions that each produce half of the channels."""

    squeeze: int | None = None
    """None means an eighth of `channels`."""

    def build(self, builder: Builder, x: str) -> str:
        def add_conv_relu(role: str, source: str, channels: int, kernel: int) -> str:
            return builder.add_activation(builder.add_conv(role, source, channels, kernel, bias=True), "relu")

        builder.require(self.channels % 2 == 0, "a fire module needs an even number of channels")
        x = add_conv_relu("squeeze", x, self.squeeze or max(1, self.channels // 8), 1)
        branches = [add_conv_relu(f"expand{kernel}x{kernel}", x, self.channels // 2, kernel) for kernel in (1, 3)]
        return builder.add_node("joined", Concat(), *branches)

    def scale_width(self, width: float, input_scale: float) -> Self:
        squeeze = round_channels((self.squeeze or self.channels / 8) * width)
        return replace(self, channels=round_channels(self.channels * width, 16), squeeze=squeeze)

"""ShuffleNet's units, in which a channel shuffle carries information between groups."""

from dataclasses import dataclass, replace
from typing import Self

from mobilefit.networks.blocks.base import SizedBlock, round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import Add, AveragePool, Concat, Shuffle, Slice


@dataclass(frozen=True)
class ShuffleV1(SizedBlock):
    """A bottleneck of grouped 1x1 convolutions. With a stride, its output is concatenated to the pooled input."""

    stride: int = 1
    groups: int = 3
    grouped_input: bool = True
    """False makes the first convolution ungrouped, as the paper does after the narrow stem."""

    def build(self, builder: Builder, x: str) -> str:
        input_channels = builder.get_channels(x)
        branch_channels = self.channels - input_channels if self.stride > 1 else input_channels
        builder.require(branch_channels > 0, f"with a stride, channels must exceed the {input_channels} input channels")
        _require_same_width(builder, self.channels, self.stride, input_channels)
        inner = self.groups * max(1, self.channels // (4 * self.groups))
        input_groups = self.groups if self.grouped_input else 1
        y = builder.add_norm(builder.add_conv("reduce", x, inner, groups=input_groups), "relu")
        if self.groups > 1:
            y = builder.add_node("shuffle", Shuffle(self.groups), y)
        y = builder.add_norm(builder.add_depthwise("depthwise", y, 3, self.stride))
        y = builder.add_norm(builder.add_conv("project", y, branch_channels, groups=self.groups))
        if self.stride == 1:
            return builder.add_activation(builder.add_node("skip", Add(), x, y), "relu")
        x = builder.add_node("shortcut", AveragePool(kernel=3, stride=self.stride, padding=builder.get_padding(3)), x)
        return builder.add_activation(builder.add_node("joined", Concat(), x, y), "relu")

    def scale_width(self, width: float, input_scale: float) -> Self:
        multiple = 4 * self.groups
        return replace(self, channels=max(3 * multiple, round_channels(self.channels * width, multiple)))


@dataclass(frozen=True)
class ShuffleV2(SizedBlock):
    """Transforms half of the channels and passes the rest through. With a stride, both branches read all channels."""

    stride: int = 1

    def build(self, builder: Builder, x: str) -> str:
        builder.require(self.channels % 2 == 0, "a ShuffleNet V2 unit needs an even number of channels")
        _require_same_width(builder, self.channels, self.stride, builder.get_channels(x))
        half = self.channels // 2
        if self.stride == 1:
            shortcut = builder.add_node("kept", Slice(0, half), x)
            x = builder.add_node("taken", Slice(half, 2 * half), x)
        else:
            shortcut = builder.add_norm(builder.add_depthwise("shortcut_depthwise", x, 3, self.stride))
            shortcut = builder.add_norm(builder.add_conv("shortcut", shortcut, half), "relu")
        x = builder.add_norm(builder.add_conv("reduce", x, half), "relu")
        x = builder.add_norm(builder.add_depthwise("depthwise", x, 3, self.stride))
        x = builder.add_norm(builder.add_conv("project", x, half), "relu")
        return builder.add_node("shuffle", Shuffle(2), builder.add_node("joined", Concat(), shortcut, x))


def _require_same_width(builder: Builder, channels: int, stride: int, input_width: int) -> None:
    builder.require(stride > 1 or channels == input_width, f"at stride 1, channels must equal the {input_width} inputs")

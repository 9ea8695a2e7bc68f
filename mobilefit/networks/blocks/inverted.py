"""The MobileNet blocks, which MnasNet and EfficientNet share."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

from mobilefit.networks.blocks.base import SizedBlock, add_squeeze_excite, round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import ActivationKind, Add

ExciteStyle = Literal["mobilenet_v3", "mnasnet"]


@dataclass(frozen=True)
class Separable(SizedBlock):
    """MobileNetV1's depthwise-separable convolution."""

    stride: int = 1

    def build(self, builder: Builder, x: str) -> str:
        x = builder.add_norm(builder.add_depthwise("depthwise", x, 3, self.stride), "relu6")
        return builder.add_norm(builder.add_conv("project", x, self.channels), "relu6")


@dataclass(frozen=True)
class _Inverted(SizedBlock):
    """An expansion, a spatial convolution, and a projection to a linear bottleneck."""

    expand: int | None = None
    """The expanded channel count, or None for no expansion."""
    kernel: int = 3
    stride: int = 1
    activation: ActivationKind = "relu"
    _: KW_ONLY
    skip: bool = True
    """Add a skip connection if the input and output shapes match."""

    def build(self, builder: Builder, x: str) -> str:
        y = builder.add_norm(builder.add_conv("project", self._add_expansion(builder, x), self.channels))
        if self.skip and self.stride == 1 and builder.get_channels(x) == self.channels:
            return builder.add_node("skip", Add(), x, y)
        return y

    def scale_width(self, width: float, input_scale: float) -> Self:
        expand = self.expand and round_channels(self.expand * input_scale)
        return replace(super().scale_width(width, input_scale), expand=expand)

    def _add_expansion(self, builder: Builder, x: str) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class InvertedResidual(_Inverted):
    """MobileNetV2's block, with MobileNetV3's optional squeeze-excite."""

    excite: bool = False
    excite_style: ExciteStyle = "mobilenet_v3"
    """MobileNetV3 squeezes to a quarter of the expanded width, with ReLU and a hard sigmoid. MnasNet and EfficientNet
    squeeze to a quarter of the block's input, with the block's activation and a sigmoid."""

    def _add_expansion(self, builder: Builder, x: str) -> str:
        input_channels = builder.get_channels(x)
        if self.expand:
            x = builder.add_norm(builder.add_conv("expand", x, self.expand), self.activation)
        x = builder.add_norm(builder.add_depthwise("depthwise", x, self.kernel, self.stride), self.activation)
        if not self.excite:
            return x
        if self.excite_style == "mnasnet":
            return add_squeeze_excite(builder, x, max(1, round(input_channels / 4)), self.activation, "sigmoid")
        return add_squeeze_excite(builder, x, round_channels(builder.get_channels(x) / 4), "relu", "hard_sigmoid")


@dataclass(frozen=True)
class FusedInverted(_Inverted):
    """MobileNetV4's early block, in which one standard convolution replaces the expansion and the depthwise layer."""

    def _add_expansion(self, builder: Builder, x: str) -> str:
        x = builder.add_conv("fused", x, self.expand or builder.get_channels(x), self.kernel, self.stride)
        return builder.add_norm(x, self.activation)


@dataclass(frozen=True)
class UniversalInverted(_Inverted):
    """MobileNetV4's block, with a depthwise layer before the expansion and one after. A kernel of 0 omits either."""

    first_kernel: int = 0

    def _add_expansion(self, builder: Builder, x: str) -> str:
        builder.require(self.stride == 1 or bool(self.kernel or self.first_kernel), "a stride needs a depthwise layer")
        if self.first_kernel:
            stride = 1 if self.kernel else self.stride
            x = builder.add_norm(builder.add_depthwise("first", x, self.first_kernel, stride))
        x = builder.add_norm(builder.add_conv("expand", x, self.expand or builder.get_channels(x)), self.activation)
        if self.kernel:
            x = builder.add_norm(builder.add_depthwise("depthwise", x, self.kernel, self.stride), self.activation)
        return x

"""Classifier heads, which map the last feature map to logits."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

from mobilefit.networks.blocks import ConvBlock, round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import ActivationKind, Dropout, GlobalPool


@dataclass(frozen=True)
class Head:
    """Global average pooling, then a classifier."""

    features: ConvBlock | None = None
    """A 1x1 convolution before pooling. Width multipliers below 1 do not scale it."""
    hidden: tuple[int, ActivationKind] | None = None
    """A dense layer after pooling. Width multipliers do not scale it."""
    dropout: float = 0.2
    _: KW_ONLY
    hidden_norm: bool = False
    """The hidden layer has a batch norm instead of a bias."""
    fixed_features: bool = False
    """Width multipliers above 1 do not scale `features` either."""

    def build(self, builder: Builder, x: str, classes: int) -> str:
        if self.features:
            x = self.features.build(builder, x)
        x = builder.add_node("pool", GlobalPool(), x)
        if self.hidden:
            channels, activation = self.hidden
            x = builder.add_conv("hidden", x, channels, bias=not self.hidden_norm)
            x = builder.add_norm(x, activation) if self.hidden_norm else builder.add_activation(x, activation)
        return builder.add_dense("classifier", builder.add_node("dropout", Dropout(self.dropout), x), classes)

    def scale_width(self, width: float) -> Self:
        if not self.features or width <= 1 or self.fixed_features:
            return self
        return replace(self, features=self.features.scale_width(width, 1))


@dataclass(frozen=True)
class DenseHead:
    """AlexNet's and VGG's two hidden layers. The first reads the whole feature map, so it grows with resolution."""

    channels: int = 4096
    dropout: float = 0.5
    dropout_first: bool = False
    """Apply dropout before each hidden layer, as AlexNet does, instead of after it."""

    def build(self, builder: Builder, x: str, classes: int) -> str:
        for layer_number in 1, 2:
            if self.dropout_first:
                x = builder.add_node(f"dropout{layer_number}", Dropout(self.dropout), x)
            x = builder.add_conv(f"hidden{layer_number}", x, self.channels, builder.get_height(x), padding=0, bias=True)
            x = builder.add_activation(x, "relu")
            if not self.dropout_first:
                x = builder.add_node(f"dropout{layer_number}", Dropout(self.dropout), x)
        return builder.add_dense("classifier", x, classes)

    def scale_width(self, width: float) -> Self:
        return replace(self, channels=round_channels(self.channels * width))


@dataclass(frozen=True)
class ConvHead:
    """SqueezeNet's head: a 1x1 convolution classifier, then global average pooling."""

    dropout: float = 0.5

    def build(self, builder: Builder, x: str, classes: int) -> str:
        x = builder.add_dense("classifier", builder.add_node("dropout", Dropout(self.dropout), x), classes)
        return builder.add_node("pool", GlobalPool(), builder.add_activation(x, "relu"))

    def scale_width(self, width: float) -> Self:
        return self

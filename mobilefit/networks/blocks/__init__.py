"""The blocks that architectures are composed of. Each adds its ops to a graph through a `Builder`."""

from mobilefit.networks.blocks.base import Block, SizedBlock, round_channels
from mobilefit.networks.blocks.inverted import FusedInverted, InvertedResidual, Separable, UniversalInverted
from mobilefit.networks.blocks.plain import AveragePoolBlock, ConvBlock, Fire, MaxPoolBlock
from mobilefit.networks.blocks.residual import Basic, Bottleneck
from mobilefit.networks.blocks.shufflenet import ShuffleV1, ShuffleV2

__all__ = [
    "AveragePoolBlock",
    "Basic",
    "Block",
    "Bottleneck",
    "ConvBlock",
    "Fire",
    "FusedInverted",
    "InvertedResidual",
    "MaxPoolBlock",
    "Separable",
    "ShuffleV1",
    "ShuffleV2",
    "SizedBlock",
    "UniversalInverted",
    "round_channels",
]

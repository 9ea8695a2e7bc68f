"""The MobileNets and their relatives, as in their papers' tables."""

from dataclasses import replace
from functools import partial

from mobilefit.networks.architecture import Architecture, Head
from mobilefit.networks.blocks import Block, ConvBlock, FusedInverted, Separable, UniversalInverted
from mobilefit.networks.blocks import InvertedResidual as IR

_SE = partial(IR, excite=True, excite_style="mnasnet")
_MB = partial(_SE, activation="swish")


def _UIB(channels: int, expand: int, first_kernel: int, kernel: int, stride: int = 1) -> UniversalInverted:
    return UniversalInverted(channels, expand, kernel, stride, first_kernel=first_kernel)


# fmt: off
V1 = Architecture(
    ConvBlock(32, "relu6", kernel=3, stride=2),
    (
        (Separable(64),),
        (Separable(128, stride=2), Separable(128)),
        (Separable(256, stride=2), Separable(256)),
        (Separable(512, stride=2), *[Separable(512)] * 5),
        (Separable(1024, stride=2), Separable(1024)),
    ),
    Head(),
)

# IR(channels, expand, kernel, stride, activation)
V2 = Architecture(
    ConvBlock(32, "relu6", kernel=3, stride=2),
    (
        (IR(16, None, 3, 1, "relu6"),),
        (IR(24,   96, 3, 2, "relu6"),   IR(24,  144, 3, 1, "relu6")),
        (IR(32,  144, 3, 2, "relu6"), *[IR(32,  192, 3, 1, "relu6")] * 2),
        (IR(64,  192, 3, 2, "relu6"), *[IR(64,  384, 3, 1, "relu6")] * 3),
        (IR(96,  384, 3, 1, "relu6"), *[IR(96,  576, 3, 1, "relu6")] * 2),
        (IR(160, 576, 3, 2, "relu6"), *[IR(160, 960, 3, 1, "relu6")] * 2),
        (IR(320, 960, 3, 1, "relu6"),),
    ),
    Head(features=ConvBlock(1280, "relu6")),
)

V3_LARGE = Architecture(
    ConvBlock(16, "hard_swish", kernel=3, stride=2),
    (
        (IR(16, None, 3, 1, "relu"),),
        (IR(24,   64, 3, 2, "relu"),                      IR(24,   72, 3, 1, "relu")),
        (IR(40,   72, 5, 2, "relu", excite=True),       *[IR(40,  120, 5, 1, "relu", excite=True)] * 2),
        (IR(80,  240, 3, 2, "hard_swish"),                IR(80,  200, 3, 1, "hard_swish"),
                                                        *[IR(80,  184, 3, 1, "hard_swish")] * 2),
        (IR(112, 480, 3, 1, "hard_swish", excite=True),   IR(112, 672, 3, 1, "hard_swish", excite=True)),
        (IR(160, 672, 5, 2, "hard_swish", excite=True), *[IR(160, 960, 5, 1, "hard_swish", excite=True)] * 2),
        (ConvBlock(960, "hard_swish"),),
    ),
    Head(hidden=(1280, "hard_swish")),
    fixed_stem_below=0.75,
)

V3_SMALL = Architecture(
    ConvBlock(16, "hard_swish", kernel=3, stride=2),
    (
        (IR(16, None, 3, 2, "relu", excite=True),),
        (IR(24,   72, 3, 2, "relu"),                      IR(24,  88, 3, 1, "relu")),
        (IR(40,   96, 5, 2, "hard_swish", excite=True), *[IR(40, 240, 5, 1, "hard_swish", excite=True)] * 2),
        (IR(48,  120, 5, 1, "hard_swish", excite=True),   IR(48, 144, 5, 1, "hard_swish", excite=True)),
        (IR(96,  288, 5, 2, "hard_swish", excite=True), *[IR(96, 576, 5, 1, "hard_swish", excite=True)] * 2),
        (ConvBlock(576, "hard_swish"),),
    ),
    Head(hidden=(1024, "hard_swish")),
    fixed_stem_below=0.75,
)

# _UIB(channels, expand, first_kernel, kernel, stride)
_V4_HEAD = Head(hidden=(1280, "relu"), hidden_norm=True)
V4_CONV_SMALL = Architecture(
    ConvBlock(32, kernel=3, stride=2),
    (
        (ConvBlock(32, kernel=3, stride=2), ConvBlock(32)),
        (ConvBlock(96, kernel=3, stride=2), ConvBlock(64)),
        (_UIB(96,  192, 5, 5, 2), *[_UIB(96, 192, 0, 3)] * 4, _UIB(96, 384, 3, 0)),
        (_UIB(128, 576, 3, 3, 2), _UIB(128, 512, 5, 5), _UIB(128, 512, 0, 5), _UIB(128, 384, 0, 5),
         *[_UIB(128, 512, 0, 3)] * 2),
        (ConvBlock(960),),
    ),
    _V4_HEAD,
    fixed_stem_below=1,
)

V4_CONV_MEDIUM = Architecture(
    ConvBlock(32, kernel=3, stride=2),
    (
        (FusedInverted(48, 128, stride=2),),
        (_UIB(80,  192, 3, 5, 2), _UIB(80, 160, 3, 3)),
        (_UIB(160, 480, 3, 5, 2), *[_UIB(160, 640, 3, 3)] * 2, _UIB(160, 640, 3, 5), _UIB(160, 640, 3, 3),
         _UIB(160, 640, 3, 0), _UIB(160, 320, 0, 0), _UIB(160, 640, 3, 0)),
        (_UIB(256, 960, 5, 5, 2), _UIB(256, 1024, 5, 5), *[_UIB(256, 1024, 3, 5)] * 2, _UIB(256, 1024, 0, 0),
         _UIB(256, 1024, 3, 0), _UIB(256, 512, 3, 5), _UIB(256, 1024, 5, 5), *[_UIB(256, 1024, 0, 0)] * 2,
         _UIB(256, 512, 5, 0)),
        (ConvBlock(960),),
    ),
    _V4_HEAD,
    fixed_stem_below=1,
)

V4_CONV_LARGE = Architecture(
    ConvBlock(24, kernel=3, stride=2),
    (
        (FusedInverted(48, 96, stride=2),),
        (_UIB(96,  192, 3, 5, 2), _UIB(96, 384, 3, 3)),
        (_UIB(192, 384, 3, 5, 2), *[_UIB(192, 768, 3, 3)] * 3, _UIB(192, 768, 3, 5), *[_UIB(192, 768, 5, 3)] * 5,
         _UIB(192, 768, 3, 0)),
        (_UIB(512, 768, 5, 5, 2), *[_UIB(512, 2048, 5, 5)] * 3, _UIB(512, 2048, 5, 0), _UIB(512, 2048, 5, 3),
         *[_UIB(512, 2048, 5, 0)] * 2, _UIB(512, 2048, 5, 3), _UIB(512, 2048, 5, 5), *[_UIB(512, 2048, 5, 0)] * 3),
        (ConvBlock(960),),
    ),
    _V4_HEAD,
    fixed_stem_below=1,
)

MNASNET_B1 = Architecture(
    ConvBlock(32, kernel=3, stride=2),
    (
        (IR(16, skip=False),),
        (IR(24,   48, 3, 2), *[IR(24,    72, 3)] * 2),
        (IR(40,   72, 5, 2), *[IR(40,   120, 5)] * 2),
        (IR(80,  240, 5, 2), *[IR(80,   480, 5)] * 2),
        (IR(96,  480, 3),      IR(96,   576, 3)),
        (IR(192, 576, 5, 2), *[IR(192, 1152, 5)] * 3),
        (IR(320, 1152, 3),),
    ),
    Head(ConvBlock(1280), fixed_features=True),
)

MNASNET_A1 = replace(
    MNASNET_B1,
    stages=(
        (IR(16, skip=False),),
        (IR(24,    96, 3, 2),    IR(24,  144, 3)),
        (_SE(40,   72, 5, 2), *[_SE(40,  120, 5)] * 2),
        (IR(80,   240, 3, 2),  *[IR(80,  480, 3)] * 3),
        (_SE(112, 480, 3),      _SE(112, 672, 3)),
        (_SE(160, 672, 5, 2), *[_SE(160, 960, 5)] * 2),
        (IR(320,  960, 3),),
    ),
)

EFFICIENTNET_B0 = Architecture(
    ConvBlock(32, "swish", kernel=3, stride=2),
    (
        (_MB(16),),
        (_MB(24,   96, 3, 2),   _MB(24,   144, 3)),
        (_MB(40,  144, 5, 2),   _MB(40,   240, 5)),
        (_MB(80,  240, 3, 2), *[_MB(80,   480, 3)] * 2),
        (_MB(112, 480, 5),    *[_MB(112,  672, 5)] * 2),
        (_MB(192, 672, 5, 2), *[_MB(192, 1152, 5)] * 3),
        (_MB(320, 1152, 3),),
    ),
    Head(ConvBlock(1280, "swish")),
)
# fmt: on


def to_tensorflow_variant(architecture: Architecture) -> Architecture:
    """Give `architecture` the SAME padding and batch norm epsilon that TensorFlow's weights require."""
    return replace(architecture, same_padding=True, epsilon=1e-3)


def to_minimalistic(architecture: Architecture) -> Architecture:
    """Remove squeeze-excite, hard-swish and 5x5 kernels from a V3 `architecture`. Only TensorFlow weights exist."""

    def simplify_block(block: Block) -> Block:
        if isinstance(block, IR):
            return replace(block, kernel=3, activation="relu", excite=False)
        assert isinstance(block, ConvBlock)
        return ConvBlock(block.channels, "relu")

    assert isinstance(architecture.head, Head) and architecture.head.hidden
    return replace(
        to_tensorflow_variant(architecture),
        stem=replace(architecture.stem, activation="relu"),
        stages=tuple(tuple(map(simplify_block, stage)) for stage in architecture.stages),
        head=Head(hidden=(architecture.head.hidden[0], "relu")),
    )

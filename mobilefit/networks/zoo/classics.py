"""AlexNet, VGG, SqueezeNet, the ResNets and the ShuffleNets, as torchvision and timm define them."""

import math
from dataclasses import replace
from functools import partial

from mobilefit.networks.architecture import Architecture, ConvHead, DenseHead, Head
from mobilefit.networks.blocks import Basic, Block, Bottleneck, ConvBlock, Fire, MaxPoolBlock, ShuffleV1, ShuffleV2

_Conv = partial(ConvBlock, kernel=3, norm=False)
_POOL = MaxPoolBlock(3, 2)
_CEIL_POOL = replace(_POOL, ceil_mode=True)
_PADDED_POOL = replace(_POOL, padding=1)

ALEXNET = Architecture(
    _Conv(64, kernel=11, stride=4, padding=2),
    ((_Conv(192, kernel=5), _POOL), (_Conv(384), _Conv(256), _Conv(256), _POOL)),
    DenseHead(dropout_first=True),
    stem_pool=_POOL,
)

SQUEEZENET_1_0 = Architecture(
    _Conv(96, kernel=7, stride=2, padding=0),
    (
        (Fire(128), Fire(128), Fire(256), _CEIL_POOL),
        (Fire(256), Fire(384), Fire(384), Fire(512), _CEIL_POOL),
        (Fire(512),),
    ),
    ConvHead(),
    stem_pool=_CEIL_POOL,
)

SQUEEZENET_1_1 = Architecture(
    _Conv(64, stride=2, padding=0),
    (
        (Fire(128), Fire(128), _CEIL_POOL),
        (Fire(256), Fire(256), _CEIL_POOL),
        (Fire(384), Fire(384), Fire(512), Fire(512)),
    ),
    ConvHead(),
    stem_pool=_CEIL_POOL,
)

VGG_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
RESNET_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_SHUFFLENET_DEPTHS = (4, 8, 4)


def build_vgg(layer_count: int, norm: bool) -> Architecture:
    conv = partial(ConvBlock, kernel=3, norm=norm, bias=True)
    first_stage, *later_stages = (
        (*[conv(channels)] * depth, MaxPoolBlock())
        for channels, depth in zip((64, 128, 256, 512, 512), VGG_DEPTHS[layer_count], strict=True)
    )
    return Architecture(conv(64), (first_stage[1:], *later_stages), DenseHead())


def build_resnet(layer_count: int, groups: int = 1, inner: int = 64, excite: bool = False) -> Architecture:
    """Build ResNet-`layer_count`. `groups` and `inner`, the first bottleneck width, give ResNeXt; `excite` adds SE."""

    def create_block(stage: int, block_index: int) -> Block:
        stride = 2 if stage and not block_index else 1
        if layer_count < 50:
            return Basic(64 << stage, stride, excite=excite)
        return Bottleneck(256 << stage, stride, inner=inner << stage, groups=groups, excite=excite)

    depths = enumerate(RESNET_DEPTHS[layer_count])
    stages = tuple(tuple(create_block(stage, block_index) for block_index in range(depth)) for stage, depth in depths)
    return Architecture(ConvBlock(64, kernel=7, stride=2), stages, Head(dropout=0), stem_pool=_PADDED_POOL)


def build_shufflenet_v1() -> Architecture:
    """Three groups, the configuration that the paper uses in its comparisons."""
    stages = (
        (ShuffleV1(240 << stage, stride=2, grouped_input=stage > 0), *[ShuffleV1(240 << stage)] * (depth - 1))
        for stage, depth in enumerate(_SHUFFLENET_DEPTHS)
    )
    return _build_shufflenet(tuple(stages), None)


def build_shufflenet_v2(channels: int = 116, features: int = 1024) -> Architecture:
    stages = (
        (ShuffleV2(channels << stage, stride=2), *[ShuffleV2(channels << stage)] * (depth - 1))
        for stage, depth in enumerate(_SHUFFLENET_DEPTHS)
    )
    return _build_shufflenet(tuple(stages), ConvBlock(features))


def _build_shufflenet(stages: tuple[tuple[Block, ...], ...], features: ConvBlock | None) -> Architecture:
    stem, head = ConvBlock(24, kernel=3, stride=2), Head(features, dropout=0, fixed_features=True)
    return Architecture(stem, stages, head, fixed_stem_below=math.inf, stem_pool=_PADDED_POOL)

"""The zoo's networks and their pretrained checkpoints, as timm's and torchvision's configs list them."""

from dataclasses import replace

from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.zoo import classics, key_names, mobilenets
from mobilefit.networks.zoo.classics import build_resnet, build_shufflenet_v2
from mobilefit.networks.zoo.entry import IMAGENET_PREPROCESS, TimmCheckpoint, TimmSpec, TorchvisionSpec, ZooEntry
from mobilefit.networks.zoo.entry import TorchvisionCheckpoint as File

_CROP_95 = replace(IMAGENET_PREPROCESS, crop_pct=0.95)
_TORCHVISION = replace(IMAGENET_PREPROCESS, interpolation="bilinear")
_INCEPTION = replace(IMAGENET_PREPROCESS, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
_TENSORFLOW = replace(_INCEPTION, interpolation="bilinear")
_UNIT_RANGE = Preprocess(224, 0.875, "bilinear", (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
_TV_TAGS = {"tv_in1k": _TORCHVISION}
_A1_TAGS = {"a1_in1k": _CROP_95} | _TV_TAGS
_A1H_TAGS = {"a1h_in1k": _CROP_95} | _TV_TAGS
_MOBILENET_V2_FILES = File("mobilenet_v2-7ebf99e0", 232), File("mobilenet_v2-b0353104")
_EFFICIENTNET_FILES = (File("efficientnet_b0_rwightman-7f5810bc", interpolation="bicubic"),)
_MNASNET_FILES = (
    File("mnasnet1.0_top1_73.512-f206786ef8"),
    File("mnasnet0.5_top1_67.823-3ffadce67e", width=0.5),
    File("mnasnet0_75-7090bc5f", 232, width=0.75),
    File("mnasnet1_3-a4c69d6f", 232, width=1.3),
)
_SHUFFLENET_V2_FILES = (
    File("shufflenetv2_x1-5666bf0f80"),
    File("shufflenetv2_x0.5-f707e7126e", width=0.5),
    File("shufflenetv2_x1_5-3c479a10", 232, width=1.5),
    File("shufflenetv2_x2_0-8be3c8ee", 232, width=2),
)


def _create_entry(
    architecture: Architecture, *pretrained: TimmCheckpoint, torchvision: TorchvisionSpec | None = None
) -> ZooEntry:
    timm = TimmSpec(pretrained[0].timm_model.removesuffix("_100"), key_names.map_timm_mobilenet)
    return ZooEntry(architecture, timm, pretrained, torchvision)


def _create_resnet(
    name: str, architecture: Architecture, tags: dict[str, Preprocess], v1_digest: str = "", v2_digest: str = ""
) -> dict[str, ZooEntry]:
    """The digests are those of torchvision's IMAGENET1K_V1 and IMAGENET1K_V2 checkpoints."""
    pretrained = tuple(TimmCheckpoint(name, tag, preprocess) for tag, preprocess in tags.items())
    files = tuple(File(f"{name}-{digest}", side) for digest, side in ((v2_digest, 232), (v1_digest, 256)) if digest)
    torchvision = TorchvisionSpec(key_names.map_resnet, files) if files else None
    return {name: ZooEntry(architecture, TimmSpec(name, key_names.map_resnet), pretrained, torchvision)}


def _create_vgg(layer_count: int, norm: bool, digest: str) -> dict[str, ZooEntry]:
    name = f"vgg{layer_count}{'_bn' if norm else ''}"
    entry = _create_classic(classics.build_vgg(layer_count, norm), key_names.map_sequential, f"{name}-{digest}")
    pretrained = (TimmCheckpoint(name, "tv_in1k", _TORCHVISION),)
    return {name: replace(entry, timm=TimmSpec(name, key_names.map_timm_vgg), pretrained=pretrained)}


def _create_v3_spec(*files: File) -> TorchvisionSpec:
    return TorchvisionSpec(key_names.map_torchvision_mobilenet_v3, files, epsilon=1e-3)


def _create_classic(architecture: Architecture, key_mapper: key_names.KeyMapper, file_name: str) -> ZooEntry:
    return ZooEntry(architecture, torchvision=TorchvisionSpec(key_mapper, (File(file_name),)))


MOBILENETS = {
    "mobilenet_v1": _create_entry(mobilenets.V1, TimmCheckpoint("mobilenetv1_100", "ra4_e3600_r224_in1k", _INCEPTION)),
    "mobilenet_v2": _create_entry(
        mobilenets.V2,
        TimmCheckpoint("mobilenetv2_100", "ra_in1k", IMAGENET_PREPROCESS, digest="55ea4fb3a96010b9"),
        TimmCheckpoint("mobilenetv2_050", "lamb_in1k", IMAGENET_PREPROCESS, width=0.5),
        TimmCheckpoint("mobilenetv2_140", "ra_in1k", IMAGENET_PREPROCESS, width=1.4),
        torchvision=TorchvisionSpec(key_names.map_torchvision_mobilenet_v2, _MOBILENET_V2_FILES),
    ),
    "mobilenet_v3_large": _create_entry(
        mobilenets.V3_LARGE,
        TimmCheckpoint("mobilenetv3_large_100", "ra_in1k", IMAGENET_PREPROCESS, digest="f425af34cc1cead2"),
        TimmCheckpoint("mobilenetv3_large_100", "ra4_e3600_r224_in1k", replace(_INCEPTION, crop_pct=0.95)),
        TimmCheckpoint("mobilenetv3_large_100", "miil_in21k_ft_in1k", _UNIT_RANGE),
        torchvision=_create_v3_spec(File("mobilenet_v3_large-5c1a4163", 232), File("mobilenet_v3_large-8738ca79")),
    ),
    "mobilenet_v3_small": _create_entry(
        mobilenets.V3_SMALL,
        TimmCheckpoint("mobilenetv3_small_100", "lamb_in1k", IMAGENET_PREPROCESS, digest="46d2c063b1812588"),
        TimmCheckpoint("mobilenetv3_small_075", "lamb_in1k", IMAGENET_PREPROCESS, width=0.75),
        TimmCheckpoint("mobilenetv3_small_050", "lamb_in1k", IMAGENET_PREPROCESS, width=0.5),
        torchvision=_create_v3_spec(File("mobilenet_v3_small-047dcff4")),
    ),
    "mobilenet_v3_large_minimalistic": _create_entry(
        mobilenets.to_minimalistic(mobilenets.V3_LARGE),
        TimmCheckpoint("tf_mobilenetv3_large_minimal_100", "in1k", _TENSORFLOW),
    ),
    "mobilenet_v3_small_minimalistic": _create_entry(
        mobilenets.to_minimalistic(mobilenets.V3_SMALL),
        TimmCheckpoint("tf_mobilenetv3_small_minimal_100", "in1k", _TENSORFLOW),
    ),
}
"""MobileNet V1 to V3, from which a general latency table is sampled."""

ZOO = MOBILENETS | {
    "tf_mobilenet_v3_large": _create_entry(
        mobilenets.to_tensorflow_variant(mobilenets.V3_LARGE),
        TimmCheckpoint("tf_mobilenetv3_large_100", "in1k", _TENSORFLOW),
        TimmCheckpoint("tf_mobilenetv3_large_075", "in1k", _TENSORFLOW, width=0.75),
    ),
    "tf_mobilenet_v3_small": _create_entry(
        mobilenets.to_tensorflow_variant(mobilenets.V3_SMALL),
        TimmCheckpoint("tf_mobilenetv3_small_100", "in1k", _TENSORFLOW),
        TimmCheckpoint("tf_mobilenetv3_small_075", "in1k", _TENSORFLOW, width=0.75),
    ),
    "mobilenet_v4_conv_small": _create_entry(
        mobilenets.V4_CONV_SMALL,
        TimmCheckpoint("mobilenetv4_conv_small", "e2400_r224_in1k", IMAGENET_PREPROCESS),
        TimmCheckpoint("mobilenetv4_conv_small_050", "e3000_r224_in1k", _INCEPTION, width=0.5),
    ),
    "mobilenet_v4_conv_medium": _create_entry(
        mobilenets.V4_CONV_MEDIUM,
        TimmCheckpoint("mobilenetv4_conv_medium", "e500_r224_in1k", _CROP_95),
        TimmCheckpoint("mobilenetv4_conv_medium", "e500_r256_in1k", replace(_CROP_95, size=256)),
    ),
    "mobilenet_v4_conv_large": _create_entry(
        mobilenets.V4_CONV_LARGE,
        TimmCheckpoint("mobilenetv4_conv_large", "e500_r256_in1k", replace(_CROP_95, size=256)),
        TimmCheckpoint("mobilenetv4_conv_large", "e600_r384_in1k", replace(_CROP_95, size=384)),
    ),
    "mnasnet_a1": _create_entry(
        mobilenets.MNASNET_A1,
        TimmCheckpoint("semnasnet_100", "rmsp_in1k", IMAGENET_PREPROCESS),
        TimmCheckpoint("semnasnet_075", "rmsp_in1k", IMAGENET_PREPROCESS, width=0.75),
    ),
    "mnasnet_b1": _create_entry(
        mobilenets.MNASNET_B1,
        TimmCheckpoint("mnasnet_100", "rmsp_in1k", IMAGENET_PREPROCESS),
        torchvision=TorchvisionSpec(key_names.map_torchvision_mnasnet, _MNASNET_FILES),
    ),
    "efficientnet_b0": _create_entry(
        mobilenets.EFFICIENTNET_B0,
        TimmCheckpoint("efficientnet_b0", "ra_in1k", IMAGENET_PREPROCESS),
        torchvision=TorchvisionSpec(key_names.map_torchvision_efficientnet, _EFFICIENTNET_FILES),
    ),
    "shufflenet_v1": ZooEntry(classics.build_shufflenet_v1()),
    "shufflenet_v2": ZooEntry(
        build_shufflenet_v2(),
        torchvision=TorchvisionSpec(key_names.map_shufflenet_v2, _SHUFFLENET_V2_FILES),
        widths={0.5: build_shufflenet_v2(48), 1.5: build_shufflenet_v2(176), 2: build_shufflenet_v2(244, 2048)},
    ),
    "squeezenet1_0": _create_classic(classics.SQUEEZENET_1_0, key_names.map_squeezenet, "squeezenet1_0-b66bff10"),
    "squeezenet1_1": _create_classic(classics.SQUEEZENET_1_1, key_names.map_squeezenet, "squeezenet1_1-b8a52dc0"),
    **_create_resnet("resnet18", build_resnet(18), _A1_TAGS, "f37072fd"),
    **_create_resnet("resnet34", build_resnet(34), _A1_TAGS, "b627a593"),
    **_create_resnet("resnet50", build_resnet(50), _A1_TAGS, "0676ba61", "11ad3fa6"),
    **_create_resnet("resnet101", build_resnet(101), _A1H_TAGS, "63fe2227", "cd907fc2"),
    **_create_resnet("resnet152", build_resnet(152), _A1H_TAGS, "394f9c45", "f82ba261"),
    **_create_resnet("resnext50_32x4d", build_resnet(50, groups=32, inner=128), _A1H_TAGS, "7cdf4587", "1a0047aa"),
    **_create_resnet("resnext101_32x8d", build_resnet(101, groups=32, inner=256), _TV_TAGS, "8ba56ff5", "110c445d"),
    **_create_resnet("seresnet18", build_resnet(18, excite=True), {}),
    **_create_resnet("seresnet50", build_resnet(50, excite=True), {"a1_in1k": _CROP_95}),
    **_create_resnet("seresnext50_32x4d", build_resnet(50, 32, 128, excite=True), {"racm_in1k": IMAGENET_PREPROCESS}),
    "alexnet": _create_classic(classics.ALEXNET, key_names.map_sequential, "alexnet-owt-7be5be79"),
    **_create_vgg(11, False, "8a719046"),
    **_create_vgg(11, True, "6002323d"),
    **_create_vgg(13, False, "19584684"),
    **_create_vgg(13, True, "abd245e5"),
    **_create_vgg(16, False, "397923af"),
    **_create_vgg(16, True, "6c64b313"),
    **_create_vgg(19, False, "dcbb9e9d"),
    **_create_vgg(19, True, "c79401a0"),
}

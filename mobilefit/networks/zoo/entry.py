"""The description of one zoo network and its checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mobilefit.data.preprocess import Preprocess
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.zoo.key_names import KeyMapper

IMAGENET_PREPROCESS = Preprocess(224, 0.875, "bicubic", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class TimmCheckpoint:
    """One of timm's ImageNet checkpoints on the Hugging Face Hub."""

    timm_model: str
    tag: str
    preprocess: Preprocess
    width: float = 1.0
    digest: str | None = None
    """A prefix of the file's SHA-256, which identifies a copy that has no config.json."""

    @property
    def repository(self) -> str:
        return f"timm/{self.timm_model}.{self.tag}"


@dataclass(frozen=True)
class TorchvisionCheckpoint:
    """One of torchvision's ImageNet checkpoints. Its name ends in a prefix of its SHA-256."""

    name: str
    short_side: int = 256
    width: float = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    @property
    def url(self) -> str:
        return f"https://download.pytorch.org/models/{self.name}.pth"

    @property
    def preprocess(self) -> Preprocess:
        crop_pct = IMAGENET_PREPROCESS.size / self.short_side
        return replace(IMAGENET_PREPROCESS, crop_pct=crop_pct, interpolation=self.interpolation)

    def has_digest(self, sha256: str) -> bool:
        return sha256.startswith(self.name.rpartition("-")[2])


@dataclass(frozen=True)
class TorchvisionSpec:
    """A network's state dict keys and checkpoints in torchvision."""

    key_names: KeyMapper
    files: tuple[TorchvisionCheckpoint, ...] = ()
    epsilon: float = 1e-5
    """The batch norm epsilon, which a state dict does not store."""


@dataclass(frozen=True)
class TimmSpec:
    """A network's name and state dict keys in timm."""

    name: str
    """Without a width suffix such as `_100`."""
    key_names: KeyMapper


@dataclass(frozen=True)
class ZooEntry:
    architecture: Architecture
    timm: TimmSpec | None = None
    pretrained: tuple[TimmCheckpoint, ...] = ()
    """The first checkpoint of each width is the default."""
    torchvision: TorchvisionSpec | None = None
    widths: Mapping[float, Architecture] = field(default_factory=dict)
    """Published variants that the width multiplier's rounding does not reproduce."""

    @property
    def preprocess(self) -> Preprocess:
        return self.pretrained[0].preprocess if self.pretrained else IMAGENET_PREPROCESS

    @property
    def torchvision_files(self) -> tuple[TorchvisionCheckpoint, ...]:
        return self.torchvision.files if self.torchvision else ()

    def get_architecture(self, width: float) -> Architecture:
        return self.widths.get(width) or self.architecture.scale_width(width)

"""The MODEL argument of the commands and the API."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

    from mobilefit.networks.architecture import Architecture

type ModelSource = str | Path | Architecture | torch.nn.Module
OPTION_SEPARATOR = r"(,[a-z][a-z_-]*=)"
"""Matches the start of each option in a CLI argument such as `mobilenet_v2,width=0.5`."""
ChannelOrder = Literal["rgb", "bgr"]
OutputKind = Literal["classes", "binary", "multi-label", "regression", "embedding"]


@dataclass(frozen=True)
class Model:
    """A zoo name, `hf:owner/name`, a path, an architecture or a torch module, with its loading options."""

    name: ModelSource = "mobilenet_v3_large"
    width: float = 1.0
    resolution: int | None = None
    weights: str | Path | None = None
    """A tag from `mobilefit models`, `hf:owner/name`, a timm or torchvision state dict, or "none" (random)."""
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    labels: str | Path | Sequence[str] | None = None
    """The class names in output order, or a text file with one per line."""
    crop_pct: float | None = None
    """The fraction of an image's shorter side that the center crop keeps."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    channel_order: ChannelOrder | None = None
    """The order that the source model takes, which is also that of `mean` and `std`. Written files always take RGB."""
    output_kind: OutputKind | None = None
    """What the outputs are, where the model's last op, metadata and labels do not show it, or suggest another kind."""
    threshold: float | None = None
    """The probability above which a binary or multi-label output is positive. By default the stored one, or 0.5."""

    @property
    def path(self) -> Path | None:
        """The existing file or directory that `name` refers to, or None."""
        path = Path(self.name).expanduser() if isinstance(self.name, str | Path) else None
        return path if path and path.exists() else None

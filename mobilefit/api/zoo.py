"""The `models` function."""

from dataclasses import dataclass

from mobilefit.api.validation import validate_arguments
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import DETECTORS, ZOO


@dataclass(frozen=True)
class ZooModel:
    name: str
    macs: int
    params: int
    weights: dict[str, str]
    """The options that select each pretrained checkpoint, and its repository on the Hugging Face Hub."""
    torchvision_files: dict[str, float]
    """The URL and width multiplier of each of torchvision's checkpoints. Download one, and pass it as `weights`."""


@validate_arguments
def models() -> tuple[ZooModel, ...]:
    """List the zoo at width 1 and 224 pixels. Detectors are at 320, with a COCO head and their backbone's weights."""
    graphs = {name: entry.architecture.build() for name, entry in ZOO.items()}
    graphs |= {name: load_network(Model(name), shapes_only=True).graph for name in DETECTORS}
    entries = ZOO | {name: ZOO[detector.backbone] for name, detector in DETECTORS.items()}
    return tuple(
        ZooModel(
            name,
            graph.macs,
            graph.params,
            {f"--width {hub.width:g} --weights {hub.tag}": hub.repository for hub in entries[name].pretrained},
            {file.url: file.width for file in entries[name].torchvision_files},
        )
        for name, graph in graphs.items()
    )

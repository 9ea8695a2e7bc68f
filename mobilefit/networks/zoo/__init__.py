"""The built-in architectures and their pretrained checkpoints."""

from mobilefit.networks.zoo.entry import TimmCheckpoint, ZooEntry
from mobilefit.networks.zoo.registry import MOBILENETS, ZOO
from mobilefit.networks.zoo.ssdlite import DETECTORS

ZOO_NAMES = (*ZOO, *DETECTORS)

__all__ = ["DETECTORS", "MOBILENETS", "ZOO", "ZOO_NAMES", "TimmCheckpoint", "ZooEntry"]

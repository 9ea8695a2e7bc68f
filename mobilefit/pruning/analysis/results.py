"""Results of the channel analysis. This module does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerAnalysis:
    """Statistics of one layer's output. A metric is None if it does not apply or has too few samples."""

    layer: str
    block: str
    kind: str
    activation: str | None
    width: int
    dead_channels: int
    """The number of channels that are constant over all positions and images."""
    correlation: float | None
    """The mean absolute pairwise correlation of the non-constant channels."""
    effective_rank: float | None
    """exp(entropy) of the eigenvalues of their correlation matrix. It equals their count if they are uncorrelated."""
    survives_projection: float | None
    """For a 1x1 convolution that reduces the width: the cross-validated R squared of its input given its output."""
    survives_activation: float | None
    """The same for the activation's input."""
    would_survive_relu: float | None
    """The same for a hypothetical ReLU after a linear projection."""


@dataclass(frozen=True)
class Analysis:
    images: int
    layers: tuple[LayerAnalysis, ...]

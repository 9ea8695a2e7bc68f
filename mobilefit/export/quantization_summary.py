"""The quantizer's summary, for the manifest and the report."""

from dataclasses import dataclass

from mobilefit.encoding import stored_as


@stored_as("LayerError", "layer share")
@dataclass(frozen=True)
class LayerError:
    layer: str
    share: float
    """The layer's percentage of the KL divergence from the float model. The name is a JSON key."""


@stored_as("QuantizationSummary", "calibration stages worst_layers float_layers")
@dataclass(frozen=True)
class QuantizationSummary:
    calibration: str
    """A description of the calibration images."""
    stages: tuple[str, ...]
    """The stages that produced the file, in order."""
    worst_layers: tuple[LayerError, ...]
    float_layers: tuple[str, ...] = ()
    """The mixed-precision fallback. Empty for a full-integer file."""

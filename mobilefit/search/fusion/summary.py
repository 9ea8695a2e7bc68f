"""Results of the fusion search. Their field names are keys of the report format."""

from dataclasses import dataclass

from mobilefit.encoding import stored_as
from mobilefit.tasks.metrics import Interval


@dataclass(frozen=True)
class TapSummary:
    name: str
    channels: int
    macs: int
    """The extractor's MACs up to this tap."""


@dataclass(frozen=True)
class ModalitySummary:
    modality: str
    kind: str
    extractor: str
    taps: tuple[TapSummary, ...]
    columns: tuple[str, ...] = ()
    """Of the table. Empty in a report from a release that did not record them."""


@dataclass(frozen=True)
class LayerSummary:
    taps: tuple[str, ...]
    """One tap name per modality."""
    activation: str
    width: int


@dataclass(frozen=True)
class FusionCandidate:
    """A briefly trained architecture. Its metrics are from the selection split, and never reported as accuracy."""

    layers: tuple[LayerSummary, ...]
    macs: int
    predicted_ms: float | None
    loss: float
    score: float
    finalist: bool
    chosen: bool


@stored_as("Baseline", "name top1 top1_interval")
@dataclass(frozen=True)
class Baseline:
    """A float baseline, evaluated on the validation set."""

    name: str
    top1: float
    top1_interval: Interval


@dataclass(frozen=True)
class FusionSummary:
    sources: tuple[ModalitySummary, ...]
    layers: tuple[LayerSummary, ...]
    baselines: tuple[Baseline, ...]
    candidates: tuple[FusionCandidate, ...]
    """In training order."""
    designs: float
    """The size of the search space."""
    choosing_samples: int

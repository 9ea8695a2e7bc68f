"""Records of search, NetAdapt and fine-tuning. Their field names are keys of the report format."""

from dataclasses import dataclass
from typing import Literal

from mobilefit.encoding import stored_as
from mobilefit.tasks.metrics import Interval

ChangeKind = Literal["parent", "resolution", "block", "kernel", "excite", "activation", "width"]


@stored_as("Change", "kind layer before after")
@dataclass(frozen=True)
class ArchitectureChange:
    """One edit that the search selected."""

    kind: ChangeKind
    layer: str
    """A block or layer name. Empty for the kinds "parent" and "resolution"."""
    before: str
    after: str


@stored_as("WidthChange", "layer before after")
@dataclass(frozen=True)
class WidthChange:
    layer: str
    before: int
    after: int


@stored_as("PruningStep", "change predicted_ms macs divergence")
@dataclass(frozen=True)
class PruningStep:
    """One accepted NetAdapt proposal."""

    change: WidthChange
    predicted_ms: float
    macs: int
    divergence: float | None = None
    """From the parent's predictions on the selection split. Measured only after a weight reconstruction."""


@stored_as(
    "Tried",
    "stage parent resolution macs params predicted_ms score score_interval on_front chosen loss? predicted_loss? drop?",
)
@dataclass(frozen=True)
class CandidateRecord:
    """A candidate's metrics on the selection split, which are never reported as its accuracy."""

    stage: Literal["search", "netadapt", "fine-tuning"]
    parent: str
    resolution: int
    macs: int
    params: int
    predicted_ms: float
    score: float
    """In percent: top-1 or mAP@0.5 where the images have labels, else agreement with the original."""
    score_interval: Interval
    on_front: bool
    """Pareto-optimal in latency and score among the candidates of its stage."""
    chosen: bool
    loss: float | None = None
    """The criterion that ranks candidates of one latency. It and the following are None in older reports."""
    predicted_loss: float | None = None
    """After fine-tuning. It ranks candidates that are not trained yet."""
    drop: float | None = None
    """In points. Without a latency budget, it is the criterion that selects the latency."""


@dataclass(frozen=True)
class SearchSummary:
    changes: tuple[ArchitectureChange, ...]
    tried: tuple[CandidateRecord, ...]
    score_kind: str
    """The task's `metric_key`, or "agreement"."""
    choosing_images: int
    original_score: float
    """The float original's score on the selection split, which has `choosing_images` images."""
    epochs: float
    """The length of the subsequent fine-tuning."""
    cut_short: bool
    """The time limit ended a stage early."""
    rejected_count: int = 0
    """The number of faster networks that failed validation."""

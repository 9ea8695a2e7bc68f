"""The result of `fit` and `fuse`. The field names are the keys of report.json."""

from dataclasses import dataclass
from typing import Literal

from mobilefit.errors import ConstraintsNotMet
from mobilefit.export.accuracy import Accuracy, MeanAp, NamedAccuracy
from mobilefit.export.quantization_summary import QuantizationSummary
from mobilefit.profilers.latency import Latency, LatencySource
from mobilefit.profilers.latency_sources import BudgetVerdict
from mobilefit.pruning.history import PruningStep, SearchSummary, WidthChange
from mobilefit.search.fusion.summary import FusionSummary
from mobilefit.tasks.error_analysis import ErrorAnalysis
from mobilefit.tasks.metrics import Interval

FORMAT_VERSION = 1

Role = Literal["original", "unpruned", "fitted"]


@dataclass(frozen=True)
class BlockCost:
    stage: str
    block: str
    shape: tuple[int, ...]
    """The output shape, as (channels, height, width)."""
    macs: int
    params: int
    latency_ms: float | None
    """Never measured. `cost_source` or `latency_source` names its source."""
    cycles: int | None = None
    """This and the peak SRAM use are Vela's estimates, for an NPU target."""
    sram_bytes: int | None = None


@dataclass(frozen=True)
class ModelMetrics:
    """One written file on one target."""

    role: Role
    """The float parent, the parent in the target's precision, or the pruned model to deploy.

    For a fusion: the float network, the network with unpruned extractors, or the model to deploy.
    """
    precision: str
    macs: int
    params: int
    size_bytes: int
    latency: Latency | None
    top1: float | None
    """None without labels, for a detector, and for "unpruned", which is built only to be timed."""
    top1_interval: Interval | None
    blocks: tuple[BlockCost, ...]
    name: str | None = None
    """The name of the parent network. None means `FitResult.model`."""
    resolution: int | None = None
    """None means `FitResult.resolution`."""
    peak_activation_bytes: int | None = None
    """The maximum of live activations, with ops in file order and no in-place buffer reuse."""
    predicted: Latency | None = None
    """The cost model's prediction, even if `latency` was measured."""
    map: MeanAp | None = None
    balanced_accuracy: float | None = None


@dataclass(frozen=True)
class TargetResult:
    target: str
    format: str
    precision: str
    file: str | None
    """Relative to the output directory. None if the model failed and was not written."""
    failure: str | None
    budget_ms: float | None
    """None if the objective was the fastest model within `max_drop`."""
    budget_verdict: BudgetVerdict | None
    speedup: float | None
    """The "unpruned" latency over the "fitted" latency. Only a fusion may have none."""
    cost_source: LatencySource | None
    """The source of the latencies that guided pruning, and of those in `steps` and the blocks."""
    accuracy: Accuracy | NamedAccuracy
    """The "fitted" model compared with the "original"."""
    models: tuple[ModelMetrics, ...]
    widths: tuple[WidthChange, ...]
    """Every prunable layer, changed or not."""
    steps: tuple[PruningStep, ...]
    quantization: QuantizationSummary | None
    notes: tuple[str, ...] = ()
    """The basis of the latencies, and the checks that ran on the device."""
    search: SearchSummary | None = None
    by_class: ErrorAnalysis | None = None
    fusion: FusionSummary | None = None


@dataclass(frozen=True)
class DataSummary:
    folder: str
    classes: int
    train_images: int
    val_images: int
    skipped_images: int
    split: str
    new_head: bool
    fingerprint: str | None = None
    """A content hash that identifies the dataset independently of its path."""
    skipped_boxes: int = 0


@dataclass(frozen=True)
class FitResult:
    model: str
    resolution: int | None
    """None for a fusion."""
    data: DataSummary
    targets: tuple[TargetResult, ...]
    command: str
    seed: int
    versions: dict[str, str]
    seconds: float
    format_version: int = FORMAT_VERSION


class FitFailed(ConstraintsNotMet):
    """A target missed its budget or accuracy limit. The report and the other targets' files are written."""

    def __init__(self, message: str, result: FitResult) -> None:
        super().__init__(message)
        self.result = result

"""The result of `report`. The field names are the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from mobilefit.export.accuracy import decode_metrics
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.latency_sources import BudgetVerdict
from mobilefit.reports.privacy import DEFAULT_REPORT_OPTIONS, ReportOptions
from mobilefit.reports.schema import BlockCost, FitResult, Role
from mobilefit.tasks.classification.metrics import TOP1
from mobilefit.tasks.classification.recall import BALANCED_ACCURACY
from mobilefit.tasks.detection.metrics import COCO_MAP, MAP50
from mobilefit.tasks.metrics import Interval, Metric

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Score:
    top1: float | None
    """None for a detector. The interval is then that of `map50`."""
    interval: Interval
    count: int
    images: str
    """Identifies the validation set. Only scores on the same set are ranked against each other."""
    original_top1: float | None = None
    """The top-1 of the source float network, on the same validation set."""
    map50: float | None = None
    map: float | None = None
    original_map50: float | None = None
    balanced_accuracy: float | None = None

    @staticmethod
    def from_metrics(
        metrics: Sequence[Metric], float_metrics: Sequence[Metric], count: int, images: str
    ) -> Score | None:
        """None unless `metrics`, on `count` samples of the set `images`, has a primary metric with an interval."""
        if not (metrics and metrics[0].interval):
            return None
        values, float_values = ({metric.name: metric.value for metric in group} for group in (metrics, float_metrics))
        precisions = values.get(MAP50), values.get(COCO_MAP), float_values.get(MAP50)
        score = Score(
            values.get(TOP1),
            metrics[0].interval,
            count,
            images,
            float_values.get(TOP1),
            *precisions,
            values.get(BALANCED_ACCURACY),
        )
        if score.primary_metric == metrics[0]:
            return score
        return NamedScore(**vars(score), named_metric=metrics[0], named_original=float_values.get(metrics[0].name))

    @property
    def primary_metric(self) -> Metric:
        name, value = (MAP50, self.map50 or 0.0) if self.top1 is None else (TOP1, self.top1)
        return Metric(name, value, self.interval)

    @property
    def secondary_metrics(self) -> tuple[Metric, ...]:
        values = {COCO_MAP: self.map, BALANCED_ACCURACY: self.balanced_accuracy}
        return tuple(Metric(name, value) for name, value in values.items() if value is not None)

    @property
    def value(self) -> float:
        return self.primary_metric.value

    @property
    def original_value(self) -> float | None:
        return self.original_map50 if self.original_top1 is None else self.original_top1


@dataclass(frozen=True, kw_only=True)
class NamedScore(Score):
    """Stores by name a metric that has no key of its own."""

    named_metric: Metric
    named_original: float | None

    @property
    def primary_metric(self) -> Metric:
        return self.named_metric

    @property
    def original_value(self) -> float | None:
        return self.named_original


@dataclass(frozen=True)
class ComparisonRow:
    """One model, in one format and precision, on one target. Unknown values are None."""

    model: str
    origin: str
    """The run directory, file path or zoo name, as given."""
    target: str
    format: str
    precision: str
    role: Role | None = None
    resolution: int | None = None
    macs: int | None = None
    params: int | None = None
    size_bytes: int | None = None
    peak_activation_bytes: int | None = None
    latency: Latency | None = None
    predicted: Latency | None = None
    score: Score | NamedScore | None = None
    file: str | None = None
    command: str | None = None
    """The command that exports the model, if it has no file yet."""
    failure: str | None = None
    remark: str | None = None
    blocks: tuple[BlockCost, ...] = ()
    """Empty for a run's models, whose blocks are in its `FitResult`."""
    latency_notes: tuple[str, ...] = ()
    """The basis and the error of a latency that was not measured."""

    @property
    def title(self) -> str:
        return f"{self.model}, {self.role}" if self.role else self.model

    @property
    def is_deployable(self) -> bool:
        """False for a failed row, and for a run's original and unpruned baselines."""
        return not self.failure and self.role in (None, "fitted")


@dataclass(frozen=True)
class Recommendation:
    """The selected row for one target."""

    target: str
    row: int | None
    """An index into `Comparison.rows`. Rendered row numbers are 1-based."""
    kind: Literal["recommended", "fastest", "none"]
    """Only "recommended" is ranked by accuracy and is within the budget."""
    reason: str
    budget_verdict: BudgetVerdict | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class StoredRun:
    origin: str
    result: FitResult


@dataclass(frozen=True)
class Comparison:
    picks: tuple[Recommendation, ...]
    """Empty for a single unmodified run, which has its own verdicts."""
    rows: tuple[ComparisonRow, ...]
    runs: tuple[StoredRun, ...]
    """The runs that have detail sections in the report."""
    budget_ms: float | None
    max_drop: float
    notes: tuple[str, ...]
    command: str
    seed: int
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION
    includes: ReportOptions = DEFAULT_REPORT_OPTIONS
    working_directory: str | None = None
    """In a written report, the alias of the directory that its relative paths start from."""


def format_dataset_name(directory: str, split: str, fingerprint: str | None) -> str:
    return (
        f"{PurePath(directory).name} ({split}, content {fingerprint[:8]})" if fingerprint else f"{directory} ({split})"
    )


def list_run_rows(run: StoredRun) -> list[ComparisonRow]:
    result, rows = run.result, []
    images = format_dataset_name(result.data.folder, result.data.split, result.data.fingerprint)
    for target in result.targets:
        for model in target.models:
            is_fitted, accuracy = model.role == "fitted", target.accuracy
            metrics = decode_metrics(model.top1, model.top1_interval, model.map, model.balanced_accuracy) or (
                accuracy.metrics if is_fitted else ()
            )
            score = Score.from_metrics(metrics, accuracy.float_metrics if is_fitted else (), accuracy.count, images)
            is_predicted = model.latency and model.latency.source != "measured"
            row = ComparisonRow(
                model=model.name or result.model,
                origin=run.origin,
                target=target.target,
                format=target.format,
                precision=model.precision,
                role=model.role,
                resolution=model.resolution or result.resolution,
                macs=model.macs,
                params=model.params,
                size_bytes=model.size_bytes,
                peak_activation_bytes=model.peak_activation_bytes,
                latency=model.latency,
                predicted=model.predicted,
                score=score,
                file=join_origin(run.origin, target.file) if is_fitted and target.file else None,
                failure=target.failure if is_fitted else None,
                latency_notes=target.notes if is_predicted and model.precision == target.precision else (),
            )
            rows.append(row)
    return rows


def join_origin(origin: str, file: str) -> str:
    return f"{origin.rstrip('/')}/{file}" if origin else file


def group_by_target(rows: Sequence[ComparisonRow]) -> dict[str, dict[int, ComparisonRow]]:
    """`rows` by target name, then by row index."""
    rows_by_target: dict[str, dict[int, ComparisonRow]] = {}
    for index, row in enumerate(rows):
        rows_by_target.setdefault(row.target, {})[index] = row
    return rows_by_target

"""Metric values, in a form that is the same for every task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mobilefit.encoding import stored_as
from mobilefit.tasks.defects import Defect, get_label

Interval = tuple[float, float]

Z_ONE_SIDED_95, Z_TWO_SIDED_95 = 1.645, 1.96
_MAX_LISTED_CLASSES, _LOWEST_CLASS_COUNT = 10, 5


@dataclass(frozen=True)
class Metric:
    """A `value` in percent, where higher is better, and its 95% `interval`. A task lists its primary metric first."""

    name: str
    value: float
    interval: Interval | None = None

    @property
    def title(self) -> str:
        return self.name.capitalize() if self.name.islower() else self.name


@stored_as("Drop", "metric points standard_error is_upper_bound")
@dataclass(frozen=True)
class Drop:
    """How many `points` of `metric` a candidate loses against a reference, paired per sample."""

    metric: str
    points: float
    standard_error: float
    is_upper_bound: bool = False
    """Whether `points` overstates the drop, so that only its lower confidence bound can fail a model."""


@dataclass(frozen=True)
class ClassComparison:
    """A class's recall, or a detector's AP@0.5, in percent, on `count` samples or boxes."""

    index: int
    count: int
    value: float
    reference_value: float


@dataclass(frozen=True)
class ClassMetric:
    """A `ClassComparison` as results store it. `float_value` is that of the float model."""

    label: str
    count: int
    value: float
    float_value: float


@dataclass(frozen=True)
class MetricComparison:
    """A candidate's predictions against a reference's, on the same samples. The metrics are empty without labels."""

    metrics: tuple[Metric, ...]
    reference_metrics: tuple[Metric, ...]
    agreement: float
    drop: float
    """In points of the primary metric. Without labels, the reference's predictions are the ground truth."""
    drop_standard_error: float
    is_drop_upper_bound: bool = False
    secondary_drops: tuple[Drop, ...] = ()
    """The drops in other metrics to which the limit applies."""
    classes: tuple[ClassComparison, ...] = ()
    defects: tuple[Defect, ...] = ()
    reference_defects: tuple[Defect, ...] = ()
    drop_metric: str | None = None
    """What `drop` is a drop in, if that is more specific than the primary metric."""

    @property
    def drops(self) -> tuple[Drop, ...]:
        """The primary drop, then the secondary ones."""
        metric = self.drop_metric or (self.metrics[0].name if self.metrics else "expected accuracy")
        return Drop(metric, self.drop, self.drop_standard_error, self.is_drop_upper_bound), *self.secondary_drops

    def list_class_metrics(self, labels: Sequence[str]) -> tuple[ClassMetric, ...]:
        return tuple(
            ClassMetric(get_label(labels, row.index), row.count, row.value, row.reference_value) for row in self.classes
        )


def format_class_values(values: Mapping[str, float], reference_values: Mapping[str, float] | None = None) -> str:
    """One line of `values` in percent, by label, each with its float `reference_values`. Of many, the lowest."""
    labels, prefix = list(values), "by class"
    if len(labels) > _MAX_LISTED_CLASSES:
        labels, prefix = (
            sorted(labels, key=values.__getitem__)[:_LOWEST_CLASS_COUNT],
            f"lowest of {len(labels)} classes",
        )
    suffixes = {label: f" (float {value:.1f}%)" for label, value in (reference_values or {}).items()}
    return f"{prefix}: " + ", ".join(f"{label} {values[label]:.1f}%{suffixes.get(label, '')}" for label in labels)


@stored_as("Mark", "score score_interval loss divergence drop drop_error observed_drops?")
@dataclass(frozen=True)
class SelectionMetrics:
    """A network's metrics on the selection split. They are never reported as its accuracy."""

    score: float
    """The primary metric in percent or, without labels, the agreement with the original."""
    score_interval: Interval
    loss: float
    """The lowest-variance criterion for ranking networks."""
    divergence: float
    drop: float
    """In points, against the original."""
    drop_error: float
    observed_drops: tuple[Drop, ...] = ()
    """As `Task.compare_predictions` measures them, without a prior, so that the verdict can pool them."""

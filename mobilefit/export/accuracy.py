"""Accuracy with its uncertainty, the verdict against a limit, and the stored keys of each task's metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from mobilefit.export.verdict import DropCheck, Verdict, check_drop, round_up_count
from mobilefit.networks.graph import Array
from mobilefit.tasks import DEFAULT_TASK, Task
from mobilefit.tasks.classification.metrics import TOP1, compute_wilson_interval
from mobilefit.tasks.classification.recall import BALANCED_ACCURACY
from mobilefit.tasks.defects import DefectKind
from mobilefit.tasks.detection.metrics import COCO_MAP, MAP50
from mobilefit.tasks.metrics import Z_ONE_SIDED_95, ClassMetric, Drop, Interval, Metric, MetricComparison

Cause = Literal["drop", "agreement", "shift"] | DefectKind

# Below this agreement in percent, a file fails at any sample count, unless labels show that it is more accurate.
MIN_AGREEMENT = 50.0
_FULL_AGREEMENT = 99.95


@dataclass(frozen=True)
class MeanAp:
    """In percent. `map50` is at an IoU of 0.5, and `map` is COCO's mean over IoUs from 0.5 to 0.95."""

    map50: float
    map50_interval: Interval
    map: float


def encode_metrics(metrics: Sequence[Metric]) -> dict[str, Any]:
    """The stored keys `top1`, `top1_interval`, `map` and `balanced_accuracy`. Each is None unless `metrics` has it."""
    by_name = {metric.name: metric for metric in metrics}
    top1, map50 = by_name.get(TOP1), by_name.get(MAP50)
    mean_ap = MeanAp(map50.value, map50.interval, by_name[COCO_MAP].value) if map50 and map50.interval else None
    balanced = by_name.get(BALANCED_ACCURACY)
    return {
        "top1": top1 and top1.value,
        "top1_interval": top1 and top1.interval,
        "map": mean_ap,
        "balanced_accuracy": balanced and balanced.value,
    }


def decode_metrics(
    top1: float | None, top1_interval: Interval | None, mean_ap: MeanAp | None, balanced_accuracy: float | None = None
) -> tuple[Metric, ...]:
    """The inverse of `encode_metrics`."""
    if mean_ap:
        return Metric(MAP50, mean_ap.map50, mean_ap.map50_interval), Metric(COCO_MAP, mean_ap.map)
    if top1 is None:
        return ()
    secondary = () if balanced_accuracy is None else (Metric(BALANCED_ACCURACY, balanced_accuracy),)
    return Metric(TOP1, top1, top1_interval), *secondary


@dataclass(frozen=True)
class Finding:
    """One reason why a file does not pass."""

    cause: Cause
    verdict: Verdict
    message: str
    required_count: int | None = None
    """For "inconclusive", about how many validation samples would decide."""
    affects_float_model: bool = False
    """Whether the float model has the same defect, so that neither compression nor conversion caused it."""


@dataclass(frozen=True)
class Accuracy:
    """An exported file against the float model, on the same validation samples. Values are in percent or points."""

    count: int
    top1: float | None
    """None for a detector, and if the samples have no labels that the model knows."""
    top1_interval: Interval | None
    """The 95% Wilson interval."""
    float_top1: float | None
    agreement: float
    """Top-1 agreement with the float model. For a detector, mAP@0.5 with the float model's boxes as ground truth."""
    drop: float
    """The drop in the primary metric. Without labels, the expected drop if the float model is calibrated."""
    drop_standard_error: float
    max_drop: float
    verdict: Verdict
    runtime: str
    map: MeanAp | None = None
    """Set for a detector, instead of `top1`."""
    float_map: MeanAp | None = None
    balanced_accuracy: float | None = None
    """The mean recall of the classes that the samples have. None where `top1` is."""
    float_balanced_accuracy: float | None = None
    classes: tuple[ClassMetric, ...] = ()
    checks: tuple[DropCheck, ...] = ()
    """Every drop that was tested against a limit, with `drop` first."""
    findings: tuple[Finding, ...] = ()
    """The reasons for `verdict`, with the root cause first. Empty for "pass"."""
    required_count: int | None = None
    """For "inconclusive", about how many validation samples would decide."""
    selection_count: int = 0
    """The number of selection samples that the best estimates in `checks` include."""

    def explain_inconclusive(self, unit: str = "samples") -> list[str]:
        """The reasons for the verdict "inconclusive", and how many `unit` would decide. Empty for other verdicts."""
        if self.verdict != "inconclusive":
            return []
        if not self.required_count:  # An earlier release wrote it.
            return [f"There are too few validation {unit} to show that the accuracy drop is within its limit."]
        reasons = (finding.message for finding in self.findings)
        return [
            *reasons,
            f"About {self.required_count:,} validation {unit} would decide, and there are {self.count:,}.",
        ]

    @property
    def fails_beyond_float_model(self) -> bool:
        """Whether it fails for a reason that less compression or a higher precision could remove."""
        return self.verdict == "fail" and not any(finding.affects_float_model for finding in self.findings)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return decode_metrics(self.top1, self.top1_interval, self.map, self.balanced_accuracy)

    @property
    def float_metrics(self) -> tuple[Metric, ...]:
        interval = compute_wilson_interval(round((self.float_top1 or 0) * self.count / 100), self.count)
        return decode_metrics(self.float_top1, interval, self.float_map, self.float_balanced_accuracy)

    @property
    def metric(self) -> str:
        return self.metrics[0].title if self.metrics else TOP1.capitalize()

    @property
    def score(self) -> float | None:
        return self.metrics[0].value if self.metrics else None

    @property
    def score_interval(self) -> Interval | None:
        return self.metrics[0].interval if self.metrics else None

    @property
    def float_score(self) -> float | None:
        return self.float_metrics[0].value if self.float_metrics else None


@dataclass(frozen=True, kw_only=True)
class NamedAccuracy(Accuracy):
    """Stores by name the metrics that have no key of their own."""

    named_metrics: tuple[Metric, ...]
    named_float_metrics: tuple[Metric, ...]

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.named_metrics

    @property
    def float_metrics(self) -> tuple[Metric, ...]:
        return self.named_float_metrics


@dataclass(frozen=True)
class SelectionDrops:
    """The search's `drops` for the same network, on `count` selection samples that neither model had trained on."""

    drops: tuple[Drop, ...]
    count: int


def compare_accuracy(
    reference: Array,
    candidate: Array,
    ground_truth: Array | None,
    max_drop: float,
    runtime: str,
    task: Task = DEFAULT_TASK,
    *,
    labels: Sequence[str] = (),
    is_float_copy: bool = False,
    selection: SelectionDrops | None = None,
) -> Accuracy:
    """Compare the `candidate` predictions from `runtime` with the float `reference` by `task`, paired per sample.

    Each drop is tested against `max_drop` points by `check_drop`, with `selection` in its best estimate.
    `ground_truth` is None for unlabelled samples, and `labels` names its classes. `is_float_copy` states that the
    candidate is the reference's own network in a float precision.
    """
    result, count = task.compare_predictions(reference, candidate, ground_truth), len(candidate)
    drops, labels = result.drops, task.get_class_names(tuple(labels))
    if is_float_copy and result.agreement >= _FULL_AGREEMENT:
        # Its weights are the reference's, so other samples have no disagreements to reveal.
        drops = tuple(replace(drop, standard_error=0.0) for drop in drops)
    selection_count = selection.count if selection else 0
    selection_drops = {drop.metric: drop for drop in selection.drops} if selection else {}
    checks = tuple(
        check_drop(drop, count, max_drop, selection_drops.get(drop.metric), selection_count, is_primary=index == 0)
        for index, drop in enumerate(drops)
    )
    findings = [*_list_model_findings(result, labels), *list_drop_findings(checks, selection_count)]
    float_keys = encode_metrics(result.reference_metrics)
    accuracy = Accuracy(
        count=count,
        float_top1=float_keys["top1"],
        agreement=result.agreement,
        drop=result.drop,
        drop_standard_error=drops[0].standard_error,
        max_drop=max_drop,
        verdict="pass",
        runtime=runtime,
        float_map=float_keys["map"],
        float_balanced_accuracy=float_keys["balanced_accuracy"],
        classes=result.list_class_metrics(labels),
        checks=checks,
        selection_count=selection_count,
        **encode_metrics(result.metrics),
    )
    if accuracy.metrics != result.metrics:
        accuracy = NamedAccuracy(
            **vars(accuracy), named_metrics=result.metrics, named_float_metrics=result.reference_metrics
        )
    return add_findings(accuracy, findings)


def add_findings(accuracy: Accuracy, findings: Sequence[Finding]) -> Accuracy:
    """`accuracy` with `findings` after its own, and the worst of their verdicts. Failures supersede the others."""
    findings = [*accuracy.findings, *findings]
    if failures := tuple(finding for finding in findings if finding.verdict == "fail"):
        return replace(accuracy, verdict="fail", findings=failures, required_count=None)
    if not findings:
        return accuracy
    required_count = round_up_count(max(finding.required_count or 0 for finding in findings))
    return replace(accuracy, verdict="inconclusive", findings=tuple(findings), required_count=required_count)


def list_drop_findings(checks: Sequence[DropCheck], selection_count: int = 0) -> list[Finding]:
    """A finding for each of `checks` that does not pass. Their best estimates include `selection_count` samples."""
    findings = []
    for check in checks:
        message = f"The drop in {check.metric} is {check.drop:.1f} ± {check.standard_error:.1f} points"
        if check.verdict == "fail":
            pooling_note = f" with the {selection_count} selection samples" * bool(selection_count)
            message += f", and its best estimate{pooling_note} is {check.best_estimate:.1f}, over"
        elif check.drop > check.max_drop:
            message += ", which the samples cannot distinguish from a drop within"
        else:
            message += ", so the true drop could exceed"
        message += f" the limit of {check.max_drop:g}."
        findings.append(Finding("drop", check.verdict, message, check.required_count))
    return [finding for finding in findings if finding.verdict != "pass"]


def _list_model_findings(result: MetricComparison, labels: Sequence[str]) -> list[Finding]:
    """The findings that no limit affects. Those that the float model shares come first."""
    findings, reference_kinds = [], {defect.kind for defect in result.reference_defects if not defect.required_count}
    if result.agreement < MIN_AGREEMENT and not result.drop + Z_ONE_SIDED_95 * result.drop_standard_error < 0:
        message = f"Agreement with the float model is {result.agreement:.0f}%, below the minimum of {MIN_AGREEMENT:g}%."
        findings.append(Finding("agreement", "fail", message))
    for defect in result.defects:
        verdict: Verdict = "inconclusive" if defect.required_count else "fail"
        message = f"The model {defect.describe(labels)}."
        findings.append(Finding(defect.kind, verdict, message, defect.required_count, defect.kind in reference_kinds))
    return sorted(findings, key=lambda finding: not finding.affects_float_model)

"""The badges, warnings and per-class tables of one target."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any, Literal

from mobilefit.errors import format_option
from mobilefit.export.accuracy import Accuracy
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.latency_sources import get_untimed_note, is_device_timed
from mobilefit.reports.comparison_schema import Recommendation
from mobilefit.reports.formatting import format_ms
from mobilefit.reports.recommendations import has_overlap
from mobilefit.reports.schema import ModelMetrics, TargetResult
from mobilefit.tasks.error_analysis import ErrorAnalysis

type Badge = tuple[str, Literal["success", "warning", "error"]]

_BUDGET_BADGES: dict[str | None, list[Badge]] = {
    "met": [("Budget met", "success")],
    "unverified": [("Budget unverified", "warning")],
    "missed": [("Budget missed", "error")],
    None: [],
}
_ACCURACY_BADGES: dict[str, Badge] = {
    "inconclusive": ("Accuracy inconclusive", "warning"),
    "fail": ("Accuracy failed", "error"),
}
_RECOMMENDATION_BADGES: dict[str, Badge] = {
    "recommended": ("Recommended", "success"),
    "fastest": ("Fastest only", "warning"),
    "none": ("No recommendation", "error"),
}


@dataclass(frozen=True)
class ClassTable:
    metric_title: str
    count_title: str
    rows: list[tuple[Any, ...]]
    """The label, the count, the original's value, and the fitted model's value and interval."""


def list_class_tables(analysis: ErrorAnalysis | None) -> list[ClassTable]:
    """The per-class sections of `analysis` that have rows."""
    if not analysis:
        return []
    tables = (
        ClassTable("Recall", "Samples", list(map(astuple, analysis.classes))),
        ClassTable("AP@0.5", "Boxes", list(map(astuple, analysis.precisions))),
    )
    return [table for table in tables if table.rows]


def get_models_by_role(target: TargetResult) -> dict[str, ModelMetrics]:
    return {model.role: model for model in target.models}


def list_target_badges(target: TargetResult) -> list[Badge]:
    badges: list[Badge] = [("Failed", "error")] if target.failure else []
    return [*badges, *_BUDGET_BADGES[target.budget_verdict], _get_accuracy_badge(target.accuracy)]


def _get_accuracy_badge(accuracy: Accuracy) -> Badge:
    """A pass names its limit, because it does not mean that the accuracy is unchanged."""
    if accuracy.verdict != "pass":
        return _ACCURACY_BADGES[accuracy.verdict]
    return f"Drop within {accuracy.max_drop:g} point{'s' * (accuracy.max_drop != 1)}", "success"


def list_recommendation_badges(recommendation: Recommendation) -> list[Badge]:
    return [_RECOMMENDATION_BADGES[recommendation.kind], *_BUDGET_BADGES[recommendation.budget_verdict]]


def list_warnings(target: TargetResult) -> list[str]:
    """The caveats on the summary metrics of `target`."""
    latencies = {model.role: model.latency for model in target.models}
    unpruned, fitted = latencies.get("unpruned"), latencies.get("fitted")
    warnings = _compare_precisions(target)
    is_modified = target.steps or (target.search and target.search.changes)
    if fitted and unpruned and is_modified and has_overlap(fitted.interval_ms, unpruned.interval_ms):
        tie = _describe_tie(fitted, unpruned)
        warnings.append(f"The fitted and unpruned latencies {tie}: the speedup is not significant.")
    if fitted and not is_device_timed(fitted.source):
        warnings.append(get_untimed_note(fitted.source))
    elif fitted and target.budget_ms and fitted.interval_ms[0] <= target.budget_ms < fitted.interval_ms[1]:
        warnings.append("The budget is inside the fitted model's latency interval, so another run could differ.")
    warnings += target.accuracy.explain_inconclusive()
    if target.search and (count := target.search.rejected_count):
        warnings.append(f"{count} faster network{'s' * (count > 1)} failed validation, so this one is a fallback.")
    best = max(target.fusion.baselines if target.fusion else (), key=lambda baseline: baseline.top1, default=None)
    if best and best.top1 > (target.accuracy.float_top1 or 0):
        warnings.append(
            f"In float, the searched fusion is less accurate than a baseline: {best.name}, {best.top1:.1f}%."
        )
    if target.search and target.search.cut_short:
        option = format_option("time_limit")
        warnings.append(f"A stage stopped early at the time limit. A larger {option} may give a better model.")
    if target.quantization and target.quantization.float_layers:
        warnings.append(f"Not full-integer. Kept in float: {', '.join(target.quantization.float_layers)}.")
    return warnings


def _compare_precisions(target: TargetResult) -> list[str]:
    """A warning unless int8 is faster than float for the original's architecture."""
    models = get_models_by_role(target)
    original = models.pop("original", None)
    if not (original and original.latency and target.precision == "int8"):
        return []
    float_latency = original.latency
    int8_latency = next((model.latency for model in models.values() if model.macs == original.macs), None)
    if not int8_latency:
        return []
    detail = f"{format_ms(float_latency.ms)} ms in float against {format_ms(int8_latency.ms)} ms in int8, at equal MACs"
    if has_overlap(float_latency.interval_ms, int8_latency.interval_ms):
        return [f"Float and int8 {_describe_tie(float_latency, int8_latency)} ({detail})."]
    if float_latency.ms < int8_latency.ms:
        hint = f"Use float unless file size matters more: run again with {format_option('precision', 'float32')}."
        return [f"Float is faster than int8 here ({detail}). {hint}"]
    return []


def _describe_tie(first: Latency, second: Latency) -> str:
    is_measured = first.source == second.source == "measured"
    return "tie within noise" if is_measured else "tie within the error of their estimates"


def format_row_ranges(values: Sequence[str], value: str) -> str:
    """The 1-based positions of `value` in `values`, with consecutive ones as "#1 to #4"."""
    ranges = []
    for is_match, group in groupby(enumerate(values, 1), lambda item: item[1] == value):
        first, *rest = (number for number, _ in group)
        if is_match:
            ranges.append(f"#{first} to #{rest[-1]}" if rest else f"#{first}")
    return ", ".join(ranges)

"""Summary tables for the terminal."""

from mobilefit.profilers.latency import Latency
from mobilefit.profilers.latency_sources import is_device_timed
from mobilefit.reports import findings, formatting
from mobilefit.reports.comparison_schema import Comparison, ComparisonRow
from mobilefit.reports.contents import get_metric_title
from mobilefit.reports.formatting import format_millions, format_ms, format_npu_usage, format_percent, format_size
from mobilefit.reports.schema import FitResult, TargetResult

Table = tuple[tuple[str, ...], list[tuple[str, ...]]]
"""A header and its rows."""

_MAX_ROWS = 20


def build_fit_table(result: FitResult) -> Table:
    score_title = f"{result.targets[0].accuracy.metric if result.targets else 'Accuracy'} (original)"
    header = ("Target", "File", "Latency", "Budget", "Speedup", score_title, "Accuracy", "Size")
    return header, [_format_target_cells(target) for target in result.targets]


def list_latency_notes(result: FitResult) -> list[str]:
    """The notes of each target in `result` whose latency derives from no timing on its device."""
    return [
        f"{target.target}: {note}"
        for target in result.targets
        if (latency := findings.get_models_by_role(target)["fitted"].latency) and not is_device_timed(latency.source)
        for note in target.notes
    ]


def format_comparison(comparison: Comparison) -> tuple[Table, list[str]]:
    """The table and summary lines of `comparison`. Above `_MAX_ROWS`, the table has only the selected rows."""
    is_short = len(comparison.rows) <= _MAX_ROWS
    selected = {recommendation.row for recommendation in comparison.picks}
    rows = [_format_row_cells(index, row) for index, row in enumerate(comparison.rows) if is_short or index in selected]
    summary_lines = [] if is_short else [f"The HTML report has all {len(comparison.rows)} rows."]
    for recommendation in comparison.picks:
        prefix = "" if recommendation.row is None else f"#{recommendation.row + 1}. "
        verdict = f" Budget {recommendation.budget_verdict}." if recommendation.budget_verdict else ""
        summary_lines.append(f"{recommendation.target}: {prefix}{recommendation.reason}{verdict}")
        summary_lines += [f"  {note}" for note in recommendation.notes]
    if not comparison.picks:
        summary_lines += [note for run in comparison.runs for note in list_latency_notes(run.result)]
    header = ("#", "Model", "Input", "Target", "File", "MACs", "Latency", get_metric_title(comparison.rows))
    return (header, rows), [*summary_lines, *comparison.notes]


def format_latency(latency: Latency | None) -> str:
    if not latency:
        return "unknown"
    usage = f" ({formatting.replace_no_break_spaces(format_npu_usage(latency.npu))})" if latency.npu else ""
    return f"{format_ms(latency.ms)} ms {latency.source}{usage}"


def _format_row_cells(index: int, row: ComparisonRow) -> tuple[str, ...]:
    return (
        str(index + 1),
        row.title,
        str(row.resolution or ""),
        row.target,
        f"{row.format} {row.precision}",
        "" if row.macs is None else formatting.replace_no_break_spaces(format_millions(row.macs)),
        format_latency(row.latency),
        "failed" if row.failure else format_percent(row.score.value) if row.score else "",
    )


def _format_target_cells(target: TargetResult) -> tuple[str, ...]:
    fitted, accuracy = findings.get_models_by_role(target)["fitted"], target.accuracy
    if accuracy.score is None or accuracy.float_score is None:
        score = f"{format_percent(accuracy.agreement)} agreement"
    else:
        score = f"{format_percent(accuracy.score)} ({format_percent(accuracy.float_score)})"
    return (
        target.target,
        target.file or "failed",
        format_latency(fitted.latency),
        f"{format_ms(target.budget_ms)} ms {target.budget_verdict}" if target.budget_ms else "none",
        f"{target.speedup:.2f}x" if target.speedup else "unknown",
        score,
        accuracy.verdict,
        formatting.replace_no_break_spaces(format_size(fitted.size_bytes)),
    )

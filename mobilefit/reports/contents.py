"""The data that the renderers share, for a single run or a comparison."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from mobilefit.profilers.latency import LatencySource
from mobilefit.profilers.latency_sources import SOURCE_DESCRIPTIONS
from mobilefit.reports.comparison_schema import Comparison, ComparisonRow, StoredRun, list_run_rows
from mobilefit.reports.directory_schema import DirectoryReport
from mobilefit.reports.schema import FitResult, TargetResult

_MAX_BREAKDOWNS = 6


def get_metric_title(rows: Iterable[ComparisonRow]) -> str:
    return " or ".join(dict.fromkeys(row.score.primary_metric.title for row in rows if row.score)) or "Accuracy"


@dataclass(frozen=True)
class Panel:
    """One target of one run."""

    title: str
    run: StoredRun
    target: TargetResult


@dataclass(frozen=True)
class ReportContents:
    rows: tuple[ComparisonRow, ...]
    runs: tuple[StoredRun, ...]
    comparison: Comparison | None

    @classmethod
    def from_result(cls, result: FitResult | DirectoryReport | Comparison) -> ReportContents:
        if isinstance(result, Comparison):
            return cls(result.rows, result.runs, result)
        report = DirectoryReport((result,)) if isinstance(result, FitResult) else result
        runs = tuple(StoredRun("", run) for run in report.runs)
        return cls((*(row for run in runs for row in list_run_rows(run)), *report.other_files), runs, None)

    @property
    def other_files(self) -> list[ComparisonRow]:
        """In a directory's report, the rows of the files that no run describes."""
        return [] if self.comparison else [row for row in self.rows if not row.role]

    @property
    def single_run(self) -> FitResult | None:
        """The latest run's result, or None if the report is a comparison."""
        return None if self.comparison and self.comparison.picks else self.runs[0].result

    @property
    def title(self) -> str:
        count = len(self.rows)
        if self.single_run:
            return ", ".join(dict.fromkeys(run.result.model for run in self.runs))
        return f"{count} model{'s' * (count != 1)} compared"

    @property
    def metric_title(self) -> str:
        return get_metric_title(self.rows)

    @property
    def prediction_sources(self) -> dict[LatencySource, str]:
        """The description of each source in the report, other than "measured"."""
        sources = {latency.source for row in self.rows for latency in (row.latency, row.predicted) if latency}
        return {source: text for source, text in SOURCE_DESCRIPTIONS.items() if source in sources - {"measured"}}

    @cached_property
    def panels(self) -> list[Panel]:
        return [
            Panel(target.target if self.single_run else f"{target.target} · {run.origin}", run, target)
            for run in self.runs
            for target in run.result.targets
        ]

    @cached_property
    def selected_indices(self) -> set[int]:
        """The indices of the rows to deploy."""
        if self.comparison and self.comparison.picks:
            recommended = (item.row for item in self.comparison.picks if item.kind == "recommended")
            return {index for index in recommended if index is not None}
        return {index for index, row in enumerate(self.rows) if row.is_deployable}

    @property
    def breakdown_rows(self) -> dict[int, ComparisonRow]:
        """The rows outside any run that get a block breakdown, selected rows first."""
        indices = [index for index, row in enumerate(self.rows) if row.blocks]
        indices.sort(key=lambda index: index not in self.selected_indices)
        return {index: self.rows[index] for index in indices[: max(_MAX_BREAKDOWNS, len(self.selected_indices))]}

    def get_budget_ms(self, target: str) -> float | None:
        if self.single_run:
            return next((panel.target.budget_ms for panel in self.panels if panel.target.target == target), None)
        return self.comparison.budget_ms if self.comparison else None

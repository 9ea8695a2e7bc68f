"""The report of an output directory, which may hold the targets of several runs, and its form in report.json."""

from dataclasses import asdict, dataclass
from typing import Any

from mobilefit.reports.comparison_schema import ComparisonRow
from mobilefit.reports.privacy import DEFAULT_REPORT_OPTIONS, ReportOptions
from mobilefit.reports.schema import FORMAT_VERSION, FitResult

MULTI_RUN_FORMAT_VERSION = FORMAT_VERSION + 1
"""An earlier release would attribute every target to the latest run's model, data and command."""


@dataclass(frozen=True)
class DirectoryReport:
    runs: tuple[FitResult, ...]
    """The latest first. No two have the same target."""
    other_files: tuple[ComparisonRow, ...] = ()
    """The files that no run describes, such as those of `export`. Their paths are relative to the directory."""
    includes: ReportOptions = DEFAULT_REPORT_OPTIONS


def encode_directory_report(report: DirectoryReport) -> dict[str, Any]:
    """The latest run's fields, with the `targets` of all runs. An earlier run's target has that run's under `run`."""
    content, *earlier_runs = ({**asdict(run), "format_version": FORMAT_VERSION} for run in report.runs)
    for run in earlier_runs:
        targets = run.pop("targets")
        content["targets"] = [*content["targets"], *(target | {"run": run} for target in targets)]
        content["format_version"] = MULTI_RUN_FORMAT_VERSION
    if report.other_files:
        content["other_files"] = list(map(asdict, report.other_files))
    if report.includes != DEFAULT_REPORT_OPTIONS:
        content["includes"] = asdict(report.includes)
    return content


def group_targets_by_run(content: dict[str, Any]) -> dict[str, Any]:
    """Convert `content`, a report.json, to the unvalidated fields of a `DirectoryReport`."""
    headers, targets = [content], content["targets"]
    for target in targets:
        if target.get("run", content) not in headers:
            headers.append(target["run"])
    runs = [
        header | {"targets": [target for target in targets if target.get("run", content) == header]}
        for header in headers
    ]
    return {"runs": runs, "other_files": content.get("other_files", ()), "includes": content.get("includes", {})}

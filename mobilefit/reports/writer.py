"""Write a result as HTML, JSON, CSV and Markdown."""

import json
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from mobilefit.path_redaction import create_alias
from mobilefit.progress import escape_control_characters
from mobilefit.reports.comparison_schema import Comparison
from mobilefit.reports.contents import ReportContents
from mobilefit.reports.csv import render_csv
from mobilefit.reports.directory_schema import DirectoryReport, encode_directory_report
from mobilefit.reports.files import REPORT_HTML_FILE, check_report_directory, list_report_files
from mobilefit.reports.html import render_html
from mobilefit.reports.markdown import render_markdown
from mobilefit.reports.privacy import DEFAULT_REPORT_OPTIONS, ReportOptions, redact_result
from mobilefit.reports.schema import FitResult
from mobilefit.reports.terminal import build_fit_table, format_comparison, list_latency_notes
from mobilefit.storage import write_atomically

__all__ = [
    "build_fit_table",
    "check_report_directory",
    "format_comparison",
    "list_latency_notes",
    "write_report",
    "write_report_files",
]


def write_report(result: FitResult, output_directory: Path, options: ReportOptions = DEFAULT_REPORT_OPTIONS) -> Path:
    """Write the report of `result` to `output_directory`, and return the path of its HTML file."""
    write_report_files(result, output_directory / REPORT_HTML_FILE, options)
    return output_directory / REPORT_HTML_FILE


def write_report_files(
    result: FitResult | DirectoryReport | Comparison,
    html_path: Path,
    options: ReportOptions = DEFAULT_REPORT_OPTIONS,
    skipped_files: Collection[Path] = (),
) -> None:
    """Write `result` to `html_path` and its data files, except `skipped_files`, with only what `options` include."""
    report = DirectoryReport((result,)) if isinstance(result, FitResult) else result
    report = redact_result(replace(report, includes=options), options)
    if isinstance(report, Comparison):
        content = asdict(replace(report, working_directory=create_alias(Path.cwd())))
    else:
        content = encode_directory_report(report)
    contents = ReportContents.from_result(report)
    documents = render_csv(contents.rows), render_markdown(contents), render_html(contents)
    # A file name in the text may be invalid Unicode.
    encoded = (escape_control_characters(text).encode(errors="replace") for text in documents)
    serialized = (json.dumps(content, indent=2) + "\n").encode()
    for path, data in zip(list_report_files(html_path), (serialized, *encoded), strict=True):
        if path not in skipped_files:
            write_atomically(path, data)

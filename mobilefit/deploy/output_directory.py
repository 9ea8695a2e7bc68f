"""Write one target's files to an output directory, so that its report describes exactly the files that it holds."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mobilefit.deploy.output_backup import back_up_outputs, lock_output_directory, recover_output_directory
from mobilefit.deploy.stored_runs import (
    list_unreported_rows,
    mark_replaced,
    read_available_manifest_rows,
    read_report,
    remove_stale_targets,
)
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export import bundle
from mobilefit.networks.network import Network
from mobilefit.progress import logger
from mobilefit.reports.comparison_schema import Comparison, StoredRun, list_run_rows
from mobilefit.reports.directory_schema import DirectoryReport
from mobilefit.reports.files import (
    REPORT_HTML_FILE,
    check_report_directory,
    check_report_files,
    delete_report_files,
    list_foreign_files,
)
from mobilefit.reports.privacy import ReportOptions, remove_images
from mobilefit.reports.recommendations import recommend_rows
from mobilefit.reports.schema import FitResult
from mobilefit.reports.writer import write_report_files


@dataclass(frozen=True)
class PendingBundle:
    """The arguments of `bundle.write_bundle` for one target."""

    network: Network
    files: Mapping[str, tuple[bytes, Mapping[str, Any]]]
    request_hash: str
    force: bool


def check_run_reports(directory: Path, target_names: Collection[str], force: bool) -> None:
    """Raise MobilefitError unless a run for `target_names` can join the report in `directory`, or `force` is set."""
    recover_output_directory(directory)
    check_report_directory(directory, force)
    for target_name in target_names:
        check_report_files(_get_failure_page(directory, target_name), force, replaceable_key="targets")
    if not force and (report_path := (directory / REPORT_HTML_FILE).with_suffix(".json")).exists():
        try:
            read_report(report_path)
        except MobilefitError as error:
            hint = f"choose another {format_option('out')}, or pass {format_option('force', True)} to replace it."
            raise MobilefitError(f"{error}\nThis run cannot join that report: {hint}") from error


def has_bundle(directory: Path, target_name: str) -> bool:
    return (directory / target_name / bundle.MANIFEST_FILE).is_file()


def list_run_pages(directory: Path, run: FitResult) -> list[Path]:
    """The reports in `directory` that have the results of `run`."""
    failure_pages = (_get_failure_page(directory, target.target) for target in run.targets)
    return list(dict.fromkeys(page if page.exists() else directory / REPORT_HTML_FILE for page in failure_pages))


def write_run_target(directory: Path, run: FitResult, pending: PendingBundle | None, options: ReportOptions) -> None:
    """Write `pending`, the files of the last target of `run`, and add `run` to the report. None is for a failure."""
    page, target_name = directory / REPORT_HTML_FILE, run.targets[-1].target
    with lock_output_directory(directory):
        stored = _find_report(directory)
        earlier_runs = stored.runs if isinstance(stored, DirectoryReport) else ()
        with back_up_outputs(directory, target_name):
            if pending:
                _write_bundle(directory, target_name, pending, delete_report=True)
            target_names = {target.target for target in run.targets}
            earlier_runs = remove_stale_targets(directory, earlier_runs, lambda target: target.target in target_names)
            _write_directory_report(page, (run, *earlier_runs), options)
        delete_report_files(_get_failure_page(directory, target_name))


def write_failure_report(directory: Path, run: FitResult, options: ReportOptions) -> Path:
    """Write `run`, whose only target failed, beside the report of that target's earlier files. Returns its page."""
    page = _get_failure_page(directory, run.targets[0].target)
    write_report_files(run, page, options)
    return page


def write_target_files(directory: Path, target_name: str, pending: PendingBundle) -> None:
    """Write `pending` for a command without a report of its own, and update the report in `directory`, if any."""
    page = directory / REPORT_HTML_FILE
    written_files = {f"{target_name}/{name}" for name in pending.files}
    with lock_output_directory(directory):
        stored, foreign_files = _find_report(directory), list_foreign_files(page)
        with back_up_outputs(directory, target_name):
            _write_bundle(directory, target_name, pending, delete_report=stored is not None)
            if isinstance(stored, Comparison):
                _write_comparison(page, stored, {(directory / file).resolve() for file in written_files}, foreign_files)
            elif stored:
                runs = remove_stale_targets(directory, stored.runs, lambda target: target.file in written_files)
                if runs:
                    _write_directory_report(page, runs, stored.includes, foreign_files)
                else:
                    logger.info(f"{page} described only the replaced files, so it was deleted")


def regenerate_report(directory: Path, options: ReportOptions, force: bool) -> bool:
    """Render the run report in `directory` again, for the files that it now holds. False if there is no such report."""
    with lock_output_directory(directory):
        if not isinstance(stored := _find_report(directory), DirectoryReport):
            return False
        check_report_directory(directory, force)
        # A report that was copied without any of its models is rendered whole.
        runs = remove_stale_targets(directory, stored.runs) if read_available_manifest_rows(directory) else stored.runs
        if not runs:
            raise MobilefitError(
                f"Every file that {directory / REPORT_HTML_FILE} describes was replaced or deleted. "
                f"Choose another {format_option('out')} for a report of the current files."
            )
        _write_directory_report(directory / REPORT_HTML_FILE, runs, options)
    return True


def _get_failure_page(directory: Path, target_name: str) -> Path:
    return directory / f"report-{target_name}-failed.html"


def _find_report(directory: Path) -> DirectoryReport | Comparison | None:
    with suppress(MobilefitError):
        return read_report((directory / REPORT_HTML_FILE).with_suffix(".json"))
    return None


def _write_bundle(directory: Path, target_name: str, pending: PendingBundle, *, delete_report: bool) -> None:
    bundle.write_bundle(
        directory / target_name,
        pending.network,
        pending.files,
        request_hash=pending.request_hash,
        force=pending.force,
        before_replace=partial(delete_report_files, directory / REPORT_HTML_FILE) if delete_report else None,
    )


def _write_directory_report(
    page: Path, runs: tuple[FitResult, ...], options: ReportOptions, skipped_files: Collection[Path] = ()
) -> None:
    if not options.images and remove_images(runs) != runs:
        logger.info(f"{page} no longer embeds images, since {format_option('report_images', True)} was not passed")
    directory = page.parent
    run_rows = [row for run in runs for row in list_run_rows(StoredRun(directory.as_posix(), run))]
    other_files = tuple(
        replace(row, origin="", file=Path(row.file).relative_to(directory).as_posix())
        for row in list_unreported_rows(read_available_manifest_rows(directory), run_rows)
        if row.file and Path(row.file).is_file()
    )
    write_report_files(DirectoryReport(runs, other_files, options), page, options, skipped_files)


def _write_comparison(
    page: Path, comparison: Comparison, written_paths: Collection[Path], skipped_files: Collection[Path]
) -> None:
    """Write `comparison` again, with its rows for replaced or deleted files marked as failed."""

    def is_replaced(file: str | None) -> bool:
        path = Path(file or "").resolve()
        return path in written_paths or (path.is_relative_to(page.parent.resolve()) and not path.exists())

    stale_rows = [row for row in comparison.rows if is_replaced(row.file)]
    if stale_rows:
        rows = tuple(mark_replaced(row) if row in stale_rows else row for row in comparison.rows)
        runs = tuple(run for run in comparison.runs if all(row.origin != run.origin for row in stale_rows))
        picks = tuple(recommend_rows(rows, comparison.budget_ms, comparison.max_drop))
        comparison = replace(comparison, rows=rows, runs=runs, picks=picks)
    write_report_files(comparison, page, comparison.includes, skipped_files)
